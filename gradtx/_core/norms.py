"""Norms of a whole tree, whatever its leaves' layouts."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._core import numerics
from gradtx._core.arguments import Scalar
from gradtx._core.flow import Flow, Leaf
from gradtx._core.layout import gather, on_auto_mesh
from gradtx._core.stacks import in_batches

Term = Callable[[jax.Array], jax.Array]

# Many leaves this small are reduced as one array, which spares a kernel for each.
_SMALL, _MANY = 4096, 8


def p_norm(
    order: Scalar, total: Callable[[Term], jax.Array], largest: Callable[[Term], jax.Array]
) -> jax.Array:
    """The vector p-norm, from ways to sum a term over all elements and to find its maximum."""
    if isinstance(order, int | float):
        if order == 2:
            return numerics.sqrt(total(numerics.abs_sq))
        if order == 1:
            return total(jnp.abs)
        if order == math.inf:
            return largest(jnp.abs)
    # Dividing by the largest element keeps high powers from overflowing.
    peak = lax.stop_gradient(largest(jnp.abs))
    inverse = numerics.ratio(1.0, peak)
    powers = total(lambda x: (jnp.abs(x) * numerics.cast(inverse, x.real.dtype)) ** order)
    return peak * jnp.where(peak == 0, 1, powers) ** (1 / order)


def tree_norm(flow: Flow, order: Scalar = 2) -> jax.Array:
    """The p-norm of all leaves that do not rest, across their shards."""
    is_euclidean = isinstance(order, int | float) and order == 2
    if is_euclidean and flow.norm is not None:
        return flow.norm
    batches = _batches(flow.moving)

    def reduce(term: Term, local: Term, across: Callable[..., jax.Array]) -> jax.Array:
        parts = collections.defaultdict(list)
        for axes, values in batches:
            parts[axes].append(numerics.cast(local(term(values)), flow.real))
        totals = [across(local(jnp.stack(found)), axes) for axes, found in parts.items()]
        return local(jnp.stack(totals)) if totals else jnp.zeros((), flow.real)

    return p_norm(
        order,
        lambda term: reduce(term, jnp.sum, sum_across),
        lambda term: reduce(term, jnp.max, max_across),
    )


def sum_across(x: jax.Array, axes: Sequence[Hashable]) -> jax.Array:
    return lax.psum(x, tuple(axes)) if axes else x


def mean_across(x: jax.Array, axes: Sequence[Hashable]) -> jax.Array:
    return lax.pmean(x, tuple(axes)) if axes else x


def max_across(x: jax.Array, axes: Sequence[Hashable]) -> jax.Array:
    for axis in axes:  # Unlike `pmax`, this keeps a NaN and can be differentiated.
        x = jnp.max(gather(x, axis), axis=0)
    return x


def _batches(leaves: list[Leaf]) -> list[tuple[tuple[Hashable, ...], jax.Array]]:
    groups = collections.defaultdict(list)
    for leaf in leaves:
        kind = jax.typeof(leaf.raw)
        # On a mesh, joining arrays whose shardings differ would make devices exchange them.
        joinable = kind.size <= _SMALL and not on_auto_mesh(leaf.raw)
        groups[(kind, leaf.layout, id(leaf.factor)) if joinable else leaf.members].append(leaf)
    joined = []
    for group in in_batches(groups.values()):
        if len(group) >= _MANY:
            group = [group[0]._replace(raw=jnp.stack([leaf.raw for leaf in group]))]
        joined += group
    return [(leaf.layout.axes, leaf.value) for leaf in _unshared(joined)]


def _unshared(leaves: list[Leaf]) -> list[Leaf]:
    """Leaves whose `value` XLA cannot tell to be the one that the update reads too.

    The CPU compiler would compute a widened or scaled gradient once for both and store it, which
    is a temporary the size of the model.
    """
    hidden = lax.optimization_barrier(
        [(x.raw if x.raw.dtype != x.layout.wide else None, x.factor) for x in leaves]
    )
    return [
        leaf._replace(raw=leaf.raw if raw is None else raw, factor=factor)
        for leaf, (raw, factor) in zip(leaves, hidden, strict=True)
    ]
