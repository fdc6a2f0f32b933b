"""Calling built kernels from a JAX program."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.cpu.build import find_compiler, registered
from gradtx._backends.cpu.source import Source
from gradtx._backends.jobs import Operand
from gradtx._backends.kernel import Kernel, Unfusable, listing_of
from gradtx._backends.tiles import gradtx_sums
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
    """Whether `sums_of_squares` and `squares_of_each` take these operands."""
    try:
        for dtype, wide in {(operand.array.dtype, operand.dtype) for operand in operands}:
            source = _squares(dtype, wide, True)
            registered(source.text) if build else find_compiler()
    except Unfusable:
        return False
    return True


def sums_of_squares(operands: Sequence[Operand]) -> list[jax.Array]:
    total = jax.ShapeDtypeStruct((), jnp.float32)
    return [call(total) for _, call in _summing_calls(operands, total=True)]


def squares_of_each(operands: Sequence[Operand]) -> list[jax.Array]:
    results = dict[int, jax.Array]()
    for own, call in _summing_calls(operands, total=False):
        types = [jax.ShapeDtypeStruct(operands[i].runs, jnp.float32) for i in own]
        results.update(zip(own, call(types), strict=True))
    return [results[i] for i in range(len(operands))]


def _summing_calls(operands: Sequence[Operand], total: bool) -> Iterator[tuple[list[int], Any]]:
    """For each call, which operands it takes, and a function from its results' types to them."""
    groups, one = collections.defaultdict[Source, Any](dict), np.float32(1)
    for i, x in enumerate(operands):
        factor = one if x.factor is None else x.factor
        groups[_squares(x.array.dtype, x.dtype, total)][i] = [x.array, factor]

    def call(source: Source, batch: list[Any], types: Any) -> Any:
        return jax.ffi.ffi_call(registered(source.text), types)(*batch)

    for source, leaves in groups.items():
        for n, batch in enumerate(_batches(source, list(leaves.values()), _SUMS_PER_CALL)):
            own = list(leaves)[n * _SUMS_PER_CALL : (n + 1) * _SUMS_PER_CALL]
            yield own, functools.partial(call, source, batch)


@functools.cache
def _squares(dtype: np.dtype, wide: np.dtype, total: bool) -> Source:
    """A kernel's C holds no shape, so any will do here."""

    def squares(x: jax.Array, factor: jax.Array) -> Any:
        return gradtx_sums(numerics.abs_sq(numerics.scaled(x, factor, wide)), ())

    listing = listing_of(jax.make_jaxpr(squares)(jax.ShapeDtypeStruct((2,), dtype), np.float32(1)))
    return Source(Kernel(listing, [0], {listing.outputs[0]: None}), total)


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


def _word(x: object) -> Any:
    """A scalar as the 32 bits in which a kernel holds it."""
    xp: Any = np if isinstance(x, np.ndarray | np.generic) else jnp
    x = xp.reshape(x, ())
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = x.view(f"uint{8 * x.dtype.itemsize}")
    return x.astype(np.uint32)
