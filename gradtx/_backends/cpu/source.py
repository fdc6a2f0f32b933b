"""Writing a kernel as C, in plain loops that the compiler vectorises.

Only numbers and the fixed strings of this file go into the source, and no name of the user's.
Every value is held in 32 bits: a 16-bit float as its bits, and a boolean as 0 or 1.
"""

import math

import numpy as np
from jax import lax

from gradtx._backends.kernel import (
    BLOCK_MAX,
    COPIES,
    PROGRESSION,
    SPREAD,
    SUMS,
    Extent,
    Kernel,
    Unfusable,
    name_of,
)
from gradtx._backends.listing import Instruction
from gradtx._backends.tiles import BLOCK

_TILE = 128  # Elements, where there are no blocks.

# For each dtype, its type in memory and in a variable.
_TYPES = {
    "float32": ("float", "float"),
    "bfloat16": ("uint16_t", "uint32_t"),
    "float16": ("uint16_t", "uint32_t"),
    "bool": ("uint8_t", "int32_t"),
    **{f"int{n}": (f"int{n}_t", "int32_t") for n in (8, 16, 32)},
    **{f"uint{n}": (f"uint{n}_t", "uint32_t") for n in (8, 16, 32)},
}
_NUMBERS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "square": "{0} * {0}"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"},
    **{"gt": "{0} > {1}", "ge": "{0} >= {1}", "neg": "-{0}"},
}
_FLOATS = _NUMBERS | {
    **{"div": "{0} / {1}", "abs": "fabsf({0})", "sqrt": "sqrtf({0})", "rsqrt": "1 / sqrtf({0})"},
    **{"floor": "floorf({0})", "ceil": "ceilf({0})", "is_finite": "fabsf({0}) < INFINITY"},
    **{"max": "maximum({0}, {1})", "min": "minimum({0}, {1})", "sign": "sign({0})"},
    **{"exp": "exponential({0})", "log": "logarithm({0})", "tanh": "hyperbolic_tangent({0})"},
    "clamp": "minimum(maximum({1}, {0}), {2})",
}
_INTEGERS = _NUMBERS | {
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"},
    **{"max": "{0} > {1} ? {0} : {1}", "min": "{0} < {1} ? {0} : {1}"},
    **{"abs": "{0} < 0 ? -{0} : {0}", "sign": "({0} > 0) - ({0} < 0)"},
}
_WORDS = _INTEGERS | {
    "shift_left": "(uint32_t){1} < 32 ? (uint32_t){0} << ({1} & 31) : 0",
    "shift_right_logical": "(uint32_t){1} < 32 ? (uint32_t){0} >> ({1} & 31) : 0",
    "shift_right_arithmetic": "(int32_t){0} >> ((uint32_t){1} < 32 ? {1} : 31)",
}
_BOOLEANS = {name: _INTEGERS[name] for name in ("and", "or", "xor", "eq", "ne")} | {
    "not": "{0} ^ 1"
}
_TEMPLATES = {
    **{"float32": _FLOATS, "int32": _WORDS, "uint32": _WORDS, "bool": _BOOLEANS},
    **dict.fromkeys(("int8", "int16", "uint8", "uint16"), _INTEGERS),
}


