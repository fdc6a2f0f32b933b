"""Skipping a step whose gradient is not finite, or far too large."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import Chain, scoped
from gradtx._chain.flow import Flow
from gradtx._chain.losses import loss_value
from gradtx._chain.program import States
from gradtx._chain.transform import Transform
from gradtx._spec import numerics
from gradtx._spec.arguments import Beta, Count, CountOrZero, Hyper, Limit, Number
from gradtx._spec.plain import ScalarOrSchedule
from gradtx._spec.values import constructor
from gradtx._wrappers.shared.guard import Guard

_WINDOW, _FEWEST = 32, 8  # How many losses are kept, and how many are needed to judge by.
_DEVIATIONS_PER_MEDIAN = 1.4826  # For normal noise, and the median distance from the median.


class SkipNonfinite(Guard):
    budget: Any = None

    def plan(self, flow: Flow) -> States:
        return super().plan(flow) | ({} if self.budget is None else {"stalled": np.False_})

    def judge(self, norm: jax.Array, state: States, flow: Flow) -> tuple[jax.Array, States]:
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
    loss_deviations: Hyper = None

    counted = True

    @property
    def _keywords(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(() if self.loss_deviations is None else ("value",))

    def plan(self, flow: Flow) -> States:
        own = {"spikes_in_a_row": np.int32(0), "level": np.zeros((), flow.scalar_dtype)}
        if self.loss_deviations is not None:
            own |= {"losses": np.zeros(_WINDOW, flow.scalar_dtype), "losses_seen": np.int32(0)}
        return super().plan(flow) | own

    def judge(self, norm: jax.Array, state: States, flow: Flow) -> tuple[jax.Array, States]:
        level, accepted, spikes = state["level"], state["accepted"], state["spikes_in_a_row"]
        allowed = jnp.isfinite(norm) & (self.max_norm is None or norm <= self.max_norm)
        warm = accepted >= self.warmup_steps
        spike = warm & (level > 0) & (self.factor is not None and norm > self.factor * level)
        # A plain mean at first, so that the level does not start from zero.
        seen = accepted.astype(level.dtype)
        decay = jnp.minimum(self.decay, seen / (seen + 1))
        # A spike is accepted only once it has lasted, and is then the new level.
        new = {"level": numerics.mix(level, norm, jnp.where(spike, 0, decay))}
        if self.loss_deviations is not None:
            loss = numerics.cast(loss_value(flow), level.dtype)
            jump, of_loss = self._judge_loss(loss, _resolution(flow.extra["value"]), state)
            allowed &= jnp.isfinite(loss)
            spike, new = spike | jump, new | of_loss
        ok = allowed & (~spike | (spikes >= self.patience))
        return ok, {name: jnp.where(ok, x, state[name]) for name, x in new.items()} | {
            "spikes_in_a_row": jnp.where(ok, 0, jnp.where(allowed, spikes + 1, spikes)),
        }

    def _judge_loss(
        self, loss: jax.Array, resolution: float, state: States
    ) -> tuple[jax.Array, States]:
        """Medians, unlike averages, soon forget an outlier and the steep fall at a run's start."""
        losses, seen = state["losses"], state["losses_seen"]
        level = _median(losses, seen)
        deviation = _DEVIATIONS_PER_MEDIAN * _median(jnp.abs(losses - level), seen)
        deviation = jnp.maximum(deviation, resolution * jnp.abs(level))
        is_known = seen >= jnp.clip(self.warmup_steps, _FEWEST, _WINDOW)
        spike = is_known & (loss - level > self.loss_deviations * deviation)
        return spike, {
            "losses": jnp.concatenate([loss[None], losses[:-1]]),
            "losses_seen": jnp.where(spike, 1, jnp.minimum(seen + 1, _WINDOW)),
        }


def _median(x: jax.Array, count: jax.Array) -> jax.Array:
    """That of the first `count` elements, and zero if there are none."""
    ordered = jnp.sort(jnp.where(jnp.arange(len(x), dtype=count.dtype) < count, x, jnp.inf))
    return jnp.where(count > 0, ordered[count // 2], 0)


def _resolution(value: object) -> float:
    """As a share of the loss. One that has stood still may still change in its last few bits."""
    return max(1e-5, float(jnp.finfo(jnp.result_type(value, 1.0)).eps))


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

    Unlike Optax's, it never applies a NaN. After more than `max_consecutive_errors` skips in a row
    it sets the metric `stalled` instead.
    """
    return Chain(scoped(SkipNonfinite(max_consecutive_errors), inner, "apply_if_finite"))


@constructor
def skip_spikes(
    factor: Annotated[ScalarOrSchedule, Number(1, math.inf)] | None = 5.0,
    max_norm: Limit | None = None,
    *,
    decay: Beta = 0.95,
    warmup_steps: Count = 5,
    patience: Count = 5,
    loss_deviations: Annotated[ScalarOrSchedule, Number(0, math.inf)] | None = None,
) -> Transform:
    """Like `skip_nonfinite`, and also skips a gradient whose norm is far above its recent level.

    Args:
        factor: How many times the recent level a norm may be. `None` leaves only `max_norm`.
        max_norm: A fixed limit, above which every step is skipped.
        decay: Of the moving average of accepted norms that is the recent level.
        warmup_steps: How many steps to accept before the level is trusted.
        patience: After this many spikes in a row, the next one is taken as the new level.
        loss_deviations: Also watch the unscaled loss, passed as `update(..., value=loss)`. A step
            is skipped if that is not finite, or lies more than this many standard deviations above
            the median of the last 32 losses. The deviation is estimated by a median too.
    """
    return SkipSpikes(factor, max_norm, decay, warmup_steps, patience, loss_deviations)
