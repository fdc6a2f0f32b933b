"""How a parameter's elements are arranged in the arrays that stages work on."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._spec import numerics
from gradtx._spec.axes import gather


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static description of a leaf. Leaves with equal layouts share one trace of a rule."""

    shape: tuple[int, ...]
    """The shape of the parameter."""
    dtype: np.dtype
    """The dtype of the parameter."""
    stack: int = 0
    """How many parameters lie along a new leading axis; zero for a parameter on its own."""
    layered: bool = False
    """Whether the parameter's first axis counts layers, which rules take one by one."""
    shard_axis: Hashable = None
    """The mapped axis over which each parameter, or layer, is cut into flat, zero-padded shards."""
    shards: int = 1
    user_axes: tuple[Hashable, ...] = ()
    """The `shard_map` axes over which the parameter came already cut."""
    idle_rows_move: bool = False
    """Whether rules without slots, such as decay, reach the rows that are not touched."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.stack))  # Quicker than all the fields, and nearly as telling.

    def replace(self, **changes: Any) -> "Layout":
        return dataclasses.replace(self, **changes)

    @property
    def wide(self) -> np.dtype:
        return numerics.wide(self.dtype)

    @property
    def is_narrow(self) -> bool:
        """Whether the parameter has fewer bits than arithmetic on it is done in."""
        return self.dtype.itemsize < 4

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def lead(self) -> tuple[int, ...]:
        return (self.stack,) if self.stack else ()

    @property
    def layers(self) -> tuple[int, ...]:
        return self.shape[:1] if self.layered else ()

    @property
    def of_one_layer(self) -> "Layout":
        """The layout as a rule sees it."""
        return self.replace(shape=self.shape[1:], layered=False) if self.layered else self

    @property
    def part(self) -> tuple[int, ...]:
        """The shape of this replica's part of one parameter."""
        if self.shard_axis is None:
            return self.shape
        return (*self.layers, -(-self.of_one_layer.size // self.shards))

    @property
    def axes(self) -> tuple[Hashable, ...]:
        """The mapped axes to reduce over to cover a whole parameter."""
        return self.user_axes + (() if self.shard_axis is None else (self.shard_axis,))

    def to_shards(self, whole: Any) -> Any:
        """All shards of an array, along a new leading axis. Takes JAX and NumPy arrays alike."""
        kept, size = self.lead + self.layers, self.of_one_layer.size
        xp, flat = namespace_of(whole), whole.reshape(*kept, size)
        if padding := self.part[-1] * self.shards - size:
            flat = xp.pad(flat, [(0, 0)] * len(kept) + [(0, padding)])
        return xp.moveaxis(flat.reshape(*kept, self.shards, -1), -2, 0)

    def from_shards(self, shards: Any) -> Any:
        flat = namespace_of(shards).moveaxis(shards, 0, -2).reshape(*self.lead, *self.layers, -1)
        return flat[..., : self.of_one_layer.size].reshape(self.lead + self.shape)

    def own_shard(self, whole: jax.Array) -> jax.Array:
        index = lax.axis_index(self.shard_axis)
        return lax.dynamic_index_in_dim(self.to_shards(whole), index, keepdims=False)

    def gather(self, shard: jax.Array) -> jax.Array:
        return self.from_shards(gather(shard, self.shard_axis))

    def arrange(self, params: Sequence[jax.Array]) -> jax.Array:
        """This replica's array for the given whole parameters."""
        whole = jnp.stack(params) if self.stack else jnp.asarray(params[0])
        return whole if self.shard_axis is None else self.own_shard(whole)

    def separate(self, x: jax.Array) -> list[jax.Array]:
        """The inverse of `arrange`."""
        whole = x if self.shard_axis is None else self.gather(x)
        return list(jnp.unstack(whole)) if self.stack else [whole]


def namespace_of(x: object) -> Any:
    return np if isinstance(x, np.ndarray) else jnp
