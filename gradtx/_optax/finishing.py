"""What the engine does after a chain's last stage, for updates that Optax's code has made."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx._chain.applying import note_rounded
from gradtx._chain.lanes import lanes_of
from gradtx._chain.order import ends_in_step
from gradtx._chain.program import Program
from gradtx._chain.statistics import Call, given_statistics, update_to
from gradtx._spec.arguments import PyTree
from gradtx._spec.trees import Tree, dtype_of, is_narrow
from gradtx._storage.param_rounding import add_stochastically, update_towards
from gradtx._storage.rounding import with_tangent


def finished_updates(program: Program, grads: PyTree, updates: PyTree, params: PyTree) -> PyTree:
    """The updates, changed so that plain addition loses no step and overwrites the statistics."""
    tree, given = Tree(params), Tree(updates)
    if params is None or tree.structure != given.structure:
        return updates
    values, statistics = list(given.values), given_statistics(tree, grads)
    narrow = [at for at, x in enumerate(tree.values) if is_narrow_pair(x, values[at])]
    try:
        lanes = lanes_of(program, tree, [*narrow, *statistics])
    except ValueError:  # Its masks need Optax's view of the tree, so no leaf's stages are known.
        return updates
    finished = [at for lane in lanes if ends_in_step(program, lane, tree) for at in lane.positions]
    for at in finished:
        param = jnp.asarray(tree.values[at])
        if at in statistics:
            values[at] = update_to(Call().overwritten(param, statistics[at]), param)
        else:
            values[at] = _rounded(param, values[at])
    return given.like(values) if finished else updates


def _rounded(param: jax.Array, update: jax.Array) -> jax.Array:
    target = add_stochastically(param, update)
    towards = update_towards(target, param.astype(jnp.float32), None, update.dtype)
    rounded = with_tangent(towards.astype(update.dtype), update)
    note_rounded(param, rounded)
    return rounded


def is_narrow_pair(param: Any, update: Any) -> bool:
    """Whether these are a narrow parameter, and a real update of its shape."""
    dtype = dtype_of(update) if hasattr(update, "shape") else None
    is_real = dtype is not None and dtype.kind != "c"
    return is_narrow(param) and is_real and update.shape == param.shape
