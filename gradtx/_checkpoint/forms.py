"""How a state stores one site, and an entry that is still stored so."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradtx._checkpoint.index import StateEntry
from gradtx._storage.layout import namespace_of


class Form(NamedTuple):
    """It has no names, so that like sites are equal. It takes JAX and NumPy arrays alike."""

    site: StateEntry
    lead: tuple[int, ...]
    """The replica axes in front of every array."""
    pieces: int
    """How many replicas' arrays there are, along those axes or joined."""
    shapes: tuple[tuple[int, ...], ...]
    """Those of the stored arrays."""
    dtype: np.dtype
    """That of the values."""

    @property
    def copies(self) -> int:
        """How many whole values it holds."""
        layout = self.site.layout
        return self.pieces // (1 if layout.shard_axis is None else layout.shards)

    def read(self, parts: Sequence[Any]) -> Any:
        """From the stored arrays to `[copy, entry, *shape]`."""
        return self.site.unpack([self._separated(x) for x in parts])

    def write(self, values: Any) -> list[Any]:
        """The inverse of `read`. One copy may stand for all."""
        xp, axis = namespace_of(values), len(self.site.layout.lead)
        if len(values) < self.copies:
            values = xp.repeat(values, self.copies, axis=0)
        parts = [x if self.lead else xp.moveaxis(x, 0, axis) for x in self.site.pack(values)]
        return [x.reshape(shape) for x, shape in zip(parts, self.shapes, strict=True)]

    def _separated(self, x: Any) -> Any:
        axis = len(self.site.layout.lead)
        if self.lead or self.pieces == 1:
            return x.reshape(self.pieces, *x.shape[len(self.lead) :])
        x = x.reshape(*x.shape[:axis], self.pieces, -1, *x.shape[axis + 1 :])
        return namespace_of(x).moveaxis(x, axis, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """Stands for an entry's array, whose values stay on the devices."""

    form: Form = dataclasses.field(metadata={"static": True})
    parts: list[Any]
    member: Any
    """Its position in the stack."""
    factor: Any = None
    """A number by which it is still to be multiplied."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.form.site.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.form.dtype
