"""The keyword `weight=`, by which a batch counts for more or less among others."""

import math

import jax
import jax.numpy as jnp

from gradtx._core import numerics
from gradtx._core.arguments import Number
from gradtx._core.flow import Flow

_WEIGHT = Number(0, math.inf, "[)", schedulable=False)


def batch_weight(flow: Flow) -> jax.Array | None:
    weight = flow.extra.get("weight")
    return None if weight is None else numerics.cast(_WEIGHT.check(weight, "`weight`"), flow.real)


def weighed(g: jax.Array, weight: jax.Array | None) -> jax.Array:
    """`weight * g`. A batch of no weight adds nothing, even if its mean loss was 0 / 0."""
    return g if weight is None else jnp.where(weight == 0, 0, numerics.cast(weight, g.dtype) * g)
