"""A chain, made ready to run: its stages are named, and each wrapper holds those it governs."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends.eager import Traces
from gradtx._chain.flow import Flow
from gradtx._chain.norms import with_gradient_measured
from gradtx._chain.traits import ANY_KEYWORD, Trait
from gradtx._spec import numerics
from gradtx._spec.axes import vary
from gradtx._spec.errors import blaming, listing
from gradtx._spec.trees import Tree
from gradtx._storage.leaf import Holds, Leaf, compute
from gradtx._storage.slots import closed

States = dict[str, Any]
"""Each stage's state, or the plan of it, by the stage's name."""


class Link(NamedTuple):
    """A stage's place in a flat chain."""

    stage: Any
    """A `Stage`. That class is defined in terms of programs, so it cannot be named here."""
    name: str | None = None
    """The name that the user chose for its state."""
    span: int | None = None
    """How many of the next links a wrapper governs; `None` for all of them."""
    origin: str = ""
    """The constructor that the user called, for messages."""


class Node(NamedTuple):
    name: str
    origin: str
    stage: Any
    inner: "Program"

    @property
    def title(self) -> str:
        return self.name if self.origin in ("", self.name) else f"{self.origin} ({self.name!r})"

    def has(self, traits: Trait) -> bool:
        """Whether the stage declares any of `traits`."""
        return bool(self.stage._traits & traits)

    @property
    def only_arranges(self) -> bool:
        """Whether it governs every leaf that is trained, and at most rounds or skips its update."""
        keeps_updates = not self.stage.reads_updates or self.has(Trait.ROUNDS_PARAMS)
        return self.stage.governs and keeps_updates and not self.has(Trait.IS_BYPASSED)

    def family(self) -> Iterator["Node"]:
        """This node and all that it governs or holds in groups."""
        yield self
        for program in (*self.stage.groups().values(), self.inner):
            yield from program.everything()


class Program:
    def __init__(self, nodes: Sequence[Node] = (), as_optax: bool = False) -> None:
        self.nodes = tuple(nodes)
        self.as_optax = as_optax
        """Whether it has to do what Optax does with the same stages, however odd that is."""
        self.lanes_in_order = set[Hashable]()
        self.lanes_with_step = dict[Hashable, bool]()
        """What `order.py` has found out, which outside `jit` it would otherwise do at each call."""

    @staticmethod
    def of(links: Sequence[Link]) -> "Program":
        named = list(zip(links, _names(links), strict=True))

        def nest(start: int, stop: int) -> Program:
            nodes = []
            while start < stop:
                link, name = named[start]
                end = start + 1
                if link.stage.governs:
                    end = stop if link.span is None else min(end + link.span, stop)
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

    def has(self, traits: Trait) -> bool:
        return any(node.has(traits) for node in self.everything())

    @property
    def remembers(self) -> bool:
        """Whether any result depends on the state."""
        stages = [node.stage for node in self.everything() if not node.stage.stateless]
        return any(stage.has_schedule or not stage._memoryless for stage in stages)

    @functools.cached_property
    def traces(self) -> Traces:
        return Traces()

    @property
    def state_names(self) -> list[str]:
        return [node.name for node in self.walk() if not node.stage.stateless]

    @property
    def replica_axes(self) -> tuple[Hashable, ...]:
        return tuple(dict.fromkeys(a for node in self.walk() for a in node.stage.averages_over))

    @property
    def keywords(self) -> set[str]:
        return {name for node in self.everything() for name in node.stage._keywords}

    def by_layer(self, tree: Tree) -> list[bool] | None:
        """`Flow.by_layer`, for all the stages that track leaves."""
        wishes = [x.stage.by_layer(tree) for x in self.everything() if x.has(Trait.TRACKS_LEAVES)]
        return list(map(any, zip(*wishes, strict=True))) if wishes else None

    def requires(self, keyword: str, flow: Flow) -> bool:
        """Whether any stage is known to read this keyword when it is given `flow`."""
        if keyword in self.keywords or ANY_KEYWORD not in self.keywords:
            return keyword in self.keywords
        answers = []
        self.plan(flow, lambda node, seen: answers.append(node.stage._requires(keyword, seen)))
        return any(answers)

    def rebuilt(self, stages: Iterator[Any]) -> "Program":
        """The same program with its first stages, in order, replaced."""
        return Program(
            [
                node._replace(stage=next(stages, node.stage), inner=node.inner.rebuilt(stages))
                for node in self.nodes
            ]
        )

    def check(self, before: Sequence[Node] = (), after: Sequence[Node] = ()) -> None:
        """Lets each stage refuse the stages around it."""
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
        plans, beyond = {}, flow.later
        for i, node in enumerate(self.nodes):
            stage, later = node.stage, Program(self.nodes[i + 1 :]).everything()
            flow = flow.replace(later=(*later, *beyond))
            with blaming(node.title):
                if visit:
                    visit(node, flow)
                own = stage.plan_for(flow, node.inner) if stage.governs else stage.plan(flow)
                for label, part in stage.divide(flow).items():
                    own[label] = stage.groups()[label].plan(part, visit)
                governed = _governed(node, stage.arrange(flow, node.inner))
            if not stage.stateless:
                plans[node.name] = {"count": np.int32(0), **own} if stage.counted else own
            plans |= node.inner.plan(governed, visit)
            passes = flow.is_gradient and all(_passes_gradient(x, flow) for x in node.family())
            flow = _flow_after(node, flow).replace(is_gradient=passes)
        return plans

    def run(self, flow: Flow, states: States) -> tuple[Flow, States]:
        """Gives each stage its turn. The results still hold deferred work: see `closed`."""
        may_apply = flow.may_apply
        for node in self.nodes:
            is_unmeasured = flow.by_layer is not None and flow.gradient is None
            if is_unmeasured and not (len(self.nodes) == 1 and node.only_arranges):
                flow = with_gradient_measured(flow, self.has(Trait.READS_NORM))
            stage, inner = node.stage, Inner(node, states)
            state: Any = states.get(node.name)
            flow = flow.replace(title=node.title, may_apply=may_apply and node is self.nodes[-1])
            # Where another library's state has no room for a count, it is `None`.
            count = state["count"] if stage.counted else None
            with blaming(node.title):
                if count is not None:
                    stage = stage.at(count)
                if stage.governs:
                    leaves, new = stage.wrap(flow, state, inner)
                    result = flow.with_leaves(leaves)
                else:
                    result, new = stage.run(flow, state)
            if count is not None:
                new = new | {"count": flow.commit(numerics.next_count(count), count)}
            states = inner.states if stage.stateless else inner.states | {node.name: new}
            flow = _flow_after(node, result)
        if may_apply and flow.roundings:
            # Here the leaves may still be stacks or shards, which then leave in the narrow dtype.
            flow = flow.with_leaves(map(flow.rounded, flow.leaves))
        return flow, states

    def idle(self, states: States) -> States:
        """The states after a call in which this program did not run."""
        nodes = [node for node in self.walk() if not node.stage.stateless]
        return states | {node.name: node.stage.idle(states[node.name]) for node in nodes}


