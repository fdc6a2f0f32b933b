"""Loss scaling, which keeps float16 gradients from underflowing."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.order import Place
from gradtx._chain.program import Inner, State, States
from gradtx._chain.stage import refuse
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import Count, Number
from gradtx._spec.plain import Scalar
from gradtx._spec.trees import Keys
from gradtx._spec.values import constructor
from gradtx._storage.leaf import Leaf
from gradtx._wrappers.shared.guard import Guard

_SCALE = Number(0, 2.0**127, "(]", schedulable=False)

_FLOAT16_MAX, _RECOVERY_INTERVAL = 65504.0, 10


class LossScale(Guard):
    """Unscales by the scale in the state, which is the one that `scale_loss` used."""

    init_scale: Scalar

    _traits = Guard._traits | Trait.UNSCALES

    def plan(self, flow: Flow) -> States:
        return super().plan(flow) | {"loss_scale": jnp.asarray(self.init_scale, jnp.float32)}

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        factor = 1 / state["loss_scale"].astype(flow.scalar_dtype)
        return super().wrap(flow.scaled(factor), state, inner)

    def check_order(self, place: Place) -> None:
        refuse(
            place.before,
            lambda stage: not stage.governs,
            "{} stands before it, and so would see scaled gradients. Put the loss scale first. To "
            "average over devices before it, use `data_parallel`.",
        )


class StaticLossScale(LossScale):
    def settings(self, flow: Flow) -> dict[Keys, Any]:
        return {("loss_scale",): self.init_scale}

    def judge(self, norm: jax.Array, state: States, flow: Flow) -> tuple[jax.Array, States]:
        return jnp.isfinite(norm), {"loss_scale": self.init_scale}


class DynamicLossScale(LossScale):
    growth_factor: Scalar
    backoff_factor: Scalar
    growth_interval: Any
    min_scale: Scalar
    max_scale: Scalar

    def plan(self, flow: Flow) -> States:
        return super().plan(flow) | {"good_steps": np.int32(0)}

    def judge(self, norm: jax.Array, state: States, flow: Flow) -> tuple[jax.Array, States]:
        ok = jnp.isfinite(norm)
        streak = jnp.where(ok, state["good_steps"] + 1, 0)
        # A run of NaNs takes the scale far below one, where small gradients are lost. It comes
        # back quickly, unless the gradient itself is what keeps it there.
        scaled_norm = norm.astype(jnp.float32) * state["loss_scale"]
        has_room = scaled_norm * self.growth_factor < _FLOAT16_MAX
        recovers = (state["loss_scale"] < 1) & has_room & (streak >= _RECOVERY_INTERVAL)
        grow = (streak >= self.growth_interval) | recovers
        change = jnp.where(ok, jnp.where(grow, self.growth_factor, 1.0), self.backoff_factor)
        scale = jnp.clip(state["loss_scale"] * change, self.min_scale, self.max_scale)
        return ok, {"loss_scale": scale, "good_steps": jnp.where(grow, 0, streak)}


@constructor
def dynamic_loss_scale(
    init_scale: Annotated[Scalar, _SCALE] = 2**16,
    growth_factor: Annotated[Scalar, Number(1, math.inf, "[)", schedulable=False)] = 2,
    backoff_factor: Annotated[Scalar, Number(0, 1, "(]", schedulable=False)] = 0.5,
    growth_interval: Count = 2000,
    min_scale: Annotated[Scalar, _SCALE] = 2**-14,
    max_scale: Annotated[Scalar, _SCALE] = 2**32,
) -> Transform:
    """Unscales gradients in float32, skips the steps that overflowed, and adapts the scale.

    Differentiate `scale_loss(loss, state)`. An overflow multiplies the scale by `backoff_factor`,
    and the `growth_interval`-th good step in a row by `growth_factor`. Below one, every tenth does,
    if the gradient would still fit float16. The metrics are `loss_scale` and those of
    `skip_nonfinite`. Micikevicius et al., 2018, "Mixed Precision Training".

    Examples:
        >>> tx, w = gradtx.chain(gradtx.dynamic_loss_scale(), gradtx.sgd(0.25)), jnp.array(1.0)
        >>> state = tx.init(w)
        >>> grads = jax.grad(lambda w: gradtx.scale_loss(w**2, state))(w)
        >>> print(grads, tx.step(grads, state, w)[0])
        131072.0 0.5
    """
    scales = [
        x if isinstance(x, jax.Array) else float(x) for x in (min_scale, init_scale, max_scale)
    ]
    if all(isinstance(x, float) for x in scales) and scales != sorted(scales):
        raise ValueError(
            f"dynamic_loss_scale: `init_scale` must be in [min_scale, max_scale], which is "
            f"[{min_scale:g}, {max_scale:g}], but is {init_scale:g}."
        )
    low, first, high = scales
    return DynamicLossScale(first, growth_factor, backoff_factor, growth_interval, low, high)


@constructor
def static_loss_scale(scale: Annotated[Scalar, _SCALE]) -> Transform:
    """Like `dynamic_loss_scale`, with a scale that never changes."""
    return StaticLossScale(scale)
