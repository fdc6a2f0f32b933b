"""Rescaling each leaf by its own norm, or by its parameter's."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._chain.flow import Flow
from gradtx._chain.program import State
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import (
    Hyper,
    Limit,
    NonNegative,
)
from gradtx._spec.numerics import ratio
from gradtx._spec.selectors import evaluate
from gradtx._spec.trees import Tree
from gradtx._spec.values import constructor
from gradtx._transforms.clipping import shrinkage


class ClipByBlockRms(Rule):
    threshold: Hyper

    elementwise = True
    passes_gradient = True
    ignores_state = True

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        if not flow.has_params:
            flow.refuse_rows("without `params` the size of the table is not known")
        return super().run(flow, state)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return g * shrinkage(leaf.norm(g) / math.sqrt(leaf.size), self.threshold)


class ScaleByParam(Rule):
    min_scale: Hyper
    rms: bool

    elementwise = True
    passes_gradient = False
    sparse = False
    ignores_state = True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        scale = leaf.norm(leaf.param) / math.sqrt(leaf.size if self.rms else 1)
        return g * jnp.maximum(scale, self.min_scale)


class TrustRatio(Rule):
    min_norm: Hyper = 0.0
    trust_coefficient: Hyper = 1.0
    eps: Hyper = 0.0
    mask: Any = None

    elementwise = True
    _normalizes = True
    passes_gradient = False
    sparse = False
    ignores_state = True

    def routes(self, tree: Tree) -> Sequence[bool]:
        return evaluate(self.mask, tree)

    def reaches(self, route: Hashable) -> bool:
        return bool(route)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        of_param, of_g = (jnp.maximum(leaf.norm(x), self.min_norm) for x in (leaf.param, g))
        trust = self.trust_coefficient * ratio(of_param, of_g + self.eps)
        return g * jnp.where((of_param == 0) | (of_g == 0), 1, trust)


@constructor
def clip_by_block_rms(threshold: Limit) -> Transform:
    """Scales down each leaf whose root mean square exceeds `threshold`."""
    return ClipByBlockRms(threshold)


@constructor
def scale_by_param_block_norm(min_scale: NonNegative = 1e-3) -> Transform:
    """Multiplies each leaf by the norm of its parameter, or by `min_scale` if that is larger."""
    return ScaleByParam(min_scale, rms=False)


@constructor
def scale_by_param_block_rms(min_scale: NonNegative = 1e-3) -> Transform:
    """Multiplies each leaf by its parameter's root mean square, or by `min_scale` if larger."""
    return ScaleByParam(min_scale, rms=True)


@constructor
def scale_by_trust_ratio(
    min_norm: NonNegative = 0.0, trust_coefficient: NonNegative = 1.0, eps: NonNegative = 0.0
) -> Transform:
    """Multiplies each leaf by `trust_coefficient * ‖θ‖ / (‖g‖ + eps)`, as `lars` and `lamb` do.

    Both norms are at least `min_norm`. If either is zero, the leaf passes unchanged.
    """
    return TrustRatio(min_norm, trust_coefficient, eps)
