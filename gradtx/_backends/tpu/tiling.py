"""Cutting a leaf into tiles that lie in a TPU's memory as XLA has put them there."""

import itertools
import math
from typing import NamedTuple

from gradtx._backends.kernel import Unfusable
from gradtx._backends.tiles import BLOCK

SUBLANES, LANES = 8, 128
"""The shape of a vector register, to which the two innermost axes of an array are padded."""
_ELEMENTS = 2**16
"""About how many a tile has. More would take longer to compile, and fewer longer to run."""
_BUDGET = 8 * 2**20
"""The bytes of on-chip memory for tiles. A v4 has 16 MiB, and temporaries need the other half."""
_NARROWEST = BLOCK * SUBLANES


class Tiling(NamedTuple):
    """A tile is `rows` by `columns` of the last two axes, at one index along the others."""

    shape: tuple[int, ...]
    """The leaf's, except that a vector is folded into rows."""
    rows: int
    columns: int
    transposed: bool
    """Whether the rows are the innermost axis in memory, and so in a tile."""

    @property
    def grid(self) -> tuple[int, ...]:
        *leading, rows, columns = self.shape
        return (*leading, -(-rows // self.rows), -(-columns // self.columns))


def tiling_for(shape: tuple[int, ...], element_bytes: int) -> Tiling:
    """`element_bytes` is what the kernel reads and writes for one element, in all its arrays."""
    if len(shape) < 2:
        if math.prod(shape) % LANES:
            raise Unfusable(f"the length of a vector on a TPU has to be a multiple of {LANES}")
        shape = (shape[0] // LANES, LANES)  # This is how it lies in memory.
    # With any other order than XLA's, every array would be copied on its way in and out.
    row_axis, column_axis = len(shape) - 2, len(shape) - 1
    orders = [(row_axis, column_axis), (column_axis, row_axis)]
    orders += itertools.permutations(range(len(shape)), 2)
    innermost = min(orders, key=lambda axes: _padded_size(shape, *axes))
    if innermost not in orders[:2]:
        raise Unfusable(f"the TPU stores the shape {shape} with a leading axis among the innermost")
    # Pallas holds two tiles of each array, so that one can travel while the other is worked on.
    most = _BUDGET // (2 * element_bytes)
    columns = _columns(shape[-1], widest=most // LANES)
    rows = min(max(min(_ELEMENTS, most) // columns // LANES, 1) * LANES, shape[-2])
    return Tiling(shape, rows, columns, transposed=innermost == orders[1])


def _columns(length: int, widest: int) -> int:
    """A tile has all the blocks of a row, or as many as fill a register's sublanes."""
    if length <= min(4 * _NARROWEST, widest) and length % BLOCK == 0:
        return length
    widths = [n * _NARROWEST for n in (4, 3, 2, 1) if n * _NARROWEST <= widest]
    if not widths:
        raise Unfusable("the smallest tiles of its arrays do not fit the TPU's on-chip memory")
    return min(widths, key=lambda n: _round_up(length, n))


def _padded_size(shape: tuple[int, ...], sublane_axis: int, lane_axis: int) -> int:
    units = {sublane_axis: SUBLANES, lane_axis: LANES}
    return math.prod(_round_up(n, units.get(axis, 1)) for axis, n in enumerate(shape))


def _round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit
