"""Treating leaves of one layout as a single array."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._core.flow import Leaf

_MANY = 16


def stack(leaves: Sequence[Leaf]) -> Leaf:
    """One leaf for several of the same layout. Those that rest are marked as not present."""
    layout = leaves[0].layout
    stacked = Leaf(sum((leaf.members for leaf in leaves), ()), layout.replace(stack=len(leaves)))
    if leaves[0].param is not None:
        stacked = stacked._replace(param=jnp.stack([leaf.param for leaf in leaves]))
    moving = [leaf for leaf in leaves if not leaf.rests]
    if not moving:
        return stacked
    if len({(id(leaf.factor), leaf.raw.dtype) for leaf in moving}) > 1:
        return stack([leaf if leaf.rests else leaf.holding(leaf.value) for leaf in leaves])
    zeros = jnp.zeros_like(moving[0].raw) if len(moving) < len(leaves) else None
    raw = jnp.stack([zeros if leaf.rests else leaf.raw for leaf in leaves])  # type: ignore[misc]
    present = None
    if any(leaf.rests or leaf.present is not None for leaf in leaves):
        present = jnp.array([not x.rests if x.present is None else x.present for x in leaves])
    return stacked._replace(raw=raw, factor=moving[0].factor, present=present)


def unstack(stacked: Leaf, leaves: Sequence[Leaf]) -> list[Leaf]:
    """The leaves that `stack` was given, with the stack's update or new parameters."""
    output = stacked.output
    parts = [None] * len(leaves) if output is None else split(output)
    if stacked.present is not None:
        leaves = [
            x._replace(present=stacked.present[i]) if x.rests else x for i, x in enumerate(leaves)
        ]
    return [leaf.ending_in(x, stacked.rests) for leaf, x in zip(leaves, parts, strict=True)]


def split(x: jax.Array) -> list[jax.Array]:
    """`jnp.unstack`, at offsets that XLA takes for unknown.

    Each slice at a constant offset is a kernel of its own. At unknown ones, the CPU compiles one
    kernel for them all, and the GPU launches one for dozens.
    """
    if len(x) < _MANY or not isinstance(x, jax.core.Tracer):
        return list(jnp.unstack(x))

    def constants() -> list[Any]:
        return list(np.arange(len(x), dtype=np.uint32))

    offsets = lax.platform_dependent(
        # The CPU compiler sees through a barrier. On a GPU, a `cond` would make the host wait.
        cpu=lambda: lax.cond(jnp.isnan(x[(0,) * x.ndim]), constants, constants),
        cuda=lambda: lax.optimization_barrier(constants()),
        default=constants,
    )
    return [_member(x, offset) for offset in offsets]


@jax.jit
def _member(x: jax.Array, offset: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, offset, keepdims=False, allow_negative_indices=False)
