"""Norms of a whole tree, whatever its leaves' layouts."""

import collections
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._backends.jobs import Backend, Operand, Reduction
from gradtx._chain.flow import Flow
from gradtx._spec import numerics
from gradtx._spec.axes import Axes, max_across, sum_across
from gradtx._spec.numerics import sum_of_squares
from gradtx._spec.plain import Scalar
from gradtx._storage.encoded import is_encoded, sums_of_squares
from gradtx._storage.leaf import Leaf, compute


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
    encoded = collections.defaultdict[Axes, list[Leaf]](list)
    others: list[Leaf] = []
    for leaf in flow.active:
        (encoded[leaf.layout.axes] if is_euclidean and is_encoded(leaf) else others).append(leaf)
    groups = collections.defaultdict[tuple[Backend, Axes], list[Operand]](list)
    for leaf in compute(others):
        groups[leaf.backend, leaf.layout.axes].append(leaf.operand)

    def reduce(
        reduction: Reduction, combine: Reduction, across: Callable[[jax.Array, Axes], jax.Array]
    ) -> jax.Array:
        found = [(axes, backend.reduce(own, reduction)) for (backend, axes), own in groups.items()]
        found += [(axes, sums_of_squares(leaves)) for axes, leaves in encoded.items()]
        totals = []
        for axes, parts in found:
            parts = [numerics.cast(x, flow.scalar_dtype) for x in parts]
            has_layers = any(x.ndim for x in parts)
            joined = jnp.concatenate([x.ravel() for x in parts]) if has_layers else jnp.stack(parts)
            totals.append(across(combine(joined), axes))
        if not totals:
            return jnp.zeros((), flow.scalar_dtype)
        return totals[0] if len(totals) == 1 else combine(jnp.stack(totals))

    return p_norm(
        order,
        lambda reduction: reduce(reduction, jnp.sum, sum_across),
        lambda reduction: reduce(reduction, jnp.max, max_across),
    )


def with_norm(flow: Flow) -> Flow:
    """The flow with its `norm`."""
    if flow.norm is None and flow.scope.measure_norm:
        return flow.scope.measure_norm(flow)
    return flow.replace(norm=tree_norm(flow))
