"""A chain, made ready to run: its stages are named, and each wrapper holds those it governs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from gradtx._backends.eager import Traces
from gradtx._chain.flow import Flow, Scope
from gradtx._chain.traits import Trait
from gradtx._spec import numerics
from gradtx._spec.axes import Axes
from gradtx._spec.errors import blaming, quoted
from gradtx._spec.selectors import one_layer_each
from gradtx._spec.trees import Tree
from gradtx._storage.leaf import Leaf

if TYPE_CHECKING:  # A stage is a transform, and so runs by a program of its own.
    from gradtx._chain.stage import Stage, Wrapper

State = dict[str, Any]
"""One stage's scalars and slots, by name. Only a foreign stage has any other kind of state."""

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


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A stage's place in a program."""

    name: str
    """Its key in the state."""
    stage: "Stage"
    link: Link | None
    """As the user wrote it. `None` if `Wrapper.rewrite` has added the stage."""
    inner: "Program"
    """The stages that it governs. Their states lie beside its own."""
    groups: Mapping[Any, "Program"] = dataclasses.field(default_factory=dict)
    """The programs that it holds, by label. Their states are nested in its own."""
    scope: Scope = Scope()  # noqa: RUF009

    def replace(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)

    @property
    def origin(self) -> str:
        return self.link.origin if self.link else ""

    @property
    def title(self) -> str:
        return self.name if self.origin in ("", self.name) else f"{self.origin} ({self.name!r})"

    @property
    def wrapper(self) -> "Wrapper | None":
        """The stage, if it is a wrapper."""
        return cast("Wrapper", self.stage) if self.stage.governs else None

    @property
    def averages_over(self) -> Axes:
        return self.wrapper.averages_over if self.wrapper else ()

    def routes(self, tree: Tree) -> Sequence[Hashable] | None:
        return self.stage.routes(one_layer_each(tree, self.scope.layers))

    def has(self, traits: Trait) -> bool:
        """Whether the stage declares any of `traits`."""
        return bool(self.stage._traits & traits)

    @property
    def preserves_updates(self) -> bool:
        """Whether it governs every leaf that is trained, and at most rounds or skips its update."""
        if not self.wrapper or self.groups or self.has(Trait.IS_BYPASSED):
            return False
        return not self.wrapper.reads_updates or self.has(Trait.ROUNDS_PARAMS)

    def family(self) -> Iterator["Node"]:
        """This node and all that it governs or holds in groups."""
        yield self
        for program in (*self.groups.values(), self.inner):
            yield from program.everything()

    def with_programs(self, change: Callable[["Program"], "Program"]) -> "Node":
        """The node with `change` applied to its groups and then to what it governs."""
        groups = {label: change(program) for label, program in self.groups.items()}
        return self.replace(groups=groups, inner=change(self.inner))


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
        return _with_scopes(_nested(links))

    @functools.cached_property
    def rewritten(self) -> "Program":
        """The program that runs, with the stages that its wrappers add."""
        wrappers = [node.wrapper for node in self.everything() if node.wrapper]
        program = self
        for rewrite in dict.fromkeys(x.rewrite for x in wrappers):
            program = rewrite(program)
        return self if program is self else _with_scopes(program)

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
        return any(stage.has_schedule or not stage.ignores_state for stage in stages)

    @functools.cached_property
    def traces(self) -> Traces:
        return Traces()

    @property
    def state_names(self) -> list[str]:
        return [node.name for node in self.walk() if not node.stage.stateless]

    @property
    def replica_axes(self) -> Axes:
        return tuple(dict.fromkeys(axis for node in self.walk() for axis in node.averages_over))

    @property
    def keywords(self) -> set[str]:
        return {name for node in self.everything() for name in node.stage._keywords}

    def plan(
        self,
        flow: Flow,
        visit: Callable[[Node, Flow], None] | None = None,
        beyond: Sequence[Node] = (),
    ) -> States:
        """What the state holds, from shapes alone.

        Args:
            visit: It is shown each stage and its leaves.
            beyond: The nodes that come after this program.
        """
        plans = {}
        for i, node in enumerate(self.nodes):
            later = (*Program(self.nodes[i + 1 :]).everything(), *beyond)
            flow = governed = flow.replace(scope=node.scope)
            with blaming(node.title):
                if visit:
                    visit(node, flow)
                if node.wrapper:
                    own: dict[Any, Any] = node.wrapper.plan_for(flow, node.inner)
                    for label, part in node.wrapper.divide(flow).items():
                        own[label] = node.groups[label].plan(part, visit, later)
                    governed = node.wrapper.arrange(flow, node.inner)
                else:
                    own = node.stage.plan(flow)
            if not node.stage.stateless:
                plans[node.name] = {"count": np.int32(0), **own} if node.stage.counted else own
            plans |= node.inner.plan(governed, visit, later)
            if flow.is_gradient:
                passes = all(_passes_gradient(x.stage, flow, later) for x in node.family())
                flow = flow.replace(is_gradient=passes)
        return plans

    def run(self, flow: Flow, states: States) -> tuple[Flow, States]:
        """Gives each stage its turn. The results still hold deferred work: see `materialize`."""
        may_apply = flow.may_apply
        for node in self.nodes:
            inner = Inner(node, states)
            state: Any = states.get(node.name)
            flow = flow.replace(scope=node.scope, may_apply=may_apply and node is self.nodes[-1])
            # Where another library's state has no room for a count, it is `None`.
            count = state["count"] if node.stage.counted else None
            with blaming(node.title):
                if wrapper := node.wrapper:
                    wrapper = wrapper if count is None else wrapper.at(count)
                    leaves, new = wrapper.wrap(flow, state, inner)
                    result = flow.with_leaves(leaves)
                else:
                    stage = node.stage if count is None else node.stage.at(count)
                    result, new = stage.run(flow, state)
            if count is not None:
                new = new | {"count": flow.commit(numerics.next_count(count), count)}
            states = inner.states if node.stage.stateless else inner.states | {node.name: new}
            flow = result
        if may_apply and flow.roundings:
            # Here the leaves may still be stacks or shards, which then leave in the narrow dtype.
            flow = flow.with_leaves(map(flow.rounded, flow.leaves))
        return flow, states

    def idle(self, states: States) -> States:
        """The states after a call in which this program did not run."""
        new = dict(states)
        for node in self.walk():
            if node.groups:
                new[node.name] = {k: x.idle(states[node.name][k]) for k, x in node.groups.items()}
            elif not node.stage.stateless:
                new[node.name] = node.stage.idle(states[node.name])
        return new


