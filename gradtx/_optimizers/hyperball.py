"""Hyperball: steps of a fixed relative size, on a sphere for each matrix."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.program import States
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.matrices import LAST_TWO, MatrixAxes, MatrixRule
from gradtx._optimizers.orthogonal import frobenius, safe_scale
from gradtx._spec.arguments import Hyper, NonNegative
from gradtx._spec.numerics import ratio
from gradtx._spec.values import constructor
from gradtx._storage.formats import Shape
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import Slot


class Hyperball(MatrixRule):
    matrices: Any
    learning_rate: Hyper
    eps: Hyper

    passes_gradient = False
    depends_on_count = False
    _instead = "Pass `matrices`, or give such leaves another optimizer with `partition`."

    def slots(self) -> dict[str, Slot]:
        return self._slots_for(LAST_TWO)

    def _slots_for(self, route: Any) -> dict[str, Slot]:
        def shape(shape: Shape) -> Shape | None:
            return route.slot_shape(shape, _radius_shapes(route, shape))

        return {"radius": Slot(nonnegative=True, exact=True, shape=shape)}

    def carried(self) -> Scalars:
        return {"learning_rate": self.at(jnp.int32(0)).learning_rate * 1.0}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return {"learning_rate": self.learning_rate}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        axes = leaf.route
        assert isinstance(axes, MatrixAxes)
        weights = axes.split(leaf.param)
        # A radius is taken at the first step: `init` sees no master weights, only rounded ones.
        norms = axes.to_slot(g.shape, list(map(frobenius, weights)))
        slots["radius"] = jnp.where(slots["radius"] == 0, norms, slots["radius"])
        radii = axes.from_slot(slots["radius"], _radius_shapes(axes, g.shape))
        return axes.join(list(map(self._update, axes.split(g), weights, radii)), g.shape)

    def _update(self, direction: jax.Array, weight: jax.Array, radius: jax.Array) -> jax.Array:
        def to_sphere(x: jax.Array) -> jax.Array:
            return ratio(radius, jnp.maximum(frobenius(x), self.eps))

        direction = safe_scale(direction) * direction
        step = -self.learning_rate * to_sphere(direction) * direction
        shrink = to_sphere(weight + step)
        return (shrink - 1) * weight + shrink * step

    @property
    def descends(self) -> bool:
        return True

    def plan(self, flow: Flow) -> States:
        states, routes = super().plan(flow), self.routes(flow.shown)

        def by_leaf(leaf: Leaf) -> Slot:
            axes: Any = routes[leaf.members[0]]
            first = functools.partial(_first_radius, axes, flow.path(leaf))
            return dataclasses.replace(self._slots_for(axes)["radius"], init=first)

        return states | {"radius": states["radius"]._replace(by_leaf=by_leaf)}


def _radius_shapes(axes: MatrixAxes, shape: Shape) -> list[Shape]:
    return [(*piece[:-2], 1, 1) for piece in axes.pieces(shape)]


def _first_radius(axes: MatrixAxes, path: str, param: jax.Array) -> jax.Array:
    """Zeros, which the first step replaces. Only `init` comes here, so it is the place to check."""

    def check(norms: jax.Array) -> None:
        if not np.asarray(norms).all():
            raise ValueError(
                f"hyperball: it keeps each matrix's norm, so a matrix of zeros in {path!r} would "
                "never move. Start it elsewhere, or give it another optimizer with `partition`."
            )

    norms = axes.to_slot(param.shape, list(map(frobenius, axes.split(param))))
    if isinstance(norms, jax.core.Tracer):
        jax.debug.callback(check, norms)
    else:
        check(norms)
    return jnp.zeros_like(norms)


@constructor
def hyperball(
    learning_rate: NonNegative, eps: NonNegative = 1e-8, *, matrices: Any = None
) -> Transform:
    """Moves each matrix by `learning_rate` times its norm, and scales it back to its first norm.

    It stands after any direction, in place of both the rate and weight decay. Norms are Frobenius
    norms, one for each matrix of a stack and each block. A matrix of zeros could never move, so
    `init` refuses one. Hyperball is from arXiv 2606.16899.

    Args:
        learning_rate: The relative size of a step, such as 0.02.
        eps: The least norm to divide by.
        matrices: As in `muon`. It refuses leaves that are no matrix.

    Examples:
        >>> tx, w = gradtx.chain(gradtx.scale_by_adam(), gradtx.hyperball(0.1)), jnp.ones((2, 2))
        >>> w, _ = tx.step(jnp.eye(2), tx.init(w), w)
        >>> print(f"{w[0, 0]:.3f} {jnp.linalg.norm(w):.3f}")
        0.921 2.000
    """
    return Hyperball(matrices, learning_rate, eps)
