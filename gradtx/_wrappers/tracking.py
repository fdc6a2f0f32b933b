"""Recording each leaf's norms, to find the one that went wrong.

Where the stage stands decides only which leaves it covers. It adds ordinary stages to the program:
`_Measure` before the first stage that changes the gradient, and `_Record` after the last one.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow, Scope
from gradtx._chain.norms import tree_norm
from gradtx._chain.order import Place
from gradtx._chain.program import Inner, Node, Program, State, States
from gradtx._chain.stage import NOTHING_TO_CONTROL, Stage, Wrapper, refuse, reshapes_update
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec import numerics
from gradtx._spec.axes import sum_across
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.selectors import Mask, evaluate
from gradtx._spec.trees import Tree, rebox, unbox
from gradtx._spec.values import constructor
from gradtx._storage.layers import why_no_stack
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Leaf, compute
from gradtx._storage.slots import Pending, Slot, SlotPlan, Store, materialize
from gradtx._storage.squares import Squares, deferred_squares, runs_of, squares_now, totals

KINDS = ("grad_norms", "update_norms", "param_norms")
SKIPPED = "of_skipped_step"

_WHOLE = Slot(nonnegative=True, exact=True, shape=lambda shape: ())
_BY_LAYER = Slot(nonnegative=True, exact=True, shape=lambda shape: shape[:1])


class TrackNorms(Wrapper):
    stacked: Mask | None

    reads_updates = False

    @staticmethod
    def rewrite(program: Program) -> Program:
        trackers = [
            x.stage.within(x.scope) for x in program.everything() if isinstance(x.stage, TrackNorms)
        ]
        return Program([_added(_Tracking(tuple(trackers)), _with_measure(_with_records(program)))])

    def within(self, scope: Scope) -> "TrackNorms":
        """The tracker that also takes the scope's layers one by one."""
        layers = scope.layers if self.stacked is None else scope.layers_or(self.stacked)
        return TrackNorms(layers)

    def by_layer(self, tree: Tree) -> list[bool]:
        if self.stacked is None:
            return [False] * len(tree.values)
        with blaming("track_norms"):
            return evaluate(self.stacked, tree)

    def check_order(self, place: Place) -> None:
        if all(node.stage.governs for node in (*place.before, *place.after)):
            raise Misuse(NOTHING_TO_CONTROL)
        refuse(
            [node for node in place.after if node not in place.governed],
            reshapes_update,
            "it would record the update at the end of its group, but {} changes it after that. "
            "Put it at the front of the whole chain.",
        )

    def plan_for(self, flow: Flow, inner: Program) -> States:
        self._check_leaves(flow)
        while inner.nodes and (last := inner.nodes[-1]).preserves_updates:
            if last.wrapper and last.has(Trait.FREEZES):
                flow = last.wrapper.arrange(flow, Program())
            inner = last.inner
        by_layer, stores = self.within(flow.scope).by_layer(flow.tree), list[tuple[Leaf, Store]]()
        for leaf in flow.leaves:
            layout = Layout(leaf.layout.shape, leaf.layout.dtype)
            for at in leaf.members:
                if store := (_BY_LAYER if by_layer[at] else _WHOLE).store(layout, None):
                    stores.append((Leaf((at,), layout), store))
        return {SKIPPED: np.False_} | dict.fromkeys(KINDS, SlotPlan(_WHOLE, stores, ()))

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        flow.require_params()
        self._check_leaves(flow)
        leaves = inner(flow)
        return leaves, inner.states[inner.node.name]  # Its `_Record` has the same name.

    def is_disposable(self, scalars: Mapping[str, np.ndarray]) -> bool:
        return True

    def recorded(
        self, state: States, flow: Flow, found: Sequence[Sequence[Squares]], skipped: jax.Array
    ) -> States:
        """The state with new norms for the first of `KINDS`. Leaves that were not found get 0."""
        new, tree = state | {SKIPPED: skipped}, flow.tree
        for name, sums in zip(
            KINDS, totals(found, self.by_layer(tree), flow.scope.replicas), strict=False
        ):
            nodes = tree.split(state[name], f"the state's slot {name!r}")
            for at, node in enumerate(nodes):
                if (old := unbox(node)) is None or isinstance(old, tuple):
                    continue
                norm = numerics.sqrt(sums[at]) if at in sums else jnp.zeros_like(old)
                if norm.shape != old.shape:
                    raise Misuse(
                        f"track_norms: the norm of {tree.paths[at]!r} has shape {norm.shape}, but "
                        f"the state's has {old.shape}. Is it from another `stacked`?"
                    )
                norm = jnp.where(skipped, 0, norm) if name == "update_norms" else norm
                nodes[at] = rebox(node, numerics.cast(norm, old.dtype))
            new[name] = tree.join(nodes)
        return new

    def _check_leaves(self, flow: Flow) -> None:
        by_layer = self.by_layer(flow.shown)
        for leaf, at in [(x, i) for x in flow.leaves for i in x.members if by_layer[i]]:
            if reason := why_no_stack(leaf):
                raise Misuse(f"`stacked` selects {flow.tree.paths[at]!r}, but {reason}")


