"""Reading from a leaf's jaxpr the work that can be done one tile at a time."""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from gradtx._backends.algebra import Patterns
from gradtx._backends.jobs import FlatFunction, replaced_arrays
from gradtx._backends.listing import Instruction, Listing
from gradtx._backends.primitives import (
    BLOCK_MAX,
    KNOWN,
    NAMED_CALLS,
    PACK,
    SPREAD,
    SUMS,
    UNPACK,
    name_of,
)
from gradtx._backends.tidying import join_broadcasts, merge_repeats
from gradtx._backends.tiles import BLOCK


class Unfusable(Exception):
    """Says why a kernel cannot do some work."""


class Extent(enum.Enum):
    """How much of a leaf one number in an array stands for."""

    ELEMENT = enum.auto()
    PAIR = enum.auto()
    """Two neighbours in a row, whose codes share a byte."""
    BLOCK = enum.auto()
    RUN = enum.auto()
    """All that has one index along some leading axes, such as a row or a member of a stack."""
    SCALAR = enum.auto()
    SUM = enum.auto()
    """A run, of which it is the sum. Only an output can be one."""


class Kernel:
    """A body of instructions that computes `outputs` from `operands` and scalar `constants`.

    Values are known by their numbers in `listing`. Operands are arguments of the leaf's function,
    or what XLA computes beforehand from those that are not the leaf's own arrays.
    """

    def __init__(
        self, listing: Listing, arrays: Iterable[int], replaces: Mapping[int, int | None]
    ) -> None:
        """`arrays` are the leaf's own. `replaces` has the array that each output may overwrite."""
        self.listing, self.outputs = listing, tuple(replaces)
        self.shape: tuple[int, ...] = listing.types[0].shape
        self.body = _body(listing, set(arrays), self.outputs)
        self.sums = [x.outputs[0] for x in self.body if name_of(x) == SUMS]
        self.pairs = {x.outputs[0] for x in self.body if name_of(x) == PACK}
        self.pairs |= {x.inputs[0] for x in self.body if name_of(x) == UNPACK}
        made = {i for instruction in self.body for i in instruction.outputs}
        self._per_element = made | set(arrays)
        read = dict.fromkeys(i for x in self.body for i in x.inputs if i not in made)
        self.constants = {
            i: np.asarray(listing.constants[i], self.dtype(i))
            for i in read
            if i in listing.constants and not listing.types[i].shape
        }
        operands = (i for i in read if i not in self.constants)
        self.operands = tuple(sorted(operands, key=lambda i: self.extent(i).value))
        self.overwrites = {
            new: old
            for new, old in replaces.items()
            if old in self.operands and _same_type(listing.types[old], listing.types[new])
        }
        """For each output that is written in place, its operand."""
        if not made.issuperset(self.outputs):
            raise Unfusable("a result is not computed element by element")
        self.patterns = Patterns(listing)
        for instruction in self.body:
            self._check(instruction)
            if earlier := self.patterns.simplified_with(instruction):
                raise Unfusable(f"XLA simplifies its `{name_of(instruction)}` of `{earlier}`")

    def dtype(self, value: int) -> np.dtype:
        return np.dtype(self.listing.types[value].dtype)

    def extent(self, value: int) -> Extent:
        shape, leaf = self.listing.types[value].shape, self.shape
        if value in self.sums:
            return Extent.SUM
        if value in self.pairs:
            return Extent.PAIR
        if math.prod(shape) == 1 and value not in self._per_element:
            return Extent.SCALAR
        if shape == leaf:
            return Extent.ELEMENT
        if leaf and shape == (*leaf[:-1], -(-leaf[-1] // BLOCK)) and value in self._per_element:
            return Extent.BLOCK
        leading = max((axis + 1 for axis, n in enumerate(shape) if n != 1), default=0)
        if shape[:leading] == leaf[:leading] and value not in self._per_element:
            return Extent.RUN
        raise Unfusable(f"it has an array of shape {shape} for a leaf of shape {leaf}")

    def _check(self, instruction: Instruction) -> None:
        """Each instruction must stay within an element or a block, unless it goes between them."""
        name, result = name_of(instruction), self.extent(instruction.outputs[0])
        given = [self.extent(i) for i in instruction.inputs]
        if name == "broadcast_in_dim" and given[0] is not Extent.SCALAR:
            axes = instruction.equation.params["broadcast_dimensions"]
            if tuple(axes) != tuple(range(len(axes))):
                raise Unfusable("it repeats an array along a leading axis")
        expected = {
            BLOCK_MAX: (Extent.ELEMENT, Extent.BLOCK),
            SPREAD: (Extent.BLOCK, Extent.ELEMENT),
            PACK: (Extent.ELEMENT, Extent.PAIR),
            UNPACK: (Extent.PAIR, Extent.ELEMENT),
            SUMS: (Extent.ELEMENT, Extent.SUM),
        }
        source, target = expected.get(name, (result, result))
        if result is not target or not {source, Extent.RUN, Extent.SCALAR}.issuperset(given):
            raise Unfusable(f"its `{name}` mixes elements and blocks")


def listing_of(closed: ClosedJaxpr) -> Listing:
    """A jaxpr with all its calls written out, except those that kernels know by name."""
    if any(isinstance(x, jax.core.Tracer) for x in closed.consts):
        raise Unfusable("its code closes over a traced value")
    listing = Listing(closed, inline=lambda call: call.params.get("name") not in NAMED_CALLS)
    if any(getattr(getattr(x, "dtype", None), "kind", None) == "c" for x in listing.types):
        raise Unfusable("it has complex numbers")
    listing.fold_conversions()
    join_broadcasts(listing)
    merge_repeats(listing)
    return listing


def _body(listing: Listing, arrays: set[int], outputs: Sequence[int]) -> list[Instruction]:
    """What depends on the leaf's arrays, and what would otherwise be an array of their size."""
    instructions, varying = listing.needed_for(outputs), set(arrays)
    for instruction in instructions:
        if not varying.isdisjoint(instruction.inputs):
            if name_of(instruction) not in KNOWN:
                raise Unfusable(f"a kernel cannot do its `{name_of(instruction)}`")
            varying.update(instruction.outputs)
    body, wanted, shape = [], set(outputs), listing.types[0].shape
    for instruction in reversed(instructions):
        result = instruction.outputs[0]
        is_large = math.prod(shape) > 1 and getattr(listing.types[result], "shape", ()) == shape
        is_cheaper_inside = result in wanted and is_large and name_of(instruction) in KNOWN
        if result in varying or is_cheaper_inside or name_of(instruction) == SUMS:
            body.append(instruction)
            wanted.update(instruction.inputs)
    return body[::-1]


def _same_type(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and a.dtype == b.dtype)


def kernel_for(
    closed: ClosedJaxpr, function: FlatFunction, replaces_param: bool, results: Any
) -> Kernel | None:
    """The kernel for a job's jaxpr, whose results have the structure `results`.

    `None` means that nothing is written in place, so that XLA's one loop is as good.
    """
    if not replaces_param and results.num_leaves == 1:
        return None
    if closed.effects:
        raise Unfusable("it has a collective or another effect")
    listing = listing_of(closed)
    arguments = function.arguments(range(len(closed.in_avals)))
    arrays = jax.tree.leaves((arguments.value, arguments.param, arguments.stored))
    value, written = results.unflatten(listing.outputs)
    _body(listing, set(arrays), listing.outputs)  # Refuses what a kernel cannot do.
    replaces: dict[int, int | None] = dict(replaced_arrays(written, arguments.stored))
    sums = {x.outputs[0] for x in listing.instructions if name_of(x) == SUMS}
    replaces = {new: old for new, old in replaces.items() if new not in sums}
    upstream = {i for instruction in listing.needed_for([value]) for i in instruction.outputs}
    # An update that follows from the new slots is left to XLA, which fuses it with whatever reads
    # it. From a kernel it would be a temporary the size of the model.
    if replaces_param or not upstream.issuperset(replaces):
        param = cast(int, arguments.param)  # Here the arguments are the numbers of values.
        replaces.setdefault(value, param if replaces_param else None)
    replaces = {new: old for new, old in replaces.items() if new not in arrays}
    if len(set(replaces.values())) < len(replaces):  # Two slots were given as one array.
        replaces = dict.fromkeys(replaces)
    replaces |= dict.fromkeys(sorted(sums))
    return Kernel(listing, arrays, replaces) if replaces else None
