"""Yogi: Adam whose second moment changes additively."""

import jax
import jax.numpy as jnp

from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import Slots
from gradtx._optimizers.adam import Adam
from gradtx._spec.arguments import (
    Beta,
    Hyper,
    NonNegative,
    Rate,
    Start,
)
from gradtx._spec.numerics import abs_sq
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)


class Yogi(Adam):
    initial_accumulator_value: Hyper = 0.0

    def slots(self) -> dict[str, Slot]:
        return super().slots() | {"nu": Slot(self.initial_accumulator_value, nonnegative=True)}

    def second_moment(self, g: jax.Array, slots: Slots, scalars: Scalars) -> jax.Array:
        square = abs_sq(g)
        slots["nu"] += (1 - self.b2) * jnp.sign(square - slots["nu"]) * square
        return scalars["nu_gain"] * slots["nu"]


@constructor
def scale_by_yogi(
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-3,
    eps_root: NonNegative = 0.0,
    initial_accumulator_value: Start = 1e-6,
) -> Transform:
    """The direction of `yogi`, without rate, sign or decay."""
    return Yogi(b1, b2, eps, eps_root, initial_accumulator_value=initial_accumulator_value)


@constructor
def yogi(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-3,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`adam` with the second moment `v = v + (1 - b2) * sign(|g|² - v) * |g|²`.

    Zaheer et al., 2018, "Adaptive Methods for Nonconvex Optimization".
    """
    return optimizer(scale_by_yogi(b1, b2, eps), learning_rate, weight_decay, mask, decay_mode)
