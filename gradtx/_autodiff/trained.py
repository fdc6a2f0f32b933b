"""Which leaves of `params` to differentiate, and refusing what is not a parameter."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.trees import Tree, dtype_of, is_array

_LINEN_STATE = ("batch_stats", "cache", "intermediates")
_SPLIT = (
    "`gradtx.flax.Optimizer.value_and_step` takes a whole model, and trains what `wrt` selects. Or "
    "pass the `params` of `graph, params, rest = nnx.split(model, nnx.Param, ...)`, let the loss "
    "merge them, and return the new `rest` with `has_aux=True`."
)


def trained_leaves(tree: Tree) -> dict[int, Any]:
    """The leaves to differentiate, by their positions."""
    _refuse_nnx_state(tree)
    _refuse_linen_state(tree.source)
    found = {i: x for i, x in enumerate(tree.values) if dtype_of(x) is not None}
    numbers = [tree.paths[i] for i, x in found.items() if not is_array(x)]
    if 0 < len(numbers) < len(found):
        raise Misuse(
            f"the parameters should be arrays, but there are Python numbers at {quoted(numbers)}. "
            "Make each an array to train it. Leave a setting such as a dropout rate out of "
            "`params`, as `eqx.partition(model, eqx.is_array)` does."
        )
    return found


def _refuse_nnx_state(tree: Tree) -> None:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return
    for node in jax.tree.leaves(tree.source, is_leaf=lambda x: isinstance(x, nnx.Module)):
        if isinstance(node, nnx.Module):
            raise Misuse(
                f"`params` should hold only parameters, but has an NNX module, a "
                f"{type(node).__name__}, whose random streams and statistics would never advance. "
                + _SPLIT
            )
    others = [
        tree.paths[i]
        for i, node in enumerate(tree.nodes)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
    ]
    if others:
        raise Misuse(
            f"`params` should hold only parameters, but the variables {quoted(others)} are not "
            f"`nnx.Param`s. {_SPLIT} To train another kind, make it a subclass of `nnx.Param`."
        )


def _refuse_linen_state(params: Any) -> None:
    is_variables = isinstance(params, Mapping) and "params" in params
    if others := [name for name in _LINEN_STATE if is_variables and name in params]:
        raise Misuse(
            f"`params` should hold only parameters, but has Linen's {quoted(others)}. Pass "
            "`variables['params']`, and give the loss the other collections as an argument. For "
            "`gradtx.flax.TrainState.value_and_step`, create the train state with only those."
        )
