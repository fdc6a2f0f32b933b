"""Evaluating a kernel's body on one tile.

A block lies along sublanes, where its maximum is cheap, so what there is one of for each block has
the shape (blocks, rows). What there is one of for each row has the shape (1, rows).
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends.kernel import Extent, Kernel
from gradtx._backends.listing import Instruction
from gradtx._backends.primitives import BLOCK_MAX, PROGRESSION, SPREAD, SUMS, name_of
from gradtx._backends.tiles import BLOCK
from gradtx._backends.tpu import arithmetic
from gradtx._backends.tpu.tiling import Tiling

_READS = {BLOCK_MAX: Extent.ELEMENT, SUMS: Extent.ELEMENT, SPREAD: Extent.BLOCK}
"""The instructions whose inputs have another extent than their result."""


class Tile:
    """The tile at `position` in the tiling's grid."""

    def __init__(self, kernel: Kernel, tiling: Tiling, position: Sequence[Any]) -> None:
        self._kernel, self._tiling, self._position = kernel, tiling, position
        rows, columns = tiling.rows, tiling.columns
        self._shape = (columns, rows) if tiling.transposed else (rows, columns)

    def evaluate(self, operands: dict[int, jax.Array]) -> list[jax.Array]:
        """The kernel's outputs. They and the operands are as `arithmetic.held` gives them."""
        kernel, values = self._kernel, dict(operands)
        values |= {i: arithmetic.held_constant(x) for i, x in kernel.constants.items()}
        for instruction in kernel.body:
            name, (result,) = name_of(instruction), instruction.outputs
            extent = _READS.get(name) or kernel.extent(result)
            given = [self._filled(i, values[i], extent) for i in instruction.inputs]
            if name == BLOCK_MAX:
                values[result] = self._block_max(*given)
            elif name == SUMS:
                values[result] = self._row_sums(*given)
            elif name == SPREAD:
                values[result] = self._spread(*given)
            elif name == PROGRESSION:
                values[result] = given[0] + given[1] * self._flat_indices(instruction)
            else:
                values[result] = arithmetic.apply(kernel, instruction, given)
        return [values[i] for i in kernel.outputs]

    def _filled(self, value: int, x: jax.Array, extent: Extent) -> jax.Array:
        """`x` for each of the tile's elements, or for each of its blocks."""
        rows, columns = self._tiling.rows, self._tiling.columns
        if extent is Extent.BLOCK:
            x = jnp.broadcast_to(x, (columns // BLOCK, rows))
        elif x.ndim and self._kernel.extent(value) is Extent.RUN:
            x = self._turned(jnp.broadcast_to(x, (columns, rows)))
        else:
            x = jnp.broadcast_to(x, self._shape)
        is_mask = self._kernel.dtype(value).kind == "b"
        return x != 0 if is_mask and x.dtype != bool else x

    def _block_max(self, x: jax.Array) -> jax.Array:
        tiling = self._tiling
        if tiling.shape[-1] % BLOCK:  # Beyond the end of a row, a tile holds anything.
            x = jnp.where(self._indices(-1) < tiling.shape[-1], x, 0)
        return jnp.max(self._turned(x).reshape(-1, BLOCK, tiling.rows), axis=1)

    def _row_sums(self, x: jax.Array) -> jax.Array:
        tiling = self._tiling
        if tiling.shape[-1] % tiling.columns:
            x = jnp.where(self._indices(-1) < tiling.shape[-1], x, 0)
        return jnp.sum(self._turned(x), axis=0, keepdims=True)

    def _spread(self, x: jax.Array) -> jax.Array:
        blocks, rows = x.shape
        wide = x.astype(jnp.int32) if x.dtype == bool else x
        repeated = lax.broadcast_in_dim(wide, (blocks, BLOCK, rows), (0, 2))
        return self._turned(repeated.reshape(blocks * BLOCK, rows))

    def _flat_indices(self, progression: Instruction) -> jax.Array:
        """Each element's index in the axes that come after those of the progression's `first`."""
        shape = self._tiling.shape
        own = len(self._kernel.listing.types[progression.inputs[0]].shape)
        total = jnp.zeros(self._shape, jnp.int32)
        for axis in range(own, len(shape)):
            stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32).view(np.int32)
            total += self._indices(axis - len(shape)) * stride
        return total

    def _indices(self, axis: int) -> Any:
        """Each element's index along an axis of the leaf, which is counted from the end."""
        if axis < -2:
            return self._position[axis]
        length = self._tiling.columns if axis == -1 else self._tiling.rows
        is_innermost = (axis == -1) != self._tiling.transposed
        within = lax.broadcasted_iota(jnp.int32, self._shape, int(is_innermost))
        return self._position[axis] * length + within

    def _turned(self, x: jax.Array) -> jax.Array:
        """Goes between the order of a tile's axes and (columns, rows), in either direction."""
        return x if self._tiling.transposed else x.T
