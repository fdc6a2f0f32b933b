"""Running sums and averages of the gradient."""

import jax
import jax.numpy as jnp

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import Beta, DType, Flag, Fraction, Hyper, is_zero
from gradtx._spec.numerics import debias, mix
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot


class Trace(Rule):
    decay: Hyper
    nesterov: bool = False
    accumulator_dtype: str | None = None
    dampening: Hyper = 0.0

    elementwise = True

    def slots(self) -> dict[str, Slot]:
        return {"trace": Slot(dtype=self.accumulator_dtype)}

    @property
    def depends_on_count(self) -> bool:
        return not is_zero(self.dampening)

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return (
            {} if is_zero(self.dampening) else {"gain": jnp.where(t > 1, 1 - self.dampening, 1.0)}
        )

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["trace"] = self.decay * slots["trace"] + (scalars["gain"] * g if scalars else g)
        return g + self.decay * slots["trace"] if self.nesterov else slots["trace"]


class Ema(Rule):
    decay: Hyper
    debias: bool = True
    accumulator_dtype: str | None = None

    elementwise = True
    output_units = ""

    def slots(self) -> dict[str, Slot]:
        return {"ema": Slot(dtype=self.accumulator_dtype)}

    @property
    def depends_on_count(self) -> bool:
        return self.debias

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return {"gain": debias(self.decay, t) if self.debias else 1.0}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["ema"] = mix(slots["ema"], g, self.decay)
        return scalars["gain"] * slots["ema"]


@constructor
def trace(
    decay: Fraction,
    nesterov: Flag = False,
    accumulator_dtype: DType | None = None,
    *,
    dampening: Fraction = 0.0,
) -> Transform:
    """Momentum: `b = decay * b + (1 - dampening) * g`, with no dampening on the first step.

    Returns `b`, or with `nesterov`, `g + decay * b`.
    """
    return Trace(decay, nesterov, accumulator_dtype, dampening)


@constructor
def ema(decay: Beta, debias: Flag = True, accumulator_dtype: DType | None = None) -> Transform:
    """An exponential moving average of the updates. For one of the weights: `average_params`."""
    return Ema(decay, debias, accumulator_dtype)
