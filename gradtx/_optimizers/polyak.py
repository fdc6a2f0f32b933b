"""Gradient descent with Polyak's step size, which is read off the loss."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp

from gradtx._chain.chain import recipe
from gradtx._chain.flow import Flow
from gradtx._chain.losses import loss_value
from gradtx._chain.program import State
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import (
    Hyper,
    Limit,
    NonNegative,
    OneOf,
    Real,
)
from gradtx._spec.numerics import abs_sq
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._transforms.decay import (
    DecayingRule,
    DecayMode,
    split_decay,
)
from gradtx._transforms.scaling import LearningRate

_VARIANTS = OneOf("sps", "sps+")


class Polyak(DecayingRule):
    f_min: Hyper
    max_learning_rate: Hyper
    eps: Hyper
    variant: str
    scaling: Hyper = 1.0
    """The rate that an earlier stage has applied, which weight decay has yet to get."""
    decay_mode: str = "decoupled"
    loss: Any = None

    elementwise = True
    _keywords = frozenset({"value"})

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        return Rule.run(self.replace(loss=loss_value(flow)), flow, state)

    def measure(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> Scalars:
        return {"square": leaf.sum(abs_sq(g))}

    def conclude(self, scalars: Scalars, totals: Scalars) -> Scalars:
        gap, square = self.loss - self.f_min, totals["square"] + self.eps
        gap = jnp.maximum(gap, 0) if self.variant == "sps+" else gap
        flat = square <= float(jnp.finfo(float).eps)
        rate = jnp.minimum(gap / jnp.where(flat, 1, square), self.max_learning_rate)
        return {"rate": jnp.where(flat, 0, rate)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        rate = scalars["rate"]
        # Unlike `maximum`, this keeps the whole derivative by a rate of zero.
        decay_rate = self.scaling * jnp.where(rate < 0, 0, rate)
        return self.decayed(rate * g, decay_rate, self.decay_mode, leaf)


@constructor
def scale_by_polyak(
    f_min: Real = 0.0,
    max_learning_rate: Limit = 1.0,
    eps: NonNegative = 0.0,
    variant: Annotated[str, _VARIANTS] = "sps",
) -> Transform:
    """Multiplies by the step size of `polyak_sgd`, and keeps the sign."""
    return Polyak(None, None, f_min, max_learning_rate, eps, variant)


@constructor
def polyak_sgd(
    max_learning_rate: Limit = 1.0,
    scaling: NonNegative = 1.0,
    f_min: Real = 0.0,
    eps: NonNegative = 0.0,
    variant: Annotated[str, _VARIANTS] = "sps",
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """SGD with the step `-d * min((loss - f_min) / (‖d‖² + eps), max_learning_rate)`.

    `d` is `scaling * g`, and its norm is that of the whole tree. Pass the loss as
    `update(..., value=loss)`. Loizou et al., 2021, "Stochastic Polyak Step-size for SGD: An
    Adaptive Learning Rate for Fast Convergence".

    Args:
        f_min: The lowest value that the loss can reach.
        variant: "sps+" stands still where the loss is below `f_min`; "sps" climbs back.

    Examples:
        >>> tx, w = gradtx.polyak_sgd(), jnp.array(3.0)
        >>> print(tx.step(2 * w, tx.init(w), w, value=w**2)[0])
        1.5
    """
    penalty, own = split_decay(weight_decay, mask, decay_mode)
    rule = Polyak(own, mask, f_min, max_learning_rate, eps, variant, scaling, decay_mode)
    return recipe(penalty, LearningRate(scaling), rule)
