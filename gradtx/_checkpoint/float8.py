"""States of models with Flax's float8 layers, whose statistics lie beside the parameters."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gradtx._chain.statistics import COLLECTION
from gradtx._checkpoint.names import spell_path, split_replica
from gradtx._checkpoint.shown import index_of
from gradtx._spec.arguments import PyTree
from gradtx._spec.trees import Tree

Path = tuple[str, ...]


def tree_of_state(tx: Any, params: PyTree, state: PyTree) -> PyTree:
    """The tree that `state` was built on. `TrainState` takes `params["params"]` alone."""
    if not _has_statistics(params):
        return params
    return _tree_of_entries(tx, params, map(spell_path, Tree(state).keys))


def tree_to_load(tx: Any, params: PyTree, like: PyTree, names: Iterable[str]) -> PyTree:
    """The tree that `like` was built on, or else the checkpoint with these entries."""
    if like is not None:
        return tree_of_state(tx, params, like)
    return _tree_of_entries(tx, params, names) if _has_statistics(params) else params


def _tree_of_entries(tx: Any, params: PyTree, names: Iterable[str]) -> PyTree:
    whole_paths = tuple(f"/{spell_path(keys)}" for keys in Tree(params).keys)
    if any(f"/{split_replica(name)[0]}".endswith(whole_paths) for name in names):
        return params
    try:
        index_of(tx, params["params"])
    except (LookupError, TypeError, ValueError):  # No slot tells, but its masks need the whole.
        return params
    return params["params"]


def without_slots_of_statistics(
    found: dict[Path, Any], wanted: Collection[Path]
) -> dict[Path, Any]:
    """Releases up to 0.2.0 trained the statistics like weights."""
    return {path: x for path, x in found.items() if COLLECTION not in path or path in wanted}


def _has_statistics(params: PyTree) -> bool:
    return isinstance(params, Mapping) and COLLECTION in params and "params" in params
