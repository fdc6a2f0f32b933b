"""Views of states by stage, also for a chain of `gradtx.optax`, which shows Optax's containers."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx._chain.plans import over_arrays
from gradtx._checkpoint.blank import blank_state
from gradtx._checkpoint.index import StateIndex
from gradtx._checkpoint.view import StateView
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import Tree, is_array, parameter_of


def index_of(tx: Any, params: PyTree) -> StateIndex:
    return StateIndex(tx, Tree(params), by_stage=hides_stages(tx))


def view_of(tx: Any, state: PyTree, params: PyTree, what: str = "`state`") -> StateView:
    index = index_of(tx, params)
    return StateView(index, _by_stage(index, state, what) if hides_stages(tx) else state, what)


def view_like(tx: Any, params: PyTree, like: PyTree) -> StateView:
    """The state to build: like `like`, or else like a fresh one."""
    if like is not None:
        return view_of(tx, like, params, "`like`")
    index = index_of(tx, params)
    return blank_view(index, blank_state(index))


def blank_view(index: StateIndex, blank: PyTree) -> StateView:
    """A view of an abstract state, with the entries and dtypes that `init` gives it."""
    tx: Any = index.tx
    if not hides_stages(tx):
        return StateView(index, blank, "the new state")
    if index.is_sharded:
        raise Misuse(
            "a `gradtx.optax` chain with `shard_state=True` needs `like`: its fresh state."
        )
    kept = Tree(jax.eval_shape(*over_arrays(lambda x: tx._kept(tx.init(x)), index.tree.source)))
    dtypes = {k: x.dtype for k, x in zip(kept.keys, kept.values, strict=True) if is_array(x)}
    tree = Tree(blank)
    pairs = zip(tree.keys, tree.values, strict=True)
    values = [x.update(dtype=dtypes[k]) if k in dtypes and is_array(x) else None for k, x in pairs]
    return StateView(index, tree.like(values), "the new state")


def as_shown(view: StateView, state: PyTree, like: PyTree) -> PyTree:
    """The new state in the containers that its optimizer takes."""
    tx, params = view.index.tx, view.index.tree.source
    if not hides_stages(tx):
        return state
    init, arrays = over_arrays(tx.init, params)
    models = jax.eval_shape(init, arrays) if like is None else jax.eval_shape(lambda: like)
    leaves, structure = jax.tree.flatten(tx._as_shown(state, params, models))
    # What only Optax keeps, such as the moments of an integer leaf, starts afresh.
    if rest := [i for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)]:
        fresh = jax.jit(lambda x: [jax.tree.leaves(init(x))[i] for i in rest])(arrays)
        for i, x in zip(rest, fresh, strict=True):
            leaves[i] = jnp.broadcast_to(x, view.lead + x.shape)
    return jax.tree.unflatten(structure, leaves)


def hides_stages(tx: Any) -> bool:
    """Whether it is a chain of `gradtx.optax` that runs on our engine as a whole."""
    return not tx._shows_stages and hasattr(tx, "part") and tx.part.uses_engine


def _by_stage(index: StateIndex, state: Any, what: str) -> PyTree:
    """What the engine reads of Optax's state."""
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(state)):
        raise Misuse(f"for a chain of `gradtx.optax`, {what} must hold real arrays.")
    tx: Any = index.tx
    tree, params = Tree(tx._kept(state)), index.tree
    expected = {keys for site in index.sites for keys in site.parts}
    values = list(tree.values)
    for i, at in enumerate(parameter_of(tree, params)):
        # Optax has slots for integer leaves too, and one element in place of an unused slot.
        is_idle = at is not None and index.paths[at] not in index.trained
        is_filler = getattr(values[i], "shape", ())[-1:] == (1,)
        if tree.keys[i] not in expected and (is_idle or is_filler):
            values[i] = None
    return tree.like(values)
