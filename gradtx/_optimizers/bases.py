"""SOAP's factors and their bases: how they are stored, found and applied."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from gradtx._chain.views import Slots
from gradtx._optimizers.matrices import MatrixAxes
from gradtx._optimizers.orthogonal import adjoint
from gradtx._storage.formats import Shape

SIDES = {"left": -2, "right": -1}

Arrays = dict[str, jax.Array]


def square_shapes(axes: MatrixAxes, side: str, shape: Shape) -> list[Shape]:
    """The shape of one side's factor, and of its basis, for each piece of a leaf."""
    return [(*piece[:-2], *[piece[SIDES[side]]] * 2) for piece in axes.pieces(shape)]


def eyes(shape: Shape, dtype: DTypeLike) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(shape[-1], dtype=dtype), shape)


class Pieces:
    """A leaf's factors and bases, each as a list that follows `MatrixAxes.split`."""

    def __init__(self, slots: Slots, axes: MatrixAxes, shape: Shape) -> None:
        self._slots, self._axes, self._shape = slots, axes, shape

    def __getitem__(self, name: str) -> list[jax.Array]:
        shapes = square_shapes(self._axes, name.removesuffix("_basis"), self._shape)
        return self._axes.from_slot(self._slots[name], shapes)

    def __setitem__(self, name: str, values: Sequence[jax.Array]) -> None:
        self._slots[name] = self._axes.to_slot(self._shape, values)

    def each(self) -> list[Arrays]:
        """For each piece, its factors and bases by name."""
        names = [name for side in SIDES if side in self._slots for name in (side, f"{side}_basis")]
        rows = zip(*(self[name] for name in names), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def map(self, fn: Callable[[jax.Array, Arrays], jax.Array], x: jax.Array) -> jax.Array:
        return self._axes.join(list(map(fn, self._axes.split(x), self.each())), x.shape)


def into_bases(x: jax.Array, piece: Arrays) -> jax.Array:
    if "left" in piece:
        x = adjoint(piece["left_basis"]) @ x
    if "right" in piece:
        x = x @ piece["right_basis"]
    return x


def out_of_bases(x: jax.Array, piece: Arrays) -> jax.Array:
    if "left" in piece:
        x = piece["left_basis"] @ x
    if "right" in piece:
        x = x @ adjoint(piece["right_basis"])
    return x


def is_zero(factor: jax.Array) -> jax.Array:
    """One flag for each matrix of a stack. A Gram matrix is zero if its diagonal is."""
    return jnp.all(jnp.diagonal(factor, axis1=-2, axis2=-1) == 0, axis=-1)[..., None, None]


def eigenvalues(basis: jax.Array, product: jax.Array) -> jax.Array:
    """Estimates of a factor's eigenvalues, given its product with a basis."""
    return jnp.sum(jnp.conj(basis) * product, axis=-2).real


def refreshed(
    axis: int, factor: jax.Array, basis: jax.Array, nu: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The basis after one step of power iteration, and the second moment in its order."""
    product = jnp.matmul(factor, basis, precision="highest")
    # QR turns the first column towards the largest eigenvalue, the second towards the next, and so
    # on. Sorting first keeps each column near the direction that its second moment describes.
    order = jnp.argsort(eigenvalues(basis, product), axis=-1, descending=True)
    product = jnp.take_along_axis(product, order[..., None, :], axis=-1)
    along_axis = order[..., :, None] if axis == -2 else order[..., None, :]
    return jnp.linalg.qr(product).Q, jnp.take_along_axis(nu, along_axis, axis=axis)


def without_shift(factor: jax.Array) -> jax.Array:
    """A matrix with the same eigenvectors, from which a multiple of the identity is gone.

    A solver's error grows with the matrix's norm, to which that multiple only adds.
    """
    least = jnp.diagonal(factor, axis1=-2, axis2=-1).real.min(axis=-1)[..., None, None]
    return factor - least.astype(factor.dtype) * eyes(factor.shape, factor.dtype)


def solved(factor: jax.Array, basis: jax.Array, due: jax.Array) -> jax.Array:
    """The eigenvectors, in descending order, of the matrices that are due. Others keep `basis`."""

    def solve(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        basis, due = carry
        eigenvectors = jnp.linalg.eigh(factor).eigenvectors[..., ::-1]
        return jnp.where(due, eigenvectors, basis), jnp.zeros_like(due)

    # This loop runs once or not at all. Under `vmap`, a `cond` would solve at every step.
    return lax.while_loop(lambda carry: carry[1].any(), solve, (basis, due))[0]
