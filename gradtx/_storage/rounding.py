"""Rounding a float32 to fewer bits: without bias, by noise, or to the nearest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from gradtx._backends.tiles import gradtx_exact_cast

_NAN = np.uint32(0x7FC00000)


def upper_bits(x: jax.Array, kept: int, noise: jax.Array) -> jax.Array:
    """The sign, the exponent and `kept` bits of a float32's mantissa, rounded stochastically."""
    return jnp.where(jnp.isnan(x), _NAN, _noisy_bits(x, kept, noise)) >> (23 - kept)


def from_one_to_two(noise: jax.Array) -> jax.Array:
    """A uniform uint32 as a uniform float32, which is larger where that is."""
    return lax.bitcast_convert_type((noise >> 9) | (127 << 23), jnp.float32)


def _noisy_bits(x: jax.Array, kept: int, noise: jax.Array) -> jax.Array:
    """Its bits, with noise added to those that will be dropped. A NaN may become a number."""
    return lax.bitcast_convert_type(x, jnp.uint32) + (noise >> (9 + kept))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_stochastically(x: jax.Array, dtype: DTypeLike, noise: jax.Array) -> jax.Array:
    """Rounds a float32 to one of its two neighbours in `dtype`, with itself as the mean."""
    info = jnp.finfo(dtype)
    if not np.isinf(np.array(np.inf).astype(dtype)):  # Beyond its largest value there is only NaN.
        x = jnp.where(jnp.isinf(x), x, jnp.clip(x, float(info.min), float(info.max)))
    elif info.maxexp < np.finfo(np.float32).maxexp:  # Only what would overflow anyway may do so.
        overflows = jnp.abs(x) >= (float(info.max) + 2.0**info.maxexp) / 2
        x = jnp.where(overflows, x, jnp.clip(x, float(info.min), float(info.max)))

    def rounded(y: jax.Array) -> jax.Array:
        bits = _noisy_bits(y, info.nmant, noise) & np.uint32(2**32 - 2 ** (23 - info.nmant))
        number = lax.bitcast_convert_type(bits, jnp.float32)
        return lax.select(lax.ne(y, y), y, number)

    if info.minexp <= np.finfo(np.float32).minexp:
        return gradtx_exact_cast(rounded(x), jnp.dtype(dtype))
    # Subnormals have the spacing of the first binade, so they are rounded there.
    smallest = float(info.tiny)
    shift = jnp.where(jnp.abs(x) < smallest, jnp.copysign(smallest, x), 0)
    return jnp.copysign(rounded(x + shift) - shift, x).astype(dtype)


@round_stochastically.defjvp
def _round_jvp(dtype: DTypeLike, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, noise = primals
    return _following(round_stochastically(x, dtype, noise), x), tangents[0].astype(dtype)


def _following(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    """`rounded`, with the derivative of `exact`. Inside a `scan`, a second one ignores any rule."""
    finite = jnp.where(jnp.isfinite(exact), exact, 0)
    return lax.stop_gradient(rounded) - (lax.stop_gradient(finite) - finite).astype(rounded.dtype)


def neighbours(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """The two values that `round_stochastically` chooses from, the one nearer to zero first."""
    least, most = jnp.uint32(0), jnp.uint32(2**32 - 1)
    return round_stochastically(x, dtype, least), round_stochastically(x, dtype, most)


def nearest(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` rounded to `dtype` but still wide, in a way that XLA cannot optimise away."""
    info = jnp.finfo(dtype)
    # A format without infinities, such as float8_e4m3fn, has one more binade than its bits suggest.
    exponent_bits = info.nexp + (
        info.maxexp > 2 ** (info.nexp - 1) or info.minexp < 2 - info.maxexp
    )
    rounded = lax.reduce_precision(x, exponent_bits, info.nmant)
    if info.minexp <= np.finfo(np.float32).minexp:
        return rounded
    step = float(info.smallest_subnormal)  # `reduce_precision` flushes these to zero.
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / step) * step, rounded)


@jax.custom_jvp
def with_tangent(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    """The rounded value, which is differentiated as if it were the exact one."""
    return rounded


with_tangent.defjvp(lambda primals, tangents: (_following(*primals), tangents[1]))
