"""The formats in which a slot is stored. Only a format knows what its arrays mean."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from gradtx._backends import tiles
from gradtx._backends.tiles import BLOCK
from gradtx._spec import numerics
from gradtx._spec.values import Value
from gradtx._storage import rounding

Shape = tuple[int, ...]

Encoded = jax.Array | tuple[jax.Array, ...]


class Format(Value):
    """A way to store an array. Encoding what was decoded must give the same bits again.

    What is stored is one array or a tuple of them. Each has the slot's shape, except that its last
    axis may have another length. So rows, stacks and shards of it can be taken without decoding.
    """

    lossy: ClassVar[bool] = True
    """Whether encoding rounds, and so is given noise."""
    coarse: ClassVar[bool] = True
    """Whether it keeps so few bits that the noise has to be independent from step to step."""
    read_rounded: ClassVar[bool] = True
    """Whether a rule that has assigned a slot reads back what is stored, or the exact value."""

    @classmethod
    def for_slot(cls, shape: Shape, nonnegative: bool) -> "Format":
        """The format that `compress_state` gives a slot of this shape."""
        return cls()

    def for_rows_of(self, length: int) -> "Format":
        """The same format for arrays whose last axis has this length, as a shard's may."""
        return self

    @property
    def name(self) -> str:
        return next(name for name, cls in FORMATS.items() if cls is type(self))

    @property
    def exact_dtype(self) -> np.dtype:
        """A dtype that holds every decoded value exactly. Checkpoints store that."""
        return np.dtype("float32")

    def encode(self, x: jax.Array, noise: jax.Array | None = None) -> Encoded:
        """Rounds by `noise`, which is a uniform uint32 for each element, or else to the nearest."""
        raise NotImplementedError

    def decode(self, stored: Encoded) -> jax.Array:
        raise NotImplementedError

    def shapes(self, shape: Shape) -> Any:
        """The shapes and dtypes of what is stored for an array of `shape`."""
        return _shapes(self, shape)


@functools.lru_cache(4096)
def _shapes(format: Format, shape: Shape) -> Any:
    encoded = jax.eval_shape(format.encode, jax.ShapeDtypeStruct(shape, format.exact_dtype))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), encoded)


FORMATS: dict[str, type[Format]] = {}
"""What `compress_state` accepts."""

F = TypeVar("F", bound=type[Format])


def register_format(name: str) -> Callable[[F], F]:
    def register(cls: F) -> F:
        FORMATS[name] = cls
        return cls

    return register


@register_format("bfloat16")
class Plain(Format):
    """One array of `dtype`."""

    dtype: np.dtype = np.dtype(jnp.bfloat16)

    @property
    def lossy(self) -> bool:  # type: ignore[override]
        return self.dtype.itemsize < 4 and bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def coarse(self) -> bool:  # type: ignore[override]
        return self.dtype.itemsize == 1

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def exact_dtype(self) -> np.dtype:
        return self.dtype

    def encode(self, x: jax.Array, noise: jax.Array | None = None) -> Encoded:
        if noise is None:
            return numerics.cast(x, self.dtype)
        return rounding.round_stochastically(x.astype(jnp.float32), self.dtype, noise)

    def decode(self, stored: Encoded) -> jax.Array:
        return jnp.asarray(stored)

    def shapes(self, shape: Shape) -> Any:
        return jax.ShapeDtypeStruct(shape, self.dtype)


