"""Ways of writing an operation that change nothing but what XLA makes of it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends.memory import in_host_memory
from gradtx._spec import compat, numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import may_be_split, on_auto_mesh, varying_axes

# XLA on the CPU gathers rows of these widths up to three times as fast when it sees them in pieces.
_PIECE, _NARROW = 8, (24, 32, 40, 48, 56, 64)
# From this many members on, a stack is taken apart at offsets that XLA does not know.
_TALL = 16


def opaque(tree: PyTree) -> PyTree:
    """The same values, which XLA will neither fold as constants nor share with other readers."""
    values, structure = jax.tree.flatten(tree)
    # In `shard_map`, values that share a barrier come to vary alike, which changes their types.
    for axes in dict.fromkeys(map(varying_axes, values)):
        alike = {i: x for i, x in enumerate(values) if varying_axes(x) == axes}
        for i, x in lax.optimization_barrier(alike).items():
            values[i] = x
    return jax.tree.unflatten(structure, values)


@jax.jit
def gradtx_computed_once(x: jax.Array) -> jax.Array:
    """`x`, with the same bits for all its readers.

    On the CPU, XLA copies cheap arithmetic into each reader's loop, where products and sums may be
    fused in different ways. It does not copy a division. Accelerators share one loop,
    and so does a kernel, which knows this function by its name.
    """
    return lax.platform_dependent(
        x, cpu=lambda x: x / jnp.where(jnp.isnan(x), 2, 1).astype(x.dtype), default=lambda x: x
    )


def ready_after(earlier: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """`x`, which is not ready until all of `earlier` are."""
    return _after(earlier, x, lambda: lax.optimization_barrier((earlier, x))[1])


def copied_after(earlier: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """`x`, which the CPU widens to float32 or gathers anew, once `earlier` are ready.

    It would otherwise make such copies of all weights first, and keep them.
    """
    return _after(earlier, x, lambda: x)


def _after(
    earlier: Sequence[jax.Array], x: jax.Array, elsewhere: Callable[[], jax.Array]
) -> jax.Array:
    if any(varying_axes(y) - varying_axes(x) for y in earlier):
        return x  # It would come to vary like them, which changes its type.
    # The CPU compiler removes barriers before it looks for work that is done twice. On a mesh,
    # reading an element of each array costs it a small collective.
    return lax.platform_dependent(
        cpu=lambda: jnp.where(_never(earlier), jnp.zeros_like(x), x), default=elsewhere
    )


def computed_apart(earlier: Sequence[jax.Array], function: Callable[[], Any]) -> PyTree:
    """`function()`, of which XLA moves no part before `earlier`, or into the results' readers.

    Where those overwrite what `function` and `earlier` read, the CPU compiler would otherwise copy
    it whole. A barrier does not stop it, and on other platforms the `cond` would only cost time.
    """
    run = jax.jit(function, inline=True)  # It is traced once for all three uses.

    def zeros() -> PyTree:
        return jax.tree.map(jnp.zeros_like, run())

    return lax.platform_dependent(
        cpu=lambda: lax.cond(_for_any(_never(earlier)), zeros, run), default=run
    )


@jax.custom_batching.custom_vmap
def _for_any(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` one flag for the whole batch, so that a `cond` stays a branch."""
    return flag


_for_any.def_vmap(lambda size, is_batched, flags: (_for_any(jnp.any(flags)), False))


def always(integer: jax.Array) -> jax.Array:
    """True, in a way that XLA cannot see."""
    return (integer | 1) != 0


def _never(arrays: Sequence[jax.Array]) -> jax.Array:
    """False, in a way that XLA cannot see, and only once all the arrays have been computed."""
    arrays = [x for x in arrays if x.size and not in_host_memory(x)]
    firsts = [_first(x).real.astype(jnp.float32) for x in arrays]
    total = sum(firsts, jnp.float32(0))
    return jnp.isnan(total) & (total == 0)


def _first(x: jax.Array) -> jax.Array:
    """Its first element, on the caller's mesh. `x` may have been computed on other axis types."""
    sharding, index = jax.typeof(x).sharding, (0,) * x.ndim
    here = jax.sharding.get_abstract_mesh()
    if sharding.mesh.empty or (not any(sharding.spec) and (here.empty or here == sharding.mesh)):
        return x[index]
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        if any(sharding.spec):  # JAX does not slice an axis that is sharded explicitly.
            return jax.sharding.auto_axes(lambda x: x[index], out_sharding=jax.P())(x)
        first = x[index]
    return compat.reshard(first, jax.P())


