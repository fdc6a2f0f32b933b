"""Adamax: Adam with the maximum norm in place of the 2-norm."""

import jax
import jax.numpy as jnp

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.fine_slots import ByteSlot
from gradtx._spec.arguments import (
    Beta,
    Fraction,
    Hyper,
    NonNegative,
    Rate,
)
from gradtx._spec.numerics import debias, mix
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)


class Adamax(Rule):
    b1: Hyper
    b2: Hyper
    eps: Hyper

    elementwise = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": ByteSlot(), "nu": Slot(nonnegative=True)}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return {"mu_gain": debias(self.b1, t)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["mu"] = mix(slots["mu"], g, self.b1)
        slots["nu"] = jnp.maximum(self.b2 * slots["nu"], jnp.abs(g) + self.eps)
        return scalars["mu_gain"] * slots["mu"] / slots["nu"]


@constructor
def scale_by_adamax(b1: Beta = 0.9, b2: Fraction = 0.999, eps: NonNegative = 1e-8) -> Transform:
    """The direction of `adamax`, without rate, sign or decay."""
    return Adamax(b1, b2, eps)


@constructor
def adamax(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """Adamax: the step is `-learning_rate * m / v`, where `v = max(b2 * v, |g| + eps)`.

    Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization".
    """
    return optimizer(Adamax(b1, b2, eps), learning_rate, weight_decay, mask, decay_mode)


@constructor
def adamaxw(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-4,
    mask: Mask | None = None,
    *,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`adamax` with decoupled weight decay."""
    return optimizer(Adamax(b1, b2, eps), learning_rate, weight_decay, mask, decay_mode)
