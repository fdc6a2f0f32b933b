"""A jaxpr as a plain list of instructions on numbered values, which is easy to analyse."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from gradtx._spec.jaxprs import bind

CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
"""The primitives that only call a body, and the parameter that holds it."""


class Instruction(NamedTuple):
    equation: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)


class Listing:
    """The arguments are the first values. Calls for which `inline` holds are written out."""

    def __init__(
        self, closed: ClosedJaxpr, inline: Callable[[Any], bool] = lambda call: False
    ) -> None:
        self.types: list[Any] = list(closed.in_avals)
        self.constants: dict[int, Any] = {}
        self.instructions: list[Instruction] = []
        self.outputs = self._append(closed, range(len(self.types)), inline)

    def needed_for(self, wanted: Iterable[int], known: Iterable[int] = ()) -> list[Instruction]:
        """The instructions that lead to `wanted`, in order, when `known` are at hand."""
        known = set(known)
        missing, needed = set(wanted) - known, []
        for instruction in reversed(self.instructions):
            if not missing.isdisjoint(instruction.outputs):
                needed.append(instruction)
                missing.update(i for i in instruction.inputs if i not in known)
        return needed[::-1]

    def nbytes(self, numbers: Iterable[int]) -> int:
        """The bytes of those values that are arrays."""
        arrays = [self.types[i] for i in numbers if isinstance(self.types[i], ShapedArray)]
        return sum(x.size * x.dtype.itemsize for x in arrays)

    def evaluate(
        self, wanted: Sequence[int], known: dict[int, Any], seen: dict[Hashable, Any] | None = None
    ) -> list[Any]:
        """`seen` remembers results, so that later calls on the same inputs share them."""
        values, seen = self.constants | known, {} if seen is None else seen
        for instruction in self.needed_for(wanted, known):
            inputs = [values[i] for i in instruction.inputs]
            key = instruction.outputs, *map(id, inputs)
            if key not in seen:
                # It keeps the inputs alive, so that no other object gets their ids.
                seen[key] = inputs, bind(instruction.equation, inputs)
            values.update(zip(instruction.outputs, seen[key][1], strict=True))
        return [values[i] for i in wanted]

    def fold_conversions(self) -> None:
        """Gives scalar constants their dtypes now, so that a `0` in `where` stays a constant."""
        for instruction in list(self.instructions):
            if instruction.name == "convert_element_type":
                (given,), (result,) = instruction.inputs, instruction.outputs
                if given in self.constants and not self.types[given].shape:
                    value = np.asarray(self.constants[given], self.types[given].dtype)
                    converted = value.astype(self.types[result].dtype)
                    if converted == value:
                        self.constants[result] = converted
                        self.instructions.remove(instruction)

    def _append(self, body: Any, inputs: Iterable[int], inline: Callable[[Any], bool]) -> list[int]:
        jaxpr = getattr(body, "jaxpr", body)
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, x in zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True):
            numbers[variable] = self._constant(variable.aval, x)

        def number_of(atom: Any) -> int:
            return self._constant(atom.aval, atom.val) if hasattr(atom, "val") else numbers[atom]

        for equation in jaxpr.eqns:
            operands, name = tuple(map(number_of, equation.invars)), equation.primitive.name
            if name in CALLS and inline(equation):
                results = self._append(equation.params[CALLS[name]], operands, inline)
            else:
                results = [self._new(variable.aval) for variable in equation.outvars]
                self.instructions.append(Instruction(equation, operands, tuple(results)))
            numbers.update(zip(equation.outvars, results, strict=True))
        return list(map(number_of, jaxpr.outvars))

    def _new(self, aval: ShapedArray) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _constant(self, aval: ShapedArray, x: object) -> int:
        number = self._new(aval)
        self.constants[number] = x
        return number
