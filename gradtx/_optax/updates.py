"""Optax's functions that move parameters, made to lose no step in half precision."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx._chain import applying
from gradtx._optax import original
from gradtx._optax.finishing import is_narrow_pair
from gradtx._optax.stand_ins import documented_as
from gradtx._spec.arguments import PyTree
from gradtx._spec.rows import Rows
from gradtx._spec.trees import is_narrow
from gradtx._transforms import functions


@documented_as(original.apply_updates)
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    def add(param: Any, update: Any) -> Any:
        if is_narrow_pair(param, update) or (is_narrow(param) and isinstance(update, Rows)):
            return applying.added(param, update)
        if _needs_no_cast(param, update):
            return param + update  # Outside `jit`, Optax's casts take longer than the sum.
        return original.apply_updates(param, update)

    return jax.tree.map(add, params, updates, is_leaf=_is_none)


@documented_as(original.incremental_update)
def incremental_update(new_tensors: PyTree, old_tensors: PyTree, step_size: Any) -> PyTree:
    def blend(new: Any, old: Any) -> Any:
        if is_narrow_pair(old, new) and jnp.result_type(new, old, step_size) == old.dtype:
            return functions.blended(new, old, step_size)
        return original.incremental_update(new, old, step_size)

    return jax.tree.map(blend, new_tensors, old_tensors, is_leaf=_is_none)


def _needs_no_cast(param: Any, update: Any) -> bool:
    are_arrays = isinstance(param, jax.Array) and isinstance(update, jax.Array)
    return are_arrays and param.dtype == update.dtype and not jax.typeof(param).weak_type


def _is_none(x: object) -> bool:
    return x is None