class Inner:
    """The stages that a wrapper governs. Calling it runs them, and records their new states."""

    def __init__(self, node: Node, states: States) -> None:
        self.node, self.program, self.states = node, node.inner, states

    def __call__(self, flow: Flow) -> tuple[Leaf, ...]:
        if self.node.wrapper and self.node.wrapper.reads_updates:
            flow = flow.replace(may_apply=False)
        flow, self.states = self.program.run(flow, self.states)
        return flow.leaves


def _nested(links: Sequence[Link]) -> Program:
    names = _names(links)

    def nest(start: int, stop: int) -> Program:
        nodes = []
        while start < stop:
            link, end, groups = links[start], start + 1, {}
            if link.stage.governs:
                end = stop if link.span is None else min(end + link.span, stop)
                held = cast("Wrapper", link.stage).groups()
                groups = {label: _nested(tx._links()) for label, tx in held.items()}
            nodes.append(Node(names[start], link.stage, link, nest(start + 1, end), groups))
            start = end
        return Program(nodes)

    return nest(0, len(links))


def _with_scopes(program: Program, scope: Scope | None = None) -> Program:
    """The program in which each node has its scope. `scope` is that of the first."""
    if scope is None:
        scope = Scope(replicas=program.replica_axes, unreduced_axes=program.replica_axes)
    nodes = []
    for node in program.nodes:
        node = node.replace(scope=scope._replace(name=node.name, title=node.title))
        if node.wrapper:
            governed = node.wrapper.configure(_averaged(scope, node.averages_over))
            governed = governed._replace(governed_by=scope.governed_by | node.stage._traits)
            node = node.with_programs(functools.partial(_with_scopes, scope=governed))
            scope = _averaged(scope, node.averages_over + node.inner.replica_axes)
        nodes.append(node)
    return Program(nodes)


def _averaged(scope: Scope, axes: Axes) -> Scope:
    return scope._replace(unreduced_axes=tuple(x for x in scope.unreduced_axes if x not in axes))


def _passes_gradient(stage: "Stage", flow: Flow, later: Sequence[Node]) -> bool:
    if stage.passes_gradient is not None:
        return stage.passes_gradient
    optimizer_follows = any(x.stage.descends or x.has(Trait.FOREIGN) for x in later)
    return optimizer_follows and not stage.descends and not stage._has_slots(flow)


def _names(links: Sequence[Link]) -> list[str]:
    chosen = [link.name for link in links if link.name is not None]
    taken = set(chosen)
    if len(taken) < len(chosen):
        repeated = sorted(name for name in taken if chosen.count(name) > 1)
        raise ValueError(f"The names in a chain must differ, but {quoted(repeated)} is repeated.")
    names = []
    for link in links:
        name, n = link.name or link.stage.name, 1
        while link.name is None and name in taken:
            n += 1
            name = f"{link.stage.name}_{n}"
        taken.add(name)
        names.append(name)
    return names
