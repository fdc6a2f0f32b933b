"""Saying which axes of a leaf form a matrix, for all rules that work on matrices."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._chain.flow import Flow
from gradtx._chain.program import States
from gradtx._chain.rule import Rule
from gradtx._spec.arguments import Kind, PyTree, Size, check_argument
from gradtx._spec.errors import Misuse
from gradtx._spec.selectors import Selector, is_function, per_position, select
from gradtx._spec.trees import Tree
from gradtx._spec.values import Value, constructor
from gradtx._storage.formats import Shape
from gradtx._transforms.unitwise import Axes, resolve_axes


class MatrixAxes(Value):
    reduction_axis: tuple[int, ...]
    output_axis: tuple[int, ...]
    blocks: int | tuple[int, ...] = 1
    """The number of equal blocks into which the outputs are cut, or their unequal shares."""

    def order(self, ndim: int, path: str = "") -> tuple[int, ...]:
        """All axes: those that count matrices, then the inputs, then the outputs."""
        own = resolve_axes(self.reduction_axis + self.output_axis, ndim, path)
        return tuple(axis for axis in range(ndim) if axis not in own) + own

    def from_the_end(self, ndim: int) -> "MatrixAxes":
        """The same with negative axes, which also fit a slice of the stack."""
        inputs, outputs = (
            tuple(axis - ndim if 0 <= axis < ndim else axis for axis in axes)
            for axes in (self.reduction_axis, self.output_axis)
        )
        return MatrixAxes(inputs, outputs, self.blocks)

    def stack(self, shape: Shape) -> Shape:
        """The lengths of the axes that count matrices."""
        count = len(shape) - len(self.reduction_axis + self.output_axis)
        return tuple(shape[axis] for axis in self.order(len(shape))[:count])

    def pieces(self, shape: Shape, path: str = "") -> list[Shape]:
        """The shapes of what `split` returns."""
        self.order(len(shape), path)
        inputs = math.prod(shape[axis] for axis in self.reduction_axis)
        outputs = math.prod(shape[axis] for axis in self.output_axis)
        shares = self.blocks if isinstance(self.blocks, tuple) else (1,)
        total = sum(shares) if isinstance(self.blocks, tuple) else self.blocks
        if any(outputs * share % total for share in shares):
            raise Misuse(
                f"the {outputs} outputs of {path!r}, which has shape {shape}, do not divide into "
                f"`blocks={self.blocks}`."
            )
        stack = self.stack(shape) + ((total,) if self._has_equal_blocks else ())
        return [(*stack, inputs, outputs * share // total) for share in shares]

    def split(self, x: jax.Array) -> list[jax.Array]:
        """Stacks of (inputs, outputs) matrices. Only unequal blocks need more than one."""
        shapes, stack = self.pieces(x.shape), self.stack(x.shape)
        moved = x.transpose(self.order(x.ndim))
        if self._has_equal_blocks:
            *_, blocks, inputs, width = shapes[0]
            return [moved.reshape(*stack, inputs, blocks, width).swapaxes(-3, -2)]
        ends = np.cumsum([shape[-1] for shape in shapes])
        whole = moved.reshape(*stack, shapes[0][-2], ends[-1])
        return jnp.split(whole, ends[:-1], axis=-1) if len(shapes) > 1 else [whole]

    def join(self, pieces: Sequence[jax.Array], shape: Shape) -> jax.Array:
        """The inverse of `split`."""
        whole = pieces[0].swapaxes(-3, -2) if self._has_equal_blocks else pieces[0]
        whole = jnp.concatenate(pieces, axis=-1) if len(pieces) > 1 else whole
        order = self.order(len(shape))
        return whole.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    def map(self, fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Applies `fn` to `x` as stacks of matrices."""
        return self.join(list(map(fn, self.split(x))), x.shape)

    def slot_shape(self, shape: Shape, parts: Sequence[Shape]) -> Shape:
        """The shape of a slot that holds these arrays, each of which starts with the stack's axes.

        The arrays of unequal blocks are flattened, and laid end to end.
        """
        if not isinstance(self.blocks, tuple):
            return parts[0]
        stack = self.stack(shape)
        return (*stack, sum(math.prod(x[len(stack) :]) for x in parts))

    def to_slot(self, shape: Shape, parts: Sequence[jax.Array]) -> jax.Array:
        if not isinstance(self.blocks, tuple):
            return parts[0]
        return jnp.concatenate([lax.collapse(x, len(self.stack(shape))) for x in parts], axis=-1)

    def from_slot(self, slot: jax.Array, parts: Sequence[Shape]) -> list[jax.Array]:
        if not isinstance(self.blocks, tuple):
            return [slot]
        ends = np.cumsum([math.prod(x[slot.ndim - 1 :]) for x in parts])
        return list(map(jnp.reshape, jnp.split(slot, ends[:-1], axis=-1), parts))

    def describe(self, shape: Shape, path: str) -> str:
        """Such as "6 × (16 → 64)", for six matrices with 16 inputs and 64 outputs."""
        pieces = self.pieces(shape, path)
        count, inputs = math.prod(pieces[0][:-2]), pieces[0][-2]
        one = f"{inputs} → {' | '.join(str(piece[-1]) for piece in pieces)}"
        return one if count == 1 else f"{count} × ({one})"

    @property
    def _has_equal_blocks(self) -> bool:
        return isinstance(self.blocks, int) and self.blocks > 1


