"""AdaGrad."""

import jax

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import Flag, Hyper, NonNegative, Rate, Start
from gradtx._spec.numerics import abs_sq, ratio, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import DecayMode, optimizer


class Adagrad(Rule):
    initial_accumulator_value: Hyper
    eps: Hyper
    eps_in_sqrt: bool

    elementwise = True

    def slots(self) -> dict[str, Slot]:
        return {"sum_of_squares": Slot(self.initial_accumulator_value, nonnegative=True)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["sum_of_squares"] += abs_sq(g)
        total = slots["sum_of_squares"]
        root = sqrt(total + self.eps) if self.eps_in_sqrt else sqrt(total) + self.eps
        return ratio(g, root)


@constructor
def scale_by_rss(
    initial_accumulator_value: Start = 0.1, eps: NonNegative = 1e-7, *, eps_in_sqrt: Flag = True
) -> Transform:
    """The direction of `adagrad`, without rate, sign or decay."""
    return Adagrad(initial_accumulator_value, eps, eps_in_sqrt)


@constructor
def adagrad(
    learning_rate: Rate,
    initial_accumulator_value: Start = 0.1,
    eps: NonNegative = 1e-7,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
    eps_in_sqrt: Flag = True,
) -> Transform:
    """AdaGrad: the step is `-learning_rate * g / sqrt(s + eps)`, where `s` sums all `|g|²` so far.

    Duchi et al., 2011, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization".

    Args:
        eps_in_sqrt: `False` divides by `sqrt(s) + eps`, as PyTorch does.
    """
    rule = Adagrad(initial_accumulator_value, eps, eps_in_sqrt)
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)
