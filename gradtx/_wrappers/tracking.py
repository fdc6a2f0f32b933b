"""Recording each leaf's norms, to find the one that went wrong.

Where the stage stands decides only which leaves it covers. `Program.run` has the gradient measured
before the first stage that changes it, and the stage puts a `_Record` after the last one.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.norms import with_squares_deferred
from gradtx._chain.order import Place
from gradtx._chain.program import Inner, Node, Program, States
from gradtx._chain.traits import Trait
from gradtx._chain.transform import (
    NOTHING_TO_CONTROL,
    Stage,
    Transform,
    Wrapper,
    refuse,
    reshapes_update,
)
from gradtx._spec import numerics
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.selectors import Mask, evaluate
from gradtx._spec.trees import Tree, rebox, unbox
from gradtx._spec.values import constructor
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import Pending, Slot, SlotPlan, closed
from gradtx._storage.squares import Squares, runs_of, squares_now, totals

KINDS = ("grad_norms", "update_norms", "param_norms")
SKIPPED = "of_skipped_step"

_WHOLE = Slot(nonnegative=True, exact=True, shape=lambda shape: ())
_BY_LAYER = Slot(nonnegative=True, exact=True, shape=lambda shape: shape[:1])


class _Tracker(Stage):
    stacked: Any

    counted = False
    passes_gradient = True
    _traits = Trait.TRACKS_LEAVES
    _only_reports = True

    def by_layer(self, tree: Tree) -> list[bool]:
        if self.stacked is None:
            return [False] * len(tree.values)
        with blaming("track_norms"):
            return evaluate(self.stacked, tree)

    def after_guard(self, state: Any, flow: Flow, ok: jax.Array) -> Pending:
        """Its state with the gradient that a guard has judged, if the guard has refused that."""

        def close() -> States:
            old = closed(state)
            new = self._recorded(old, flow, [flow.gradient or flow.squares or (), ()], ~ok)
            return jax.tree.map(lambda a, b: jnp.where(ok, a, b), old, new)

        return Pending(close)

    def _recorded(
        self, state: States, flow: Flow, found: Sequence[Sequence[Squares]], skipped: jax.Array
    ) -> States:
        """The state with new norms for the first of `KINDS`. Leaves that were not found get 0."""
        new, tree = state | {SKIPPED: skipped}, flow.tree
        for name, sums in zip(
            KINDS, totals(found, self.by_layer(tree), flow.replicas), strict=False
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


class TrackNorms(_Tracker, Wrapper):
    reads_updates = False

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
        while inner.nodes and (last := inner.nodes[-1]).only_arranges:
            if last.has(Trait.FREEZES):
                flow = last.stage.arrange(flow, Program())
            inner = last.inner
        by_layer, stores = self.by_layer(flow.tree), list[Any]()
        for leaf in flow.leaves:
            layout = Layout(leaf.layout.shape, leaf.layout.dtype)
            for at in leaf.members:
                slot = _BY_LAYER if by_layer[at] else _WHOLE
                stores.append((Leaf((at,), layout), slot.store(layout, None)))
        return {SKIPPED: np.False_} | dict.fromkeys(KINDS, SlotPlan(_WHOLE, stores, ()))

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        flow.require_params()
        self._check_leaves(flow)
        record = inner.node._replace(stage=_Record(self.stacked), inner=Program())
        inner.program = _ending_with(inner.program, record)
        leaves = inner(flow)
        return leaves, inner.states[record.name]

    def _check_leaves(self, flow: Flow) -> None:
        by_layer = self.by_layer(flow.tree)
        for leaf, at in [(x, i) for x in flow.leaves for i in x.members if by_layer[i]]:
            layout, start = leaf.layout, f"`stacked` selects {flow.tree.paths[at]!r}, but"
            if not layout.shape:
                raise Misuse(f"{start} it is a scalar, with no axis for its layers.")
            if leaf.rows is not None:
                raise Misuse(f"{start} its gradient is `Rows`. Leave it out of `stacked`.")
            if layout.user_axes:
                raise Misuse(
                    f"{start} `shard_map` has cut it over {layout.user_axes}, perhaps across its "
                    "layers. Leave it out of `stacked`, or run the optimizer under `jit`."
                )


class _Record(_Tracker):
    """Sees the finished updates, while they are still shards and stacks and not yet applied."""

    def run(self, flow: Flow, state: Any) -> tuple[Flow, Any]:
        others = _params_apart(flow)
        flow, params = with_squares_deferred(flow, "wide_param")
        flow, updates = with_squares_deferred(flow, "value")
        apart = {x.members for x in others}
        params = others + tuple(x for x in params if x.members not in apart)
        skipped = jnp.zeros((), bool) if flow.take_step is None else ~flow.take_step
        found = [flow.gradient or (), updates, params]
        return flow, Pending(lambda: self._recorded(state, flow, found, skipped))


def _params_apart(flow: Flow) -> tuple[Squares, ...]:
    """The squares of the parameters that no leaf's function reads whole."""
    assert flow.by_layer is not None
    leaves = []
    for leaf in flow.leaves:
        if leaf.rows is not None or not leaf.active:
            whole = leaf.exact_param if leaf.rows is None else flow.tree.values[leaf.members[0]]
            leaves.append(leaf.with_value(jnp.asarray(whole))._replace(scheduler=None))
    runs = [runs_of(leaf, flow.by_layer, False) for leaf in leaves]
    return squares_now(leaves, runs, flow.unreduced_axes)


def _ending_with(program: Program, node: Node) -> Program:
    """The program with `node` as its last stage, inside the wrappers that it ends in."""
    if not (program.nodes and program.nodes[-1].only_arranges):
        return Program([*program.nodes, node])
    *earlier, last = program.nodes
    return Program([*earlier, last._replace(inner=_ending_with(last.inner, node))])


@constructor
def track_norms(stacked: Mask | None = None) -> Transform:
    """Records the norm of each leaf's gradient, update and parameter, for `leaf_metrics`.

    It may stand anywhere in the chain. The gradient is the one that the first clip or rule gets:
    unscaled, and averaged by any `data_parallel` or `accumulate` before that. A skipped step is
    recorded too, with updates of zero. The parameter is the one before the step.

    Args:
        stacked: The leaves whose first axis counts layers. They get one norm for each.

    Examples:
        >>> tx, w = gradtx.chain(gradtx.track_norms(), gradtx.sgd(0.5)), {"w": jnp.ones(4)}
        >>> _, state = tx.step(w, tx.init(w), w)
        >>> {name: x.item() for name, x in gradtx.leaf_metrics(state)["w"].items()}
        {'grad_norm': 2.0, 'update_norm': 1.0, 'param_norm': 2.0}
    """
    return TrackNorms(stacked)
