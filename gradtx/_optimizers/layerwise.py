"""LARS, LAMB and Fromage: steps whose size follows the norm of each parameter."""

import jax
import jax.numpy as jnp

from gradtx._chain.chain import recipe
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.adam import Adam
from gradtx._spec.arguments import (
    Beta,
    Flag,
    Fraction,
    Hyper,
    NonNegative,
    Rate,
)
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._transforms.blockwise import TrustRatio
from gradtx._transforms.decay import (
    AddDecay,
    DecayMode,
    optimizer,
)
from gradtx._transforms.momentum import Trace


class Fromage(Rule):
    """Divides the new parameter by `sqrt(1 + rate²)`, the growth that an orthogonal step causes."""

    learning_rate: Hyper

    elementwise = True
    sparse = False
    _broadcasts = ("learning_rate", "change")

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return {"change": jnp.expm1(-jnp.log1p(self.learning_rate**2) / 2)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return g + scalars["change"] * (leaf.param + g)


@constructor
def lars(
    learning_rate: Rate,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask | None = True,
    trust_coefficient: NonNegative = 0.001,
    eps: NonNegative = 0.0,
    trust_ratio_mask: Mask | None = True,
    momentum: Fraction = 0.9,
    nesterov: Flag = False,
    *,
    decay_mode: DecayMode | None = None,
) -> Transform:
    """LARS: momentum on the steps `-learning_rate * trust_coefficient * g * ‖θ‖ / (‖g‖ + eps)`.

    You et al., 2017, "Large Batch Training of Convolutional Networks".

    Args:
        trust_ratio_mask: The leaves to rescale. The others take plain steps with momentum.
        decay_mode: `None` is Optax's placement, which here is "l2".
    """
    trust, mode = TrustRatio(0.0, trust_coefficient, eps, trust_ratio_mask), decay_mode or "l2"
    trace = Trace(momentum, nesterov)
    return optimizer(trust, learning_rate, weight_decay, weight_decay_mask, mode, then=trace)


@constructor
def lamb(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
    *,
    decay_mode: DecayMode | None = None,
) -> Transform:
    """LAMB: with Adam's direction `d`, the step is `-learning_rate * d * ‖θ‖ / ‖d‖` in each leaf.

    You et al., 2020, "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes".

    Args:
        decay_mode: `None` is the paper's and Optax's placement: `λθ` is part of `d`.
    """
    adam = Adam(b1, b2, eps, eps_root)
    if decay_mode is None:
        direction = recipe(adam, AddDecay(weight_decay, mask), TrustRatio())
        return optimizer(direction, learning_rate, None, None, "decoupled")
    return optimizer(recipe(adam, TrustRatio()), learning_rate, weight_decay, mask, decay_mode)


@constructor
def fromage(
    learning_rate: Rate,
    min_norm: NonNegative = 1e-6,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """Fromage: with the rate η, each leaf becomes `(θ - η * g * ‖θ‖ / ‖g‖) / sqrt(1 + η²)`.

    Bernstein et al., 2020, "On the distance between two neural networks and the stability of
    learning".

    Args:
        min_norm: A floor on both norms.
    """
    trust, shrink = TrustRatio(min_norm), Fromage(learning_rate)
    return optimizer(trust, learning_rate, weight_decay, mask, decay_mode, then=shrink)
