"""The keyword `weight=`, by which a batch counts for more or less among others."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner
from gradtx._chain.traits import own_keyword
from gradtx._spec import numerics
from gradtx._spec.arguments import Number
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.trees import is_array
from gradtx._storage.leaf import Leaf

WEIGHT = own_keyword("weight", readers="accumulate or data_parallel")
_WEIGHT = Number(0, math.inf, "[)", schedulable=False)


def batch_weight(flow: Flow, inner: Inner) -> jax.Array | None:
    """The keyword `weight=`, unless an earlier stage has already applied it to these leaves."""
    weight = flow.extra.get(WEIGHT)
    done = [leaf for leaf in flow.active if WEIGHT in leaf.used_keywords]
    if weight is None or (done and len(done) == len(flow.active)):
        return None
    if done:
        raise Misuse(
            f"an earlier stage has applied `weight=` to {quoted(map(flow.path, done))}, but not "
            "to the other leaves. Put this stage first, or give each group its own."
        )
    return numerics.cast(_WEIGHT.check(weight, "`weight`"), flow.scalar_dtype)


def batch_loss(flow: Flow) -> jax.Array | None:
    """The keyword `value=`, if it is one number."""
    value: Any = flow.extra.get("value")
    is_number = isinstance(value, int | float) or (is_array(value) and np.ndim(value) == 0)
    return numerics.cast(value, flow.scalar_dtype) if is_number else None


def marked(leaves: Iterable[Leaf]) -> list[Leaf]:
    """The leaves, known to have had their weight."""
    return [leaf._replace(used_keywords=leaf.used_keywords | {WEIGHT}) for leaf in leaves]


def weighed(g: jax.Array, weight: jax.Array | None) -> jax.Array:
    """`weight * g`. A batch of no weight adds nothing, even if its mean loss was 0 / 0."""
    return g if weight is None else jnp.where(weight == 0, 0, numerics.cast(weight, g.dtype) * g)
