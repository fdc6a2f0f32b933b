"""Treating leaves of one layout as a single array."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._core.flow import Leaf

_MANY = 16
# XLA's time to compile one operation grows faster than the number of its operands. This limit
# decides which leaves `packed` stores together, so it is part of the state's layout.
_MOST = 128


def in_batches(groups: Iterable[list[Leaf]]) -> list[list[Leaf]]:
    """The groups, with those that are too long for one stack cut into several."""
    return [group[i : i + _MOST] for group in groups for i in range(0, len(group), _MOST)]


def stack(leaves: Sequence[Leaf]) -> Leaf:
    """One leaf for several of the same layout. Those that rest are marked as not present."""
    layout = leaves[0].layout
    stacked = Leaf(sum((leaf.members for leaf in leaves), ()), layout.replace(stack=len(leaves)))
    if leaves[0].param is not None:
        stacked = stacked._replace(param=jnp.stack([leaf.param for leaf in leaves]))
    moving = [leaf for leaf in leaves if not leaf.rests]
    stacked = stacked._replace(weighed=any(leaf.weighed for leaf in moving))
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


def unstack(stacks: Sequence[Leaf], groups: Sequence[Sequence[Leaf]]) -> list[Leaf]:
    """The leaves that each stack was made of, with its update or its new parameters."""
    outputs, done = [stacked.output for stacked in stacks], []
    tall, offsets = _hidden({at: x for at, x in enumerate(outputs) if _is_tall(x)})
    for at, (stacked, leaves) in enumerate(zip(stacks, groups, strict=True)):
        parts: Sequence[Any] = [None] * len(leaves)
        if at in tall:
            parts = [_member(tall[at], offset) for offset in offsets[: len(leaves)]]
        elif (output := outputs[at]) is not None:
            parts = jnp.unstack(output)
        for i, (leaf, part) in enumerate(zip(leaves, parts, strict=True)):
            if leaf.rests and stacked.present is not None:
                leaf = leaf._replace(present=stacked.present[i])
            leaf = leaf._replace(weighed=leaf.weighed or stacked.weighed)
            done.append(leaf.ending_in(part, stacked.rests))
    return done


def _is_tall(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and len(x) >= _MANY


def _hidden(stacks: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
    """The stacks, and the offsets 0, 1, 2, … as values that XLA takes for unknown.

    Each slice at a constant offset is a kernel of its own. At unknown ones, the CPU compiles one
    kernel for them all, and the GPU launches one for dozens. All stacks share them, because placing
    buffers takes XLA a time that is quadratic in their number. On the CPU the stacks are hidden
    too, or their last operations would be copied into every slice.
    """
    if not stacks:
        return stacks, []
    x = next(iter(stacks.values()))
    offsets = list(np.arange(max(map(len, stacks.values())), dtype=np.uint32))

    def branch() -> tuple[dict[int, Any], list[Any]]:
        first = x[(0,) * x.ndim]
        return lax.cond(
            jnp.isnan(first) & (first == 0),  # Never.
            lambda: (jax.tree.map(jnp.zeros_like, stacks), offsets),
            lambda: (stacks, offsets),
        )

    return lax.platform_dependent(
        # The CPU compiler sees through a barrier. On a GPU, a `cond` would make the host wait.
        cpu=branch,
        cuda=lambda: (stacks, lax.optimization_barrier(offsets)),
        default=lambda: (stacks, offsets),
    )


@jax.jit
def _member(x: jax.Array, offset: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, offset, keepdims=False, allow_negative_indices=False)
