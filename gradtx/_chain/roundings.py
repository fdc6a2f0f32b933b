"""Deciding how each narrow parameter is rounded after a step."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradtx._chain.flow import Flow
from gradtx._chain.lanes import Lane
from gradtx._chain.order import ends_in_step
from gradtx._chain.program import Program, States
from gradtx._chain.traits import Trait
from gradtx._storage.param_rounding import Rounding, param_key


def roundings(
    program: Program, flow: Flow, lanes: Sequence[Lane], states: States | None, is_applied: bool
) -> dict[int, Rounding | None]:
    """By position, for the leaves that are rounded at all. `None` where a stage does it itself.

    Args:
        states: Where the step counts are. `None` if the caller keeps no state.
        is_applied: Whether the results go to the parameters, as opposed to a caller who may hand
            them on to more stages.
    """
    narrow = {x.members[0]: x.layout.dtype for x in flow.leaves if x.layout.is_narrow}
    found: dict[int, Rounding | None] = {}
    for lane in lanes if narrow else ():
        has_rounder = any(node.has(Trait.ROUNDS_PARAMS) for node in lane.nodes)
        if not (is_applied or has_rounder or ends_in_step(program, lane, flow.tree)):
            continue
        count = None if states is None else _count(lane, states)
        default = Rounding(True, None if count is None else param_key(0, count))
        for dtype in {narrow[at] for at in lane.positions if at in narrow}:
            rounding: Rounding | None = default
            for node, address in zip(lane.nodes, lane.addresses, strict=True):
                if node.wrapper and node.has(Trait.ROUNDS_PARAMS):
                    state = {} if node.stage.stateless else _state_at(address, states)
                    rounding = node.wrapper.rounding(dtype, state, default)
            found |= {at: rounding for at in lane.positions if narrow.get(at) == dtype}
    return found


def _count(lane: Lane, states: States) -> jax.Array | None:
    """The count of the last stage that has one. No guard or window lies between it and the step."""
    for node, address in zip(reversed(lane.nodes), reversed(lane.addresses), strict=True):
        if node.stage.counted and (count := _state_at(address, states)["count"]) is not None:
            return jnp.asarray(count)
    return None


def _state_at(address: Sequence[object], states: States | None) -> States:
    state: States = functools.reduce(operator.getitem, address, states)  # type: ignore[arg-type]
    return state
