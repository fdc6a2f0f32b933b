"""Computing the gradient of a token table or a head in blocks of rows, each used up in turn.

Such a matrix can be a third of a model, and its gradient would set the step's peak.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._autodiff.loops import consume
from gradtx._backends.listing import Instruction, Listing
from gradtx._spec import jaxprs

_ELEMENTWISE = {"add_any", "conj", "convert_element_type", "copy"}
_BLOCKS = range(8, 65)


class Blocks:
    """A matrix that is a sum of products and of scattered rows, so that any rows of it can be made.

    `maker` has, for each value of a traced pass, the instruction that computes it.
    """

    def __init__(self, number: int, maker: Mapping[int, Instruction], listing: Listing) -> None:
        self._number, self._maker, self._listing = number, maker, listing
        height = listing.types[number].shape[0]
        self._count = next((n for n in _BLOCKS if height % n == 0), None)
        self._sources = self._sources_of(number)

    @property
    def saves_memory(self) -> bool:
        """Whether it can be cut, and is larger than what has to be kept to make its blocks."""
        if self._count is None or self._sources is None:
            return False
        return self._listing.nbytes(self._sources) < self._listing.nbytes([self._number])

    def run(self, values: Mapping[int, Any], consumer: Any) -> Any:
        """The consumer's result, after it has taken each block."""
        assert self._count
        rows = self._listing.types[self._number].shape[0] // self._count

        def turn(arrays: dict[int, Any], index: jax.Array) -> Any:
            block = self._block(self._number, 0, index * rows, rows, values)
            return consume({0: consumer}, {0: block}, arrays, index)

        indices = jnp.arange(self._count, dtype=jnp.int32)
        arrays, results = lax.scan(turn, {0: consumer.start()}, indices)
        return consumer.finish(arrays[0], results[0])

    def _sources_of(self, number: int) -> set[int] | None:
        """The values that its blocks are made from, or `None` if it has to be made whole."""
        if number not in self._maker:
            return None
        instruction = self._maker[number]
        name, inputs = instruction.name, instruction.inputs
        if name == "dot_general" and _is_matrix_product(instruction):
            return set(inputs)
        if name == "broadcast_in_dim" and not self._listing.types[inputs[0]].shape:
            return set(inputs)
        if name == "scatter-add" and _adds_rows(instruction):
            own, parts = set(inputs[1:]), [self._sources_of(inputs[0])]
        elif name in _ELEMENTWISE or (name == "transpose" and not self._has_rows(inputs[0])):
            own, parts = set(), [self._sources_of(i) for i in inputs]
        else:
            return None
        known = [part for part in parts if part is not None]
        return own.union(*known) if len(known) == len(parts) else None

    def _has_rows(self, number: int) -> bool:
        """Whether rows are scattered into it, so that it cannot be cut into columns."""
        instruction = self._maker.get(number)
        if instruction is None or instruction.name not in {*_ELEMENTWISE, "transpose"}:
            return instruction is not None and instruction.name == "scatter-add"
        return any(map(self._has_rows, instruction.inputs))

    def _block(
        self, number: int, axis: int, start: jax.Array, size: int, values: Mapping[int, Any]
    ) -> Any:
        """The part of a value that begins at `start` along `axis`."""
        instruction = self._maker[number]
        equation, inputs = instruction.equation, instruction.inputs
        match instruction.name:
            case "broadcast_in_dim":
                shape = list(self._listing.types[number].shape)
                shape[axis] = size
                return lax.broadcast(values[inputs[0]], shape)
            case "dot_general":
                operands = [values[i] for i in inputs]
                side, own_axis = _free_axes(instruction)[axis]
                operands[side] = lax.dynamic_slice_in_dim(operands[side], start, size, own_axis)
            case "scatter-add":
                table = self._block(inputs[0], axis, start, size, values)
                # Those that now lie outside the block are dropped.
                ids = values[inputs[1]].astype(jnp.int32) - start
                numbers = equation.params["dimension_numbers"]
                return lax.scatter_add(table, ids, values[inputs[2]], numbers, mode="drop")
            case "transpose":
                own_axis = equation.params["permutation"][axis]
                operands = [self._block(inputs[0], own_axis, start, size, values)]
            case _:
                operands = [self._block(i, axis, start, size, values) for i in inputs]
        return jaxprs.replay(equation, operands)[0]


def _is_matrix_product(instruction: Instruction) -> bool:
    _, (batch_axes, _) = instruction.equation.params["dimension_numbers"]
    return not batch_axes


def _free_axes(instruction: Instruction) -> list[tuple[int, int]]:
    """For each axis of a product, the operand that it comes from and its axis there."""
    equation = instruction.equation
    contracted, _ = equation.params["dimension_numbers"]
    return [
        (side, axis)
        for side, operand in enumerate(equation.invars)
        for axis in range(operand.aval.ndim)
        if axis not in contracted[side]
    ]


def _adds_rows(instruction: Instruction) -> bool:
    """Whether a scatter adds whole rows, and drops those whose ids are out of range."""
    settings = instruction.equation.params
    numbers = settings["dimension_numbers"]
    by_row = numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == (0,)
    drops = settings["mode"] != lax.GatherScatterMode.CLIP
    return bool(by_row and drops and not numbers.operand_batching_dims)
