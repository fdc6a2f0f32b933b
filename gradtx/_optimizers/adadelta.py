"""Adadelta: steps that are sized by the steps before them."""

import jax

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.fine_slots import FineSlot
from gradtx._spec.arguments import (
    Fraction,
    Hyper,
    NonNegative,
    Rate,
)
from gradtx._spec.numerics import abs_sq, mix, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)


class Adadelta(Rule):
    rho: Hyper
    eps: Hyper

    elementwise = True

    def slots(self) -> dict[str, Slot]:
        # Each step multiplies `e_x` by a factor that `e_g` decides, so their errors never fade.
        return {"e_g": FineSlot(nonnegative=True), "e_x": FineSlot(nonnegative=True)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["e_g"] = mix(slots["e_g"], abs_sq(g), self.rho)
        step = sqrt(slots["e_x"] + self.eps) / sqrt(slots["e_g"] + self.eps) * g
        slots["e_x"] = mix(slots["e_x"], abs_sq(step), self.rho)
        return step


@constructor
def scale_by_adadelta(rho: Fraction = 0.9, eps: NonNegative = 1e-6) -> Transform:
    """The direction of `adadelta`, without rate, sign or decay."""
    return Adadelta(rho, eps)


@constructor
def adadelta(
    learning_rate: Rate | None = None,
    rho: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask | None = None,
    *,
    decay_mode: DecayMode | None = None,
) -> Transform:
    """Adadelta: the direction is `d = g * sqrt(x + eps) / sqrt(v + eps)`.

    `v` is the moving average of `|g|²`, and `x` that of `|d|²` up to the step before. Zeiler, 2012,
    "ADADELTA: An Adaptive Learning Rate Method".

    Args:
        learning_rate: The paper has 1.0. As in Optax, `None` leaves out the rate and the sign too,
            for a later stage to supply.
        decay_mode: `None` is Optax's placement, which here is "l2".
    """
    mode = decay_mode or "l2"
    if learning_rate is None and mode != "l2":
        raise ValueError(f"adadelta: `decay_mode={mode!r}` needs a `learning_rate`.")
    return optimizer(Adadelta(rho, eps), learning_rate, weight_decay, weight_decay_mask, mode)
