"""How a parameter's elements are arranged in the arrays that stages work on."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._core import numerics


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The static description of a leaf. Leaves with equal layouts share one trace of a rule."""

    shape: tuple[int, ...]
    """The shape of the parameter."""
    dtype: np.dtype
    """The dtype of the parameter."""
    stack: int = 0
    """How many parameters lie along a new leading axis; zero for a parameter on its own."""
    shard_axis: Hashable = None
    """The mapped axis over which each parameter is cut into flat, zero-padded shards."""
    shards: int = 1
    user_axes: tuple[Hashable, ...] = ()
    """The `shard_map` axes over which the parameter came already cut."""
    idle_rows_move: bool = False
    """Whether rules without slots, weight decay for one, reach the rows that are not touched."""

    def replace(self, **changes: Any) -> "Layout":
        return dataclasses.replace(self, **changes)

    @property
    def wide(self) -> np.dtype:
        return numerics.wide(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def lead(self) -> tuple[int, ...]:
        return (self.stack,) if self.stack else ()

    @property
    def part(self) -> tuple[int, ...]:
        """The shape of this replica's part of one parameter."""
        return self.shape if self.shard_axis is None else (-(-self.size // self.shards),)

    @property
    def axes(self) -> tuple[Hashable, ...]:
        """The mapped axes to reduce over to cover a whole parameter."""
        return self.user_axes + (() if self.shard_axis is None else (self.shard_axis,))

    def to_shards(self, whole: Any) -> Any:
        """All shards of an array, along a new leading axis. Takes JAX and NumPy arrays alike."""
        xp, flat = _namespace(whole), whole.reshape(*self.lead, self.size)
        if padding := self.part[0] * self.shards - self.size:
            flat = xp.pad(flat, [(0, 0)] * len(self.lead) + [(0, padding)])
        return xp.moveaxis(flat.reshape(*self.lead, self.shards, -1), -2, 0)

    def from_shards(self, shards: Any) -> Any:
        flat = _namespace(shards).moveaxis(shards, 0, -2).reshape(*self.lead, -1)
        return flat[..., : self.size].reshape(self.lead + self.shape)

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


def on_auto_mesh(x: Any) -> bool:
    """Whether `x` is traced, and may have a sharding that only the compiler knows."""
    return isinstance(x, jax.core.Tracer) and bool(jax.typeof(x).sharding.mesh.auto_axes)


def sharded_like(param: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, made to depend on `param`. Nothing else hands an Auto sharding on under `jit`."""
    return jnp.where(False, param.real.astype(x.dtype), x)


def varying_axes(x: Any) -> frozenset[Hashable]:
    """The axes over which `shard_map(check_vma=True)` knows `x` to differ between devices."""
    if not isinstance(x, jax.core.Tracer):
        return frozenset()
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def is_bound(axis: Hashable) -> bool:
    """Whether the caller is inside a map over `axis`."""
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def tracks_variation(axis: Hashable) -> bool:
    """Whether `axis` belongs to a `shard_map` with `check_vma=True`."""
    return is_bound(axis) and bool(varying_axes(lax.axis_index(axis)))


def vary(x: jax.Array, axes: Sequence[Hashable]) -> jax.Array:
    """Marks `x` as differing over `axes`, where that is tracked."""
    new = [a for a in axes if a not in varying_axes(x) and tracks_variation(a)]
    return lax.pcast(x, tuple(new), to="varying") if new else x


def gather(x: jax.Array, axis: Hashable) -> jax.Array:
    """Every replica's `x` along a new leading axis, known to be the same on all of them."""
    if tracks_variation(axis):
        return lax.all_gather(vary(x, [axis]), axis, to="invarying")
    return lax.all_gather(x, axis)


def _namespace(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else jnp
