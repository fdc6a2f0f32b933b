"""How a state stores an entry's values, and one value that is still stored so."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from gradtx._spec.axes import Axes
from gradtx._storage.formats import Format, Shape
from gradtx._storage.layout import Layout, namespace_of

Array = TypeVar("Array", jax.Array, np.ndarray)

_encode = jax.jit(lambda format, x: jax.tree.leaves(format.encode(x)), static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _decode(format: Format, parts: tuple[jax.Array, ...]) -> jax.Array:
    return format.decode(parts if len(parts) > 1 else parts[0]).astype(format.exact_dtype)


class Form(NamedTuple):
    """It has no names, so that like entries share a compilation.

    Replicas lie either along leading axes of every array, as `pmap` has them, or, as `shard_map`
    has them, one after the other along the first axis of those slots that differ between them.
    """

    layout: Layout
    """The shape and dtype of one value, and how several are stacked and cut into shards."""
    format: Format | None = None
    """How they are encoded, unless they are stored as they are."""
    padding: float = 0
    mirrors: bool = False
    """Whether each element belongs to one of a parameter's."""
    per_replica: Axes = ()
    """The mapped axes over which the values differ, because gradients are averaged later."""
    lead: Shape = ()
    """The axes of `pmap` or `vmap` in front of every array."""
    pieces: int = 1
    """How many replicas' arrays there are, along those axes or joined."""

    @property
    def copies(self) -> int:
        """How many whole values it holds of each member."""
        return self.pieces // self.layout.shards

    @property
    def shapes(self) -> list[Shape]:
        """Those of the stored arrays."""
        shape = self.layout.lead + self.layout.part
        stored = jax.tree.leaves(self.format.shapes(shape)) if self.format else ()
        shapes = [x.shape for x in stored] or [shape]
        if self.lead:
            return [self.lead + x for x in shapes]
        return [joined(x, len(self.layout.lead), self.pieces) for x in shapes]

    def read(self, parts: Sequence[Array]) -> Array:
        """From the stored arrays to `[copy, member, *shape]`."""
        layout, xp = self.layout, namespace_of(parts[0])
        parts = [self._by_piece(x) for x in parts]
        values = xp.asarray(_decode(self.format, tuple(parts))) if self.format else parts[0]
        if layout.shard_axis is not None:
            sets = values.reshape(-1, layout.shards, *values.shape[1:])
            values = stacked([layout.from_shards(shards) for shards in sets], 0)
        return values.reshape(len(values), layout.stack or 1, *layout.shape)

    def write(self, values: Array) -> list[Array]:
        """The inverse of `read`."""
        layout, xp = self.layout, namespace_of(values)
        values = values.reshape(len(values), *layout.lead, *layout.shape)
        if layout.shard_axis is not None:
            real = layout.to_shards(xp.ones(layout.lead + layout.shape, bool))
            padding = np.asarray(self.padding).astype(values.dtype)
            values = xp.concatenate([xp.where(real, layout.to_shards(x), padding) for x in values])
        parts = list(map(xp.asarray, _encode(self.format, values))) if self.format else [values]
        if not self.lead:
            parts = [xp.moveaxis(x, 0, len(layout.lead)) for x in parts]
        return [x.reshape(shape) for x, shape in zip(parts, self.shapes, strict=True)]

    def _by_piece(self, x: Array) -> Array:
        axis = len(self.layout.lead)
        if self.lead or self.pieces == 1:
            return x.reshape(self.pieces, *x.shape[len(self.lead) :])
        x = x.reshape(*x.shape[:axis], self.pieces, -1, *x.shape[axis + 1 :])
        return namespace_of(x).moveaxis(x, axis, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Saved:
    """One named value of a checkpoint. Its arrays are NumPy's, or stay on their devices."""

    form: Form = dataclasses.field(metadata={"static": True})
    parts: Sequence[jax.Array | np.ndarray]
    member: int = 0
    """Its position in the stack."""
    factor: float | None = None
    """A number by which it is still to be multiplied."""
    is_replicated: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether its copies are known to be the same."""
    is_averaged: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether its copies are still to be replaced by their mean."""

    @staticmethod
    def of(copies: jax.Array | np.ndarray) -> "Saved":
        """From an array of shape `[copy, *shape]`."""
        return Saved(_plain_form(copies.shape, copies.dtype), [copies])

    @property
    def shape(self) -> Shape:
        return self.form.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self.form.layout.dtype

    @property
    def is_numpy(self) -> bool:
        return isinstance(self.parts[0], np.ndarray)

    def read(self) -> np.ndarray:
        """The copies, as `[copy, *shape]`. It is a JAX array if the parts are."""
        return self.form.read(self.parts)[:, self.member]  # type: ignore[type-var, return-value]

    def replace(self, **changes: float) -> "Saved":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _plain_form(shape: Shape, dtype: np.dtype) -> Form:
    return Form(Layout(shape[1:], dtype), lead=shape[:1], pieces=shape[0])


def joined(shape: Shape, axis: int, pieces: int) -> Shape:
    return tuple(n * pieces if i == axis else n for i, n in enumerate(shape))


def stacked(arrays: Sequence[Array], axis: int) -> Array:
    """`stack`, which makes no copy of a single array."""
    xp = namespace_of(arrays[0])
    return xp.expand_dims(arrays[0], axis) if len(arrays) == 1 else xp.stack(arrays, axis)
