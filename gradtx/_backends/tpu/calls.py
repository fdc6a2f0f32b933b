"""Calling a kernel through Pallas, where that moves fewer bytes than XLA's own loops."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from gradtx._backends.kernel import Extent, Kernel, Unfusable
from gradtx._backends.primitives import BLOCK_MAX, name_of
from gradtx._backends.tiles import BLOCK
from gradtx._backends.tpu import arithmetic
from gradtx._backends.tpu.body import Tile
from gradtx._backends.tpu.tiling import tiling_for
from gradtx._spec import compat

_SMALL = 2**16
"""XLA keeps the temporaries of a leaf with fewer elements on the chip."""


def beats_xla(kernel: Kernel) -> bool:
    """Whether XLA would make several passes over the leaf, with temporaries between them.

    It does for a block format. It also does when two results each need the other's old value and
    not its new one, as a parameter and its residual do.
    """
    if math.prod(kernel.shape) < _SMALL:
        return False
    if any(name_of(x) == BLOCK_MAX for x in kernel.body):
        return True
    reads = {
        new: {i for x in kernel.listing.needed_for([new]) for i in x.inputs}
        for new in kernel.overwrites
    }

    def needs_old(a: int, b: int) -> bool:
        return kernel.overwrites[b] in reads[a] and b not in reads[a]

    return any(needs_old(a, b) and needs_old(b, a) for a, b in itertools.combinations(reads, 2))


def runner(
    kernel: Kernel, interpret: bool = False
) -> Callable[[list[list[Any]]], list[Sequence[Any]]]:
    """With `interpret`, Pallas imitates a TPU on any platform."""
    call = jax.jit(_Call(kernel, interpret).run)
    # Tracing refuses what a TPU cannot do, while the leaf can still be given to XLA.
    call.trace(*(kernel.listing.types[i] for i in kernel.operands))
    return lambda leaves: [call(*operands) for operands in leaves]


class _Call:
    """The arguments are the scalars in two vectors, of integers and of floats, and the arrays."""

    def __init__(self, kernel: Kernel, interpret: bool) -> None:
        if kernel.pairs:
            raise Unfusable("the TPU's kernels have no four-bit codes")
        self._kernel, self._interpret = kernel, interpret
        self._arrays = [i for i in kernel.operands if kernel.extent(i) is not Extent.SCALAR]
        # What there is one of for each block or row takes at most a byte an element, with padding.
        sizes = (
            kernel.dtype(i).itemsize if kernel.extent(i) is Extent.ELEMENT else 1
            for i in (*self._arrays, *kernel.outputs)
        )
        self._tiling = tiling_for(kernel.shape, sum(sizes))
        scalars = [i for i in kernel.operands if i not in self._arrays]
        self._floats = [i for i in scalars if jnp.issubdtype(kernel.dtype(i), jnp.floating)]
        self._integers = [i for i in scalars if i not in self._floats]
        for i in kernel.sums:  # A tile sums each of its rows, and XLA adds those up.
            if math.prod(self._tiling.shape[:-1]) % kernel.listing.types[i].size:
                raise Unfusable("the TPU's kernels sum whole rows, and a layer is less than one")
        for instruction in kernel.body:
            for i in (*instruction.inputs, *instruction.outputs):
                arithmetic.check_dtype(kernel.dtype(i))
        if any(kernel.dtype(i).kind == "b" for i in kernel.outputs):
            raise Unfusable("the TPU's kernels cannot store booleans")

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        kernel, given = self._kernel, dict(zip(self._kernel.operands, operands, strict=True))
        integers = _vector([given[i] for i in self._integers], jnp.int32)
        floats = _vector([given[i] for i in self._floats], jnp.float32)
        arrays = [self._arranged(i, given[i]) for i in self._arrays]
        results: list[Any] = [self._result_type(i) for i in kernel.outputs]
        in_smem = pl.BlockSpec(memory_space=pltpu.SMEM)
        outputs = pl.pallas_call(
            self._on_tile,
            results,
            grid=self._tiling.grid,
            in_specs=[in_smem, in_smem, *map(self._block_spec, self._arrays)],
            out_specs=[self._block_spec(i) for i in kernel.outputs],
            input_output_aliases={
                2 + self._arrays.index(old): kernel.outputs.index(new)
                for new, old in kernel.overwrites.items()
            },
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=[pltpu.PARALLEL] * len(self._tiling.grid)
            ),
            cost_estimate=pl.CostEstimate(
                flops=len(kernel.body) * math.prod(kernel.shape),
                transcendentals=0,
                # Each tile of each array is read once or written once.
                bytes_accessed=sum(x.size * x.dtype.itemsize for x in (*arrays, *results)),
            ),
            interpret=self._interpret,
            name="gradtx_fused",
        )(integers, floats, *arrays)
        return list(map(self._restored, kernel.outputs, outputs))

    def _on_tile(self, integers: Any, floats: Any, *refs: Any) -> None:
        kernel = self._kernel
        inputs, outputs = refs[: len(self._arrays)], refs[len(self._arrays) :]
        operands = {i: integers[n] for n, i in enumerate(self._integers)}
        operands |= {i: floats[n] for n, i in enumerate(self._floats)}
        operands |= {i: arithmetic.held(x[...]) for i, x in zip(self._arrays, inputs, strict=True)}
        position = [pl.program_id(axis) for axis in range(len(self._tiling.grid))]
        results = Tile(kernel, self._tiling, position).evaluate(operands)
        for ref, x in zip(outputs, results, strict=True):
            ref[...] = arithmetic.stored(x, ref.dtype)

    def _is_transposed(self, value: int) -> bool:
        return self._tiling.transposed or self._kernel.extent(value) is not Extent.ELEMENT

    def _arranged(self, value: int, x: jax.Array) -> jax.Array:
        """An operand as the kernel reads it."""
        shape = self._tiling.shape
        if self._kernel.extent(value) is Extent.RUN:
            for_rows = x.reshape((*x.shape, *[1] * len(shape))[: len(shape)])
            x = jnp.broadcast_to(arithmetic.held(for_rows), (*shape[:-1], 1))
        x = x.reshape(*shape[:-1], -1)
        return x.mT if self._is_transposed(value) else x

    def _restored(self, value: int, x: jax.Array) -> jax.Array:
        """A result as the caller reads it."""
        if value in self._kernel.sums:
            shape = self._kernel.listing.types[value].shape
            return jnp.sum(jnp.sum(x, (-3, -2)).reshape(*shape, -1), -1)
        x = x.mT if self._is_transposed(value) else x
        return x.reshape(self._kernel.listing.types[value].shape)

    def _result_type(self, value: int) -> jax.ShapeDtypeStruct:
        aval, (*leading, rows, columns) = self._kernel.listing.types[value], self._tiling.shape
        if self._kernel.extent(value) is Extent.BLOCK:
            columns = -(-columns // BLOCK)
        last: Any = (columns, rows) if self._is_transposed(value) else (rows, columns)
        if value in self._kernel.sums:
            last = self._tiling.grid[-1], 1, rows
        return compat.varying_like(aval, (*leading, *last))

    def _block_spec(self, value: int) -> pl.BlockSpec:
        tiling, extent = self._tiling, self._kernel.extent(value)
        columns = {Extent.ELEMENT: tiling.columns, Extent.BLOCK: tiling.columns // BLOCK}

        def in_order(*sizes: Any) -> tuple[Any, ...]:
            return (*sizes[:-2], sizes[-1], sizes[-2]) if self._is_transposed(value) else sizes

        def index(*position: Any) -> tuple[Any, ...]:
            return in_order(*position[:-1], position[-1] if extent in columns else jnp.int32(0))

        leading = [None] * (len(tiling.shape) - 2)
        if extent is Extent.SUM:
            shape = (*leading, None, 1, tiling.rows)
            return pl.BlockSpec(shape, lambda *at: (*at[:-2], at[-1], jnp.int32(0), at[-2]))
        return pl.BlockSpec(in_order(*leading, tiling.rows, columns.get(extent, 1)), index)


def _vector(scalars: list[jax.Array], dtype: DTypeLike) -> jax.Array:
    """The last element is not read. It keeps the vector from being empty."""
    return jnp.stack([*(arithmetic.held(x.reshape(())) for x in scalars), jnp.zeros((), dtype)])
