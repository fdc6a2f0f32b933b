"""The format "int4": two codes in each byte."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends import tiles
from gradtx._storage import rounding
from gradtx._storage.formats import (
    Blocks,
    Encoded,
    Format,
    Shape,
    register_format,
    without_derivative,
)

_MOST, _MINUS = 7, 8
_STEP_MANTISSA = 4  # Times a code of three bits, a step then fits bfloat16.
_LEAST_STEP = 2 << _STEP_MANTISSA  # Below it, some platforms would flush what others keep.


@register_format("int4")
class Nibbles(Format):
    """Packs the four-bit codes of another format, which also has one scale for each block."""

    codes: Format
    is_odd: bool = False
    """Whether a row has an odd length, which its bytes cannot tell."""

    read_rounded = False

    @classmethod
    def for_slot(cls, shape: Shape, nonnegative: bool) -> Format:
        format = Blocks.for_slot(shape, nonnegative)
        if not isinstance(format, Blocks):
            return format
        return cls(Blocks(signed=False, bits=4) if nonnegative else EvenSteps())

    def for_rows_of(self, length: int) -> Format:
        return self.replace(is_odd=length % 2 == 1)

    @property
    def exact_dtype(self) -> np.dtype:
        return np.dtype(jnp.bfloat16)

    def encode(self, x: jax.Array, noise: jax.Array | None = None) -> Encoded:
        codes, scales = self.codes.encode(x, noise)
        return tiles.gradtx_pack(codes), scales

    def decode(self, stored: Encoded) -> jax.Array:
        pairs, scales = stored
        codes = tiles.gradtx_unpack(pairs, 2 * pairs.shape[-1] - self.is_odd)
        return self.codes.decode((codes, scales))


class EvenSteps(Format):
    """From -7 to 7 times a step, which is a seventh of the block's largest element.

    With so few codes, a scale that is a power of two would waste too many. The largest element is
    rounded by rounding the step. So it always has the code 7, and encoding again finds that step.
    """

    def encode(self, x: jax.Array, noise: jax.Array | None = None) -> Encoded:
        x, length = without_derivative(x.astype(jnp.float32)), x.shape[-1]
        # Kept away from its ends, the noise cannot tip a value that is a few ulps off the grid.
        noise = jnp.uint32(2**31) if noise is None else (noise & np.uint32(0xFFFF0000)) | 0x8000
        sevenths = rounding.upper_bits(jnp.abs(x) * (1 / _MOST), _STEP_MANTISSA, noise)
        sevenths = jnp.where(sevenths < _LEAST_STEP, 0, sevenths).astype(jnp.int32)
        scales = tiles.gradtx_block_max(sevenths).astype(jnp.uint16)
        largest = tiles.gradtx_spread(scales.astype(jnp.int32), length)
        inverse = tiles.gradtx_spread(1 / _step(jnp.maximum(scales, _LEAST_STEP)), length)
        noisy = jnp.abs(x) * inverse + rounding.from_one_to_two(noise)
        sizes = jnp.clip(noisy.astype(jnp.int32) - 1, 0, _MOST)
        sizes = jnp.where(largest == 0, 0, jnp.where(sevenths >= largest, _MOST, sizes))
        codes = jnp.where((x < 0) & (sizes > 0), sizes + _MINUS, sizes)
        return codes.astype(jnp.uint8), scales

    def decode(self, stored: Encoded) -> jax.Array:
        codes = jnp.asarray(stored[0]).astype(jnp.int32)
        step = tiles.gradtx_spread(_step(jnp.asarray(stored[1])), codes.shape[-1])
        steps = jnp.where(codes >= _MINUS, _MINUS - codes, codes)
        return jnp.where(codes == 0, 0, steps.astype(jnp.float32) * step)  # It may be infinite.


def _step(scales: jax.Array) -> jax.Array:
    """A scale is the exponent and the first bits of the mantissa of its block's step."""
    return lax.bitcast_convert_type(scales.astype(jnp.int32) << (23 - _STEP_MANTISSA), jnp.float32)
