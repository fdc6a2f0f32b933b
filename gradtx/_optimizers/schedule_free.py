"""Schedule-free training: an average of the weights takes the place of a decaying rate."""

from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp

from gradtx._chain.chain import checked, links_of, recipe
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.rmsprop import scale_by_rms
from gradtx._schedules.constructors import warmup_constant_schedule
from gradtx._spec.arguments import Beta, Count, DType, Hyper, NonNegative, Number
from gradtx._spec.numerics import increment, ratio
from gradtx._spec.plain import Scalar
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.constraints import AfterStep
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)

_INTERPOLATION = Number(0, 1, "(]", schedulable=False)


class ScheduleFree(AfterStep):
    """The parameters are `y = b1 * x + (1 - b1) * z`. Of the other two, only `z` is stored."""

    learning_rate: Hyper
    b1: Hyper
    weight_lr_power: Hyper
    state_dtype: str | None

    elementwise = True
    sparse = False
    _carried_by_leaf = ("weight_sum",)

    def slots(self) -> dict[str, Slot]:
        return {"z": Slot(init=lambda param: param, exact=True, dtype=self.state_dtype)}

    def carried(self) -> Scalars:
        return {"b1": self.b1, "max_lr": 0.0, "weight_sum": 0.0}

    def at(self, count: jax.typing.ArrayLike) -> Self:
        # As in Optax, the weights of the average read the schedule one step ahead of the optimizer.
        ahead = super().at(increment(jnp.asarray(count)))
        return super().at(count).replace(learning_rate=ahead.learning_rate)

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        max_lr = jnp.maximum(last["max_lr"], self.learning_rate)
        weight = max_lr**self.weight_lr_power
        total = last["weight_sum"] + weight
        carried = {"b1": self.b1, "max_lr": max_lr, "weight_sum": total}
        return carried | {"share": ratio(weight, total), "first": t == 1}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        # The start is taken anew at step one: `init` sees no master weights, only rounded ones.
        slots["z"] = jnp.where(scalars["first"], leaf.param, slots["z"]) + g
        share = scalars["share"]
        return share * (slots["z"] - leaf.param) + (1 - self.b1) * (1 - share) * g


@constructor
def schedule_free(
    base_optimizer: Any,
    learning_rate: NonNegative,
    b1: Annotated[Scalar, _INTERPOLATION] = 0.9,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: DType | None = None,
) -> Transform:
    """Makes an optimizer without momentum train well at a constant rate.

    The optimizer's steps move `z`, `x` is a running average of `z`, and the parameters, at which
    gradients are taken, are `b1 * x + (1 - b1) * z`. Evaluate and export `x`, which
    `schedule_free_eval_params` returns, and recompute any BatchNorm statistics at it.
    Defazio et al., 2024, "The Road Less Scheduled".

    Args:
        learning_rate: The rate that `base_optimizer` uses.
        weight_lr_power: Each `z` is weighted by the largest rate so far, to this power.
        state_dtype: The dtype in which `z` is stored. A narrow one is rounded stochastically.
    """
    rule = ScheduleFree(learning_rate, b1, weight_lr_power, state_dtype)
    return checked(links_of([base_optimizer, rule], "schedule_free"))


@constructor
def schedule_free_sgd(
    learning_rate: NonNegative = 1.0,
    warmup_steps: Count | None = None,
    b1: Annotated[Scalar, _INTERPOLATION] = 0.9,
    weight_decay: NonNegative | None = None,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: DType | None = None,
    *,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`schedule_free` around `sgd`, with a linear warm-up from zero over `warmup_steps`."""
    rate = _warmed_up(learning_rate, warmup_steps, "schedule_free_sgd")
    base = optimizer(None, rate, weight_decay, mask, decay_mode)
    return recipe(base, ScheduleFree(rate, b1, weight_lr_power, state_dtype))


@constructor
def schedule_free_adamw(
    learning_rate: NonNegative = 0.0025,
    warmup_steps: Count | None = None,
    b1: Annotated[Scalar, _INTERPOLATION] = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: DType | None = None,
    *,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`schedule_free` around `adamw` without momentum, with a linear warm-up over `warmup_steps`.

    Its state is as large as Adam's. Evaluate at `schedule_free_eval_params(state, params)`.
    """
    rate = _warmed_up(learning_rate, warmup_steps, "schedule_free_adamw")
    direction = scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True)
    base = optimizer(direction, rate, weight_decay, mask, decay_mode)
    return recipe(base, ScheduleFree(rate, b1, weight_lr_power, state_dtype))


def _warmed_up(learning_rate: Hyper, steps: int | None, where: str) -> Hyper:
    if steps is None:
        return learning_rate
    if callable(learning_rate):
        raise ValueError(f"{where}: give `warmup_steps` or a schedule as the rate, but not both.")
    return warmup_constant_schedule(0.0, learning_rate, steps)
