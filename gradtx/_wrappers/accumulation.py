"""Gradient accumulation."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import Chain, scoped
from gradtx._chain.flow import Flow
from gradtx._chain.foreign import dense_trees
from gradtx._chain.order import Place, may_step
from gradtx._chain.program import Inner, Program, State, States
from gradtx._chain.stage import NOTHING_TO_CONTROL, Wrapper
from gradtx._chain.traits import ANY_KEYWORD, Trait
from gradtx._chain.transform import Transform
from gradtx._spec import numerics
from gradtx._spec.arguments import DType, DTypeName, Flag, Function, Hyper, Number
from gradtx._spec.axes import mean_across, sum_across
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.plain import Scalar, Schedule
from gradtx._spec.values import constructor
from gradtx._storage.formats import Blocks
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import Slot, SlotTree, Store
from gradtx._wrappers.shared.branching import run_if
from gradtx._wrappers.shared.summing import added
from gradtx._wrappers.shared.weighting import WEIGHT, batch_loss, batch_weight, marked, weighed

_WINDOW = Number(1, math.inf, "[)", whole=True)
SumFormat = Annotated[Any, DTypeName(("float32", "bfloat16", "int8"))]


class Accumulate(Wrapper):
    k: Hyper
    mean: bool = True
    should_skip: Callable[..., Any] | None = None
    dtype: str | None = None

    unscheduled = ("should_skip",)
    _keywords = frozenset({WEIGHT})
    reads_updates = False

    @property
    def holds_gradients(self) -> bool:
        return not (isinstance(self.k, int) and self.k == 1)

    @property
    def _traits(self) -> Trait:  # type: ignore[override]
        return Trait.COMBINES_CALLS if self.holds_gradients else Trait.NONE

    @property
    def _slot(self) -> Slot:
        return Slot(exact=True, dtype=None if self.dtype == "int8" else self.dtype)

    def _store(self, leaf: Leaf) -> Store:
        store = self._slot.store(leaf.layout, None)
        assert store
        if self.dtype != "int8" or store.dtype.kind == "c":
            return store
        format = Blocks.for_slot(leaf.layout.of_one_layer.shape, nonnegative=False)
        if isinstance(format, Blocks):
            format = format.replace(keeps_small=True)
        return dataclasses.replace(store, format=format)

    def check_order(self, place: Place) -> None:
        inner = place.governed
        if not (may_step(inner) or any(node.stage._has_slots(place.flow) for node in inner)):
            raise Misuse(NOTHING_TO_CONTROL)

    def plan(self, flow: Flow) -> States:
        counts = {"windows": np.int32(0), "mini_step": np.int32(0)}
        if not self.holds_gradients:
            return counts
        stores = [(leaf, self._store(leaf)) for leaf in flow.leaves]
        return counts | {
            "weight": np.zeros((), flow.scalar_dtype),
            "sum": flow.slot_plan(self._slot)._replace(stores=stores),
        }

    def plan_for(self, flow: Flow, inner: Program) -> States:
        return self.plan(flow) | self._further_entries(flow, inner)

    def _further_entries(self, flow: Flow, inner: Program) -> States:
        entries: States = {}
        if self.holds_gradients and inner.keywords & {"value", ANY_KEYWORD}:
            entries["value"] = np.zeros((), flow.scalar_dtype)
        if self.holds_gradients and flow.scope.replicas:
            # On another number of replicas, weights have to be rescaled, but not a count of calls.
            entries["weighted"] = np.False_
        return entries

    @property
    def output_units(self) -> str:
        return "" if self.mean else "window_sum"

    def is_disposable(self, scalars: Mapping[str, np.ndarray]) -> bool:
        return not scalars["mini_step"].any()

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        windows, position = state["windows"], state["mini_step"]
        if self.should_skip:
            flow = flow.computed()
            flow = flow.only_if(~self._skips(flow, windows))
        due = position + 1 >= self.at(windows).k
        counts = {
            "windows": jnp.where(due, numerics.increment(windows), windows),
            "mini_step": jnp.where(due, 0, position + 1),
        }
        new = state | flow.commit(counts, {name: state[name] for name in counts})
        weight = batch_weight(flow, inner)
        if not self.holds_gradients:
            flow = flow.only_if(None if weight is None else jnp.greater(_mean(weight, flow), 0))
            return marked(leaf.masked(flow.take_step) for leaf in inner(flow)), new
        flow.refuse_rows("the sum over a window would be a dense table")
        leaves, changes = self._collect(flow, state, inner, due, weight)
        return marked(leaves), new | changes

    def _collect(
        self, flow: Flow, state: State, inner: Inner, due: jax.Array, weight: jax.Array | None
    ) -> tuple[Sequence[Leaf], State]:
        """Adds this call to the window, and runs the later stages on it if they are `due`."""
        if missing := self._further_entries(flow, inner.program).keys() - state.keys():
            raise Misuse(
                f"its state has no entry {quoted(missing)}. Convert a state from an earlier "
                "release with `upgrade_state`."
            )

        sums = SlotTree("sum", state, flow.tree)
        new: State = {"sum": sums}
        window = added(flow, sums, self._store, state, weight)
        # The total is the replicas' mean, so that the mean of their `sum / total` is the window's.
        total = _so_far(state["weight"], state) + _mean(weight, flow)
        new["weight"] = flow.commit(total, state["weight"])
        if "weighted" in state:
            weighted = (state["weighted"] & (state["mini_step"] > 0)) | (weight is not None)
            new["weighted"] = flow.commit(weighted, state["weighted"])
        if weight is not None:
            window = window.only_if(total > 0).replace(extra={**flow.extra, WEIGHT: total})
        share = numerics.ratio(1.0, total) if self.mean else 1.0
        if "value" in state:
            new["value"] = flow.commit(_loss_sum(flow, weight, state), state["value"])
            if batch_loss(flow) is not None:
                loss = jnp.where(new["value"] == jnp.inf, jnp.nan, share * new["value"])
                window = window.replace(extra={**window.extra, "value": loss})
        if self.mean:
            window = window.scaled(share)
        return run_if(numerics.both(due, flow.take_step), inner, window)[0], new

    def _skips(self, flow: Flow, windows: jax.Array) -> jax.Array:
        assert self.should_skip
        if any(leaf.layout.stack or leaf.layout.shard_axis for leaf in flow.leaves):
            raise Misuse("`should_skip_update_fn` cannot follow `packed` or `shard_state=True`.")
        grads, params = dense_trees(flow)
        skips = jnp.asarray(self.should_skip(grads, windows, params)[0], jnp.int32)
        return sum_across(skips, flow.scope.unreduced_axes) > 0


def _mean(weight: jax.Array | None, flow: Flow) -> Scalar:
    """The replicas' mean weight for this call."""
    return 1.0 if weight is None else mean_across(weight, flow.scope.unreduced_axes)


