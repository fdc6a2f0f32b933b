"""Which stages each parameter passes through, given the chain's masks and groups."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gradtx._chain.program import Node, Program
from gradtx._chain.traits import Trait
from gradtx._spec.errors import blaming
from gradtx._spec.trees import Tree

Address = tuple[Hashable, ...]
"""The keys that lead to a stage's entry in the state."""


class Lane(NamedTuple):
    """Some positions in the tree, and the stages that they all pass through, in order."""

    positions: Sequence[int]
    nodes: tuple[Node, ...] = ()
    addresses: tuple[Address, ...] = ()

    def then(self, node: Node, address: Address) -> "Lane":
        return Lane(self.positions, (*self.nodes, node), (*self.addresses, address))


def lanes_of(program: Program, tree: Tree, positions: Sequence[int]) -> list[Lane]:
    """The lanes into which `positions` fall. A frozen leaf is in none."""
    return _through_program(program, [Lane(positions)] if positions else [], tree, ())


def _through_program(program: Program, lanes: list[Lane], tree: Tree, at: Address) -> list[Lane]:
    for node in program.nodes:
        lanes = list(_through_node(node, lanes, tree, at))
    return lanes


def _through_node(node: Node, lanes: list[Lane], tree: Tree, at: Address) -> Iterator[Lane]:
    address, groups = (*at, node.name), node.groups
    entering = [lane.then(node, address) for lane in lanes]
    if not (groups or node.has(Trait.IS_BYPASSED | Trait.FREEZES)):
        yield from _through_program(node.inner, entering, tree, at)
        return
    with blaming(node.title):
        routes = node.routes(tree) or ()
    for label, group in groups.items():
        yield from _through_program(
            group, _taking(label, routes, entering), tree, (*address, label)
        )
    if not groups:
        yield from _through_program(node.inner, _taking(True, routes, entering), tree, at)
    if node.has(Trait.IS_BYPASSED):
        yield from _taking(False, routes, lanes)


def _taking(route: Hashable, routes: Sequence[Hashable], lanes: list[Lane]) -> list[Lane]:
    """The lanes, each with only those of its positions that take `route`."""
    parts = [x._replace(positions=[i for i in x.positions if routes[i] == route]) for x in lanes]
    return [lane for lane in parts if lane.positions]
