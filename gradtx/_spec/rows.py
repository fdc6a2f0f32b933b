"""A few rows of a table, as a gradient or an update."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._spec.errors import Misuse, blaming, quoted
from gradtx._spec.sealed import is_sealed, seal, unseal

UNKNOWN_HEIGHT = np.iinfo(np.int32).max
"""Pads the update of a table whose height `update` had no way to know."""
NO_HEIGHT = (
    "a norm of `Rows` has to leave out their padding, but the table's height is not known. Pass "
    "`params`, as in `update(grads, state, params)`."
)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The gradient of a table that is zero outside a few rows. It stands in place of the leaf.

    Indices may have any shape, and repeated ones are summed. Pad with the table's height. Any
    other index out of range is an error where it is concrete, and is dropped under `jit`.

    It is a pytree that can be moved, sliced and concatenated. Arithmetic on all its leaves, as by
    `jax.tree.map(jnp.add, a, b)` or `psum`, raises an error, since one of them is the indices.

    Args:
        indices: Integers that index the table's first axis.
        values: One row for each index, of shape `indices.shape + table.shape[1:]`.

    Examples:
        >>> table = jnp.zeros(4)
        >>> print(table + gradtx.Rows(jnp.array([1, 1, 3]), jnp.ones(3)))
        [0. 2. 0. 1.]
    """

    indices: Any
    values: Any

    __array_ufunc__ = None  # Makes NumPy leave `table + rows` to `__radd__`.

    def __post_init__(self) -> None:
        for name, x in vars(self).items():
            if not hasattr(x, "dtype"):
                self.__dict__[name] = np.asarray(x, int if name == "indices" and x == [] else None)
        with blaming("Rows"):
            check_integers(self.indices)
        if self.values.shape[: self.indices.ndim] != self.indices.shape:
            raise ValueError(
                f"Rows: the shape of `values` must start with that of `indices`, "
                f"{self.indices.shape}, but is {self.values.shape}."
            )
        if isinstance(self.indices, jax.Array):  # It may be flattened under another mesh.
            self.__dict__["_sealed"] = seal(self.indices)

    def to_dense(self, height: int) -> jax.Array:
        """The same gradient as an array of `height` rows."""
        return jnp.zeros((height, *self.row_shape), self.values.dtype) + self

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[self.indices.ndim :])

    def __radd__(self, table: Any) -> jax.Array:
        table = jnp.asarray(table)
        with blaming("Rows"):
            indices, values = self.flat(table.shape)
        sharding = jax.typeof(table).sharding
        explicit = sharding if sharding.mesh.explicit_axes else None
        return table.at[indices].add(values.astype(table.dtype), mode="drop", out_sharding=explicit)

    def flat(self, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        """A vector of indices into a table of `shape`, and their rows."""
        if not shape or self.row_shape != shape[1:]:
            raise Misuse(f"rows of shape {self.row_shape} do not fit a table of shape {shape}.")
        indices = flat_indices(self.indices, shape[0])
        return indices, jnp.reshape(self.values, (indices.size, *self.row_shape))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        indices = self._sealed if "_sealed" in vars(self) else seal(self.indices)
        key = jax.tree_util.GetAttrKey
        return [(key("indices"), indices), (key("values"), self.values)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, Any]) -> Self:
        rows = object.__new__(cls)  # JAX unflattens with placeholders, which must not be checked.
        name = "_sealed" if is_sealed(children[0]) else "indices"
        rows.__dict__.update({name: children[0], "values": children[1]})
        return rows

    def __getattr__(self, name: str) -> Any:
        """After JAX has rebuilt it, `indices` is read from the sealed leaf."""
        if name == "indices" and "_sealed" in vars(self):
            return unseal(self._sealed)
        raise AttributeError(f"'Rows' object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {"indices": self.indices, "values": self.values}


def check_integers(indices: Any) -> None:
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        message = f"Row indices must be integers, but have dtype {indices.dtype}."
        if indices.dtype == bool:
            message += " For a mask, use `jnp.flatnonzero(mask, size=n, fill_value=height)`."
        raise TypeError(message)


def flat_indices(indices: Any, height: int) -> jax.Array:
    """`indices` as an int32 vector in which everything out of range is `height`."""
    check_integers(indices)
    if not isinstance(indices, jax.core.Tracer):
        known = np.asarray(indices).astype(np.int64)
        if (outside := known[(known < 0) | (known > height) & (known != UNKNOWN_HEIGHT)]).size:
            raise Misuse(
                f"indices {quoted(outside.tolist())} are out of range for a table of {height} "
                f"rows. To pad, use the index {height}."
            )
    indices = jnp.ravel(indices)
    if indices.dtype.itemsize < 4:
        indices = indices.astype(jnp.int32)
    return jnp.where((indices >= 0) & (indices < height), indices, height).astype(jnp.int32)
