"""The formats in which a slot is stored. Encoding what was decoded gives the same bits again."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._core import numerics, rounding

BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Plain:
    """An array of `dtype`. Without noise, values are rounded to the nearest."""

    dtype: np.dtype

    @property
    def lossy(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating) and self.dtype.itemsize < 4

    def shapes(self, shape: tuple[int, ...]) -> Any:
        return jax.ShapeDtypeStruct(shape, self.dtype)

    def encode(self, x: jax.Array, noise: jax.Array | None = None) -> Any:
        if noise is None:
            return numerics.cast(x, self.dtype)
        return rounding.round_stochastically(x.astype(jnp.float32), self.dtype, noise)

    def decode(self, stored: Any) -> jax.Array:
        return jnp.asarray(stored)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A byte for each element, and a shared exponent for each `BLOCK` along the last axis.

    The byte is a small float with three bits of mantissa. With a sign it spans 16 binades below
    the block's largest element, and without one 32, so squares get the same reach as their roots.
    The shared factor is a power of two, so the grid stays where it is when the largest element
    changes, and values that have not changed are not rounded again.
    """

    signed: bool

    dtype = np.dtype(jnp.bfloat16)  # Holds every decoded value exactly.
    lossy = True

    def shapes(self, shape: tuple[int, ...]) -> Any:
        codes = jax.ShapeDtypeStruct(shape, jnp.int8 if self.signed else jnp.uint8)
        return codes, jax.ShapeDtypeStruct((*shape[:-1], -(-shape[-1] // BLOCK)), jnp.uint8)

    def encode(self, x: jax.Array, noise: jax.Array | None = None) -> Any:
        x = x.astype(jnp.float32)
        bits = rounding.round_bits(jnp.abs(x), 3, jnp.uint32(2**31) if noise is None else noise)
        levels = (bits >> 20).astype(jnp.int32)  # Eight bits of exponent and three of mantissa.
        exponents = jnp.max(_in_blocks(levels >> 3), axis=-1).astype(jnp.uint8)
        codes = levels - self._floor(exponents, x.shape[-1])
        if self.signed:
            codes = jnp.where(levels == 0, 0, jnp.maximum(codes, 0))
            return jnp.where(x < 0, -codes, codes).astype(jnp.int8), exponents
        # Too small a denominator is rounded up: that slows its element, where zero would launch it.
        return jnp.where(levels == 0, 0, jnp.maximum(codes, 1)).astype(jnp.uint8), exponents

    def decode(self, stored: Any) -> jax.Array:
        codes, exponents = jnp.asarray(stored[0]).astype(jnp.int32), stored[1]
        levels = jnp.abs(codes) + self._floor(exponents, codes.shape[-1])
        size = lax.bitcast_convert_type(jnp.where(codes == 0, 0, levels << 20), jnp.float32)
        return jnp.where(codes < 0, -size, size) if self.signed else size

    def _floor(self, exponents: jax.Array, length: int) -> jax.Array:
        """For each element, the level that code zero would stand for."""
        floor = (exponents.astype(jnp.int32) - (15 if self.signed else 31)) * 8
        return jnp.repeat(floor, BLOCK, axis=-1)[..., :length]


Codec = Plain | Blocks


def _in_blocks(x: jax.Array) -> jax.Array:
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK)])
    return padded.reshape(*x.shape[:-1], -1, BLOCK)