LAST_TWO = MatrixAxes((-2,), (-1,))
TWO_AXES = select(min_ndim=2) & ~select(min_ndim=3)


class BlocksKind(Kind):
    def check(self, value: object, where: str) -> Any:
        if isinstance(value, tuple | list) and value:
            return tuple(check_argument(Size, x, f"{where}: each width") for x in value)
        return check_argument(Size, value, where)


@constructor
def matrix(
    inputs: Axes = -2, outputs: Axes = -1, blocks: Annotated[Any, BlocksKind()] = 1
) -> MatrixAxes:
    """Which axes of a weight are its inputs and its outputs. Any others count stacked matrices.

    The default fits Flax's dense kernels, also as stacked layers or experts.

    Args:
        blocks: Cuts the outputs into blocks, each of which is a matrix of its own. A number of
            equal blocks, or their widths, or numbers in the same proportion.

    Examples:
        >>> tx = gradtx.muon(0.02, matrices=gradtx.matrix(blocks=(4, 1, 1)))
        >>> gradtx.summary(tx, {"qkv": jnp.ones((12, 64, 96))}).leaves[0].matrix
        '12 × (64 → 64 | 16 | 16)'
    """
    if isinstance(blocks, tuple) and len(set(blocks)) == 1:
        blocks = len(blocks)
    inputs, outputs = (x if isinstance(x, tuple) else (x,) for x in (inputs, outputs))
    return MatrixAxes(inputs, outputs, blocks)


@constructor
def MuonDimensionNumbers(reduction_axis: Axes = 0, output_axis: Axes = 1) -> MatrixAxes:
    """Optax's name for `matrix(reduction_axis, output_axis)`."""
    return matrix(reduction_axis, output_axis)


class MatrixFinder(Selector):
    """Works out each leaf's matrix. As a selector, it chooses the leaves that have one."""

    def find(self, tree: Tree) -> list[MatrixAxes | None]:
        raise NotImplementedError

    def check(self, tree: Tree, positions: Collection[int]) -> None:
        """Raises `Misuse` if `find` is not certain of these leaves."""
        raise NotImplementedError

    def matches(self, tree: Tree) -> list[bool]:
        self.check(tree, range(len(tree.values)))
        return [axes is not None for axes in self.find(tree)]


def matrix_axes(matrices: Any, tree: Tree) -> list[MatrixAxes | None]:
    """For each position its axes, or `None` if it is no matrix."""
    if matrices is None:
        return [LAST_TWO if yes else None for yes in TWO_AXES.matches(tree)]

    def settings(params: PyTree) -> PyTree:
        given = matrices(params) if is_function(matrices) else matrices
        return jax.tree.map(own_axes, given, is_leaf=_names_axes)

    if isinstance(matrices, MatrixFinder):
        found = matrices.find(tree)
    else:
        found = per_position(settings, tree, "the tree of dimension numbers")
    pairs = zip(found, tree.values, strict=True)
    return [axes and axes.from_the_end(getattr(x, "ndim", 0)) for axes, x in pairs]


def _names_axes(x: object) -> bool:
    return hasattr(x, "reduction_axis") and hasattr(x, "output_axis")  # True of Optax's class too.


def own_axes(x: Any) -> MatrixAxes:
    if not _names_axes(x):
        raise Misuse(
            f"dimension numbers must be MuonDimensionNumbers or None, but one is {x!r}. "
            "`gradtx.matrix` makes them too."
        )
    return x if isinstance(x, MatrixAxes) else matrix(x.reduction_axis, x.output_axis)


class MatrixRule(Rule):
    """A rule whose route is the leaf's `MatrixAxes`. A subclass declares the field `matrices`."""

    unscheduled = ("matrices",)
    sparse = False

    _instead = ""
    """What to do with a leaf that is no matrix. Empty if the rule takes such leaves."""

    def routes(self, tree: Tree) -> Sequence[MatrixAxes | None]:
        return matrix_axes(self.fields()["matrices"], tree)

    def check_start(self, flow: Flow) -> None:
        super().check_start(flow)
        if isinstance(finder := self.fields()["matrices"], MatrixFinder):
            finder.check(flow.shown, [i for leaf in flow.leaves for i in leaf.members])

    def stacked_axes(self, route: Any, shape: Shape) -> int:
        if route is None:
            return 0
        return len(shape) + min(route.reduction_axis + route.output_axis, default=0)

    def slot_units(self, route: Any) -> str:
        if route is None:
            return ""
        return f"matrix({route.reduction_axis}, {route.output_axis}, blocks={route.blocks})"

    def plan(self, flow: Flow) -> States:
        routes = self.routes(flow.shown)
        for leaf in flow.leaves:
            axes, path = routes[leaf.members[0]], flow.path(leaf)
            shape = leaf.layout.of_one_layer.shape
            if axes is not None:
                axes.pieces(shape, path)
            elif self._instead:
                raise Misuse(
                    f"it needs matrices, but {path!r} has shape {shape} and no dimension numbers. "
                    + self._instead
                )
        return super().plan(flow)
