"""The operations, beyond JAX's elementwise ones, that a kernel can do on one tile of an array.

Each is an ordinary `jit`, so XLA needs to know nothing of it. A kernel knows it by its name.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BLOCK = 32


@functools.partial(jax.jit, static_argnums=2)
def gradtx_progression(first: jax.Array, step: Any, shape: tuple[int, ...]) -> jax.Array:
    """`first + step * i` for each element's flat index `i` in `shape`, after `first`'s own axes."""
    indices = lax.iota(jnp.uint32, math.prod(shape)).reshape((1,) * first.ndim + shape)
    return first.reshape(first.shape + (1,) * len(shape)) + step * indices


@functools.partial(jax.jit, static_argnums=1)
def gradtx_exact_cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """A float32 in a `dtype` that holds it exactly, so that a kernel need not round it."""
    return x.astype(dtype)


@jax.jit
def gradtx_block_max(x: jax.Array) -> jax.Array:
    """The largest of each `BLOCK` integers along the last axis. None of them may be negative."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK)])
    return jnp.max(padded.reshape(*x.shape[:-1], -1, BLOCK), axis=-1)


@functools.partial(jax.jit, static_argnums=1)
def gradtx_spread(x: jax.Array, length: int) -> jax.Array:
    """One value for each block, repeated for each element of a last axis of `length`."""
    return jnp.repeat(x, BLOCK, axis=-1)[..., :length]


@jax.jit
def gradtx_pack(codes: jax.Array) -> jax.Array:
    """Neighbouring four-bit codes in one byte, the first below. An odd one out fills its byte."""
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)]
    pairs = jnp.pad(codes, padding, "edge").reshape(*codes.shape[:-1], -1, 2)
    return jnp.sum(pairs << _shifts(pairs.shape), -1, jnp.uint8)


@functools.partial(jax.jit, static_argnums=1)
def gradtx_unpack(pairs: jax.Array, length: int) -> jax.Array:
    """The inverse of `gradtx_pack`, for a last axis of `length`."""
    codes = (pairs[..., None] >> _shifts((*pairs.shape, 2))) & 15
    return codes.reshape(*pairs.shape[:-1], -1)[..., :length]


def _shifts(shape: tuple[int, ...]) -> jax.Array:
    return 4 * lax.broadcasted_iota(jnp.uint8, shape, len(shape) - 1)


@functools.partial(jax.jit, static_argnums=1)
def gradtx_sums(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The sums of as many equal runs of `x` as an array of `shape` has elements."""
    if x.shape[: len(shape)] != shape:
        x = x.reshape(*shape, -1)
    return jnp.sum(x, tuple(range(len(shape), x.ndim)))
