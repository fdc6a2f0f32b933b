"""Calling built kernels from a JAX program."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.cpu.build import find_compiler, registered
from gradtx._backends.cpu.source import Source
from gradtx._backends.jobs import Operand
from gradtx._backends.kernel import Kernel, Unfusable, listing_of
from gradtx._spec import numerics

# A call for each leaf is slow to run, and one call for all leaves is slow to compile.
_LEAVES_PER_CALL = 12
_SUMS_PER_CALL = 64


def check(kernel: Kernel) -> None:
    """Raises `Unfusable` unless C can be written for the kernel, and there is a compiler."""
    Source(kernel)
    find_compiler()


def runner(kernel: Kernel) -> Callable[[list[list[Any]]], list[Sequence[Any]]]:
    source = Source(kernel)
    target, width = registered(source.text), len(kernel.outputs)
    results = [
        jax.ShapeDtypeStruct(kernel.listing.types[i].shape, kernel.dtype(i)) for i in kernel.outputs
    ]

    def call(leaves: list[list[Any]]) -> list[Sequence[Any]]:
        aliases = {
            2 + n * len(source.arrays) + source.arrays.index(old): n * width
            + kernel.outputs.index(new)
            for n in range(len(leaves))
            for new, old in kernel.overwrites.items()
        }
        function = jax.ffi.ffi_call(target, results * len(leaves), input_output_aliases=aliases)
        flat = function(*_arguments(source, leaves))
        return [flat[n * width : (n + 1) * width] for n in range(len(leaves))]

    return lambda leaves: [x for batch in _batches(leaves, _LEAVES_PER_CALL) for x in call(batch)]


def can_sum(operands: Sequence[Operand], build: bool = False) -> bool:
    """Whether `sums_of_squares` takes these operands."""
    try:
        for dtype, wide in {(operand.array.dtype, operand.dtype) for operand in operands}:
            source = _squares(dtype, wide)
            registered(source.text) if build else find_compiler()
    except Unfusable:
        return False
    return True


def sums_of_squares(operands: Sequence[Operand]) -> list[jax.Array]:
    groups, one = collections.defaultdict(list), np.float32(1)
    for array, factor, dtype in operands:
        groups[_squares(array.dtype, dtype)].append([array, one if factor is None else factor])
    total = jax.ShapeDtypeStruct((), jnp.float32)
    return [
        jax.ffi.ffi_call(registered(source.text), total)(*_arguments(source, batch))
        for source, leaves in groups.items()
        for batch in _batches(leaves, _SUMS_PER_CALL)
    ]


@functools.cache
def _squares(dtype: np.dtype, wide: np.dtype) -> Source:
    """A kernel's C holds no shape, so any will do here."""
    trace = jax.make_jaxpr(lambda x, factor: numerics.abs_sq(numerics.scaled(x, factor, wide)))
    closed = trace(jax.ShapeDtypeStruct((2,), dtype), np.float32(1))
    listing = listing_of(closed)
    return Source(Kernel(listing, [0], {listing.outputs[0]: None}), sums=True)


def _batches(leaves: list[list[Any]], most: int) -> list[list[list[Any]]]:
    return [leaves[i : i + most] for i in range(0, len(leaves), most)]


def _arguments(source: Source, leaves: list[list[Any]]) -> list[Any]:
    """All scalars in one vector, a table of each leaf's places in it, and then the arrays."""
    kernel, scalars, table, arrays = source.kernel, dict[int, tuple[int, Any]](), [], []
    for operands in leaves:
        values = dict(zip(kernel.operands, operands, strict=True)) | kernel.constants
        own = [values[i] for i in source.scalars]
        table.append([scalars.setdefault(id(x), (len(scalars), x))[0] for x in own])
        arrays += [values[i] for i in source.arrays]
    words = [_word(x) for _, x in scalars.values()]
    # The last word and column are not read. They keep both arrays from being empty.
    vector = jnp.stack([*words, np.uint32(0)])
    return [vector, np.array([[*row, 0] for row in table], np.int32), *arrays]


def _word(x: Any) -> Any:
    """A scalar as the 32 bits in which a kernel holds it."""
    xp: Any = np if isinstance(x, np.ndarray | np.generic) else jnp
    x = xp.reshape(x, ())
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = x.view(f"uint{8 * x.dtype.itemsize}")
    return x.astype(np.uint32)
