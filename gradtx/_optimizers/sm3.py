"""SM3: Adagrad with one accumulator for each index of each axis."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import (
    Beta,
    Fraction,
    Hyper,
    NonNegative,
    Rate,
)
from gradtx._spec.numerics import abs_sq, mix, ratio, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)


class Sm3(Rule):
    b1: Hyper
    b2: Hyper
    eps: Hyper

    def slots(self) -> dict[str, Slot]:
        # The accumulators of all axes lie end to end in one vector.
        return {"mu": Slot(nonnegative=True, shape=lambda s: (sum(s),) if s else ()), "nu": Slot()}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        gain = jnp.where(self.b2 == 1, 1.0, 1 - self.b2)
        if g.ndim < 2:
            slots["mu"] = self.b2 * slots["mu"] + gain * abs_sq(g)
            total = slots["mu"]
        else:
            others = [tuple(i for i in range(g.ndim) if i != axis) for axis in range(g.ndim)]
            bounds = map(jnp.expand_dims, lax.split(slots["mu"], g.shape), others)
            total = self.b2 * functools.reduce(jnp.minimum, bounds) + gain * abs_sq(g)
            slots["mu"] = jnp.concatenate([total.max(axes) for axes in others])
        scale = jnp.where(total > 0, ratio(1.0, sqrt(total + self.eps)), 0)
        slots["nu"] = mix(slots["nu"], scale * g, self.b1)
        return slots["nu"]


@constructor
def scale_by_sm3(b1: Beta = 0.9, b2: Fraction = 1.0, eps: NonNegative = 1e-8) -> Transform:
    """The direction of `sm3`. With `b2` below one, the squares are averaged instead of summed."""
    return Sm3(b1, b2, eps)


@constructor
def sm3(
    learning_rate: Rate,
    momentum: Beta = 0.9,
    eps: NonNegative = 1e-8,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`adagrad` with momentum, which bounds each sum of squares by its row's and its column's.

    Anil et al., 2019, "Memory-Efficient Adaptive Optimization".
    """
    return optimizer(Sm3(momentum, 1.0, eps), learning_rate, weight_decay, mask, decay_mode)
