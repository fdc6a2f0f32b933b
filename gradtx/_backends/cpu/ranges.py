"""Finding the integers of a kernel that fit in 16 bits, of which a vector holds twice as many.

The formats do not use int16 themselves, because XLA on a GPU would then store those arrays.
"""

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradtx._backends.kernel import Kernel
from gradtx._backends.primitives import BLOCK_MAX, COPIES, SPREAD, name_of

_KEEP_VALUES = {*COPIES, SPREAD, BLOCK_MAX, "convert_element_type"}
# These take their extremes where both inputs do.
_AT_CORNERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": max,
    "min": min,
}


class Range(NamedTuple):
    least: int
    most: int

    def is_within(self, other: "Range") -> bool:
        return other.least <= self.least and self.most <= other.most


def short_integers(kernel: Kernel) -> set[int]:
    """Those int32 results in its body which an int16 holds, whatever the operands are."""
    integers = [i for i in kernel.operands if kernel.dtype(i).kind in "iub"]
    ranges = {i: _of_dtype(kernel.dtype(i)) for i in integers}
    for i, x in kernel.constants.items():
        if x.dtype.kind in "iub":
            ranges[i] = Range(int(x), int(x))
    short = set()
    for instruction in kernel.body:
        (result,), dtype = instruction.outputs, kernel.dtype(instruction.outputs[0])
        if dtype.kind not in "iub":
            continue
        found = None
        if dtype.kind != "b" and ranges.keys() >= set(instruction.inputs):
            found = _of_result(name_of(instruction), [ranges[i] for i in instruction.inputs])
        # What leaves its dtype's range wraps around.
        ranges[result] = found if found and found.is_within(_of_dtype(dtype)) else _of_dtype(dtype)
        if dtype == np.int32 and ranges[result].is_within(_of_dtype(np.dtype(np.int16))):
            short.add(result)
    return short


def _of_dtype(dtype: np.dtype) -> Range:
    return Range(0, 1) if dtype.kind == "b" else Range(np.iinfo(dtype).min, np.iinfo(dtype).max)


def _of_result(name: str, given: list[Range]) -> Range | None:
    """`None` where it is not known."""
    a, b = given[0], given[-1]
    if name in _KEEP_VALUES:
        return a
    if name in _AT_CORNERS:
        corners = list(itertools.starmap(_AT_CORNERS[name], itertools.product(a, b)))
        return Range(min(corners), max(corners))
    if name == "select_n":
        return Range(min(x.least for x in given[1:]), max(x.most for x in given[1:]))
    if name == "neg":
        return Range(-a.most, -a.least)
    if name == "abs":
        return Range(0, max(-a.least, a.most))
    if name == "and" and b.least >= 0:
        return Range(0, b.most)
    if name == "or":
        bound = 2 ** max(x.bit_length() for x in (*a, *b))
        return Range(-bound, bound - 1)
    if name.startswith("shift_right") and a.least >= 0 and b.least >= 0:
        return Range(0, a.most >> b.least)
    return None