class Inner:
    """The stages that a wrapper governs. Calling it runs them, and records their new states."""

    def __init__(self, node: Node, states: States) -> None:
        self.node, self.program, self.states = node, node.inner, states

    def __call__(self, flow: Flow) -> tuple[Leaf, ...]:
        flow, self.states = self.program.run(_governed(self.node, flow), self.states)
        return flow.leaves

    def when(self, due: Any, flow: Flow) -> list[Leaf]:
        """Runs the stages only if `due`. Otherwise they cost nothing, and no parameter moves."""
        # Work that was deferred outside the branch must not end up inside it.
        flow, program = _governed(self.node, flow.computed()), self.program
        for squares in flow.gradient or ():  # These may belong to another group's leaves.
            squares.sums()
        # Applying inside the branch spares the other calls a pass over the parameters.
        holds = Holds.APPLIED if flow.may_apply else Holds.UPDATE
        unreduced = tuple(axis for axis in flow.unreduced_axes if axis not in program.replica_axes)

        def unchanged(leaf: Leaf) -> jax.Array:
            layout = leaf.layout
            if flow.may_apply:
                return numerics.cast(leaf.param, layout.dtype)
            zeros = jnp.full(layout.lead + layout.part, numerics.no_change(layout.wide))
            return vary(zeros, layout.axes + unreduced)

        def run(states: States) -> tuple[list[Any], States]:
            result, states = program.run(flow, states)
            leaves = [leaf.masked(flow.take_step) for leaf in result.leaves]
            leaves = compute(leaf.applied() if flow.may_apply else leaf for leaf in leaves)
            outputs = [unchanged(x) if x.holds is Holds.ABSENT else x.output for x in leaves]
            return outputs, closed(states)

        def wait(states: States) -> tuple[list[Any], States]:
            return list(map(unchanged, flow.leaves)), program.idle(states)

        states = {name: self.states[name] for name in program.state_names}
        if isinstance(due, jax.core.Tracer):
            outputs, states = lax.cond(due, run, wait, states)
        else:  # An eager `cond` would be compiled at every call.
            outputs, states = (run if due else wait)(states)
        self.states = self.states | states
        return [leaf.with_value(x, holds) for leaf, x in zip(flow.leaves, outputs, strict=True)]


def _governed(node: Node, flow: Flow) -> Flow:
    """The flow as the stages that `node` governs get it."""
    may_apply = flow.may_apply and not node.stage.reads_updates
    return flow.replace(governed_by=flow.governed_by | node.stage._traits, may_apply=may_apply)


def _flow_after(node: Node, flow: Flow) -> Flow:
    averaged = {axis for member in node.family() for axis in member.stage.averages_over}
    return flow.replace(unreduced_axes=tuple(a for a in flow.unreduced_axes if a not in averaged))


def _passes_gradient(node: Node, flow: Flow) -> bool:
    stage = node.stage
    if stage.passes_gradient is not None:
        return bool(stage.passes_gradient)
    optimizer_follows = any(x.stage.descends or x.has(Trait.FOREIGN) for x in flow.later)
    return optimizer_follows and not stage.descends and not stage._has_slots(flow)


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
