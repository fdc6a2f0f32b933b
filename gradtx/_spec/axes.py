"""Working along the mapped axes of `pmap` and `shard_map`, and on a mesh under `jit`."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from gradtx._spec import compat

AnyMesh = jax.sharding.Mesh | jax.sharding.AbstractMesh

Axes = tuple[Hashable, ...]
"""The names of some axes."""


def on_auto_mesh(x: object) -> bool:
    """Whether `x` is traced, and may have a sharding that only the compiler knows."""
    return isinstance(x, jax.core.Tracer) and bool(jax.typeof(x).sharding.mesh.auto_axes)


def may_be_split(x: object) -> bool:
    """Whether the compiler may have cut `x` among devices, so that a slice would gather it."""
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))


def varying_axes(x: object) -> frozenset[Hashable]:
    """The axes over which `shard_map(check_vma=True)` knows `x` to differ between devices."""
    if not isinstance(x, jax.core.Tracer):
        return frozenset()
    return compat.axes_varied_over(jax.typeof(x))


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
    return compat.mark_varying(x, tuple(new)) if new else x


def zeros_of(aval: ShapedArray) -> jax.Array:
    """Zeros of a traced value's type, which includes the axes that it varies over."""
    return vary(jnp.zeros(aval.shape, aval.dtype), tuple(compat.axes_varied_over(aval)))


def gather(x: jax.Array, axis: Hashable) -> jax.Array:
    """Every replica's `x` along a new leading axis, known to be the same on all of them."""
    if tracks_variation(axis):
        return compat.all_gather_invariant(vary(x, [axis]), axis)
    return lax.all_gather(x, axis)


def sum_across(x: jax.Array, axes: Sequence[Hashable]) -> jax.Array:
    return lax.psum(x, tuple(axes)) if axes else x


def mean_across(x: jax.Array, axes: Sequence[Hashable]) -> jax.Array:
    return lax.pmean(x, tuple(axes)) if axes else x


def max_across(x: jax.Array, axes: Sequence[Hashable]) -> jax.Array:
    for axis in axes:  # Unlike `pmax`, this keeps a NaN and can be differentiated.
        x = jnp.max(gather(x, axis), axis=0)
    return x
