"""The Newton-Schulz iteration, which pushes all singular values of a matrix towards one."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._backends import hints
from gradtx._spec.arguments import (
    Scalar,
)
from gradtx._spec.numerics import abs_sq, ratio, sqrt

Quintic = tuple[float, ...]
"""The `(a, b, c)` of one step, which maps each singular value `s` to `as + bs³ + cs⁵`."""

_GRAM_FLOOR = 1e-8
_LARGE = 128


def adjoint(x: jax.Array) -> jax.Array:
    return jnp.conj(x.mT)


def orthogonalize(x: jax.Array, steps: Sequence[Quintic], bound: str, eps: Scalar) -> jax.Array:
    """Nearly `U Vᵀ` for each matrix `U S Vᵀ` in the last two axes."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalize(x.mT, steps, bound, eps).mT
    x = x * _contraction(x, bound, eps)
    singly = functools.partial(_iterate, steps=steps, stride=1)
    if 2 * x.shape[-1] <= 3 * x.shape[-2] or x.shape[-2] < _LARGE:
        return singly(x)
    # Taking steps in pairs is faster for a large, oblong matrix, but doubles the rounding error.
    # That is harmless only on the CPU: accelerators round a product's operands to 8 bits.
    in_pairs = functools.partial(_iterate, steps=steps, stride=2)
    return hints.by_precision_of_products(x, exact=in_pairs, rounded=singly)


def _iterate(x: jax.Array, steps: Sequence[Quintic], stride: int) -> jax.Array:
    """Takes the steps, and goes back to `x` for a new Gram matrix after every `stride` of them.

    A step multiplies `x` by `aI + P`, where `P` is a polynomial in the Gram matrix. The two terms
    stay apart. If their sum went through a product, rounding would put noise into directions in
    which `x` is zero, and the later steps would raise that noise to one.
    """
    for start in range(0, len(steps), stride):
        gram = x @ adjoint(x)
        a, p = _step(gram, steps[start])
        for step in steps[start + 1 : start + stride]:
            # The next Gram matrix follows from this one, which trades two products with x for
            # three small ones.
            half = a * gram + p @ gram
            next_a, next_p = _step(a * half + half @ p, step)
            a, p = next_a * a, next_a * p + a * next_p + next_p @ p
        x = a * x + p @ x
    return x


def _step(gram: jax.Array, step: Quintic) -> tuple[float, jax.Array]:
    """The `a` and `P` of one step."""
    a, b, c = step
    return a, b * gram + c * (gram @ gram)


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
