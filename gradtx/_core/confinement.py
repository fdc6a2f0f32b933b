"""Keeping the temporaries of a large leaf to that leaf, on the CPU.

XLA's CPU back end has no loop with several outputs. Where two outputs each read the other's old
value it makes copies, and it schedules those of all leaves first, which costs as much memory as
the model. What happens inside a `cond` is scheduled on its own and reuses one scratch space.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._core.flow import Leaf

T = TypeVar("T")

_LARGE = 2**16


def is_large(leaf: Leaf) -> bool:
    return isinstance(leaf.raw, jax.core.Tracer) and leaf.raw.size >= _LARGE and leaf.rows is None


def confined(compute: Callable[[], T], never: T, count: jax.Array) -> T:
    """`compute()`, behind a branch that is always taken. `never` has the types of its result."""
    return lax.platform_dependent(
        cpu=lambda: lax.cond(count >= 0, compute, lambda: never), default=compute
    )


def after(earlier: jax.Array, x: jax.Array, count: jax.Array) -> jax.Array:
    """`x`, which on the CPU is not computed until `earlier` has been."""

    def wait() -> jax.Array:
        return jnp.where((count >= 0) | (earlier[(0,) * earlier.ndim] == 0), x, 0)

    return lax.platform_dependent(cpu=wait, default=lambda: x)
