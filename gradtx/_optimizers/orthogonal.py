"""The Newton-Schulz iteration, which pushes all singular values of a matrix towards one."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._core.arguments import (
    Scalar,
)
from gradtx._core.numerics import abs_sq, ratio, sqrt

Quintic = tuple[float, ...]
"""The `(a, b, c)` of one step, which maps each singular value `s` to `as + bs³ + cs⁵`."""

_GRAM_FLOOR = 1e-8


def adjoint(x: jax.Array) -> jax.Array:
    return jnp.conj(x.mT)


def orthogonalize(x: jax.Array, steps: Sequence[Quintic], bound: str, eps: Scalar) -> jax.Array:
    """Nearly `U Vᵀ` for each matrix `U S Vᵀ` in the last two axes."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalize(x.mT, steps, bound, eps).mT
    x = x * _contraction(x, bound, eps)
    # A step multiplies x by a polynomial in its Gram matrix, so the next Gram matrix follows from
    # this one. That trades two products with x for three small ones. It also magnifies rounding
    # errors, so every other step starts again from x.
    stride = 2 if 2 * x.shape[-1] > 3 * x.shape[-2] else 1
    for start in range(0, len(steps), stride):
        gram = x @ adjoint(x)
        factor = _polynomial(gram, steps[start])
        for step in steps[start + 1 : start + stride]:
            factor = _polynomial(factor @ gram @ factor, step) @ factor
        x = factor @ x
    return x


def _polynomial(gram: jax.Array, step: Quintic) -> jax.Array:
    a, b, c = step
    identity = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)
    return a * identity + b * gram + c * (gram @ gram)


def _contraction(x: jax.Array, bound: str, eps: Scalar) -> jax.Array:
    """A factor that brings the singular values to at most one, where the iteration converges."""
    if bound == "frobenius":
        return ratio(1.0, _frobenius(x) + eps)
    gram = x @ adjoint(x)
    if bound == "spectral":
        return ratio(1.0, sqrt(jnp.linalg.eigvalsh(gram)[..., -1:, None]) + eps)
    square = jnp.abs(gram).sum(-1, keepdims=True) if bound == "aol" else _frobenius(gram)
    return lax.rsqrt(jnp.maximum(square, _GRAM_FLOOR))


def _frobenius(x: jax.Array) -> jax.Array:
    return sqrt(abs_sq(x).sum((-2, -1), keepdims=True))
