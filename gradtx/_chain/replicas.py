"""Telling the replicas' copies of one parameter from parameters that differ, as experts do.

Inside `shard_map`, a parameter that varies over an axis is each device's own part of a larger one.
The exception is a copy that was only marked as varying. It is known by that mark, or, where a
loop or a call hides the mark, by slots that do not vary.
"""

from collections.abc import Hashable
from typing import Any

import jax

from gradtx._chain.flow import Flow
from gradtx._chain.program import Program, States
from gradtx._chain.traits import Trait
from gradtx._spec.axes import Axes, varying_axes
from gradtx._spec.compat import is_argument_of_shard_map, marked_axes
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.trees import Tree, dtype_of, is_array, longest_prefix

_UNMARK = "If it is replicated and only marked as varying, give the optimizer the unmarked one."


def copied_over(axes: Axes, tree: Tree, state: States, has_params: bool) -> list[Axes]:
    """For each position in the tree, those of `axes` along which the devices hold copies."""
    own = {axis: _own_parameters(axis, tree, state, has_params) for axis in axes}
    return [tuple(axis for axis in axes if i not in own[axis]) for i in range(len(tree.values))]


def _own_parameters(axis: Hashable, tree: Tree, state: States, has_params: bool) -> set[int]:
    """The positions of the parameters that differ along `axis`."""

    def varies(x: object) -> bool:
        return any(axis in varying_axes(y) for y in jax.tree.leaves(x) if dtype_of(y) is not None)

    def refuse(positions: set[int], reason: str) -> None:
        if positions:
            raise Misuse(
                f"data_parallel cannot tell whether {quoted(tree.paths[i] for i in positions)} "
                f"is replicated or differs along {axis!r}, as an expert does. {reason}"
            )

    varying = {i for i, x in enumerate(tree.values) if varies(x)}
    if has_params:
        varying = {i for i in varying if axis not in marked_axes(tree.values[i])}
    if not varying:
        return varying
    slots = _slots(Tree(state), tree)
    copies = {i for i, x in slots if i in varying and axis not in varying_axes(x)}
    own = varying - copies
    if not has_params:
        refuse(own, "Pass `params`, as in `update(grads, state, params)`.")
    without_slots = own.difference(i for i, _ in slots)
    refuse(
        {i for i in without_slots if not is_argument_of_shard_map(tree.values[i])},
        f"{_UNMARK} If it differs, pass it on as a jitted `shard_map` gives it, or use an "
        "optimizer with a slot of its shape, such as `sgd(rate, momentum=0.0)`.",
    )
    scalars = [x for x in jax.tree.leaves(state) if is_array(x) and not x.ndim]
    if scalars and all(axis in varying_axes(x) for x in scalars):
        refuse(
            own,
            "Even the state's counts vary. Pass replicated parameters with `P()` and unmarked, "
            "and the state with the specs from `state_shardings`.",
        )
    return own


def _slots(state: Tree, params: Tree) -> list[tuple[int, jax.Array]]:
    """The arrays in the state that have a parameter's path and shape, after its position."""
    positions: dict[Any, int] = {keys[::-1]: i for i, keys in enumerate(params.keys)}
    found = []
    for keys, x in zip(state.keys, state.values, strict=True):
        if not is_array(x) or not x.ndim:
            continue
        # A compressed slot is a tuple, which starts with its codes.
        is_codes = keys[-1] == 0 and x.dtype.itemsize == 1
        at = positions.get(longest_prefix((keys[:-1] if is_codes else keys)[::-1], positions))
        is_slot = is_codes or dtype_of(x) is not None
        if is_slot and at is not None and x.shape == getattr(params.values[at], "shape", None):
            found.append((at, x))
    return found


def check_own_parameters(program: Program, flow: Flow) -> None:
    """Refuses a parameter that differs between replicas, where a stage would take it for a copy."""
    for axis in program.replica_axes:
        own = [leaf for leaf in flow.leaves if axis in leaf.layout.user_axes]
        if own and (fix := _obstacle(program, axis)):
            raise Misuse(
                f"data_parallel: {quoted(map(flow.path, own))} varies over {axis!r}, so each "
                f"device has its own, as with experts. {fix} {_UNMARK}"
            )


def _obstacle(program: Program, axis: Hashable) -> str | None:
    """What has to change before the chain can take parameters that differ along `axis`."""
    for node in program.walk():
        keeps_leaves = node.stage.governs and not node.has(Trait.REARRANGES)
        if not node.averages_over and not (keeps_leaves and node.stage.stateless):
            return f"Put data_parallel before {node.title} in the chain."
        if axis in node.averages_over:
            return "Leave `shard_state` off." if node.has(Trait.REARRANGES) else None
    return None
