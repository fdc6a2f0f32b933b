"""Calling built kernels from a JAX program."""

import collections
import functools
import itertools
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

    def call(arguments: list[Any]) -> list[Sequence[Any]]:
        count = len(arguments[1])
        aliases = {}
        for n in range(count):
            for new, old in kernel.overwrites.items():
                place = 2 + n * len(source.arrays) + source.arrays.index(old)
                aliases[place] = n * width + kernel.outputs.index(new)
        flat = jax.ffi.ffi_call(target, results * count, input_output_aliases=aliases)(*arguments)
        return [flat[n * width : (n + 1) * width] for n in range(count)]

    def run(leaves: list[list[Any]]) -> list[Sequence[Any]]:
        return [x for batch in _batches(source, leaves, _LEAVES_PER_CALL) for x in call(batch)]

    return run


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
        jax.ffi.ffi_call(registered(source.text), total)(*batch)
        for source, leaves in groups.items()
        for batch in _batches(source, leaves, _SUMS_PER_CALL)
    ]


@functools.cache
def _squares(dtype: np.dtype, wide: np.dtype) -> Source:
    """A kernel's C holds no shape, so any will do here."""
    trace = jax.make_jaxpr(lambda x, factor: numerics.abs_sq(numerics.scaled(x, factor, wide)))
    closed = trace(jax.ShapeDtypeStruct((2,), dtype), np.float32(1))
    listing = listing_of(closed)
    return Source(Kernel(listing, [0], {listing.outputs[0]: None}), sums=True)


def _batches(source: Source, leaves: list[list[Any]], most: int) -> list[list[Any]]:
    """Each call's arguments: all scalars, a table of its leaves' places in them, and the arrays."""
    kernel, scalars, table, arrays = source.kernel, dict[int, tuple[int, Any]](), [], []
    for operands in leaves:
        values = dict(zip(kernel.operands, operands, strict=True)) | kernel.constants
        own = [values[i] for i in source.scalars]
        table.append([scalars.setdefault(id(x), (len(scalars), x))[0] for x in own])
        arrays.append([values[i] for i in source.arrays])
    words = [_word(x) for _, x in scalars.values()]
    # The last word and column are not read. They keep both arrays from being empty.
    vector = jnp.stack([*words, np.uint32(0)])
    places = np.array([[*row, 0] for row in table], np.int32)
    return [
        [vector, places[i : i + most], *itertools.chain(*arrays[i : i + most])]
        for i in range(0, len(leaves), most)
    ]


def _word(x: Any) -> Any:
    """A scalar as the 32 bits in which a kernel holds it."""
    xp: Any = np if isinstance(x, np.ndarray | np.generic) else jnp
    x = xp.reshape(x, ())
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = x.view(f"uint{8 * x.dtype.itemsize}")
    return x.astype(np.uint32)
