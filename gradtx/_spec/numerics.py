"""Small pieces of arithmetic that many rules share."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from gradtx._spec.plain import Scalar


@functools.cache
def wide(dtype: DTypeLike) -> np.dtype:
    """The dtype in which arithmetic on `dtype` is done: at least float32."""
    dtype = jnp.dtype(dtype)
    return dtype if dtype.itemsize >= 4 else jnp.dtype("float32")


@functools.cache
def real(dtype: Any) -> np.dtype:
    """The dtype of the magnitude of a `wide(dtype)`."""
    return jnp.dtype(jnp.finfo(wide(dtype)).dtype)


def cast(x: Any, dtype: Any) -> jax.Array:
    """`x` as a strongly typed array. Traces nothing when it already is one."""
    if isinstance(x, jax.Array) and x.dtype == dtype and not jax.typeof(x).weak_type:
        return x
    return jnp.asarray(x, dtype)


def is_real(x: object) -> bool:
    """Whether `x` is a floating-point number or array."""
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def abs_sq(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def sum_of_squares(x: jax.Array) -> jax.Array:
    return jnp.sum(abs_sq(x))


def scaled(x: object, factor: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    """`x` in `dtype`, times `factor` unless that is `None`."""
    return cast(x, dtype) if factor is None else cast(x, dtype) * cast(factor, dtype)


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """`jnp.sqrt` with a derivative of zero at zero, so that updates can be differentiated there."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = sqrt(primals[0])
    return root, tangents[0] * ratio(0.5, root)


def ratio(numerator: Scalar, denominator: jax.Array, otherwise: Scalar = 0.0) -> jax.Array:
    """`numerator / denominator`, or `otherwise` where the denominator is zero."""
    zero = denominator == 0
    return jnp.where(zero, otherwise, numerator / jnp.where(zero, 1, denominator))


def mix(average: jax.Array, x: jax.Array, decay: Scalar) -> jax.Array:
    """One step of an exponential moving average."""
    return decay * average + (1 - decay) * x


def debias(decay: Scalar, t: jax.Array) -> jax.Array:
    """`1 / (1 - decay**t)`, without the cancellation that costs float32 two of its digits."""
    if isinstance(decay, int | float):
        return -1 / jnp.expm1(t * (math.log(decay) if decay else -math.inf))
    # Far from one nothing cancels, and the power has the derivative at zero that the log lacks.
    decay = cast(decay, t.dtype)
    near_one = decay > 0.5
    by_log = -jnp.expm1(t * jnp.log(jnp.where(near_one, decay, 0.5)))
    return 1 / jnp.where(near_one, by_log, 1 - decay**t)


increment = optax.safe_increment


def next_count(count: jax.Array) -> jax.Array:
    """`count + 1`. From the largest value it falls back by 2**24, which is less than 1%.

    Schedules so stay where they are, while noise that is drawn from the count keeps changing.
    """
    largest = jnp.iinfo(jnp.result_type(count)).max
    return jnp.where(count == largest, largest - 2**24, count + 1)


def select(keep: jax.Array | None, new: jax.Array, old: Any) -> jax.Array:
    """`new` where `keep` holds, else `old`. `None` stands for everywhere."""
    return new if keep is None else jnp.where(keep, new, old)


def both(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    """The conjunction of two conditions, where `None` is true."""
    return a if b is None else b if a is None else a & b


def no_change(dtype: DTypeLike) -> np.ndarray:
    """The update that changes no bit. It is minus zero, because -0.0 + 0.0 is +0.0."""
    return -np.zeros((), dtype)
