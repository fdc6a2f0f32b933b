"""States of models with Flax's float8 layers, whose statistics lie beside the parameters."""

from collections.abc import Iterable, Mapping

from gradtx._chain.plans import blank_flow
from gradtx._chain.statistics import COLLECTION
from gradtx._chain.transform import Transform
from gradtx._checkpoint.names import spell_path, split_replica
from gradtx._spec.arguments import PyTree
from gradtx._spec.trees import Tree


def tree_of_state(tx: Transform, params: PyTree, state: PyTree) -> PyTree:
    """The tree that `state` was built on. `TrainState` takes `params["params"]` alone."""
    if not _has_statistics(params):
        return params
    return _tree_of_entries(tx, params, map(spell_path, Tree(state).keys))


def tree_to_load(tx: Transform, params: PyTree, like: PyTree, names: Iterable[str]) -> PyTree:
    """The tree that `like` was built on, or else the checkpoint with these entries."""
    if like is not None:
        return tree_of_state(tx, params, like)
    return _tree_of_entries(tx, params, names) if _has_statistics(params) else params


def _tree_of_entries(tx: Transform, params: PyTree, names: Iterable[str]) -> PyTree:
    whole_paths = tuple(f"/{spell_path(keys)}" for keys in Tree(params).keys)
    if any(f"/{split_replica(name)[0]}".endswith(whole_paths) for name in names):
        return params
    try:
        tx._program.plan(blank_flow(tx._program, Tree(params["params"]), replicas=1))
    except (LookupError, TypeError, ValueError):  # No slot tells, but its masks need the whole.
        return params
    return params["params"]


def _has_statistics(params: PyTree) -> bool:
    return isinstance(params, Mapping) and COLLECTION in params and "params" in params
