"""Gradient accumulation."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._core import numerics
from gradtx._core.arguments import DType, Flag, Function, Hyper, Number
from gradtx._core.chain import Chain, scoped
from gradtx._core.errors import Misuse
from gradtx._core.flow import Flow, Leaf
from gradtx._core.foreign import dense_trees
from gradtx._core.layout import vary
from gradtx._core.norms import mean_across, sum_across
from gradtx._core.program import Inner, States
from gradtx._core.rounding import even_noise
from gradtx._core.slots import Slot, SlotPlan, SlotTree
from gradtx._core.transform import Transform, Wrapper
from gradtx._core.values import constructor
from gradtx._wrappers.weighting import batch_weight, weighed

Window = Annotated[Hyper, Number(1, math.inf, "[)", whole=True)]


class Accumulate(Wrapper):
    k: Hyper
    mean: bool = True
    should_skip: Callable[..., Any] | None = None
    dtype: str | None = None

    unscheduled = ("should_skip",)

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

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        if self.should_skip:
            flow = flow.replace(live=numerics.both(flow.live, ~self._skips(flow, state["windows"])))
        position = state["mini_step"] + 1
        due = position >= self.at(state["windows"]).k
        counts = {
            "windows": jnp.where(due, numerics.increment(state["windows"]), state["windows"]),
            "mini_step": jnp.where(due, 0, position),
        }
        state = state | flow.keep(counts, {name: state[name] for name in counts})
        if not self.holds_gradients:
            return [leaf.only(flow.live) for leaf in inner(flow)], state
        flow.refuse_rows("the sum over a window would be a dense table")

        weight = batch_weight(flow)
        # The total is the replicas' mean, so that the mean of their `sum / total` is the window's.
        total = 1.0 if weight is None else mean_across(weight, flow.pending)
        total = flow.keep(state["weight"] + numerics.cast(total, flow.real), state["weight"])
        sums = SlotTree("sum", state, flow)
        call = state["windows"] * 4099 + state["mini_step"]
        stored = [self._add(x, sums, weight, call) for x in flow.leaves]
        due = due if flow.live is None else due & flow.live
        leaves, stored = self._finish(due, flow, stored, total, weight is not None, inner)
        for leaf, x in zip(flow.leaves, stored, strict=True):
            sums.set(leaf, x)
        return leaves, state | {"sum": sums.close(), "weight": jnp.where(due, 0, total)}

    def _skips(self, flow: Flow, windows: jax.Array) -> jax.Array:
        assert self.should_skip
        if any(leaf.layout.stack or leaf.layout.shard_axis for leaf in flow.leaves):
            raise Misuse("`should_skip_update_fn` cannot follow `packed` or `shard_state=True`.")
        grads, params = dense_trees(flow)
        skips = jnp.asarray(self.should_skip(grads, windows, params)[0], jnp.int32)
        return sum_across(skips, flow.pending) > 0

    def _add(self, leaf: Leaf, sums: SlotTree, weight: Any, call: jax.Array) -> jax.Array:
        flow, store = sums.flow, self._slot.store(leaf.layout, None)
        assert store
        stored = sums.get(leaf, store)
        if leaf.rests:
            return stored
        old = store.decode(stored)
        new = numerics.select(flow.live, old + weighed(leaf.value, weight), old)
        if not store.codec.lossy:
            return numerics.cast(new, stored.dtype)
        return store.codec.encode(new, even_noise(leaf, flow.salt(leaf, self.name), call))

    def _finish(
        self, due: Any, flow: Flow, sums: list[Any], total: Any, weighted: bool, inner: Inner
    ) -> tuple[list[Leaf], list[Any]]:
        """Runs the governed stages on the window's gradient, if it is due."""
        # Applying inside the branch spares the calls in between a pass over the parameters.
        applies, program = flow.may_apply, inner.program
        states = {name: inner.states[name] for name in program.state_names}
        unaveraged = tuple(axis for axis in flow.pending if axis not in program.replica_axes)

        def unchanged(leaf: Leaf) -> jax.Array:
            layout = leaf.layout
            if applies:
                return numerics.cast(leaf.param, layout.dtype)
            zeros = jnp.full(layout.lead + layout.part, numerics.no_change(layout.wide))
            return vary(zeros, layout.axes + unaveraged)

        def run(states: States, sums: list[Any]) -> Any:
            leaves = [_with_sum(leaf, x, flow) for leaf, x in zip(flow.leaves, sums, strict=True)]
            extra = {key: x for key, x in flow.extra.items() if key != "weight"}
            live = total > 0 if weighted else None
            window = flow.holding(leaves).replace(live=live, extra=extra, accumulated=True)
            if self.mean:
                window = window.scaled(numerics.ratio(1.0, total))
            window, states = program.run(window, states)
            outputs = []
            for leaf in (leaf.only(live) for leaf in window.leaves):
                output = leaf.applied().result if applies else None if leaf.rests else leaf.value
                outputs.append(unchanged(leaf) if output is None else output)
            return outputs, states, [jnp.zeros_like(x) for x in sums]

        def wait(states: States, sums: list[Any]) -> Any:
            return [unchanged(leaf) for leaf in flow.leaves], program.idle(states), sums

        outputs, states, sums = lax.cond(due, run, wait, states, sums)
        inner.states = inner.states | states
        pairs = zip(flow.leaves, outputs, strict=True)
        if applies:
            return [leaf.holding(None)._replace(result=x) for leaf, x in pairs], sums
        return [leaf.holding(x)._replace(present=None) for leaf, x in pairs], sums


def _with_sum(leaf: Leaf, total: jax.Array, flow: Flow) -> Leaf:
    """The leaf with the window's sum. With no gradient in the whole window, it still rests."""
    if not leaf.rests and leaf.present is None:
        return leaf.holding(total)
    within = tuple(range(len(leaf.layout.lead), total.ndim))
    nonzero = jnp.any(total != 0, within).astype(jnp.int32)
    present = sum_across(nonzero, leaf.layout.axes + flow.pending) > 0
    return leaf.holding(total)._replace(present=present if leaf.rests else present | leaf.present)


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
    `weight=` to `update` to weight a micro-batch, by its number of tokens for instance. The calls
    within a window are much cheaper through `step` than through `update`.

    Example:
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
