"""Elementwise instructions in what a TPU's vector unit has: float32, int32 and masks.

A bfloat16 is held as the float32 of the same value, a narrow integer as the int32 of the same
value, and a uint32 as the int32 with the same bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends.kernel import Kernel, Unfusable
from gradtx._backends.listing import Instruction
from gradtx._backends.primitives import COPIES, EXACT_CAST, name_of
from gradtx._spec.jaxprs import bind

_FLOATS = {"float32", "bfloat16"}
_INTEGERS = {"int8", "int16", "int32", "uint8", "uint16", "uint32"}
_ORDERED = {"lt", "le", "gt", "ge"}
_ON_BITS = {"and", "or", "xor", "not"}
_ON_INTEGERS = {"add", "sub", "mul", "neg", "eq", "ne"} | _ON_BITS
_ON_SIGNED = {"max", "min", "abs", "sign", "clamp"} | _ORDERED
_SHIFTS = {"shift_left", "shift_right_logical", "shift_right_arithmetic"}
_SIGN_BIT = np.int32(-(2**31))


def held(x: jax.Array) -> jax.Array:
    """An array as a kernel holds it, except that a boolean is still an int32."""
    if x.dtype == jnp.uint32:
        return lax.bitcast_convert_type(x, jnp.int32)
    return x.astype(jnp.float32 if x.dtype.name in _FLOATS else jnp.int32)


def held_constant(x: np.ndarray) -> jax.Array:
    """`held` for a known scalar. It is converted here, since older compilers cannot bitcast one."""
    x = x.view(np.int32) if x.dtype == np.uint32 else x
    dtype = np.dtype(np.float32 if x.dtype.name in _FLOATS else np.int32)
    return lax.full((), x.astype(dtype), dtype)


def stored(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The inverse of `held`."""
    return lax.bitcast_convert_type(x, dtype) if dtype == jnp.uint32 else x.astype(dtype)


def check_dtype(dtype: np.dtype) -> None:
    if dtype.name not in {"bool"} | _FLOATS | _INTEGERS:
        raise Unfusable(f"the TPU's kernels have no {dtype}")


def apply(kernel: Kernel, instruction: Instruction, given: list[jax.Array]) -> jax.Array:
    """The instruction's result, from inputs that all have its shape."""
    name, settings, x = name_of(instruction), instruction.equation.params, given[0]
    source, target = kernel.dtype(instruction.inputs[0]), kernel.dtype(instruction.outputs[0])
    if name in COPIES or name == EXACT_CAST:
        return x
    if name == "convert_element_type":
        return _converted(x, source, target)
    if name == "bitcast_convert_type" and source.itemsize == target.itemsize == 4:
        return lax.bitcast_convert_type(x, jnp.float32 if target == jnp.float32 else jnp.int32)
    if name == "select_n" and source.kind == "b":
        if target.kind == "b":
            return (x & given[2]) | (~x & given[1])
        return lax.select(x, given[2], given[1])
    if source.name in _FLOATS and name != "bitcast_convert_type":
        if (mask := kernel.patterns.mask_of(instruction)) is not None:
            return jnp.where(given[mask] != 0, given[1 - mask], 0)
        if name == "is_finite":
            return jnp.abs(x) < np.inf
        if name == "reduce_precision":
            return _reduce_precision(x, settings["exponent_bits"], settings["mantissa_bits"])
        return _narrowed(bind(instruction.equation, given)[0], target)
    if source == jnp.uint32 and name in _ORDERED:
        return bind(instruction.equation, [y ^ _SIGN_BIT for y in given])[0]
    if source == jnp.uint32 and name in ("max", "min"):
        return bind(instruction.equation, [y ^ _SIGN_BIT for y in given])[0] ^ _SIGN_BIT
    if name in _native(source):
        return _narrowed(bind(instruction.equation, given)[0], target)
    raise Unfusable(f"the TPU's kernels have no `{name}` for {source}")


def _native(dtype: np.dtype) -> set[str]:
    """The instructions that mean the same on an integer or a boolean as on what holds it."""
    if dtype.name not in _INTEGERS:
        return _ON_BITS
    if dtype == jnp.uint32:
        return _ON_INTEGERS | _SHIFTS
    return _ON_INTEGERS | _ON_SIGNED | (_SHIFTS if dtype == jnp.int32 else set())


def _converted(x: jax.Array, source: np.dtype, target: np.dtype) -> jax.Array:
    if source == target:
        return x
    if target.kind == "b":
        return x != 0
    if source.kind == "b":
        return x.astype(jnp.int32).astype(jnp.float32 if target.name in _FLOATS else jnp.int32)
    if source == jnp.uint32 and target.name in _FLOATS:
        high, low = lax.shift_right_logical(x, np.int32(16)), x & 0xFFFF
        x = high.astype(jnp.float32) * 2.0**16 + low.astype(jnp.float32)
    if target.name in _FLOATS:
        return _narrowed(x.astype(jnp.float32), target)
    if source.name in _FLOATS:
        if target == jnp.uint32:
            raise Unfusable(f"the TPU's kernels cannot convert {source} to {target}")
        limits = np.iinfo(target)
        within = jnp.clip(x, float(limits.min), float(limits.max))
        return jnp.where(jnp.isnan(x), 0, within).astype(jnp.int32)
    return _narrowed(x, target)


def _narrowed(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds a float, or wraps an integer around, as computing in `dtype` would have."""
    if dtype == jnp.bfloat16:
        return _reduce_precision(x, 8, 7)
    spare = 32 - 8 * dtype.itemsize
    if dtype.kind == "i" and spare:
        return x << spare >> spare
    if dtype.kind == "u" and spare:
        return x & np.iinfo(dtype).max
    return x


def _reduce_precision(x: jax.Array, exponent_bits: int, mantissa_bits: int) -> Any:
    """`lax.reduce_precision`, which Pallas lacks."""
    bits, dropped = lax.bitcast_convert_type(x, jnp.int32), 23 - mantissa_bits
    if dropped > 0:
        below_half, is_odd = 2 ** (dropped - 1) - 1, (bits >> dropped) & 1
        bits = (bits + below_half + is_odd) & -(2**dropped)
    if exponent_bits < 8:
        exponent, most = ((bits >> 23) & 0xFF) - 127, 2 ** (exponent_bits - 1) - 1
        zero = bits & _SIGN_BIT
        bits = jnp.where(exponent > most, zero | 0x7F800000, bits)
        bits = jnp.where(exponent <= -most, zero, bits)
    return jnp.where(jnp.isnan(x), x, lax.bitcast_convert_type(bits, jnp.float32))
