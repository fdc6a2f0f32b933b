"""Sums of squares for each parameter, or each of its layers, whatever the leaf's layout."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends.jobs import Backend, Operand
from gradtx._backends.tiles import gradtx_sums
from gradtx._spec import numerics
from gradtx._spec.axes import Axes, sum_across, vary, varying_axes
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Arrays, Leaf, Operation


class Squares(NamedTuple):
    """What this replica has found for one leaf."""

    members: tuple[int, ...]
    layout: Layout
    sums: Callable[[], jax.Array]
    """One sum for each member and run. Calling it runs any work that is still deferred."""
    unreduced_axes: tuple[Hashable, ...]

    def scaled(self, factor: jax.Array) -> "Squares":
        """The sums for the leaf times `factor`."""
        return self._replace(sums=lambda: self.sums() * factor * factor)


def runs_of(leaf: Leaf, by_layer: Sequence[bool]) -> int:
    """Into how many equal runs to cut each member, so that none spans two layers. Or 0: whole."""
    layout = leaf.layout
    wanted = any(by_layer[at] for at in leaf.members)
    if _has_flat_shards(layout):
        (length,) = layout.part
        return length // math.gcd(length, layout.size // layout.shape[0]) if wanted else 0
    # A sum over all layers would keep the leaf's work out of a loop that takes one at a time.
    loop_rank = leaf.backend.loop_rank
    may_loop = loop_rank is not None and len(layout.shape) >= loop_rank
    return layout.shape[0] if leaf.rows is None and (wanted or may_loop) else 0


def _has_flat_shards(layout: Layout) -> bool:
    return layout.shard_axis is not None and not layout.layered


def _shape(layout: Layout, runs: int) -> tuple[int, ...]:
    # In the function for one layer, the first axis has shrunk to one.
    return layout.lead + ((min(runs, layout.part[0]),) if runs else ())


def squares_now(
    leaves: Sequence[Leaf], runs: Sequence[int], unreduced_axes: tuple[Hashable, ...]
) -> tuple[Squares, ...]:
    """The squares of computed leaves' values, from a pass of their own."""
    groups = collections.defaultdict[Backend, list[Operand]](list)
    for leaf, n in zip(leaves, runs, strict=True):
        groups[leaf.backend].append(leaf.operand._replace(runs=_shape(leaf.layout, n)))
    sums: dict[tuple[int, ...], jax.Array] = {}
    for backend, operands in groups.items():
        sums.update(zip((x.members for x in operands), backend.squares(operands), strict=True))

    def of(leaf: Leaf) -> Squares:
        return Squares(leaf.members, leaf.layout, lambda: sums[leaf.members], unreduced_axes)

    return tuple(map(of, leaves))


class _SumSquares(Operation):
    of: str
    runs: int

    reports = True

    def __call__(self, leaf: Leaf, stored: Arrays, inputs: None) -> tuple[jax.Array, Arrays]:
        squares = numerics.abs_sq(getattr(leaf, self.of))
        return leaf.value, {"squares": gradtx_sums(squares, _shape(leaf.layout, self.runs))}


def deferred_squares(
    leaf: Leaf, of: str, runs: int, unreduced_axes: tuple[Hashable, ...]
) -> tuple[Leaf, Squares]:
    """The leaf, whose function also sums the squares of its attribute `of`, and those sums."""
    measured = leaf.defer(_SumSquares(of, runs))
    return measured, Squares(
        leaf.members, leaf.layout, lambda: measured.written()["squares"], unreduced_axes
    )


def totals(
    kinds: Sequence[Sequence[Squares]], by_layer: Sequence[bool], replicas: Sequence[Hashable]
) -> list[dict[int, jax.Array]]:
    """For each kind and position, the sums over all shards, which all replicas agree on.

    Where the replicas still differ, it is their mean. All that cross the same axes travel together.
    """
    results: list[dict[int, jax.Array]] = [{} for _ in kinds]
    groups = collections.defaultdict[tuple[Axes, Axes], dict[tuple[int, int], jax.Array]](dict)
    for kind, found in enumerate(kinds):
        for squares in found:
            sums, summed = squares.sums(), squares.layout.axes
            differing = {*squares.unreduced_axes, *varying_axes(sums)}.difference(summed)
            averaged = tuple(axis for axis in replicas if axis in differing)
            members = jnp.unstack(sums) if squares.layout.stack else [sums]
            for at, x in zip(squares.members, members, strict=True):
                x = _by_layer(x, squares.layout) if by_layer[at] else jnp.sum(x)
                groups[summed, averaged][kind, at] = x
    for (summed, averaged), own in groups.items():
        parts = list(own.values())
        if axes := summed + averaged:
            joined = sum_across(vary(jnp.concatenate([x.ravel() for x in parts]), axes), axes)
            joined = joined / lax.axis_size(averaged) if averaged else joined
            pieces = jnp.split(joined, np.cumsum([x.size for x in parts])[:-1])
            parts = [piece.reshape(x.shape) for piece, x in zip(pieces, parts, strict=True)]
        for (kind, at), x in zip(own, parts, strict=True):
            results[kind][at] = x
    return results


def _by_layer(sums: jax.Array, layout: Layout) -> jax.Array:
    if not _has_flat_shards(layout):
        return sums
    layers, runs = layout.shape[0], len(sums)
    runs_in_a_layer = layout.size // layers // (layout.part[0] // runs)
    places = lax.axis_index(layout.shard_axis) * runs + jnp.arange(runs, dtype=jnp.int32)
    return jax.ops.segment_sum(sums, places // runs_in_a_layer, layers)  # It drops the padding.
