"""Making the CPU finish one large leaf before it starts on the next. Other devices need no help.

XLA's CPU back end runs a loop for each output, and does the first loop of every leaf before the
second of any. By then the leaf has left the cache, and the temporaries of all leaves are alive at
once. A dependence on the previous leaf keeps a leaf's loops together, and what happens inside a
`cond` is scheduled on its own, in scratch space that the next one reuses.
"""

from collections.abc import Callable
from typing import Any, TypeVar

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


def after(earlier: jax.Array, x: Any, count: jax.Array) -> Any:
    """`x`, which on the CPU is not computed until `earlier` has been."""

    if not jax.typeof(earlier).sharding.mesh.empty:
        return x  # Reading one element of a sharded array would be a collective.

    def wait() -> jax.Array:
        return jnp.where((count >= 0) | (earlier[(0,) * earlier.ndim] == 0), x, 0)

    return lax.platform_dependent(cpu=wait, default=lambda: x)
