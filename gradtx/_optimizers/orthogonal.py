"""The Newton-Schulz iteration, which pushes all singular values of a matrix towards one."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._backends import hints
from gradtx._spec.numerics import abs_sq, ratio, sqrt
from gradtx._spec.plain import Scalar

Quintic = tuple[float, ...]
"""The `(a, b, c)` of one step, which maps each singular value `s` to `as + bs³ + cs⁵`."""

_SAFE_MAGNITUDE = 2.0**14
"""The bounds sum up to fourth powers of the elements. Below this, that cannot overflow float32."""

_GRAM_FLOOR = 1e-8
_LARGE = 128


def adjoint(x: jax.Array) -> jax.Array:
    return jnp.conj(x.mT)


def orthogonalize(
    x: jax.Array, steps: Sequence[Quintic], bound: str, eps: Scalar, in_bfloat16: bool = False
) -> jax.Array:
    """Nearly `U Vᵀ` for each matrix `U S Vᵀ` in the last two axes."""
    x = _contracted(x, bound, eps)
    singly = functools.partial(_iterate, runs=[[step] for step in steps])
    if in_bfloat16 and not jnp.iscomplexobj(x):
        return _iterate_in_bfloat16(x, steps)
    short, long = sorted(x.shape[-2:])
    if 2 * long <= 3 * short or short < _LARGE:
        return singly(x)
    # Taking steps in runs is faster for a large, oblong matrix, but adds rounding error. That is
    # harmless only on the CPU: accelerators round a product's operands to 8 bits.
    in_runs = functools.partial(_iterate, runs=_runs(steps))
    return hints.by_precision_of_products(x, exact=in_runs, rounded=singly)


def _is_tall(x: jax.Array) -> bool:
    return x.shape[-2] > x.shape[-1]


def _gram(x: jax.Array) -> jax.Array:
    """The smaller of the two Gram matrices. Transposing a tall `x` instead is slower on the CPU."""
    return adjoint(x) @ x if _is_tall(x) else x @ adjoint(x)


def _multiplied(x: jax.Array, p: jax.Array) -> jax.Array:
    """`x` times a polynomial `p` in its Gram matrix, on the side where that fits.

    `p` equals its adjoint only up to rounding. Without the adjoint, a tall `x` would get the steps
    of a run in reverse order, which multiplies the error by up to ten.
    """
    return x @ adjoint(p) if _is_tall(x) else p @ x


def _runs(steps: Sequence[Quintic]) -> list[Sequence[Quintic]]:
    """Cuts the steps into pairs that share a Gram matrix. An odd step joins the last pair.

    A run of three has several times a pair's rounding error. So it comes last, where no later
    step amplifies that error.
    """
    runs: list[Sequence[Quintic]] = []
    while len(steps) > 3:
        runs.append(steps[:2])
        steps = steps[2:]
    return [*runs, steps] if steps else runs


def _iterate(x: jax.Array, runs: Sequence[Sequence[Quintic]]) -> jax.Array:
    """Takes the steps, and goes back to `x` for a new Gram matrix at the start of each run.

    A step multiplies `x` by `aI + P`, where `P` is a polynomial in the Gram matrix. The two terms
    stay apart. If their sum went through a product, rounding would put noise into directions in
    which `x` is zero, and the later steps would raise that noise to one.
    """
    for first, *later in runs:
        gram = _gram(x)
        a, p = _step(gram, first)
        for step in later:
            # The next Gram matrix follows from this one, which trades two products with x for
            # three small ones.
            half = a * gram + p @ gram
            next_a, next_p = _step(a * half + half @ p, step)
            a, p = next_a * a, next_a * p + a * next_p + next_p @ p
        x = a * x + _multiplied(x, p)
    return x


def _iterate_in_bfloat16(x: jax.Array, steps: Sequence[Quintic]) -> jax.Array:
    """Single steps, with all matrices kept in bfloat16. Sums and coefficients stay wide."""
    # Older JAX cannot compute `x.mT @ x` in bfloat16 on the CPU. So a tall `x` is transposed, and
    # the barrier keeps XLA from folding any transpose back into the product.
    if _is_tall(x):
        return _iterate_in_bfloat16(x.mT, steps).mT
    wide, x = x.dtype, hints.opaque(x.astype(jnp.bfloat16))
    product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
    for a, b, c in steps:
        gram = product(x, x.mT).astype(x.dtype)
        p = (b * gram.astype(jnp.float32) + c * product(gram, gram)).astype(x.dtype)
        x = (a * x.astype(jnp.float32) + product(p, x)).astype(x.dtype)
    return x.astype(wide)


def _step(gram: jax.Array, step: Quintic) -> tuple[float, jax.Array]:
    """The `a` and `P` of one step."""
    a, b, c = step
    return a, b * gram + c * (gram @ gram)


def _contracted(x: jax.Array, bound: str, eps: Scalar) -> jax.Array:
    """`x` with singular values of at most one, where the iteration converges."""
    shrink = safe_scale(x)
    x, eps = shrink * x, shrink * eps
    if bound == "frobenius":
        return x * ratio(1.0, frobenius(x) + eps)
    gram = _gram(x)
    if bound == "spectral":
        return x * ratio(1.0, sqrt(jnp.linalg.eigvalsh(gram)[..., -1:, None]) + eps)
    if bound == "aol":
        square = jnp.abs(gram).sum(-2 if _is_tall(x) else -1, keepdims=True)
    else:
        square = frobenius(gram)
    floor = jnp.maximum(_GRAM_FLOOR * shrink**2, jnp.finfo(shrink.dtype).tiny)
    return x * lax.rsqrt(jnp.maximum(square, floor))


def safe_scale(x: jax.Array) -> jax.Array:
    """A factor for each matrix that keeps its norm from overflowing: one, unless `x` is huge."""
    largest = jnp.abs(x).max((-2, -1), keepdims=True, initial=_SAFE_MAGNITUDE)
    return lax.stop_gradient(_SAFE_MAGNITUDE / largest)


def frobenius(x: jax.Array) -> jax.Array:
    return sqrt(abs_sq(x).sum((-2, -1), keepdims=True))