def widened_layer(stack: jax.Array, index: jax.Array) -> jax.Array:
    """`stack[index]` in a loop, before which the CPU would widen a whole half-precision stack."""

    def layer() -> jax.Array:
        return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)

    return lax.platform_dependent(
        cpu=lambda: lax.cond(always(index), layer, lambda: jnp.zeros_like(layer())), default=layer
    )


def added_unless(is_first: jax.Array, total: jax.Array, x: jax.Array) -> jax.Array:
    """`x` if `is_first`, and else `total + x`, in the form that takes a GPU the least memory."""
    if may_be_split(total):
        return jnp.where(is_first, x, total + x)
    # XLA would share a plain zero with the backward pass, as an array of the total's size.
    return jnp.where(is_first, numerics.no_change(total.dtype), total) + x


def sharded_like(model: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, made to depend on `model`. Nothing else hands an Auto sharding on under `jit`."""
    return jnp.where(False, model.real.astype(x.dtype), x)


def by_precision_of_products(
    x: object, exact: Callable[..., Any], rounded: Callable[..., Any]
) -> Any:
    """`exact(x)` where a matrix product keeps all bits of its operands, and else `rounded(x)`."""
    return lax.platform_dependent(x, cpu=exact, default=rounded)


def at_run_time(constants: Sequence[np.ndarray], is_true: jax.Array) -> list[jax.Array]:
    """The same scalars, which XLA passes to kernels as arguments. `is_true` is from `always`.

    Kernels that differ only in a constant are compiled one by one, where equal ones are shared.
    """

    def branch() -> list[jax.Array]:
        return lax.cond(is_true, known, lambda: [np.zeros_like(x) for x in constants])

    def known() -> list[Any]:
        return list(constants)

    # The CPU compiler sees through a barrier. On a GPU, a `cond` would make the host wait.
    return lax.platform_dependent(cpu=branch, cuda=lambda: opaque(known()), default=known)


def sum_both(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums of two integer arrays of one shape. For one, the CPU would store all its terms."""
    if jax.typeof(a).sharding.mesh.explicit_axes or varying_axes(a):
        return jnp.sum(a, dtype=a.dtype), jnp.sum(b, dtype=b.dtype)
    zero = np.zeros((), a.dtype)
    return lax.reduce((a, b), (zero, zero), _add_pairs, tuple(range(a.ndim)))


def _add_pairs(x: tuple[Any, Any], y: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    return x[0] + y[0], x[1] + y[1]


def gather_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """The given rows of a table, with zeros for those out of range."""

    def whole(table: jax.Array) -> jax.Array:
        return jnp.asarray(table).at[rows].get(mode="fill", fill_value=0)

    def in_pieces(table: jax.Array) -> jax.Array:
        return whole(table.reshape(len(table), -1, _PIECE)).reshape(rows.shape + table.shape[1:])

    # Eagerly, on a mesh or on another device, reshaping the table could copy it.
    may_reshape = isinstance(table, jax.core.Tracer) and not on_auto_mesh(table)
    if may_reshape and math.prod(table.shape[1:]) in _NARROW:
        return lax.platform_dependent(table, cpu=in_pieces, default=whole)
    return whole(table)


def unstack_all(stacks: Sequence[jax.Array]) -> list[Sequence[jax.Array]]:
    """`jnp.unstack` of each array, in few kernels.

    Each slice at a constant offset is a kernel of its own. At unknown ones, the CPU compiles one
    kernel for them all, and the GPU launches one for dozens.
    """
    tall = {
        i: x for i, x in enumerate(stacks) if isinstance(x, jax.core.Tracer) and len(x) >= _TALL
    }
    tall, offsets = _with_unknown_offsets(tall) if tall else (tall, [])
    return [
        [_member(tall[i], offset) for offset in offsets[: len(x)]] if i in tall else jnp.unstack(x)
        for i, x in enumerate(stacks)
    ]


def _with_unknown_offsets(stacks: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
    """The stacks, and the offsets 0, 1, 2, … as values that XLA takes for unknown.

    All stacks share the offsets, because placing buffers takes XLA a time that is quadratic in
    their number. On the CPU the stacks are hidden too, or their last operations would be copied
    into every slice.
    """
    x = next(iter(stacks.values()))
    offsets = list(np.arange(max(map(len, stacks.values())), dtype=np.uint32))

    def branch() -> tuple[dict[int, Any], list[Any]]:
        return lax.cond(
            _never([x]),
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
