"""Norms of a whole tree, whatever its leaves' layouts."""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._backends.jobs import Operand, Reduction
from gradtx._chain.flow import Flow
from gradtx._spec import numerics
from gradtx._spec.arguments import Scalar
from gradtx._spec.axes import max_across, sum_across
from gradtx._spec.numerics import sum_of_squares
from gradtx._storage.leaf import compute
from gradtx._storage.squares import Squares, deferred_squares, runs_of, squares_now


def p_norm(
    order: Scalar,
    total: Callable[[Reduction], jax.Array],
    largest: Callable[[Reduction], jax.Array],
) -> jax.Array:
    """The vector p-norm, from ways to sum a reduction over all parts, and to find its maximum."""
    if isinstance(order, int | float):
        if order == 2:
            return numerics.sqrt(total(sum_of_squares))
        if order == 1:
            return total(lambda x: jnp.sum(jnp.abs(x)))
        if order == math.inf:
            return largest(_largest)
    # Dividing by the largest element keeps high powers from overflowing.
    peak = lax.stop_gradient(largest(_largest))
    inverse = numerics.ratio(1.0, peak)
    powers = total(lambda x: jnp.sum((jnp.abs(x) * numerics.cast(inverse, x.real.dtype)) ** order))
    return peak * jnp.where(peak == 0, 1, powers) ** (1 / order)


def _largest(x: jax.Array) -> jax.Array:
    return jnp.max(jnp.abs(x))


def tree_norm(flow: Flow, order: Scalar = 2) -> jax.Array:
    """The p-norm of all active leaves, across their shards."""
    is_euclidean = isinstance(order, int | float) and order == 2
    if is_euclidean and flow.norm is not None:
        return flow.norm
    groups, dtype = collections.defaultdict[Any, Any](dict), flow.scalar_dtype
    for leaf in compute(flow.active):
        operand = Operand(leaf.array, leaf.factor, leaf.layout.wide)
        groups[leaf.scheduler, leaf.backend, leaf.layout.axes][leaf.members] = operand

    def reduce(reduction: Reduction, combine: Reduction, across: Callable[..., Any]) -> jax.Array:
        totals = []
        for (scheduler, backend, axes), operands in groups.items():
            if scheduler:
                parts = scheduler.reduce(operands, reduction, backend)
                joined = jnp.concatenate([numerics.cast(x, dtype).ravel() for x in parts])
            else:
                parts = backend.reduce(list(operands.values()), reduction)
                joined = jnp.stack([numerics.cast(x, dtype) for x in parts])
            totals.append(across(combine(joined), axes))
        if not totals:
            return jnp.zeros((), dtype)
        return totals[0] if len(totals) == 1 else combine(jnp.stack(totals))

    return p_norm(
        order,
        lambda reduction: reduce(reduction, jnp.sum, sum_across),
        lambda reduction: reduce(reduction, jnp.max, max_across),
    )


def with_norm(flow: Flow) -> Flow:
    """The flow with its `norm`. Tracked leaves get their `squares` from the same pass."""
    if flow.by_layer is None or flow.gradient is not None:
        return flow.replace(norm=tree_norm(flow))
    if flow.squares is not None:
        return flow
    leaves, dtype = compute(flow.active), flow.scalar_dtype
    runs = [runs_of(leaf, flow.by_layer, False) for leaf in leaves]
    found, parts = squares_now(leaves, runs, flow.unreduced_axes), collections.defaultdict(list)
    for x in found:
        parts[x.layout.axes].append(numerics.cast(x.sums(), dtype).ravel())
    totals = [sum_across(jnp.sum(jnp.concatenate(x)), axes) for axes, x in parts.items()]
    return flow.replace(norm=numerics.sqrt(sum(totals, jnp.zeros((), dtype))), squares=found)


def with_gradient_measured(flow: Flow, needs_norm: bool) -> Flow:
    """The flow with its `gradient`: from the norm's pass, or else from each leaf's own work."""
    if needs_norm or flow.squares is not None:
        flow = with_norm(flow)
        return flow.replace(gradient=flow.squares)
    flow, found = with_squares_deferred(flow, "value")
    return flow.replace(gradient=found)


def with_squares_deferred(flow: Flow, of: str) -> tuple[Flow, tuple[Squares, ...]]:
    """Has each active leaf's function also sum the squares of the leaf's attribute `of`."""
    assert flow.by_layer is not None
    leaves, found = list(flow.leaves), []
    for i, leaf in enumerate(leaves):
        if leaf.active:
            runs = runs_of(leaf, flow.by_layer, flow.slots_on_host)
            leaves[i], squares = deferred_squares(leaf, of, runs, flow.unreduced_axes)
            found.append(squares)
    return flow.replace(leaves=tuple(leaves)), tuple(found)
