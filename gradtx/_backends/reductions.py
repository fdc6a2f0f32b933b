"""Reducing many leaves with XLA, in few kernels and without a temporary."""

import collections
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from gradtx._backends.jobs import Operand, Reduction, is_staging
from gradtx._backends.tiles import gradtx_sums
from gradtx._spec import numerics
from gradtx._spec.axes import on_auto_mesh
from gradtx._spec.numerics import sum_of_squares

# Many leaves this small are reduced as one array, which spares a kernel for each.
_SMALL, _MANY, _MOST = 4096, 8, 128


def reduce_all(operands: Sequence[Operand], reduction: Reduction) -> list[jax.Array]:
    groups = collections.defaultdict(list)
    for i, operand in enumerate(operands):
        kind = jax.typeof(operand.array)
        # On a mesh, joining arrays whose shardings differ would make devices exchange them.
        joinable = kind.size <= _SMALL and not on_auto_mesh(operand.array)
        groups[(kind, operand.dtype, id(operand.factor)) if joinable else i].append(operand)
    joined = []
    for group in groups.values():
        for batch in (group[i : i + _MOST] for i in range(0, len(group), _MOST)):
            if len(batch) >= _MANY:
                batch = [batch[0]._replace(array=_stacked([x.array for x in batch]))]
            joined += batch
    # Eagerly, one dispatch for each operand is quicker than one for each operation.
    run = _reduced_at_once if reduction is sum_of_squares and not is_staging() else reduced
    return [run(x.array, x.factor, x.dtype, reduction) for x in _unshared(joined)]


def squares_of_each(operands: Sequence[Operand]) -> list[jax.Array]:
    return [_squares(x.array, x.factor, x.dtype, x.runs) for x in _unshared(list(operands))]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _squares(
    array: jax.Array, factor: jax.Array | None, dtype: DTypeLike, runs: tuple[int, ...]
) -> jax.Array:
    return gradtx_sums(numerics.abs_sq(numerics.scaled(array, factor, dtype)), runs)


def reduced(
    array: jax.Array, factor: jax.Array | None, dtype: DTypeLike, reduction: Reduction
) -> jax.Array:
    return reduction(numerics.scaled(array, factor, dtype))


_reduced_at_once = jax.jit(reduced, static_argnums=(2, 3))
_stacked = jax.jit(jnp.stack, inline=True)


def _unshared(operands: list[Operand]) -> list[Operand]:
    """Operands whose values XLA cannot tell to be the ones that the update reads too.

    The CPU compiler would compute a widened or scaled gradient once for both and store it, which
    is a temporary the size of the model.
    """
    if not is_staging():
        return operands
    hidden = lax.optimization_barrier(
        [(x.array if x.array.dtype != x.dtype else None, x.factor) for x in operands]
    )
    return [
        operand._replace(array=operand.array if array is None else array, factor=factor)
        for operand, (array, factor) in zip(operands, hidden, strict=True)
    ]