class _Helper(Wrapper):
    stateless = True
    reads_updates = False


class _Tracking(_Helper):
    """Governs the whole program, so that a guard's norm also gives each leaf's share of it."""

    trackers: tuple[TrackNorms, ...]

    def configure(self, scope: Scope) -> Scope:
        return scope._replace(measure_norm=_with_norm_and_shares)

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        wishes = [tracker.by_layer(flow.tree) for tracker in self.trackers]
        by_layer = list(map(any, zip(*wishes, strict=True)))
        scalers = [node.name for node in inner.program.walk() if node.has(Trait.UNSCALES)]
        loss_scale = inner.states[scalers[0]]["loss_scale"] if scalers else None
        return inner(flow.with_notes(by_layer=by_layer, loss_scale=loss_scale)), state


class _Measure(Stage):
    """Notes the gradient's squares: from the norm's pass, or else from each leaf's own work."""

    in_own_pass: bool
    is_scaled: bool
    """Whether the loss scale is still to come."""

    stateless = True
    counted = False

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        if self.in_own_pass and _shares(flow) is None:
            flow = _with_norm_and_shares(flow)
        if (squares := _shares(flow)) is None:
            flow, squares = _with_squares_deferred(flow, "value")
        if self.is_scaled:
            squares = tuple(x.scaled(1 / flow.notes["loss_scale"]) for x in squares)
        return flow.with_notes(gradient=squares), state


class _Record(Stage):
    """Sees the finished updates, while they are still shards and stacks and not yet applied."""

    tracker: TrackNorms

    counted = False

    def run(self, flow: Flow, state: State) -> tuple[Flow, Any]:
        others = _params_apart(flow)
        flow, params = _with_squares_deferred(flow, "wide_param")
        flow, updates = _with_squares_deferred(flow, "value")
        apart = {x.members for x in others}
        params = others + tuple(x for x in params if x.members not in apart)
        skipped = jnp.zeros((), bool) if flow.take_step is None else ~flow.take_step
        found = [flow.notes["gradient"], updates, params]
        return flow, Pending(lambda: self.tracker.recorded(state, flow, found, skipped))


class _RecordSkipped(_Helper):
    """Stands inside a guard, whose skipped calls never reach the end of a later window."""

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        leaves = inner(flow)
        inner.states = self._recorded(inner.program, inner.states, flow)
        return leaves, state

    def _recorded(self, program: Program, states: States, flow: Flow) -> States:
        states = dict(states)
        for node in program.walk():
            own = states.get(node.name, {})
            if isinstance(node.stage, _Record):
                states[node.name] = _unless_taken(node.stage.tracker, own, flow)
            elif node.groups:
                states[node.name] = {
                    label: self._recorded(x, own[label], flow) for label, x in node.groups.items()
                }
        return states


def _unless_taken(tracker: TrackNorms, state: States | Pending, flow: Flow) -> Pending:
    """The state with the gradient that a guard has judged, if the guard has refused that."""
    gradient, taken = flow.notes.get("gradient") or _shares(flow) or (), flow.take_step
    assert taken is not None

    def close() -> States:
        old = materialize(state)
        new = tracker.recorded(old, flow, [gradient, ()], ~taken)
        return jax.tree.map(lambda a, b: jnp.where(taken, a, b), old, new)

    return Pending(close)


def _added(stage: Stage, inner: Program | None = None, name: str = "track_norms") -> Node:
    return Node(name, stage, None, inner or Program())


def _with_records(program: Program) -> Program:
    nodes = []
    for node in program.nodes:
        node = node.with_programs(_with_records)
        if isinstance(node.stage, TrackNorms):
            record = _added(_Record(node.stage.within(node.scope)), name=node.name)
            node = node.replace(inner=_ending_with(node.inner, record))
        elif node.has(Trait.SKIPS_STEPS) and node.inner.has(Trait.COMBINES_CALLS):
            node = node.replace(inner=Program([_added(_RecordSkipped(), node.inner)]))
        nodes.append(node)
    return Program(nodes)