def _loss_sum(flow: Flow, weight: jax.Array | None, state: States) -> jax.Array:
    """The window's weighted sum of `value=`. NaN means unknown, and infinity not finite."""
    loss = batch_loss(flow)
    if loss is None:
        return jnp.full_like(state["value"], jnp.nan)
    guess = mean_across(loss, flow.scope.unreduced_axes) * state["weight"]
    earlier = jnp.where(jnp.isnan(state["value"]), guess, state["value"])
    total = _so_far(earlier, state) + mean_across(weighed(loss, weight), flow.scope.unreduced_axes)
    return jnp.where(jnp.isfinite(total), total, jnp.inf)


def _so_far(total: jax.Array, state: States) -> jax.Array:
    """A window's first call ignores the last window's total."""
    return jnp.where(state["mini_step"] == 0, 0, total)


class Accumulating(Chain):
    """A chain with the two extra methods of Optax's `MultiSteps` class."""

    def has_updated(self, state: States) -> jax.Array:
        """Whether the last call ended a window."""
        own = state[self._program.nodes[0].name]
        return (own["mini_step"] == 0) & (own["windows"] > 0)

    def gradient_transformation(self) -> Transform:
        return self


@constructor
def accumulate(k: Annotated[int | Schedule, _WINDOW], dtype: SumFormat | None = None) -> Transform:
    """Averages the gradients of `k` calls, and runs the stages after it once, on the last of them.

    Those `k` calls are one window. The later stages' schedules and the metric `step` count windows,
    and so does a schedule for `k`. Pass `weight=` to `update` to weight a micro-batch, by its
    number of tokens for instance. A stage that takes `value=` gets the window's mean loss. The
    calls within a window are much cheaper through `step` than through `update`.

    Args:
        dtype: The accumulator's format: "float32", which is the default, "bfloat16", or "int8",
            which has the blocks of `compress_state`. The narrow ones are rounded without bias.

    Examples:
        >>> tx, w = gradtx.chain(gradtx.accumulate(2), gradtx.sgd(1.0)), jnp.array(0.0)
        >>> w, state = tx.step(jnp.array(1.0), tx.init(w), w, weight=3)
        >>> print(w, tx.step(jnp.array(5.0), state, w, weight=1)[0])
        0.0 -2.0
    """
    return Accumulate(k, dtype=dtype)


@constructor
def MultiSteps(
    opt: Any,
    every_k_schedule: Annotated[int | Schedule, _WINDOW],
    use_grad_mean: Flag = True,
    should_skip_update_fn: Function | None = None,
    accumulator_dtype: DType = jnp.float32,
) -> Accumulating:
    """`accumulate` for `opt` alone, in Optax's spelling.

    Args:
        use_grad_mean: `False` hands `opt` the sum of the gradients.
        should_skip_update_fn: Takes `(grads, windows, params)` and returns a pair, whose first
            element says whether to ignore this micro-batch.
    """
    name = jnp.dtype(accumulator_dtype).name
    dtype = None if name == "float32" else name  # Wide enough for float64 too.
    stage = Accumulate(every_k_schedule, use_grad_mean, should_skip_update_fn, dtype)
    return Accumulating(scoped(stage, opt, "MultiSteps"))
