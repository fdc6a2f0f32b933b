"""Storing what a half-precision parameter lacks of its float32 value, the master weight."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from gradtx._spec.values import Value
from gradtx._storage import rounding
from gradtx._storage.layout import Layout
from gradtx._storage.slots import Slot, Store

# A slot for each dtype, so that the state records which one a remainder completes.
RESIDUALS = {jnp.dtype(name): f"{name}_residual" for name in ("bfloat16", "float16")}


class Residual(Value):
    slot: ClassVar[Slot]

    def __call__(self, stored: jax.Array, param: jax.Array) -> jax.Array:
        """The master weight."""
        raise NotImplementedError

    def encode(self, master: jax.Array, reached: jax.Array, dtype: DTypeLike) -> jax.Array:
        """What to store beside a parameter of `dtype` whose float32 value is `reached`."""
        raise NotImplementedError

    def encode_missed(self, master: jax.Array, reached: jax.Array, dtype: DTypeLike) -> jax.Array:
        """As `encode`, where a long step may have ended many spacings from the master weight."""
        return self.encode(master, reached, dtype)

    def moved(
        self, stored: jax.Array, param: jax.Array, update: jax.Array, noise: jax.Array
    ) -> jax.Array:
        """The master weight after an update, rounded by `noise` to one that can be stored."""
        return self(stored, param) + update

    def parameter(self, master: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The value of `dtype` that goes with a master weight, in float32."""
        return rounding.nearest(master, dtype)

    def store(self, layout: Layout) -> Store:
        store = self.slot.store(layout, None)
        assert store
        return store


class WideResidual(Residual):
    """A float32. One of more than two spacings belongs to a value that the user has replaced.

    The exception is marked by its last bit, which a remainder within a spacing does not need.
    """

    slot = Slot(exact=True)

    def __call__(self, stored: jax.Array, param: jax.Array) -> jax.Array:
        wide = param.astype(jnp.float32)
        # GCC does not vectorise a kernel that tests `bits & 1`.
        is_unmarked = (lax.bitcast_convert_type(stored, jnp.int32) << 31) >= 0
        return wide + jnp.where(_is_far(stored, wide, param.dtype) & is_unmarked, 0, stored)

    def encode(self, master: jax.Array, reached: jax.Array, dtype: DTypeLike) -> jax.Array:
        return master - reached

    def encode_missed(self, master: jax.Array, reached: jax.Array, dtype: DTypeLike) -> jax.Array:
        rest = master - reached
        mark = _is_far(rest, reached, dtype).astype(jnp.int32)
        bits = lax.bitcast_convert_type(rest, jnp.int32) | mark
        return rounding.with_tangent(lax.bitcast_convert_type(bits, jnp.float32), rest)


class ByteResidual(Residual):
    """A whole number of units, each a 256th of the parameter's spacing."""

    slot = Slot(exact=True, dtype="int8")

    def __call__(self, stored: jax.Array, param: jax.Array) -> jax.Array:
        wide = param.astype(jnp.float32)
        return wide + stored.astype(jnp.float32) * _unit(wide, param.dtype)

    def encode(self, master: jax.Array, reached: jax.Array, dtype: DTypeLike) -> jax.Array:
        return jnp.clip(jnp.round(_in_units(master - reached, _unit(reached, dtype))), -128, 127)

    def moved(
        self, stored: jax.Array, param: jax.Array, update: jax.Array, noise: jax.Array
    ) -> jax.Array:
        near = rounding.nearest(self(stored, param) + update, param.dtype)
        wide, unit = param.astype(jnp.float32), _unit(near, param.dtype)
        # The small terms are summed apart from the parameter, whose size would round them away.
        offset = (wide - near) + stored.astype(jnp.float32) * _unit(wide, param.dtype) + update
        units = _in_units(offset, unit)
        # It stays clear of a half, so that the sum's own rounding cannot move a whole number.
        dither = ((noise >> 16).astype(jnp.int32).astype(jnp.float32) - 32767.5) * 2.0**-16
        return near + jnp.round(units + dither) * unit

    def parameter(self, master: jax.Array, dtype: DTypeLike) -> jax.Array:
        nearest = rounding.nearest(master, dtype)
        unit = _unit(nearest, dtype)
        # A byte holds -128 but not 128, so a tie between two parameters goes to the upper one.
        return jnp.where(master - nearest > 127.5 * unit, nearest + 256 * unit, nearest)


def _is_far(remainder: jax.Array, x: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jnp.abs(remainder) > 512 * _unit(x, dtype)


def _unit(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A 256th of the spacing of `dtype` at `x`."""
    info = jnp.finfo(dtype)
    # The exponent stays where it is among the bits.
    exponent = lax.bitcast_convert_type(x, jnp.int32) & (0xFF << 23)
    shift = info.nmant + 8
    least = max(info.minexp + 127 - shift, 1)
    unit = jnp.maximum(exponent - (shift << 23), least << 23)
    return lax.bitcast_convert_type(unit, jnp.float32)


def _in_units(x: jax.Array, unit: jax.Array) -> jax.Array:
    """`x / unit` for a power of two, whose inverse has the opposite exponent."""
    bits = (254 << 23) - lax.bitcast_convert_type(unit, jnp.int32)
    return x * lax.bitcast_convert_type(bits, jnp.float32)
