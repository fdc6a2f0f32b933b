"""Skipping a step whose gradient is not finite, or far too large."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import Chain, scoped
from gradtx._chain.flow import Flow
from gradtx._chain.program import States
from gradtx._chain.transform import Transform
from gradtx._spec import numerics
from gradtx._spec.arguments import Beta, Count, CountOrZero, Hyper, Limit, Number
from gradtx._spec.values import constructor
from gradtx._wrappers.shared.guard import Guard


class SkipNonfinite(Guard):
    budget: Any = None

    def plan(self, flow: Flow) -> States:
        return super().plan(flow) | ({} if self.budget is None else {"stalled": np.False_})

    def judge(self, norm: jax.Array, state: States) -> tuple[jax.Array, States]:
        ok = jnp.isfinite(norm)
        if self.budget is None:
            return ok, {}
        return ok, {"stalled": ~ok & (state["consecutive_skips"] >= self.budget)}


class SkipSpikes(Guard):
    factor: Hyper
    max_norm: Hyper
    decay: Hyper
    warmup_steps: Any
    patience: Any

    counted = True

    def plan(self, flow: Flow) -> States:
        own = {"spikes_in_a_row": np.int32(0), "level": np.zeros((), flow.scalar_dtype)}
        return super().plan(flow) | own

    def judge(self, norm: jax.Array, state: States) -> tuple[jax.Array, States]:
        level, accepted, spikes = state["level"], state["accepted"], state["spikes_in_a_row"]
        allowed = jnp.isfinite(norm) & (self.max_norm is None or norm <= self.max_norm)
        known = (accepted >= self.warmup_steps) & (level > 0)
        spike = known & (self.factor is not None and norm > self.factor * level)
        lasting = spike & (spikes >= self.patience)
        ok = allowed & (~spike | lasting)
        # A plain mean at first, so that the level does not start from zero.
        seen = accepted.astype(level.dtype)
        decay = jnp.where(lasting, 0, jnp.minimum(self.decay, seen / (seen + 1)))
        return ok, {
            "level": jnp.where(ok, numerics.mix(level, norm, decay), level),
            "spikes_in_a_row": jnp.where(ok, 0, jnp.where(allowed, spikes + 1, spikes)),
        }


@constructor
def skip_nonfinite() -> Transform:
    """Skips the stages after it when the gradient holds a NaN or an infinity.

    A skipped step leaves the parameters and those stages' state bit for bit as they were. A
    gradient whose squared norm overflows float32 counts as not finite. The metrics are `skipped`,
    `consecutive_skips`, `total_skips` and `grad_norm`.

    Examples:
        >>> tx, params = gradtx.chain(gradtx.skip_nonfinite(), gradtx.adam(0.1)), jnp.ones(2)
        >>> params, state = tx.step(jnp.array([jnp.nan, 1.0]), tx.init(params), params)
        >>> print(params, gradtx.metrics(state)["skipped"])
        [1. 1.] True
    """
    return SkipNonfinite()


@constructor
def apply_if_finite(inner: Any, max_consecutive_errors: CountOrZero) -> Transform:
    """`skip_nonfinite` for `inner` alone.

    It never gives in and applies a NaN. After more than `max_consecutive_errors` skips in a row it
    sets the metric `stalled` instead.
    """
    return Chain(scoped(SkipNonfinite(max_consecutive_errors), inner, "apply_if_finite"))


@constructor
def skip_spikes(
    factor: Annotated[Hyper, Number(1, math.inf)] | None = 5.0,
    max_norm: Limit | None = None,
    *,
    decay: Beta = 0.95,
    warmup_steps: Count = 5,
    patience: Count = 5,
) -> Transform:
    """Like `skip_nonfinite`, and also skips a gradient whose norm is far above its recent level.

    Args:
        factor: How many times the recent level a norm may be. `None` leaves only `max_norm`.
        max_norm: A fixed limit, above which every step is skipped.
        decay: Of the moving average of accepted norms that is the recent level.
        warmup_steps: How many steps to accept before the level is trusted.
        patience: After this many spikes in a row, the next one is taken as the new level.
    """
    return SkipSpikes(factor, max_norm, decay, warmup_steps, patience)
