"""Adan: Adam with momentum on the change of the gradient too."""

import jax
import jax.numpy as jnp

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.fine_slots import ByteSlot
from gradtx._spec.arguments import Beta, Hyper, NonNegative, Rate
from gradtx._spec.numerics import abs_sq, debias, mix, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import DecayMode, optimizer


class Adan(Rule):
    b1: Hyper
    b2: Hyper
    b3: Hyper
    eps: Hyper
    eps_root: Hyper
    diff_weight: Hyper

    elementwise = True

    def slots(self) -> dict[str, Slot]:
        return {"m": ByteSlot(), "v": Slot(), "n": Slot(nonnegative=True), "g": Slot()}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        weight = 1 - self.b2 if self.diff_weight is None else self.diff_weight
        gains = {"m": debias(self.b1, t), "v": weight * debias(self.b2, t), "n": debias(self.b3, t)}
        return gains | {"weight": weight, "first": t == 1}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        change = jnp.where(scalars["first"], 0, g - slots["g"])
        slots["m"] = mix(slots["m"], g, self.b1)
        slots["v"] = mix(slots["v"], change, self.b2)
        slots["n"] = mix(slots["n"], abs_sq(g + scalars["weight"] * change), self.b3)
        slots["g"] = g
        m, v, n = (scalars[name] * slots[name] for name in "mvn")
        return (m + v) / (sqrt(n + self.eps_root) + self.eps)


@constructor
def scale_by_adan(
    b1: Beta = 0.98,
    b2: Beta = 0.92,
    b3: Beta = 0.99,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    *,
    diff_weight: NonNegative | None = None,
) -> Transform:
    """The direction of `adan`, without rate, sign or decay."""
    return Adan(b1, b2, b3, eps, eps_root, diff_weight)


@constructor
def adan(
    learning_rate: Rate,
    b1: Beta = 0.98,
    b2: Beta = 0.92,
    b3: Beta = 0.99,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
    *,
    decay_mode: DecayMode = "decoupled",
    diff_weight: NonNegative | None = None,
) -> Transform:
    """Adan: the step is `-learning_rate * (m + ω * v) / (sqrt(n + eps_root) + eps)`.

    With `e` the change of the gradient since the last step, `m`, `v` and `n` are the corrected
    averages of `g`, `e` and `|g + ω * e|²`. Xie et al., 2022, "Adan: Adaptive Nesterov Momentum
    Algorithm for Faster Optimizing Deep Models".

    Args:
        diff_weight: The ω above. `None` is Optax's `1 - b2`; the authors use `b2`.
    """
    rule = Adan(b1, b2, b3, eps, eps_root, diff_weight)
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)