def _ending_with(program: Program, node: Node) -> Program:
    """The program with `node` as its last stage, inside the wrappers that it ends in."""
    if not (program.nodes and program.nodes[-1].preserves_updates):
        return Program([*program.nodes, node])
    *earlier, last = program.nodes
    return Program([*earlier, last.replace(inner=_ending_with(last.inner, node))])


def _with_measure(program: Program) -> Program:
    """The program with `_Measure` before the first stage that is no wrapper."""
    nodes = list(program.nodes)
    at = next(i for i, x in enumerate(nodes) if not all(y.stage.governs for y in x.family()))
    if at == len(nodes) - 1 and nodes[at].preserves_updates:
        nodes[at] = nodes[at].replace(inner=_with_measure(nodes[at].inner))
    else:
        # A norm needs a pass anyway, and deferred work must not end up in a window's branch.
        rest = Program(nodes[at:])
        in_own_pass = rest.has(Trait.READS_NORM | Trait.COMBINES_CALLS)
        nodes.insert(at, _added(_Measure(in_own_pass, is_scaled=rest.has(Trait.UNSCALES))))
    return Program(nodes)


def _with_norm_and_shares(flow: Flow) -> Flow:
    """The flow with its `norm`, and, until the gradient is noted, each leaf's share of that."""
    if "gradient" in flow.notes:
        return flow.replace(norm=tree_norm(flow))
    shares, parts = _squares_now(flow, compute(flow.active)), collections.defaultdict(list)
    for x in shares:
        parts[x.layout.axes].append(numerics.cast(x.sums(), flow.scalar_dtype).ravel())
    sums = [sum_across(jnp.sum(jnp.concatenate(x)), axes) for axes, x in parts.items()]
    norm = numerics.sqrt(sum(sums, jnp.zeros((), flow.scalar_dtype)))
    return flow.replace(norm=norm).with_notes(shares=(norm, shares))


def _shares(flow: Flow) -> tuple[Squares, ...] | None:
    """The leaves' shares of the norm, if no stage has changed them since."""
    norm, shares = flow.notes.get("shares", (None, None))
    return shares if norm is flow.norm else None


def _squares_now(flow: Flow, leaves: list[Leaf]) -> tuple[Squares, ...]:
    runs = [runs_of(leaf, flow.notes["by_layer"]) for leaf in leaves]
    return squares_now(leaves, runs, flow.scope.unreduced_axes)


def _with_squares_deferred(flow: Flow, of: str) -> tuple[Flow, tuple[Squares, ...]]:
    """Has each active leaf's function also sum the squares of the leaf's attribute `of`."""
    leaves, found = list(flow.leaves), []
    for i, leaf in enumerate(leaves):
        if leaf.active:
            runs = runs_of(leaf, flow.notes["by_layer"])
            leaves[i], squares = deferred_squares(leaf, of, runs, flow.scope.unreduced_axes)
            found.append(squares)
    return flow.replace(leaves=tuple(leaves)), tuple(found)


def _params_apart(flow: Flow) -> tuple[Squares, ...]:
    """The squares of the parameters that no leaf's function reads whole."""
    leaves = []
    for leaf in flow.leaves:
        if leaf.rows is not None or not leaf.active:
            whole = leaf.exact_param if leaf.rows is None else flow.tree.values[leaf.members[0]]
            leaves.append(leaf.with_value(jnp.asarray(whole)))
    return _squares_now(flow, leaves)


@constructor
def track_norms(stacked: Mask | None = None) -> Transform:
    """Records the norm of each leaf's gradient, update and parameter, for `leaf_metrics`.

    It may stand anywhere in the chain. The gradient is the one that the first clip or rule gets:
    unscaled, and averaged by any `data_parallel` or `accumulate` before that. A skipped step is
    recorded too, with updates of zero. The parameter is the one before the step.

    Args:
        stacked: Leaves that get one norm for each layer, as all do that an earlier `per_layer` has
            selected. Unlike that, it changes nothing for the other stages.

    Examples:
        >>> tx, w = gradtx.chain(gradtx.track_norms(), gradtx.sgd(0.5)), {"w": jnp.ones(4)}
        >>> _, state = tx.step(w, tx.init(w), w)
        >>> {name: x.item() for name, x in gradtx.leaf_metrics(state)["w"].items()}
        {'grad_norm': 2.0, 'update_norm': 1.0, 'param_norm': 2.0}
    """
    return TrackNorms(stacked)
