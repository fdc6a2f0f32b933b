"""A chain, made ready to run: its stages are named, and each wrapper holds those it governs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._core import numerics
from gradtx._core.errors import blaming, listing
from gradtx._core.flow import Flow, Leaf
from gradtx._core.layout import vary

if TYPE_CHECKING:
    from gradtx._core.transform import Stage

States = dict[str, Any]
"""Each stage's state, or the plan of it, by the stage's name."""


class Link(NamedTuple):
    """A stage's place in a flat chain."""

    stage: "Stage"
    name: str | None = None
    """The name that the user chose for its state."""
    span: int | None = None
    """How many of the next links a wrapper governs; `None` for all of them."""
    origin: str = ""
    """The constructor that the user called, for messages."""


class Node(NamedTuple):
    name: str
    origin: str
    stage: "Stage"
    inner: "Program"

    @property
    def title(self) -> str:
        return self.name if self.origin in ("", self.name) else f"{self.origin} ({self.name!r})"

    def family(self) -> Iterator["Node"]:
        """This node and all that it governs or holds in groups."""
        yield self
        for program in (*self.stage.groups().values(), self.inner):
            yield from program.everything()


class Program:
    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = tuple(nodes)

    @staticmethod
    def of(links: Sequence[Link]) -> "Program":
        named = list(zip(links, _names(links), strict=True))

        def nest(start: int, stop: int) -> Program:
            nodes = []
            while start < stop:
                link, name = named[start]
                span = stop if link.span is None else link.span
                end = min(start + 1 + span * link.stage.governs, stop)
                nodes.append(Node(name, link.origin, link.stage, nest(start + 1, end)))
                start = end
            return Program(nodes)

        return nest(0, len(named))

    def walk(self) -> Iterator[Node]:
        """The nodes whose states share this program's dict, in order."""
        for node in self.nodes:
            yield node
            yield from node.inner.walk()

    def everything(self) -> Iterator[Node]:
        """All nodes, those inside groups too."""
        for node in self.nodes:
            yield from node.family()

    @property
    def state_names(self) -> list[str]:
        return [node.name for node in self.walk() if not node.stage.stateless]

    @property
    def replica_axes(self) -> tuple[Hashable, ...]:
        return tuple(axis for node in self.walk() for axis in node.stage.averages_over)

    @property
    def keywords(self) -> set[str]:
        return {name for node in self.everything() for name in node.stage._keywords}

    def rebuilt(self, stages: Iterator["Stage"]) -> "Program":
        """The same program with its first stages, in order, replaced."""
        return Program(
            [
                node._replace(stage=next(stages, node.stage), inner=node.inner.rebuilt(stages))
                for node in self.nodes
            ]
        )

    def check(self, before: Sequence[Node] = (), after: Sequence[Node] = ()) -> None:
        """Lets each stage object to the company it is in."""
        for i, node in enumerate(self.nodes):
            earlier = [*before, *Program(self.nodes[:i]).everything()]
            later = [*Program(self.nodes[i + 1 :]).everything(), *after]
            with blaming(node.title):
                governed = list(node.inner.everything())
                node.stage.check(earlier, governed if node.stage.governs else later)
                node.stage.check_beyond(later)
            for program in (*node.stage.groups().values(), node.inner):
                program.check([*earlier, node], later)

    def plan(self, flow: Flow, visit: Callable[[Node, Flow], None] | None = None) -> States:
        """What the state holds, from shapes alone. `visit` is shown each stage and its leaves."""
        plans, beyond = {}, flow.optimizer_follows
        for i, node in enumerate(self.nodes):
            stage, later = node.stage, Program(self.nodes[i + 1 :]).everything()
            flow = flow.replace(optimizer_follows=beyond or any(map(_may_optimize, later)))
            with blaming(node.title):
                if visit:
                    visit(node, flow)
                own = stage.plan_for(flow, node.inner)
                for label, part in stage.divide(flow).items():
                    own[label] = stage.groups()[label].plan(part, visit)
                governed = stage.arrange(flow, node.inner)
            if not stage.stateless:
                plans[node.name] = {"count": np.int32(0), **own} if stage.counted else own
            plans |= node.inner.plan(governed, visit)
            passes = flow.is_gradient and all(_passes_gradient(x, flow) for x in node.family())
            flow = _past(node, flow).replace(is_gradient=passes)
        return plans

    def run(self, flow: Flow, states: States) -> tuple[Flow, States]:
        may_apply = flow.may_apply
        for node in self.nodes:
            stage, state, inner = node.stage, states.get(node.name), Inner(node.inner, states)
            flow = flow.replace(may_apply=may_apply and node is self.nodes[-1])
            with blaming(node.title):
                if stage.counted:
                    stage = stage.at(state["count"])  # type: ignore[index]
                result, new = stage.execute(flow, state, inner)
            if stage.counted:
                count = state["count"]  # type: ignore[index]
                new = new | {"count": flow.keep(numerics.increment(count), count)}
            states = inner.states if stage.stateless else inner.states | {node.name: new}
            flow = _past(node, result)
        return flow, states

    def idle(self, states: States) -> States:
        """The states after a call in which this program did not run."""
        nodes = [node for node in self.walk() if not node.stage.stateless]
        return states | {node.name: node.stage.idle(states[node.name]) for node in nodes}


