"""Adafactor: a second moment that is kept as one row and one column."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from gradtx._chain.chain import recipe
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import (
    Beta,
    DType,
    Flag,
    Function,
    Hyper,
    Limit,
    NonNegative,
    Number,
    Rate,
)
from gradtx._spec.numerics import abs_sq, mix, sqrt
from gradtx._spec.plain import Scalar
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.formats import Shape
from gradtx._storage.slots import Slot
from gradtx._transforms.blockwise import ClipByBlockRms, scale_by_param_block_rms
from gradtx._transforms.decay import (
    DecayMode,
    with_decay,
)
from gradtx._transforms.momentum import Ema
from gradtx._transforms.scaling import Scale, scale_by_learning_rate


def _power_decay(count: jax.Array, exponent: Scalar) -> jax.Array:
    step = jnp.maximum(count, 0).astype(jnp.result_type(exponent, 1.0)) + 1
    return 1 - step**-exponent


class Adafactor(Rule):
    factored: bool
    decay_rate: Hyper
    step_offset: Any
    min_dim_size_to_factor: int
    epsilon: Hyper
    decay_rate_fn: Callable[..., Any]

    unscheduled = ("decay_rate_fn",)

    def slots(self) -> dict[str, Slot]:
        def factor(which: int, shape: Shape) -> Shape | None:
            axes = self._factored_axes(shape)
            return axes and shape[: axes[which]] + shape[axes[which] + 1 :]

        return {
            "v_row": Slot(nonnegative=True, shape=functools.partial(factor, 1)),
            "v_col": Slot(nonnegative=True, shape=functools.partial(factor, 0)),
            "v": Slot(nonnegative=True, shape=lambda s: None if self._factored_axes(s) else s),
        }

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        count = t.astype(jnp.int32) - 1 - self.step_offset
        return {"decay": self.decay_rate_fn(count, self.decay_rate)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        square, axes = abs_sq(g) + self.epsilon, self._factored_axes(g.shape)
        if axes is None:
            slots["v"] = mix(slots["v"], square, scalars["decay"])
            return g / sqrt(slots["v"])
        short, long = axes
        slots["v_row"] = mix(slots["v_row"], square.mean(long), scalars["decay"])
        slots["v_col"] = mix(slots["v_col"], square.mean(short), scalars["decay"])
        row, column = jnp.expand_dims(slots["v_row"], long), jnp.expand_dims(slots["v_col"], short)
        return g * (sqrt(row.mean(short, keepdims=True)) / sqrt(row)) * (1 / sqrt(column))

    def _factored_axes(self, shape: Shape) -> tuple[int, int] | None:
        """The second longest axis and the longest, if both are long enough."""
        if not self.factored or len(shape) < 2:
            return None
        *_, short, long = sorted(range(len(shape)), key=shape.__getitem__)
        return (short, long) if shape[short] >= self.min_dim_size_to_factor else None


_MIN_SIZE = Number(0, math.inf, "[)", whole=True, schedulable=False, traceable=False)
_OFFSET = Number(whole=True, schedulable=False)


@constructor
def scale_by_factored_rms(
    factored: Flag = True,
    decay_rate: NonNegative = 0.8,
    step_offset: Annotated[int, _OFFSET] = 0,
    min_dim_size_to_factor: Annotated[int, _MIN_SIZE] = 128,
    epsilon: NonNegative = 1e-30,
    decay_rate_fn: Function = _power_decay,
) -> Transform:
    """Divides by the root of `adafactor`'s second moment.

    Args:
        decay_rate_fn: The moment's decay, from `count - step_offset` and `decay_rate`.
    """
    return Adafactor(
        factored, decay_rate, step_offset, min_dim_size_to_factor, epsilon, decay_rate_fn
    )


@constructor
def adafactor(
    learning_rate: Rate | None = None,
    min_dim_size_to_factor: Annotated[int, _MIN_SIZE] = 128,
    decay_rate: NonNegative = 0.8,
    decay_offset: Annotated[int, _OFFSET] = 0,
    multiply_by_parameter_scale: Flag = True,
    clipping_threshold: Limit | None = 1.0,
    momentum: Beta | None = None,
    dtype_momentum: DType | None = jnp.float32,
    weight_decay_rate: NonNegative | None = None,
    eps: NonNegative = 1e-30,
    factored: Flag = True,
    weight_decay_mask: Mask | None = None,
    *,
    decay_mode: DecayMode | None = None,
) -> Transform:
    """Adafactor: RMSProp that keeps only the row and column means of a matrix's second moment.

    The moment's decay at step `t` is `1 - max(t - decay_offset, 1)**-decay_rate`. Shazeer and
    Stern, 2018, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost".

    Args:
        min_dim_size_to_factor: A leaf is factored over its two longest axes if both are this long.
        multiply_by_parameter_scale: Make the rate relative to each parameter's root mean square.
        clipping_threshold: The largest root mean square of a leaf's direction.
        momentum: The decay of a moving average of the steps, which costs a full slot.
        decay_mode: `None` is Optax's placement: `θ = (1 - λ)θ - Δ`, whatever the rate.
    """
    steps = recipe(
        scale_by_factored_rms(factored, decay_rate, decay_offset, min_dim_size_to_factor, eps),
        None if clipping_threshold is None else ClipByBlockRms(clipping_threshold),
        scale_by_learning_rate(learning_rate, flip_sign=False),
        scale_by_param_block_rms() if multiply_by_parameter_scale else None,
        None if momentum is None else Ema(momentum, False, dtype_momentum),
        Scale(-1.0),
    )
    rate = 1.0 if decay_mode is None or learning_rate is None else learning_rate
    return with_decay(steps, rate, weight_decay_rate, weight_decay_mask, decay_mode or "decoupled")
