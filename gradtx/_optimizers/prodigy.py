"""Prodigy: Adam that estimates its own learning rate."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp

from gradtx._chain.chain import recipe
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.fine_slots import ByteSlot
from gradtx._spec.arguments import (
    Beta,
    Flag,
    Hyper,
    Kind,
    NonNegative,
    Number,
    Positive,
    wrong_type,
)
from gradtx._spec.numerics import abs_sq, debias, mix, ratio, sqrt
from gradtx._spec.plain import Scalar
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayingRule,
    DecayMode,
    split_decay,
)


class Prodigy(DecayingRule):
    learning_rate: Hyper
    b1: Hyper
    b2: Hyper
    b3: Hyper
    eps: Hyper
    estim_lr0: Hyper
    estim_lr_coef: Hyper
    safeguard_warmup: bool
    decay_mode: str
    bias_correction: bool

    elementwise = True
    sparse = False

    def slots(self) -> dict[str, Slot]:
        start = Slot(init=lambda param: param, exact=True)
        moments = {"exp_avg": Slot(), "exp_avg_sq": Slot(nonnegative=True)}
        return moments | {"grad_sum": ByteSlot(), "params0": start}

    def carried(self) -> Scalars:
        rate = self.at(jnp.int32(0)).learning_rate * 1.0
        return {"estim_lr": self.estim_lr0, "numerator_weighted": 0.0, "learning_rate": rate}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        d = last["estim_lr"]
        rate = d * self.learning_rate
        if self.bias_correction:
            rate = rate * debias(self.b1, t) / jnp.sqrt(debias(self.b2, t))
        return last | {"learning_rate": self.learning_rate, "d": d, "rate": rate, "first": t == 1}

    def measure(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> Scalars:
        # The start is taken anew at step one: `init` sees no master weights, only rounded ones.
        slots["params0"] = jnp.where(scalars["first"], leaf.param, slots["params0"])
        weight = scalars["d"] / self.estim_lr0 * scalars["d" if self.safeguard_warmup else "rate"]
        slots["grad_sum"] = self.b3 * slots["grad_sum"] + weight * g
        progress = (jnp.conj(g) * (slots["params0"] - leaf.param)).real
        return {"progress": leaf.sum(progress), "extent": leaf.sum(jnp.abs(slots["grad_sum"]))}

    def conclude(self, scalars: Scalars, totals: Scalars) -> Scalars:
        weight = scalars["d"] / self.estim_lr0 * scalars["rate"]
        numerator = self.b3 * scalars["numerator_weighted"] + weight * totals["progress"]
        estimate = jnp.maximum(
            scalars["d"], self.estim_lr_coef * ratio(numerator, totals["extent"])
        )
        return scalars | {"numerator_weighted": numerator, "estim_lr": estimate}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["exp_avg"] = mix(slots["exp_avg"], scalars["d"] * g, self.b1)
        slots["exp_avg_sq"] = mix(slots["exp_avg_sq"], abs_sq(scalars["d"] * g), self.b2)
        direction = slots["exp_avg"] / (sqrt(slots["exp_avg_sq"]) + scalars["estim_lr"] * self.eps)
        return self.decayed(-scalars["rate"] * direction, scalars["rate"], self.decay_mode, leaf)

    @property
    def descends(self) -> bool:
        return True


class BetaPair(Kind):
    def check(self, value: object, where: str) -> tuple[Any, ...]:
        if not isinstance(value, tuple | list) or len(value) != 2 or isinstance(value, Transform):
            raise wrong_type(where, "a pair of numbers in [0, 1)", value)
        return tuple(Number(0, 1, "[)").check(beta, where) for beta in value)


@constructor
def prodigy(
    learning_rate: NonNegative = 1.0,
    betas: Annotated[Any, BetaPair()] = (0.9, 0.999),
    beta3: Beta | None = None,
    eps: NonNegative = 1e-8,
    estim_lr0: Annotated[Scalar, Number(0, schedulable=False)] = 1e-6,
    estim_lr_coef: Positive = 1.0,
    weight_decay: NonNegative = 0.0,
    safeguard_warmup: Flag = False,
    weight_decay_mask: Mask | None = None,
    *,
    decay_mode: DecayMode = "decoupled",
    bias_correction: Flag = True,
) -> Transform:
    """Prodigy: `adamw` at the rate `learning_rate * d`, where `d` estimates the distance to go.

    `d` only grows, and is the metric `estim_lr`. Mishchenko and Defazio, 2024, "Prodigy: An
    Expeditiously Adaptive Parameter-Free Learner".

    Args:
        learning_rate: Leave it at one, or give a schedule that peaks at one.
        beta3: The decay of the sums behind `d`. The default is `sqrt(betas[1])`.
        estim_lr0: The first `d`.
        estim_lr_coef: A factor on each estimate.
        safeguard_warmup: Keep the rate out of the estimate's denominator, for use with a warm-up.
        bias_correction: Correct the moments for their start at zero, as Optax does. The authors'
            `use_bias_correction` is off by default.
    """
    b1, b2 = betas
    if beta3 is None and callable(b2):
        raise ValueError("prodigy: a schedule in `betas[1]` needs an explicit `beta3`.")
    b3 = b2**0.5 if beta3 is None else beta3
    penalty, own = split_decay(weight_decay, weight_decay_mask, decay_mode)
    estimate = estim_lr0, estim_lr_coef, safeguard_warmup
    rule = Prodigy(
        own,
        weight_decay_mask,
        learning_rate,
        b1,
        b2,
        b3,
        eps,
        *estimate,
        decay_mode,
        bias_correction,
    )
    return recipe(penalty, rule)
