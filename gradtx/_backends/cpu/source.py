"""Writing a kernel as C, in plain loops that the compiler vectorises.

Only numbers and gradtx's own fixed strings go into the source, and no name of the user's.
"""

import math
from collections.abc import Sequence

from gradtx._backends.cpu.expressions import expression, type_of
from gradtx._backends.cpu.ranges import short_integers
from gradtx._backends.kernel import Extent, Kernel, Unfusable
from gradtx._backends.listing import Instruction
from gradtx._backends.primitives import BLOCK_MAX, COPIES, PROGRESSION, SPREAD, SUMS, name_of
from gradtx._backends.tiles import BLOCK

# The elements that each loop takes before the next one starts. With several blocks among them, the
# processor has other work while it waits for a block's maximum.
_TILE = 128

# By extent, a value's place in a buffer of the leaf.
_IN_BUFFER = {Extent.ELEMENT: "[at + i]", Extent.BLOCK: "[at / BLOCK_SIZE]", Extent.RUN: "[0]"}


class Source:
    """The C of a kernel. It holds no shape and no float but zero, so it is rarely rebuilt.

    With `total`, the kernel returns one number: its one sum, over all the leaves of a call.
    """

    def __init__(self, kernel: Kernel, total: bool = False) -> None:
        self.kernel, self._total, self._body = kernel, total, _without_copies(kernel)
        self._short = short_integers(kernel)
        self.arrays = [i for i in kernel.operands if kernel.extent(i) is not Extent.SCALAR]
        self.scalars = [i for i in kernel.operands if i not in self.arrays]
        self._names: dict[int, str] = {}
        for i, x in kernel.constants.items():
            if x.dtype.kind in "iub" or not any(x.tobytes()):
                self._names[i] = f"(({self._type(i)}){int(x)}LL)"
            else:
                self.scalars.append(i)
        made = [i for instruction in self._body for i in instruction.outputs]
        self._names |= {i: f"v{n}" for n, i in enumerate([*self.arrays, *self.scalars, *made])}
        if not self.arrays or kernel.extent(self.arrays[0]) is not Extent.ELEMENT:
            raise Unfusable("it reads none of the leaf's arrays")
        self._buffers = self.arrays + ([] if total else list(kernel.outputs))
        self.text = "\n".join([*self._head(), *self._tile(), ""])

    def _head(self) -> list[str]:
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
        span = BLOCK if has_blocks or only_sums else _TILE
        lines = [
            f"#define ARRAYS {len(self.arrays)}",
            f"#define BUFFERS {len(self._buffers)}",
            f"#define SCALARS {len(self.scalars)}",
            f"#define SUMS {len(kernel.sums)}",
            f"#define TOTAL {int(self._total)}",
            f"#define HAS_BLOCKS {int(has_blocks)}",
            f"#define SPAN_SIZE {span}",
            f"#define SPANS {_TILE // span}",
            f"#define EXTENTS {{{', '.join(extents)}}}",
            f"#define ITEM_SIZES {{{', '.join(map(str, sizes))}}}",
            '#include "runtime.h"',
        ]
        # A compiler would multiply each element's index anew.
        for x in (x for x in self._body if name_of(x) == PROGRESSION):
            step = int(kernel.constants[x.inputs[1]])
            multiples = ", ".join(f"{step * i % 2**32}u" for i in range(span))
            name = self._names[x.outputs[0]]
            lines.append(f"static const uint32_t {name}_steps[] = {{{multiples}}};")
        return lines

    def _tile(self) -> list[str]:
        """The function for some spans of `n` elements. Where there are blocks, each is one."""
        kernel, names = self.kernel, self._names
        lines = []
        for n, i in enumerate(self._buffers):
            kind = "uint8_t" if kernel.dtype(i).kind == "b" else type_of(kernel.dtype(i))
            lines.append(f"{kind} *p{n} = tile->buffers[{n}];")
        for n, i in enumerate(self.scalars):
            read = "as_float" if self._type(i) == "float" else ""
            lines.append(self._line(i, f"{read}(tile->scalars[{n}])"))
        loops = _loops(self._body, kernel.outputs)
        reads = [{i for x in loop for i in x.inputs} for loop in loops]
        home = {x.outputs[0]: n for n, loop in enumerate(loops) for x in loop}
        stores: list[list[int]] = [[] for _ in loops]
        for i in (i for i in kernel.outputs if i not in kernel.sums):
            # An output is stored once its buffer's old contents have been read for the last time.
            readers = [n for n in range(len(loops)) if kernel.overwrites.get(i) in reads[n]]
            last_loop = max([home[i], *readers])
            stores[last_loop].append(i)
            reads[last_loop].add(i)
        # What one loop hands to a later one goes through a small array.
        carried = [i for i in home if any(i in later for later in reads[home[i] + 1 :])]
        for i in dict.fromkeys([*carried, *sorted(kernel.pairs)]):
            shape = "[SPANS][SPAN_SIZE]" if self._is_element(i) else "[SPANS]"
            lines.append(f"{self._type(i)} {names[i]}s{shape};")
        # Packed codes are taken apart before the loops, and put together after them.
        lines += [self._packing("unpack", i) for i in self.arrays if i in kernel.pairs]
        for n, loop in enumerate(loops):
            loaded = {i: self._in_buffer(i) for i in self.arrays if i in reads[n]}
            loaded |= {i: self._in_tile(i) for i in carried if home[i] < n and i in reads[n]}
            stored = [(i, self._in_tile(i)) for i in carried if home[i] == n]
            stored += [(i, self._in_buffer(i)) for i in stores[n]]
            lines += _nested("FOR_EACH_SPAN", self._span(loop, loaded, stored))
        lines += [self._packing("pack", i) for i in kernel.outputs if i in kernel.pairs]
        return _nested("TILE_FUNCTION", lines)

    def _packing(self, function: str, value: int) -> str:
        buffer, codes = f"p{self._buffers.index(value)}", f"{self._names[value]}s[0]"
        return f"{function}({buffer} + from / 2, {codes}, spans * n);"

    def _span(
        self, instructions: list[Instruction], loaded: dict[int, str], stored: list[tuple[int, str]]
    ) -> list[str]:
        """One loop on one span, with the places from which and to which it moves values."""
        before, inside, after = list[str](), list[str](), list[str]()
        for i, place in loaded.items():
            (inside if self._is_element(i) else before).append(self._line(i, place))
        for instruction in instructions:
            result, name = instruction.outputs[0], self._names[instruction.outputs[0]]
            given = [self._names[i] for i in instruction.inputs]
            if name_of(instruction) == BLOCK_MAX:
                before.append(f"{self._type(result)} {name} = 0;")
                inside.append(f"{name} = {given[0]} > {name} ? {given[0]} : {name};")
            elif name_of(instruction) == SUMS:
                k = [i for i in self.kernel.outputs if i in self.kernel.sums].index(result)
                inside.append(f"sums[{k}][i] += {given[0]};")
            elif name_of(instruction) == PROGRESSION:
                first = instruction.inputs[0]
                start = f"starts[{self.arrays.index(first)}]" if first in self.arrays else "start"
                of_span = f"{given[0]} + {given[1]} * (uint32_t)(tile->{start} + at)"
                inside.append(self._line(result, f"{of_span} + {name}_steps[i]"))
            else:
                kind = self._type(result)
                line = self._line(result, expression(self.kernel, instruction, given, kind))
                (inside if self._is_element(result) else before).append(line)
        for i, place in stored:
            (inside if self._is_element(i) else after).append(f"{place} = {self._names[i]};")
        return before + (_nested("FOR_EACH_ELEMENT", inside) if inside else []) + after

    def _is_element(self, value: int) -> bool:
        return self.kernel.extent(value) in (Extent.ELEMENT, Extent.PAIR)

    def _line(self, value: int, expression: str) -> str:
        return f"const {self._type(value)} {self._names[value]} = {expression};"

    def _in_buffer(self, value: int) -> str:
        if value in self.kernel.pairs:
            return self._in_tile(value)
        return f"p{self._buffers.index(value)}{_IN_BUFFER[self.kernel.extent(value)]}"

    def _in_tile(self, value: int) -> str:
        return f"{self._names[value]}s[span]" + ("[i]" if self._is_element(value) else "")

    def _type(self, value: int) -> str:
        return "int16_t" if value in self._short else type_of(self.kernel.dtype(value))


