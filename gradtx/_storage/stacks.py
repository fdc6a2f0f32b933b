"""Treating leaves of one layout as a single array."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from gradtx._backends import hints
from gradtx._storage.leaf import Leaf, compute

# XLA's time to compile one operation grows faster than the number of its operands. This limit
# decides which leaves are stored together, so it is part of the state's layout.
_MOST = 128


def in_batches(groups: Iterable[list[Leaf]]) -> list[list[Leaf]]:
    """The groups, with those that are too long for one stack cut into several."""
    return [group[i : i + _MOST] for group in groups for i in range(0, len(group), _MOST)]


def stack(leaves: Sequence[Leaf]) -> Leaf:
    """One leaf for several of the same layout. The absent ones are marked as not present."""
    leaves, first = compute(leaves), leaves[0]
    members, layout = sum((x.members for x in leaves), ()), first.layout.replace(stack=len(leaves))
    stacked = Leaf(members, layout, backend=first.backend)
    if first.param is not None:
        stacked = stacked._replace(param=jnp.stack([leaf.exact_param for leaf in leaves]))
    active = [leaf for leaf in leaves if leaf.active]
    if not active:
        return stacked
    if len({(id(leaf.factor), leaf.array.dtype) for leaf in active}) > 1:
        return stack([leaf.with_value(leaf.output) for leaf in leaves])
    zeros: Any = jnp.zeros_like(active[0].array) if len(active) < len(leaves) else None
    stacked = stacked.with_value(jnp.stack([x.array if x.active else zeros for x in leaves]))
    present = None
    if any(not leaf.active or leaf.present is not None for leaf in leaves):
        present = jnp.array([x.active if x.present is None else x.present for x in leaves])
    used = frozenset[str]().union(*(leaf.used_keywords for leaf in active))
    return stacked._replace(factor=active[0].factor, present=present, used_keywords=used)


def unstack(stacks: Sequence[Leaf], groups: Sequence[Sequence[Leaf]]) -> list[Leaf]:
    """The leaves that each stack was made of, with its update or its new parameters."""
    outputs, done = [stacked.output for stacked in compute(stacks)], []
    separated = iter(hints.unstack_all([x for x in outputs if x is not None]))
    for stacked, output, leaves in zip(stacks, outputs, groups, strict=True):
        parts: Sequence[Any] = [None] * len(leaves) if output is None else next(separated)
        for i, (leaf, part) in enumerate(zip(leaves, parts, strict=True)):
            if not leaf.active and stacked.present is not None:
                leaf = leaf._replace(present=stacked.present[i])
            leaf = leaf._replace(used_keywords=stacked.used_keywords)
            done.append(leaf.with_value(part, stacked.holds))
    return done
