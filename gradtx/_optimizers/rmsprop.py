"""RMSProp, plain and centered."""

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._chain.chain import recipe
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.fine_slots import FineSlot
from gradtx._spec.arguments import Beta, Flag, Fraction, Hyper, NonNegative, Rate, Start
from gradtx._spec.numerics import abs_sq, debias, mix, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import DecayMode, optimizer
from gradtx._transforms.momentum import Trace


class Rmsprop(Rule):
    decay: Hyper
    eps: Hyper
    initial_scale: Hyper
    eps_in_sqrt: bool
    bias_correction: bool
    centered: bool = False

    elementwise = True

    def slots(self) -> dict[str, Slot]:
        if self.centered:  # The variance is a difference of the two.
            return {"mu": FineSlot(), "nu": FineSlot(self.initial_scale, nonnegative=True)}
        return {"nu": Slot(self.initial_scale, nonnegative=True)}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return {"gain": debias(self.decay, t) if self.bias_correction else 1.0}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["nu"] = mix(slots["nu"], abs_sq(g), self.decay)
        spread = scalars["gain"] * slots["nu"]
        if self.centered:
            slots["mu"] = mix(slots["mu"], g, self.decay)
            error = slots._rounding_error("nu")
            least = error * spread if error else 0.0
            spread -= abs_sq(scalars["gain"] * slots["mu"])
            # A variance below the slots' rounding error is noise, and may be zero or negative. It
            # is raised in the value alone, because that error is no part of the derivative.
            spread -= lax.stop_gradient(jnp.minimum(spread - least, 0))
        return g / (sqrt(spread + self.eps) if self.eps_in_sqrt else sqrt(spread) + self.eps)


@constructor
def scale_by_rms(
    decay: Beta = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: Start = 0.0,
    eps_in_sqrt: Flag = True,
    bias_correction: Flag = False,
) -> Transform:
    """The direction of `rmsprop`, without rate, sign, momentum or decay."""
    return Rmsprop(decay, eps, initial_scale, eps_in_sqrt, bias_correction)


@constructor
def scale_by_stddev(
    decay: Beta = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: Start = 0.0,
    eps_in_sqrt: Flag = True,
    bias_correction: Flag = False,
) -> Transform:
    """The direction of centered `rmsprop`, without rate, sign, momentum or decay."""
    return Rmsprop(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=True)


@constructor
def rmsprop(
    learning_rate: Rate,
    decay: Beta = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: Start = 0.0,
    eps_in_sqrt: Flag = True,
    centered: Flag = False,
    momentum: Fraction | None = None,
    nesterov: Flag = False,
    bias_correction: Flag = False,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
    lr_in_momentum: Flag = True,
) -> Transform:
    """RMSProp: the step is `-learning_rate * g / sqrt(v + eps)`, where `v` averages `|g|²`.

    Tieleman and Hinton, 2012, lecture 6.5 of "Neural Networks for Machine Learning".

    Args:
        centered: Subtract the squared average of `g` from `v`.
        lr_in_momentum: `False` applies the rate after the momentum, as PyTorch does.
    """
    rule: Transform = Rmsprop(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered)
    trace = None if momentum is None else Trace(momentum, nesterov)
    before, after = (rule, trace) if lr_in_momentum else (recipe(rule, trace), None)
    return optimizer(before, learning_rate, weight_decay, mask, decay_mode, then=after)
