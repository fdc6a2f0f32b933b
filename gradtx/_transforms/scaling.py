"""Multiplying by a number, a schedule or the learning rate."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import identity
from gradtx._chain.order import Place
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.stage import FACTOR, refuse
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import Flag, Function, Hyper, Rate, Reals
from gradtx._spec.values import constructor

UNDONE = (
    "it stands before {}, which divides by the gradient's size and so undoes it. To change the "
    "size of the steps, put it after that."
)


class _Factor(Rule):
    elementwise = True
    _traits = Trait.IS_FACTOR
    ignores_state = True
    output_units = FACTOR
    _is_part = True  # Alone, it may as well stand first in another library's chain as last.


class Scale(_Factor):
    step_size: Hyper

    _broadcasts = ("step_size",)

    def check_order(self, place: Place) -> None:
        if callable(self.step_size):  # Before a clip, it may still set what is clipped.
            next_stage = [x for x in place.after if not x.stage.governs][:1]
            refuse(next_stage, lambda stage: stage._normalizes, UNDONE)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return self.step_size * g

    @property
    def descends(self) -> bool:
        return isinstance(self.step_size, float | np.ndarray) and bool(np.all(self.step_size < 0))

    @functools.cached_property
    def _negates(self) -> bool | None:
        values = known_values(self.step_size)
        if values is None or (callable(self.step_size) and not values.any()):
            return None
        return bool(values.any() and (values <= 0).all())


class LearningRate(_Factor):
    learning_rate: Hyper
    flip_sign: bool = True

    passes_gradient = False
    _broadcasts = ("learning_rate",)

    def check_order(self, place: Place) -> None:
        refuse(place.after, lambda stage: stage._normalizes, UNDONE)
        if self.flip_sign:
            refuse(
                place.after,
                lambda stage: isinstance(stage, LearningRate) and stage.flip_sign,
                "it turns the gradient into a step downhill, and {} turns that uphill again. For "
                "a second factor, use `scale` or `scale_by_schedule`. For two optimizers, give "
                "each its own leaves.",
            )

    def carried(self) -> Scalars:
        first = self.at(jnp.int32(0))
        return {"learning_rate": _largest(first.learning_rate) * 1.0}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return {"learning_rate": _largest(self.learning_rate)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return (-self.learning_rate if self.flip_sign else self.learning_rate) * g

    @property
    def descends(self) -> bool:
        return self.flip_sign


def known_values(value: Hyper) -> np.ndarray | None:
    """A hyperparameter's values, or a schedule's at a few steps. `None` if they are traced."""
    values = [value]
    if callable(value):
        with jax.ensure_compile_time_eval():
            values = [value(jnp.int32(step)) for step in (0, 1, 100, 10_000)]
    if any(isinstance(x, jax.core.Tracer) for x in values):
        return None
    return np.concatenate([np.ravel(x) for x in values])


def _largest(rate: Any) -> Any:
    """What is reported of an array of rates, so that the state's shapes do not depend on it."""
    return rate.max() if np.ndim(rate) else rate


@constructor
def scale(step_size: Reals) -> Transform:
    """Multiplies by `step_size`."""
    return Scale(step_size)


@constructor
def scale_by_schedule(step_size_fn: Function) -> Transform:
    """Multiplies by `step_size_fn(count)`, where the count starts at zero."""
    return Scale(step_size_fn)


@constructor
def scale_by_learning_rate(
    learning_rate: Rate | None = None, *, flip_sign: Flag = True
) -> Transform:
    """Multiplies by minus the rate, or by the rate without `flip_sign`, and reports the rate.

    An array broadcasts against each leaf as in NumPy, and its largest element is reported.
    """
    return identity() if learning_rate is None else LearningRate(learning_rate, flip_sign)
