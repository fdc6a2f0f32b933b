"""The weights at which a schedule-free optimizer is evaluated."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._core.arguments import (
    PyTree,
)
from gradtx._core.errors import Misuse, blaming
from gradtx._core.numerics import cast, wide
from gradtx._core.transform import Transform
from gradtx._core.trees import Tree, dtype_of, is_array, unbox
from gradtx._optimizers.schedule_free import ScheduleFree
from gradtx._state.weights import find_holders


def schedule_free_eval_params(state: Any, params: PyTree, *, tx: Transform | None = None) -> PyTree:
    """The average that `schedule_free` converges with, in the parameters' dtypes.

    Leaves that it does not train are returned as they are. Under `master_weights`, pass
    `master_params(tx, state, params)` to get the average in float32.

    Args:
        tx: The optimizer. It is needed under `packed` and `shard_state=True`, where the state
            alone does not tell its layout. Under `shard_state=True`, call this inside the map.

    Examples:
        >>> tx, w = gradtx.schedule_free_sgd(1.0, b1=0.5), jnp.array(0.0)
        >>> state = tx.init(w)
        >>> for _ in range(2):
        ...     w, state = tx.step(jnp.array(1.0), state, w)
        >>> print(w, gradtx.schedule_free_eval_params(state, w))
        -1.75 -1.5
    """
    tree = Tree(params)
    values = list(tree.values)
    with blaming("schedule_free_eval_params"):
        if tx is None:
            found = [(stage["b1"], _mirrored(stage, tree)) for stage in _stages(state)]
        else:
            found = [
                (x.state["b1"], x.read("z")) for x in find_holders(ScheduleFree, tx, state, tree)[0]
            ]
        if not found:
            raise Misuse("the state has no schedule_free stage. The order is (state, params).")
        for b1, iterates in found:
            for at, z in iterates:
                dtype = dtype_of(values[at])
                y, beta = cast(values[at], wide(dtype)), cast(unbox(b1), wide(dtype))
                values[at] = cast(y + (1 - beta) / beta * (y - cast(z, y.dtype)), dtype)
    return tree.like(values)


def _stages(state: Any) -> Iterator[Mapping[str, Any]]:
    """The states of `ScheduleFree`, in groups and in foreign chains too."""
    if isinstance(state, Mapping) and {"b1", "weight_sum", "z"} <= set(state):
        yield state
    elif isinstance(state, Mapping | tuple | list):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from _stages(part)


def _mirrored(stage: Mapping[str, Any], tree: Tree) -> Iterator[tuple[int, jax.Array]]:
    for at, z in enumerate(map(unbox, tree.split(stage["z"], "the state's slot 'z'"))):
        if not is_array(z):
            continue
        if z.shape != jnp.shape(tree.values[at]) or jnp.ndim(unbox(stage["b1"])):
            raise Misuse(
                f"the slot 'z' of {tree.paths[at]!r} has shape {z.shape}, but the parameter "
                f"{jnp.shape(tree.values[at])}. Under `packed` or `shard_state=True`, pass the "
                "optimizer as `tx=`. With a replica axis, call this inside the map."
            )
        yield at, z
