"""Transforms that treat each unit of a layer on its own."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp

from gradtx._chain.flow import Flow
from gradtx._chain.program import States
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import (
    Hyper,
    Kind,
    Limit,
    NonNegative,
    Number,
)
from gradtx._spec.errors import Misuse
from gradtx._spec.numerics import abs_sq, sqrt
from gradtx._spec.values import constructor
from gradtx._storage.formats import Shape


class AxesKind(Kind):
    def check(self, value: object, where: str) -> int | tuple[int, ...]:
        axis = Number(whole=True, schedulable=False, traceable=False)
        if isinstance(value, tuple | list):
            return tuple(axis.check(x, where) for x in value)
        return int(axis.check(value, where))


Axes = Annotated[Any, AxesKind()]


def resolve_axes(axes: tuple[int, ...], ndim: int, path: str) -> tuple[int, ...]:
    """The axes counted from the front, once it is clear that the leaf has each of them."""
    resolved = tuple(axis % ndim for axis in axes if -ndim <= axis < ndim)
    if len(set(resolved)) < len(axes):
        raise Misuse(f"{axes} must be distinct axes of {path!r}, which has {ndim}.")
    return resolved


class AdaptiveGradClip(Rule):
    clipping: Hyper
    eps: Hyper
    axis: tuple[int, ...] | None

    sparse = False
    passes_gradient = True
    ignores_state = True

    def plan(self, flow: Flow) -> States:
        for leaf in flow.leaves:
            resolve_axes(self.axis or (), len(leaf.layout.of_one_layer.shape), flow.path(leaf))
        return super().plan(flow)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        axes = _input_axes(g.shape) if self.axis is None else self.axis
        norm, of_param = (sqrt(abs_sq(x).sum(axes, keepdims=True)) for x in (g, leaf.param))
        limit = self.clipping * jnp.maximum(of_param, self.eps)
        return g * jnp.where(norm < limit, 1, limit / jnp.maximum(norm, 1e-6))


class Centralize(Rule):
    passes_gradient = True
    ignores_state = True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return g - g.mean(tuple(range(1, g.ndim)), keepdims=True) if g.ndim > 1 else g


def _input_axes(shape: Shape) -> tuple[int, ...]:
    if sum(n > 1 for n in shape) <= 1:
        return tuple(range(len(shape)))
    return (0,) if len(shape) <= 3 else tuple(range(len(shape) - 1))


@constructor
def adaptive_grad_clip(
    clipping: Limit, eps: NonNegative = 1e-3, axis: Axes | None = None
) -> Transform:
    """Limits the norm of each unit's gradient to `clipping * max(‖its weights‖, eps)`.

    Brock et al., 2021, "High-Performance Large-Scale Image Recognition Without Normalization".

    Args:
        axis: The axes that one unit spans. By default these are all of a vector, the first of two
            or three, and all but the last of a convolution's four or more.
    """
    return AdaptiveGradClip(clipping, eps, (axis,) if isinstance(axis, int) else axis)


@constructor
def centralize() -> Transform:
    """Subtracts the mean over all axes but the first, from leaves that have at least two.

    Yong et al., 2020, "Gradient Centralization: A New Optimization Technique for Deep Neural
    Networks".
    """
    return Centralize()