class Source:
    """The C of a kernel. It holds no shape and no float but zero, so it is rarely rebuilt.

    With `total`, the kernel returns one number: its one sum, over all the leaves of a call.
    """

    def __init__(self, kernel: Kernel, total: bool = False) -> None:
        self.kernel, self._total = kernel, total
        self.arrays = [i for i in kernel.operands if kernel.extent(i) is not Extent.SCALAR]
        self.scalars = [i for i in kernel.operands if i not in self.arrays]
        self._names: dict[int, str] = {}
        for i, x in kernel.constants.items():
            if x.dtype.kind in "iub" or not any(x.tobytes()):
                self._names[i] = f"(({self._type(i)}){int(x)}LL)"
            else:
                self.scalars.append(i)
        made = [i for instruction in kernel.body for i in instruction.outputs]
        self._names |= {i: f"v{n}" for n, i in enumerate([*self.arrays, *self.scalars, *made])}
        if not self.arrays or kernel.extent(self.arrays[0]) is not Extent.ELEMENT:
            raise Unfusable("it reads none of the leaf's arrays")
        self._buffers = self.arrays + ([] if total else list(kernel.outputs))
        self.text = "\n".join([*self._tables(), '#include "runtime.h"', *self._tile(), ""])

    def _tables(self) -> list[str]:
        kernel = self.kernel
        extents = [kernel.extent(i).name for i in self._buffers]
        sizes = [kernel.dtype(i).itemsize for i in self._buffers]
        has_blocks = any(name_of(x) in (BLOCK_MAX, SPREAD) for x in kernel.body)
        has_blocks |= Extent.BLOCK.name in extents
        for i in kernel.sums if has_blocks else ():
            run = math.prod(kernel.shape) // math.prod(kernel.listing.types[i].shape)
            if run % BLOCK and run % kernel.shape[-1]:
                raise Unfusable(f"its blocks of {BLOCK} are cut by layers of {run} elements")
        only_sums = len(kernel.sums) == len(kernel.outputs)
        return [
            f"#define ARRAYS {len(self.arrays)}",
            f"#define BUFFERS {len(self._buffers)}",
            f"#define SCALARS {len(self.scalars)}",
            f"#define SUMS {len(kernel.sums)}",
            f"#define TOTAL {int(self._total)}",
            f"#define HAS_BLOCKS {int(has_blocks)}",
            f"#define TILE_SIZE {BLOCK if has_blocks or only_sums else _TILE}",
            f"#define EXTENTS {{{', '.join(extents)}}}",
            f"#define ITEM_SIZES {{{', '.join(map(str, sizes))}}}",
        ]

    def _tile(self) -> list[str]:
        """The function for `n` elements from `at` on, which are one block if there are blocks."""
        kernel, names = self.kernel, self._names
        lines = ["TILE_FUNCTION {"]
        for n, i in enumerate(self._buffers):
            lines.append(f"  {self._memory_type(i)} *p{n} = tile->buffers[{n}];")
        for n, i in enumerate(self.scalars):
            read = "as_float" if self._type(i) == "float" else ""
            lines.append(f"  const {self._type(i)} {names[i]} = {read}(tile->scalars[{n}]);")
        for n, i in enumerate(self.arrays):
            if kernel.extent(i) is not Extent.ELEMENT:
                index = "at / BLOCK_SIZE" if kernel.extent(i) is Extent.BLOCK else "0"
                lines.append(f"  const {self._type(i)} {names[i]} = p{n}[{index}];")
        loops = _loops(kernel)
        reads = [{i for x in loop for i in x.inputs if self._is_element(i)} for loop in loops]
        home = {x.outputs[0]: n for n, loop in enumerate(loops) for x in loop}
        stores: list[list[int]] = [[] for _ in loops]
        for i in filter(self._is_element, kernel.outputs):
            # An output is stored once its buffer's old contents have been read for the last time.
            readers = [n for n in range(len(loops)) if kernel.overwrites.get(i) in reads[n]]
            last_loop = max([home[i], *readers])
            stores[last_loop].append(i)
            reads[last_loop].add(i)
        # What one loop hands to a later one goes through a small array.
        carried = [i for i in home if any(i in later for later in reads[home[i] + 1 :])]
        lines += [f"  {self._type(i)} {names[i]}s[TILE_SIZE];" for i in carried]
        for n, loop in enumerate(loops):
            first = [self._load(i) for i in self.arrays if i in reads[n]]
            first += [
                self._line(i, f"{names[i]}s[i]") for i in carried if home[i] < n and i in reads[n]
            ]
            last = [f"{names[i]}s[i] = {names[i]};" for i in carried if home[i] == n]
            lines += self._loop(loop, first, last + list(map(self._store, stores[n])))
        lines += ["  " + self._store(i) for i in kernel.outputs if kernel.extent(i) is Extent.BLOCK]
        return [*lines, "}"]

    def _loop(
        self, instructions: list[Instruction], first: list[str], last: list[str]
    ) -> list[str]:
        before, inside = [], list(first)
        for instruction in instructions:
            result, name = instruction.outputs[0], self._names[instruction.outputs[0]]
            if name_of(instruction) == BLOCK_MAX:
                given = self._names[instruction.inputs[0]]
                before.append(f"{self._type(result)} {name} = 0;")
                inside.append(f"{name} = {given} > {name} ? {given} : {name};")
            elif name_of(instruction) == SUMS:
                k = [i for i in self.kernel.outputs if i in self.kernel.sums].index(result)
                inside.append(f"sums[{k}][i] += {self._names[instruction.inputs[0]]};")
            else:
                line = self._line(result, self._expression(instruction))
                (inside if self._is_element(result) else before).append(line)
        loop = ["FOR_EACH_ELEMENT {", *(f"  {line}" for line in inside + last), "}"]
        return [f"  {line}" for line in before + loop]

    def _expression(self, instruction: Instruction) -> str:
        name, settings = name_of(instruction), instruction.equation.params
        given = [self._names[i] for i in instruction.inputs]
        source, target = (
            self.kernel.dtype(i) for i in (instruction.inputs[0], *instruction.outputs)
        )
        if name in COPIES or name == SPREAD:
            return given[0]
        if name == PROGRESSION:
            first = instruction.inputs[0]
            start = f"starts[{self.arrays.index(first)}]" if first in self.arrays else "start"
            return f"{given[0]} + {given[1]} * ((uint32_t)(tile->{start} + at) + (uint32_t)i)"
        if name == "select_n" and source.kind == "b":
            return f"select_{self._type(instruction.outputs[0])}({', '.join(given)})"
        if name == "convert_element_type":
            return _converted(given[0], source, target)
        if name == "bitcast_convert_type":
            return _reinterpreted(given[0], source, target)
        if source == np.float32:
            if (mask := self.kernel.patterns.mask_of(instruction)) is not None:
                return f"select_float({given[mask]} != 0, 0, {given[1 - mask]})"
            if name == "reduce_precision":
                bits = int(settings["exponent_bits"]), int(settings["mantissa_bits"])
                return f"reduce_precision({given[0]}, {bits[0]}, {bits[1]})"
            if name == "integer_pow" and 0 < abs(settings["y"]) <= 8:
                product = " * ".join(given * abs(settings["y"]))
                return product if settings["y"] > 0 else f"1 / ({product})"
            if (
                name == "round"
                and settings["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
            ):
                return f"rintf({given[0]})"
        template = _TEMPLATES.get(source.name, {}).get(name)
        if template is None or target not in (source, np.dtype(bool)):
            raise Unfusable(f"the CPU's kernels have no `{name}` for {source}")
        expression = template.format(*given)
        return f"({_TYPES[target.name][0]})({expression})" if target.kind in "iu" else expression

    def _is_element(self, value: int) -> bool:
        return self.kernel.extent(value) is Extent.ELEMENT

    def _line(self, value: int, expression: str) -> str:
        return f"const {self._type(value)} {self._names[value]} = {expression};"

    def _load(self, value: int) -> str:
        return self._line(value, f"p{self.arrays.index(value)}[at + i]")

    def _store(self, value: int) -> str:
        index = "at + i" if self._is_element(value) else "at / BLOCK_SIZE"
        return f"p{self._buffers.index(value)}[{index}] = {self._names[value]};"

    def _type(self, value: int) -> str:
        return _types(self.kernel.dtype(value))[1]

    def _memory_type(self, value: int) -> str:
        return _types(self.kernel.dtype(value))[0]


def _loops(kernel: Kernel) -> list[list[Instruction]]:
    """The body as a few loops over a tile, one after the other.

    A loop has to end where a block's maximum is needed. It also ends after a division: in one long
    chain of slow instructions, the processor could not overlap one element's with the next one's.
    """
    cuts = {x.outputs[0] for x in kernel.body if name_of(x) in (BLOCK_MAX, "div")}
    place: dict[int, int] = {}
    for instruction in kernel.body:
        earliest = max(place.get(i, 0) + (i in cuts) for i in instruction.inputs)
        place[instruction.outputs[0]] = earliest
    # All else is put off until it is needed, so that less is carried from loop to loop.
    needed: dict[int, int] = {}
    for instruction in reversed(kernel.body):
        result = instruction.outputs[0]
        if result not in cuts and result not in kernel.outputs:
            place[result] = needed[result]
        for i in instruction.inputs:
            needed[i] = min(needed.get(i, place[result]), place[result])
    count = max(place.values()) + 1
    return [[x for x in kernel.body if place[x.outputs[0]] == n] for n in range(count)]


def _types(dtype: np.dtype) -> tuple[str, str]:
    if dtype.name not in _TYPES:
        raise Unfusable(f"the CPU's kernels have no {dtype}")
    return _TYPES[dtype.name]


def _converted(x: str, source: np.dtype, target: np.dtype) -> str:
    memory_type = _types(target)[0]
    if source == target:
        return x
    if source.name in ("bfloat16", "float16"):
        return _converted(f"from_{source.name}({x})", np.dtype("float32"), target)
    if target.name in ("bfloat16", "float16"):
        return f"to_{target.name}({x})"
    if target.kind == "b":
        return f"{x} != 0"
    if source.kind == "f" and target.kind != "f":
        if target.itemsize == 4:
            return f"to_{target.name}({x})"
        return f"(int32_t)within({x}, {np.iinfo(target).min}, {np.iinfo(target).max})"
    return f"({memory_type}){x}"


def _reinterpreted(x: str, source: np.dtype, target: np.dtype) -> str:
    bits = f"as_bits({x})" if source == np.float32 else x
    return f"as_float({bits})" if target == np.float32 else f"({_types(target)[0]}){bits}"
