"""The patterns that XLA simplifies into something with another value.

XLA rewrites a program by the algebra of real numbers, which does not hold for floats: a product of
infinity and a mask that is off becomes zero, and `log(exp(100))` does not overflow. A kernel has to
give XLA's result. It does so for masks, which are common, and leaves the other patterns to XLA.
"""

import jax.numpy as jnp
import numpy as np

from gradtx._backends.listing import Instruction, Listing
from gradtx._spec import compat

_COPIES = {"copy", "stop_gradient", compat.MARK_VARYING, "broadcast_in_dim", "convert_element_type"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


class Patterns:
    """Finds them among the instructions of a listing."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._makers = {i: x for x in listing.instructions for i in x.outputs}

    def mask_of(self, instruction: Instruction) -> int | None:
        """In a product with a boolean array, which input that is. XLA selects by it."""
        if instruction.name != "mul" or not self._is_float(instruction.outputs[0]):
            return None
        types, shape = self._listing.types, self._listing.types[instruction.outputs[0]].shape
        for position, value in enumerate(instruction.inputs):
            maker = self._maker(value)
            if maker and maker.name == "convert_element_type" and types[value].shape == shape:
                (mask,) = maker.inputs
                if types[mask].dtype == bool and self._name(mask) != "broadcast_in_dim":
                    return position
        return None

    def simplified_with(self, instruction: Instruction) -> str | None:
        """The name of an earlier instruction that XLA merges with this one, if there is one."""
        name, inputs = instruction.name, instruction.inputs
        if not inputs or not self._is_float(inputs[0]):
            return None
        first = self._name(inputs[0])
        if name == "sqrt" and first == "square":
            return first
        if name == "log" and first == "exp":
            return first
        if name in ("mul", "div") and first == self._name(inputs[1]) == "exp":
            return first
        if name == "ge" and first in ("abs", "square") and self._constant(inputs[1]) == 0:
            return first
        if self._adds_constant(instruction):
            makers = filter(None, map(self._maker, inputs))
            return next((x.name for x in makers if self._adds_constant(x)), None)
        return None

    def _adds_constant(self, instruction: Instruction) -> bool:
        return instruction.name in ("add", "sub") and any(map(self._constant, instruction.inputs))

    def _name(self, value: int) -> str | None:
        """What computes a value, with one name for all the ways of writing a square."""
        maker = self._maker(value)
        if maker is None:
            return None
        is_product = maker.name == "mul" and maker.inputs[0] == maker.inputs[1]
        is_power = maker.name == "integer_pow" and maker.equation.params["y"] == 2
        return "square" if is_product or is_power else maker.name

    def _maker(self, value: int) -> Instruction | None:
        """The instruction that computes a value, before any that XLA drops as doing nothing."""
        maker = self._makers.get(value)
        source = self._passed_on(maker) if maker else None
        return maker if source is None else self._maker(source)

    def _passed_on(self, instruction: Instruction) -> int | None:
        """The input that the result equals, as in a copy or in `x * 1`."""
        name, inputs, types = instruction.name, instruction.inputs, self._listing.types
        if name in _COPIES or (name in _NEUTRAL and self._constant(inputs[1]) == _NEUTRAL[name]):
            source = inputs[0]
        elif name in ("add", "mul") and self._constant(inputs[0]) == _NEUTRAL[name]:
            source = inputs[1]
        else:
            return None
        old, new = types[source], types[instruction.outputs[0]]
        return source if (old.shape, old.dtype) == (new.shape, new.dtype) else None

    def _constant(self, value: int) -> float | None:
        is_known = value in self._listing.constants and not self._listing.types[value].shape
        return float(np.asarray(self._listing.constants[value])) if is_known else None

    def _is_float(self, value: int) -> bool:
        return bool(jnp.issubdtype(self._listing.types[value].dtype, jnp.floating))
