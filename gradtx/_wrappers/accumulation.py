"""Gradient accumulation."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._core import numerics
from gradtx._core.arguments import DType, Flag, Function, Hyper, Number
from gradtx._core.chain import Chain, scoped
from gradtx._core.errors import Misuse, warn
from gradtx._core.flow import Flow, Leaf
from gradtx._core.foreign import dense_trees
from gradtx._core.norms import mean_across, sum_across
from gradtx._core.program import Inner, Program, States
from gradtx._core.rounding import white_noise
from gradtx._core.slots import Slot, SlotPlan, SlotTree
from gradtx._core.transform import Transform, Wrapper
from gradtx._core.trees import unbox
from gradtx._core.values import constructor
from gradtx._wrappers.weighting import batch_loss, batch_weight, marked, weighed

Window = Annotated[Hyper, Number(1, math.inf, "[)", whole=True)]


class Accumulate(Wrapper):
    k: Hyper
    mean: bool = True
    should_skip: Callable[..., Any] | None = None
    dtype: str | None = None

    unscheduled = ("should_skip",)

    @property
    def _keywords(self) -> tuple[str, ...]:
        return ("weight",)

    @property
    def holds_gradients(self) -> bool:
        return not (isinstance(self.k, int) and self.k == 1)

    @property
    def _slot(self) -> Slot:
        return Slot(exact=True, dtype=self.dtype)

    def plan(self, flow: Flow) -> States:
        counts = {"windows": np.int32(0), "mini_step": np.int32(0)}
        if not self.holds_gradients:
            return counts
        return counts | {"weight": np.zeros((), flow.real), "sum": SlotPlan.of(self._slot, flow)}

    def plan_for(self, flow: Flow, inner: Program) -> States:
        if self.holds_gradients and "value" in inner.keywords:
            return self.plan(flow) | {"value": np.zeros((), flow.real)}
        return self.plan(flow)

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        windows, position = state["windows"], state["mini_step"]
        if self.should_skip:
            flow = flow.replace(live=numerics.both(flow.live, ~self._skips(flow, windows)))
        due = position + 1 >= self.at(windows).k
        counts = {
            "windows": jnp.where(due, numerics.increment(windows), windows),
            "mini_step": jnp.where(due, 0, position + 1),
        }
        new = state | flow.keep(counts, {name: state[name] for name in counts})
        weight = batch_weight(flow)
        added = 1.0 if weight is None else mean_across(weight, flow.pending)
        if not self.holds_gradients:
            live = flow.live if weight is None else numerics.both(flow.live, jnp.greater(added, 0))
            return marked(leaf.only(live) for leaf in inner(flow.replace(live=live))), new
        flow.refuse_rows("the sum over a window would be a dense table")

        sums = SlotTree("sum", state, flow)
        pairs = zip(flow.tree.values, sums.nodes, strict=True)
        if any(grad is None and unbox(node) is not None for grad, node in pairs):
            flow.require_params()  # Only they tell the flow of a leaf whose gradient is `None`.
        leaves = [self._add(leaf, sums, weight, state) for leaf in flow.leaves]
        # The total is the replicas' mean, so that the mean of their `sum / total` is the window's.
        total = flow.keep(_so_far(state["weight"], state) + added, state["weight"])
        extra = flow.extra if weight is None else {**flow.extra, "weight": total}
        if "value" in state:
            new["value"] = flow.keep(_loss_sum(flow, weight, state), state["value"])
            if batch_loss(flow) is not None:
                loss = numerics.ratio(new["value"], total) if self.mean else new["value"]
                extra = {**extra, "value": loss}
        elif "value" in inner.program.keywords:
            warn(
                "accumulate: this state from gradtx 0.1.0 cannot hold the window's loss, so later "
                "stages see the last micro-batch's. `upgrade_state` converts it."
            )
        live = None if weight is None else total > 0
        window = flow.holding(leaves).replace(live=live, extra=extra, accumulated=True)
        if self.mean:
            window = window.scaled(numerics.ratio(1.0, total))
        leaves = inner.when(due if flow.live is None else due & flow.live, window)
        return marked(leaves), new | {"sum": sums.close(), "weight": total}

    def _skips(self, flow: Flow, windows: jax.Array) -> jax.Array:
        assert self.should_skip
        if any(leaf.layout.stack or leaf.layout.shard_axis for leaf in flow.leaves):
            raise Misuse("`should_skip_update_fn` cannot follow `packed` or `shard_state=True`.")
        grads, params = dense_trees(flow)
        skips = jnp.asarray(self.should_skip(grads, windows, params)[0], jnp.int32)
        return sum_across(skips, flow.pending) > 0

    def _add(self, leaf: Leaf, sums: SlotTree, weight: Any, state: States) -> Leaf:
        """Adds the leaf's gradient to its sum, and returns the leaf holding that sum."""
        flow, store = sums.flow, self._slot.store(leaf.layout, None)
        assert store
        stored, noise = sums.get(leaf, store), None
        old = store.decode(stored)
        new = _so_far(old, state) + (0 if leaf.rests else weighed(leaf.value, weight))
        if store.codec.lossy:
            call = state["windows"] * 4099 + state["mini_step"]
            noise = white_noise(leaf, flow.salt(leaf, self.name), call)
        total = store.write(
            stored, leaf, store.codec.encode(numerics.select(flow.live, new, old), noise)
        )
        sums.set(leaf, total)
        if not leaf.rests and leaf.present is None:
            return leaf.holding(total)
        # With no gradient in the whole window, the leaf still rests.
        nonzero = jnp.any(total != 0, tuple(range(len(leaf.layout.lead), total.ndim)))
        present = sum_across(nonzero.astype(jnp.int32), leaf.layout.axes + flow.pending) > 0
        present = present if leaf.rests else present | leaf.present
        return leaf.holding(total)._replace(present=present)


def _loss_sum(flow: Flow, weight: jax.Array | None, state: States) -> jax.Array:
    """The window's weighted sum of `value=`. It is NaN while the calls so far have not told it."""
    loss = batch_loss(flow)
    if loss is None:
        return jnp.full_like(state["value"], jnp.nan)
    guess = mean_across(loss, flow.pending) * state["weight"]
    earlier = jnp.where(jnp.isnan(state["value"]), guess, state["value"])
    return _so_far(earlier, state) + mean_across(weighed(loss, weight), flow.pending)


def _so_far(total: jax.Array, state: States) -> jax.Array:
    """A window's first call ignores the last window's sum. Clearing it would cost a pass."""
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
def accumulate(k: Window) -> Transform:
    """Averages the gradients of `k` calls, and runs the stages after it once, on the last of them.

    Their schedules and the metric `step` count these windows, and so does a schedule for `k`. Pass
    `weight=` to `update` to weight a micro-batch, by its number of tokens for instance. A stage
    that takes `value=` gets the window's mean loss. The calls within a window are much cheaper
    through `step` than through `update`.

    Examples:
        >>> tx, w = gradtx.chain(gradtx.accumulate(2), gradtx.sgd(1.0)), jnp.array(0.0)
        >>> w, state = tx.step(jnp.array(1.0), tx.init(w), w, weight=3)
        >>> print(w, tx.step(jnp.array(5.0), state, w, weight=1)[0])
        0.0 -2.0
    """
    return Accumulate(k)


@constructor
def MultiSteps(
    opt: Any,
    every_k_schedule: Window,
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
