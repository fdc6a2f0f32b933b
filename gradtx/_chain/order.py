"""Refusing to train with stages in an order that cannot be meant.

These checks run in `init` and in each step, and not when a chain is built. Only the parameters tell
which stages meet the same leaf, and a stored chain has to open so that its state can be moved.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradtx._chain.flow import Flow
from gradtx._chain.lanes import Lane
from gradtx._chain.plans import blank_flow
from gradtx._chain.program import Node, Program
from gradtx._chain.traits import Trait
from gradtx._spec.errors import Misuse, blaming, quoted
from gradtx._spec.trees import Tree


class Place(NamedTuple):
    """Where a stage stands on a lane."""

    before: Sequence[Node]
    after: Sequence[Node]
    """The later stages, whether it governs them or not."""
    governed: Sequence[Node]
    """All that it governs, on any lane."""
    flow: Flow
    """The tree's leaves, without values."""


def check_order(program: Program, lanes: Sequence[Lane], tree: Tree) -> None:
    for lane in lanes:
        if lane.addresses in program.lanes_in_order:
            continue
        flow, paths = blank_flow(program, tree), quoted(tree.paths[i] for i in lane.positions)
        for i, node in enumerate(lane.nodes):
            place = Place(lane.nodes[:i], lane.nodes[i + 1 :], list(node.inner.everything()), flow)
            with blaming(f"{node.title}, for {paths}" if len(lanes) > 1 else node.title):
                node.stage.check_order(place)
        program.lanes_in_order.add(lane.addresses)


def check_steps(lanes: Sequence[Lane], flow: Flow) -> None:
    """Refuses to add to a parameter what is still a gradient or a direction of ascent."""
    for lane in lanes:
        if may_step(_own_nodes(lane, lanes, flow)):
            continue
        if moving := [flow.path(x) for x in flow.active if x.members[0] in lane.positions]:
            raise Misuse(
                f"no learning rate reaches {quoted(moving)}, so a step would climb the "
                "gradient. Give every leaf an optimizer, such as `adam(1e-3)`, or end the chain "
                "with `scale_by_learning_rate`. To keep leaves still, `freeze` them."
            )


def may_step(nodes: Sequence[Node]) -> bool:
    """Whether these stages may turn a gradient into the update to add, downhill or uphill."""
    if any(node.stage._negates is not False for node in nodes):
        return True
    # A factor is the rate only if no later rule divides it out again.
    deciding = [x for x in nodes if x.has(Trait.IS_FACTOR) or x.stage._normalizes]
    return bool(deciding) and deciding[-1].has(Trait.IS_FACTOR)


def ends_in_step(program: Program, lane: Lane, tree: Tree) -> bool:
    """Whether the lane's stages are known to make up a whole optimizer."""

    def find() -> bool:
        flow = blank_flow(program, tree)
        for node in reversed(lane.nodes):
            if node.stage._completes_step(flow):
                return True
            if node.stage._normalizes:
                return False
        return False

    if lane.addresses not in program.lanes_with_step:
        program.lanes_with_step[lane.addresses] = find()
    return program.lanes_with_step[lane.addresses]


def _own_nodes(lane: Lane, lanes: Sequence[Lane], flow: Flow) -> Sequence[Node]:
    """Its stages, less the factors and clips that it shares with leaves that have an optimizer."""
    if any(node.stage._negates for node in lane.nodes):
        return lane.nodes
    descending = [x for x in lanes if any(node.stage._negates for node in x.nodes)]
    shared = {address for other in descending for address in other.addresses}
    pairs = zip(lane.nodes, lane.addresses, strict=True)
    return [x for x, address in pairs if address not in shared or x.stage._completes_step(flow)]
