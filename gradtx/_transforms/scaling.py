"""Multiplying by a number, a schedule or the learning rate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import identity
from gradtx._chain.engine import Scalars
from gradtx._chain.rule import Rule
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import Flag, Function, Hyper, Rate, Reals
from gradtx._spec.values import constructor


class Scale(Rule):
    step_size: Hyper

    elementwise = True
    _broadcasts = ("step_size",)
    _memoryless = True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return self.step_size * g

    @property
    def descends(self) -> bool:
        return isinstance(self.step_size, float | np.ndarray) and bool(np.all(self.step_size < 0))


class LearningRate(Rule):
    learning_rate: Hyper
    flip_sign: bool = True

    elementwise = True
    passes_gradient = False
    _broadcasts = ("learning_rate",)
    _memoryless = True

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
