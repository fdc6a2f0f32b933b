"""The keyword `weight=`, by which a batch counts for more or less among others."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._core import numerics
from gradtx._core.arguments import Number
from gradtx._core.errors import Misuse, listing
from gradtx._core.flow import Flow, Leaf
from gradtx._core.trees import is_array

_WEIGHT = Number(0, math.inf, "[)", schedulable=False)


def batch_weight(flow: Flow) -> jax.Array | None:
    """The keyword `weight=`, unless an earlier stage has already applied it to these leaves."""
    weight, done = flow.extra.get("weight"), [leaf for leaf in flow.moving if leaf.weighed]
    if weight is None or (done and len(done) == len(flow.moving)):
        return None
    if done:
        raise Misuse(
            f"an earlier stage has applied `weight=` to {listing(map(flow.path, done))}, but not "
            "to the other leaves. Put this stage first, or give each group its own."
        )
    return numerics.cast(_WEIGHT.check(weight, "`weight`"), flow.real)


def batch_loss(flow: Flow) -> jax.Array | None:
    """The keyword `value=`, if it is one number."""
    value: Any = flow.extra.get("value")
    is_number = isinstance(value, int | float) or (is_array(value) and np.ndim(value) == 0)
    return numerics.cast(value, flow.real) if is_number else None


def marked(leaves: Iterable[Leaf]) -> list[Leaf]:
    """The leaves, known to have had their weight."""
    return [leaf._replace(weighed=True) for leaf in leaves]


def weighed(g: jax.Array, weight: jax.Array | None) -> jax.Array:
    """`weight * g`. A batch of no weight adds nothing, even if its mean loss was 0 / 0."""
    return g if weight is None else jnp.where(weight == 0, 0, numerics.cast(weight, g.dtype) * g)
