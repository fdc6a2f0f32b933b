"""Which leaves Muon takes, and which of their axes form a matrix."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._optimizers.missed_weights import warn_of_missed_weights
from gradtx._spec.arguments import (
    PyTree,
)
from gradtx._spec.errors import Misuse
from gradtx._spec.selectors import evaluate, is_function, per_position, select
from gradtx._spec.trees import Tree
from gradtx._spec.values import Value, constructor
from gradtx._storage.formats import Shape
from gradtx._transforms.groups import Labeller
from gradtx._transforms.unitwise import Axes, resolve_axes


class MatrixAxes(Value):
    reduction_axis: tuple[int, ...]
    output_axis: tuple[int, ...]

    def order(self, ndim: int, path: str = "") -> tuple[int, ...]:
        """All axes: those that count matrices, then the inputs, then the outputs."""
        own = resolve_axes(self.reduction_axis + self.output_axis, ndim, path)
        return tuple(axis for axis in range(ndim) if axis not in own) + own

    def fans(self, shape: Shape) -> tuple[int, int]:
        """The numbers of inputs and of outputs."""
        inputs, outputs = self.reduction_axis, self.output_axis
        return math.prod(shape[i] for i in inputs), math.prod(shape[i] for i in outputs)

    def map(self, fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Applies `fn` to `x` as a stack of matrices."""
        order = self.order(x.ndim)
        moved = x.transpose(order)
        stack = moved.shape[: x.ndim - len(self.reduction_axis + self.output_axis)]
        result = fn(moved.reshape(stack + self.fans(x.shape)))
        return result.reshape(moved.shape).transpose(np.argsort(order))


@constructor
def MuonDimensionNumbers(reduction_axis: Axes = 0, output_axis: Axes = 1) -> MatrixAxes:
    """Which axes of a weight are its inputs and its outputs. Any others count stacked matrices.

    Layers stacked for `lax.scan` have `(-2, -1)`, and a Flax convolution has `((0, 1, 2), 3)`.
    """
    inputs, outputs = (x if isinstance(x, tuple) else (x,) for x in (reduction_axis, output_axis))
    return MatrixAxes(inputs, outputs)


def matrix_axes(dimension_numbers: Any, tree: Tree) -> list[MatrixAxes | None]:
    """For each position its axes, or `None` if it is no matrix."""
    if dimension_numbers is None:
        is_matrix = (select(min_ndim=2) & ~select(min_ndim=3)).matches(tree)
        return [MatrixAxes((0,), (1,)) if yes else None for yes in is_matrix]

    def settings(params: PyTree) -> PyTree:
        given = dimension_numbers(params) if is_function(dimension_numbers) else dimension_numbers
        return jax.tree.map(_own_axes, given, is_leaf=_names_axes)

    return per_position(settings, tree, "the tree of dimension numbers")


def _names_axes(x: Any) -> bool:
    return hasattr(x, "reduction_axis") and hasattr(x, "output_axis")  # True of Optax's class too.


def _own_axes(x: Any) -> MatrixAxes:
    if not _names_axes(x):
        raise Misuse(f"dimension numbers must be MuonDimensionNumbers or None, but one is {x!r}.")
    return MuonDimensionNumbers(x.reduction_axis, x.output_axis)


class MuonLabels(Labeller):
    """The function from parameters to the labels "muon" and "adam"."""

    dimension_numbers: Any
    mask: Any

    def review(self, flow: Flow) -> None:
        if self.dimension_numbers is None:
            trained = [i for leaf in flow.leaves for i in leaf.members]
            warn_of_missed_weights(flow.tree, trained, self.mask)

    def __call__(self, params: PyTree) -> PyTree:
        tree = Tree(params)
        pairs = zip(
            matrix_axes(self.dimension_numbers, tree), evaluate(self.mask, tree), strict=True
        )
        return tree.like(["muon" if axes and chosen else "adam" for axes, chosen in pairs])