class Inner:
    """The stages that a wrapper governs. Calling it runs them, and records their new states."""

    def __init__(self, program: Program, states: States) -> None:
        self.program, self.states = program, states

    def __call__(self, flow: Flow) -> tuple[Leaf, ...]:
        flow, self.states = self.program.run(flow, self.states)
        return flow.leaves

    def when(self, due: jax.Array, flow: Flow) -> list[Leaf]:
        """Runs the stages only if `due`. Otherwise they cost nothing, and no parameter moves."""
        # Applying inside the branch spares the other calls a pass over the parameters.
        applies, program = flow.may_apply, self.program
        unaveraged = tuple(axis for axis in flow.pending if axis not in program.replica_axes)

        def unchanged(leaf: Leaf) -> jax.Array:
            layout = leaf.layout
            if applies:
                return numerics.cast(leaf.param, layout.dtype)
            zeros = jnp.full(layout.lead + layout.part, numerics.no_change(layout.wide))
            return vary(zeros, layout.axes + unaveraged)

        def output(leaf: Leaf) -> jax.Array:
            found = (leaf.applied() if applies else leaf).output
            return unchanged(leaf) if found is None else found

        def run(states: States) -> tuple[list[jax.Array], States]:
            result, states = program.run(flow, states)
            return [output(leaf.only(flow.live)) for leaf in result.leaves], states

        def wait(states: States) -> tuple[list[jax.Array], States]:
            return list(map(unchanged, flow.leaves)), program.idle(states)

        states = {name: self.states[name] for name in program.state_names}
        if isinstance(due, jax.core.Tracer):
            outputs, states = lax.cond(due, run, wait, states)
        else:  # An eager `cond` would be compiled at every call.
            outputs, states = (run if due else wait)(states)
        self.states = self.states | states
        pairs = zip(flow.leaves, outputs, strict=True)
        return [leaf.ending_in(x, applies) for leaf, x in pairs]


def _past(node: Node, flow: Flow) -> Flow:
    stages = [member.stage for member in node.family()]
    averaged = {axis for stage in stages for axis in stage.averages_over}
    return flow.replace(pending=tuple(axis for axis in flow.pending if axis not in averaged))


def _may_optimize(node: Node) -> bool:
    return node.stage.descends or "**" in node.stage._keywords


def _passes_gradient(node: Node, flow: Flow) -> bool:
    stage = node.stage
    if stage.passes_gradient is not None:
        return stage.passes_gradient
    return flow.optimizer_follows and not stage.descends and not stage._has_slots(flow)


def _names(links: Sequence[Link]) -> list[str]:
    chosen = [link.name for link in links if link.name is not None]
    taken = set(chosen)
    if len(taken) < len(chosen):
        repeated = sorted(name for name in taken if chosen.count(name) > 1)
        raise ValueError(f"The names in a chain must differ, but {listing(repeated)} is repeated.")
    names = []
    for link in links:
        name, n = link.name or link.stage.name, 1
        while link.name is None and name in taken:
            n += 1
            name = f"{link.stage.name}_{n}"
        taken.add(name)
        names.append(name)
    return names
