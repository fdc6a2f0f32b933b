"""Making a device finish one large leaf before it starts on the next.

XLA's CPU back end runs a loop for each output, and does the first loop of every leaf before the
second of any. By then the leaf has left the cache, and the temporaries of all leaves are alive at
once. A dependence on the previous leaf keeps a leaf's loops together, and what happens inside a
`cond` is scheduled on its own, in scratch space that the next one reuses.

The TPU's compiler, left to choose the order, may copy most leaves and their slots into on-chip
memory and back. The GPU's needs no help.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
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


def after(earlier: jax.Array | None, leaf: Leaf, count: jax.Array) -> Leaf:
    """The leaf, whose value is not ready until `earlier` is."""
    if earlier is None or not jax.typeof(earlier).sharding.mesh.empty:
        return leaf  # Reading one element of a sharded array would be a collective.
    factor = np.float32(1) if leaf.factor is None else leaf.factor
    waiting = lax.platform_dependent(
        cpu=lambda: jnp.where((count >= 0) | (earlier[(0,) * earlier.ndim] == 0), factor, 0),
        tpu=lambda: lax.optimization_barrier((earlier, factor))[1],
        default=lambda: factor,
    )
    return leaf._replace(factor=waiting)


def turn(leaf: Leaf) -> int:
    """Sorts the queue. The largest leaf goes last, whatever its name, which suits the TPU best."""
    return leaf.layout.size
