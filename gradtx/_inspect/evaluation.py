"""The weights at which a schedule-free optimizer is evaluated."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._backends.memory import on_device
from gradtx._chain.transform import Transform
from gradtx._inspect.containers import state_in
from gradtx._inspect.weights import check_unambiguous, chosen_names, find_holders
from gradtx._optimizers.schedule_free import ScheduleFree
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.numerics import cast, wide
from gradtx._spec.trees import Tree, dtype_of, is_array, unbox


def schedule_free_eval_params(
    state: Any, params: PyTree, *, tx: Transform | None = None, stage: str | None = None
) -> PyTree:
    """The average that `schedule_free` converges with, in the parameters' dtypes.

    Leaves that it does not train are returned as they are. Under `master_weights`, pass
    `master_params(tx, state, params)` to get the average in float32. BatchNorm's running statistics
    belong to the training parameters: recompute them at the result before you evaluate.

    Args:
        tx: The optimizer. It is needed under `packed` and `shard_state=True`, where the state
            alone does not tell its layout. Under `shard_state=True`, call this inside the map.
        stage: Which of several such stages to read, by its name in the state, as for
            `averaged_params`.

    Examples:
        >>> tx, w = gradtx.schedule_free_sgd(1.0, b1=0.5), jnp.array(0.0)
        >>> state = tx.init(w)
        >>> for _ in range(2):
        ...     w, state = tx.step(jnp.array(1.0), state, w)
        >>> print(w, gradtx.schedule_free_eval_params(state, w))
        -1.75 -1.5
    """
    tree, state = Tree(params), state_in(state)
    values = list(tree.values)
    with blaming("schedule_free_eval_params"):
        if tx is None:
            found = {name: (x["b1"], _mirrored(x, tree)) for name, x in _stages(state, ())}
        else:
            holders = find_holders(ScheduleFree, tx, state, tree)[0]
            found = {x.name: (x.state["b1"], x.read("z")) for x in holders}
        if not found:
            raise Misuse("the state has no schedule_free stage. The order is (state, params).")
        copies = [(name, dict(found[name][1])) for name in chosen_names(list(found), stage)]
        check_unambiguous(copies, tree)
    for name, iterates in copies:
        for at, z in iterates.items():
            dtype = dtype_of(values[at])
            y, beta = cast(values[at], wide(dtype)), cast(unbox(found[name][0]), wide(dtype))
            values[at] = cast(y + (1 - beta) / beta * (y - cast(z, y.dtype)), dtype)
    return tree.like(values)


def _stages(state: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The names and states of `ScheduleFree`, in groups and in foreign chains too."""
    if isinstance(state, Mapping) and {"b1", "weight_sum", "z"} <= set(state):
        yield "/".join(map(str, keys)), state
    elif isinstance(state, Mapping | tuple | list):
        for key in state if isinstance(state, Mapping) else range(len(state)):
            yield from _stages(state[key], (*keys, key))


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
        yield at, on_device(z)