def _nested(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"]


def _without_copies(kernel: Kernel) -> list[Instruction]:
    """The body, in which each instruction reads the original of a copy or of a broadcast."""
    originals: dict[int, int] = {}
    body = []
    for instruction in kernel.body:
        inputs = tuple(originals.get(i, i) for i in instruction.inputs)
        (result,) = instruction.outputs
        if name_of(instruction) in (*COPIES, SPREAD) and result not in kernel.outputs:
            originals[result] = inputs[0]
        else:
            body.append(instruction._replace(inputs=inputs))
    return body


def _loops(body: list[Instruction], outputs: Sequence[int]) -> list[list[Instruction]]:
    """The body as a few loops over a tile, one after the other.

    A loop has to end where a block's maximum is needed. It also ends after a division: in one long
    chain of slow instructions, the processor could not overlap one element's with the next one's.
    """
    cuts = {x.outputs[0] for x in body if name_of(x) in (BLOCK_MAX, "div")}
    place: dict[int, int] = {}
    for instruction in body:
        earliest = max(place.get(i, 0) + (i in cuts) for i in instruction.inputs)
        place[instruction.outputs[0]] = earliest
    # All else is put off until it is needed, so that less is carried from loop to loop.
    needed: dict[int, int] = {}
    for instruction in reversed(body):
        result = instruction.outputs[0]
        if result not in cuts and result not in outputs:
            place[result] = needed[result]
        for i in instruction.inputs:
            needed[i] = min(needed.get(i, place[result]), place[result])
    count = max(place.values()) + 1
    return [[x for x in body if place[x.outputs[0]] == n] for n in range(count)]
