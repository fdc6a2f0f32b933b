"""`apply_updates`: adding updates to parameters outside any optimizer."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.memory import on_device, to_memory_of
from gradtx._chain.entry import check_trainable
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.rows import Rows
from gradtx._spec.trees import Tree, dtype_of, is_narrow, unbox
from gradtx._storage.param_rounding import add_stochastically

# An update that `update` has rounded for a parameter comes out the same if it is rounded again.
# Knowing it by its identity only spares that work, which would double the time to compile.
_ROUNDED_FOR: dict[int, weakref.ref[jax.Array]] = {}


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Adds updates to parameters, which keep their dtypes.

    A half-precision sum is rounded stochastically, so that a small update is right on average. An
    update may be `Rows`, or `None` for no change. Integer, boolean and key leaves never change.

    Examples:
        >>> print(gradtx.apply_updates(jnp.ones(2), jnp.array([0.5, -0.5])))
        [1.5 0.5]
    """
    tree = Tree(params)

    def add(position: int, update: Any) -> Any:
        param = tree.values[position]
        if update is None or dtype_of(param) is None:
            check_trainable(param, update, tree, position)
            return param
        if not isinstance(update, Rows) and np.shape(update) not in ((), np.shape(param)):
            raise Misuse(
                f"at {tree.paths[position]!r}, the update has shape {np.shape(update)}, but the "
                f"parameter {np.shape(param)}."
            )
        return to_memory_of(added(on_device(param), update), param)

    with blaming("apply_updates"):
        nodes = tree.split(updates, "the updates")
        return tree.updated([add(i, unbox(node)) for i, node in enumerate(nodes)])


def added(param: Any, update: Any) -> Any:
    """`param + update`, in the parameter's dtype."""
    if isinstance(update, Rows):
        return (
            _with_rows(jnp.asarray(param), update) if is_narrow(param) else update.__radd__(param)
        )
    if not is_narrow(param):
        return _sum(param, update)
    if _is_rounded_for(param, update):
        return _narrow_sum(param, update)
    return add_stochastically(param, jnp.asarray(update))


def _sum(param: Any, update: Any) -> jax.Array:
    dtype = dtype_of(param)
    wide = numerics.wide(dtype)
    return numerics.cast(numerics.cast(param, wide) + numerics.cast(update, wide), dtype)


_narrow_sum = jax.jit(_sum, inline=True)  # Outside `jit`, its casts would each be a dispatch.


def note_rounded(param: object, update: object) -> None:
    """Notes that `update` leads from `param` exactly to a value of its dtype."""
    if isinstance(param, jax.Array) and isinstance(update, jax.Array):
        _ROUNDED_FOR[id(update)] = weakref.ref(param)
        weakref.finalize(update, _ROUNDED_FOR.pop, id(update), None)


def _is_rounded_for(param: object, update: object) -> bool:
    noted = _ROUNDED_FOR.get(id(update))
    return noted is not None and noted() is param


def _with_rows(table: jax.Array, update: Rows) -> jax.Array:
    indices, values = update.flat(table.shape)
    old = table.at[indices].get(mode="fill", fill_value=0, out_sharding=_replicated(table))
    change = added(old, values).astype(jnp.float32) - old.astype(jnp.float32)
    return Rows(indices, jnp.where(change == 0, -0.0, change)).__radd__(table)


def _replicated(table: jax.Array) -> Any:
    sharding = jax.typeof(table).sharding
    return sharding.update(spec=jax.P()) if sharding.mesh.explicit_axes else None
