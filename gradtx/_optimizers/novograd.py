"""NovoGrad: one second moment for each whole parameter."""

import jax
import jax.numpy as jnp

from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import (
    DType,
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
    DecayingRule,
    DecayMode,
    optimizer,
)


class Novograd(DecayingRule):
    b1: Hyper
    b2: Hyper
    eps: Hyper
    eps_root: Hyper
    mu_dtype: str | None = None

    elementwise = True
    sparse = False

    def slots(self) -> dict[str, Slot]:
        nu = Slot(nonnegative=True, exact=True, shape=lambda shape: ())
        return {"mu": Slot(dtype=self.mu_dtype), "nu": nu}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return {"b2": jnp.where(t > 1, self.b2, 0.0)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["nu"] = mix(slots["nu"], leaf.sum(abs_sq(g)), scalars["b2"])
        direction = g * (1 / (sqrt(slots["nu"] + self.eps_root) + self.eps))
        if self.decays(leaf.route):
            direction += self.weight_decay * leaf.param
        slots["mu"] = self.b1 * slots["mu"] + direction
        return slots["mu"]


@constructor
def scale_by_novograd(
    b1: Fraction = 0.9,
    b2: Fraction = 0.25,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    mu_dtype: DType | None = None,
) -> Transform:
    """The direction of `novograd`, without rate or sign."""
    return Novograd(weight_decay, None, b1, b2, eps, eps_root, mu_dtype)


@constructor
def novograd(
    learning_rate: Rate,
    b1: Fraction = 0.9,
    b2: Fraction = 0.25,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    *,
    mask: Mask | None = None,
    decay_mode: DecayMode | None = None,
) -> Transform:
    """NovoGrad: `m = b1 * m + g / (sqrt(v + eps_root) + eps)`, and the step is `-rate * m`.

    `v` is the moving average of the leaf's `‖g‖²`, from the first one on. Ginsburg et al., 2019,
    "Stochastic Gradient Methods with Layer-wise Adaptive Moments for Training of Deep Networks".

    Args:
        decay_mode: `None` is the paper's and Optax's placement: `λθ` is added to `m`.
    """
    inside, outside = (weight_decay, None) if decay_mode is None else (None, weight_decay)
    rule = Novograd(inside, mask, b1, b2, eps, eps_root)
    return optimizer(rule, learning_rate, outside, mask, decay_mode or "decoupled")
