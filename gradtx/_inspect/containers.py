"""States as frameworks hold them: inside a train state or an optimizer, or in NNX's variables."""

from collections.abc import Mapping
from typing import Any

import jax

from gradtx._spec.trees import Tree, is_array, unbox


def state_in(holder: object) -> Any:
    """The `opt_state` of a `TrainState`, an `nnx.Optimizer` or a dict like them, else `holder`."""
    if not isinstance(holder, Mapping):
        return getattr(holder, "opt_state", holder)
    # A stage may be named "opt_state" too, but it has no parameters or arrays beside it.
    if "opt_state" in holder and (
        "params" in holder or any(is_array(unbox(holder[key])) for key in holder)
    ):
        return holder["opt_state"]
    return holder


@jax.tree_util.register_pytree_with_keys_class
class NnxState(dict[Any, Any]):
    """A state of NNX variables that `nnx.update` accepts, and that is otherwise a plain dict.

    `nnx.update` calls `items()` at every level, so it fails on the `None` of a leaf without a slot
    and on tuples. Here `items()` gives the same variables in nested dicts, as `nnx.state` does.
    """

    def items(self) -> Any:
        tree, nested = Tree(dict(self)), dict[Any, Any]()
        for keys, node, value in zip(tree.keys, tree.nodes, tree.values, strict=True):
            if is_array(value):
                parent = nested
                for key in keys[:-1]:
                    parent = parent.setdefault(key, {})
                parent[keys[-1]] = node
        return nested.items()

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles and copies would otherwise be made from `items()`.
        return dict, (dict(self),)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], stages: Any) -> dict[Any, Any]:
        return dict(zip(names, stages, strict=True))


def for_nnx_update(state: Any) -> Any:
    """`state` itself, unless it is an `nnx.Optimizer`'s and `nnx.update` would refuse it."""
    if not isinstance(state, dict) or _is_only_dicts(state):
        return state
    # An `nnx.Optimizer` boxes every array, counts too. Other states box only what mirrors a box.
    tree = Tree(state)
    arrays = [node for node, x in zip(tree.nodes, tree.values, strict=True) if is_array(x)]
    return state if any(map(is_array, arrays)) else NnxState(state)


def _is_only_dicts(node: object) -> bool:
    if isinstance(node, Mapping):
        return all(_is_only_dicts(node[key]) for key in node)
    return is_array(unbox(node))
