"""Moving arrays, and single layers of them, between the host's memory and the device's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

HOST = "pinned_host"
"""The `memory_kind` of a sharding in host memory."""


def in_host_memory(x: object) -> bool:
    if isinstance(x, jax.core.Tracer):
        return getattr(jax.typeof(x), "memory_space", None) == jax.memory.Space.Host
    return getattr(getattr(x, "sharding", None), "memory_kind", None) == HOST


def on_device(x: object) -> Any:
    if not in_host_memory(x):
        return x
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=x.sharding.with_memory_kind("device"))
    if isinstance(x, jax.core.Tracer):  # `src` is where JAX sends a cotangent.
        return jax.device_put(x, jax.memory.Space.Device, src=jax.memory.Space.Host)
    # Given a sharding instead, JAX 0.12 on the CPU cannot move an array that a `jit` has returned.
    return jax.device_put(x, jax.memory.Space.Device)


def on_host(x: jax.Array) -> jax.Array:
    if in_host_memory(x):
        return x
    if isinstance(x, jax.core.Tracer):
        return jax.device_put(x, jax.memory.Space.Host, src=jax.memory.Space.Device)
    return jax.device_put(x, x.sharding.with_memory_kind(HOST))


def to_memory_of(new: jax.Array, old: Any) -> jax.Array:
    """`new` in the kind of memory that `old` is in."""
    if not in_host_memory(old):
        return new
    is_traced = isinstance(new, jax.core.Tracer) or isinstance(old, jax.core.Tracer)
    return on_host(new) if is_traced else jax.device_put(new, old.sharding)


def sharding_in_memory_of(sharding: Any, x: object) -> Any:
    """`sharding`, in host memory if `x` is there."""
    return sharding.with_memory_kind(HOST) if in_host_memory(x) else sharding


def layer_of(array: jax.Array, index: ArrayLike, size: int = 1) -> jax.Array:
    """The run of `size` layers with this index, on the device. From the host, only that comes."""

    def fetch(axis: int, index: ArrayLike, array: jax.Array) -> jax.Array:
        # The compilers make one transfer of a slice and a move, if nothing stands between the two.
        layer = lax.dynamic_slice_in_dim(array, index, size, axis, allow_negative_indices=False)
        return on_device(layer)

    return _along(fetch, 0, _start(index, size), array)


def with_layer(array: jax.Array, layer: jax.Array, index: ArrayLike) -> jax.Array:
    """The inverse of `layer_of`. The result is in the kind of memory that `array` is in."""

    def store(axis: int, index: ArrayLike, array: jax.Array, layer: jax.Array) -> jax.Array:
        layer = to_memory_of(on_device(layer), array)
        return lax.dynamic_update_slice_in_dim(
            array, layer, index, axis, allow_negative_indices=False
        )

    return _along(store, 0, _start(index, len(layer)), array, layer)


def _start(index: ArrayLike, size: int) -> ArrayLike:
    return index if size == 1 else index * size


def _along(
    f: Callable[..., jax.Array], axis: int, index: ArrayLike, *arrays: jax.Array
) -> jax.Array:
    """`f(axis, index, *arrays)`, which under `vmap` works along the next axis.

    JAX would turn a slice into a gather, which cannot take an array in host memory.
    """
    plain = functools.partial(f, axis)
    if not in_host_memory(arrays[0]):
        return plain(index, *arrays)

    def batched(size: int, is_batched: list[bool], index: ArrayLike, *arrays: jax.Array) -> Any:
        stacked = [
            x if has_axis else to_memory_of(lax.broadcast(on_device(x), (size,)), x)
            for x, has_axis in zip(arrays, is_batched[1:], strict=True)
        ]
        return _along(f, axis + 1, index, *stacked), True

    mappable = jax.custom_batching.custom_vmap(plain)
    mappable.def_vmap(batched)
    result: jax.Array = mappable(index, *arrays)
    return result