@register_format("int8")
class Blocks(Format):
    """A byte for each element, and a shared exponent for each `BLOCK` along the last axis.

    The byte is a small float with three bits of mantissa. With a sign it spans 16 binades below
    the block's largest element, and without one 32, so squares get the same reach as their roots.
    The shared factor is a power of two, so the grid stays where it is when the largest element
    changes, and values that have not changed are not rounded again.
    """

    signed: bool
    keeps_small: bool = False
    """Whether what lies below the least code is rounded up to it at times, and so has no bias."""
    bits: int = 8
    """How many of the byte's it uses. With 4, it has one bit of mantissa and no sign."""

    read_rounded = False  # Decoding it again would be slow.

    @classmethod
    def for_slot(cls, shape: Shape, nonnegative: bool) -> Format:
        # A block must lie within a row, so that rows can be read and written on their own.
        has_long_rows = len(shape) >= 2 and shape[-1] >= BLOCK // 8
        return cls(signed=not nonnegative) if has_long_rows else Plain()

    @property
    def exact_dtype(self) -> np.dtype:
        return np.dtype(jnp.bfloat16)

    def encode(self, x: jax.Array, noise: jax.Array | None = None) -> Encoded:
        x = without_derivative(x.astype(jnp.float32))
        bits = rounding.upper_bits(x, self._mantissa, jnp.uint32(2**31) if noise is None else noise)
        bits = bits.astype(jnp.int32)
        levels = bits & (self._sign - 1)
        exponents = tiles.gradtx_block_max(levels >> self._mantissa).astype(jnp.uint8)
        floor, length = self._floor(exponents), x.shape[-1]
        # Too small a denominator is rounded up. That shortens its step, where zero would make the
        # step huge.
        least_code: ArrayLike = 0 if self.signed else 1
        if self.keeps_small and noise is not None:
            least_code = _rounds_up(x, self._value(jnp.maximum(floor + 1, 0)), noise).astype(
                jnp.int32
            )
        codes = jnp.maximum(levels - tiles.gradtx_spread(floor, length), least_code)
        # XLA may compute `x` a second time for the codes, and end an ulp higher than for the scale.
        codes = jnp.minimum(codes, (1 << (self.bits - self.signed)) - 1)
        codes = jnp.where(levels == 0, 0, codes)
        if not self.signed:
            return codes.astype(jnp.uint8), exponents
        return jnp.where(bits >= self._sign, -codes, codes).astype(jnp.int8), exponents

    def decode(self, stored: Encoded) -> jax.Array:
        codes = jnp.asarray(stored[0]).astype(jnp.int32)
        floor = tiles.gradtx_spread(self._floor(stored[1]), codes.shape[-1])
        levels = jnp.where(codes == 0, 0, jnp.abs(codes) + floor)
        # In a negative code that has been widened, all the upper bits are set.
        return self._value(levels | (codes & self._sign) if self.signed else levels)

    @property
    def _mantissa(self) -> int:
        """A float32's level is its exponent and this many bits of its mantissa."""
        return 3 if self.bits == 8 else 1

    @property
    def _sign(self) -> int:
        """The bit before those of the level."""
        return 1 << (8 + self._mantissa)

    def _floor(self, exponents: jax.Array) -> jax.Array:
        """For each block, the level that code zero would stand for."""
        binades = 1 << (self.bits - self.signed - self._mantissa)
        return (exponents.astype(jnp.int32) - (binades - 1)) * (1 << self._mantissa)

    def _value(self, bits: jax.Array) -> jax.Array:
        """The float32 that begins with this sign and level."""
        return lax.bitcast_convert_type(bits << (23 - self._mantissa), jnp.float32)


def _rounds_up(x: jax.Array, least: jax.Array, noise: jax.Array) -> jax.Array:
    """Whether to round up to each block's `least` value, which has the chance `|x| / least`.

    It goes up for large noise, as `upper_bits` does, and so whenever that has reached the value.
    """
    length = x.shape[-1]
    noisy = jnp.abs(x) + rounding.from_one_to_two(noise) * tiles.gradtx_spread(least, length)
    return noisy >= tiles.gradtx_spread(2 * least, length)


@jax.custom_jvp
def without_derivative(x: jax.Array) -> jax.Array:
    return x


@without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        'a moment or a sum that is stored in "int8" or "int4" cannot be differentiated, since '
        'integers carry no derivative to the next call. Store it in "bfloat16" or in float32.'
    )
