"""Running a traced pass again, so that half-precision weights are widened only while in use."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._autodiff.loops import Loop, is_large_and_narrow, is_loop
from gradtx._backends import hints
from gradtx._backends.listing import Instruction, Listing
from gradtx._spec import compat, jaxprs

KEEPS_LAYERS = {"conj", "convert_element_type", "copy", "sharding_constraint"}
"""After these, a stacked gradient is still its loop's output, layer for layer."""
VIEWS = KEEPS_LAYERS | {
    "transpose",
    "reshape",
    "broadcast_in_dim",
    "squeeze",
    "slice",
    compat.MARK_VARYING,
}
"""XLA may do these anew inside each reader, which so reads the parameter itself."""


class Replay:
    def __init__(self, listing: Listing, given: Iterable[int]) -> None:
        """`given` are the pass's arguments and constants."""
        self._types, self.given = listing.types, set(given)
        for instruction in listing.instructions:
            if instruction.name in VIEWS and instruction.inputs[0] in self.given:
                self.given.update(instruction.outputs)

    def run(self, instruction: Instruction, values: dict[int, Any]) -> None:
        """Puts the instruction's outputs into `values`."""
        inputs = {i: values[i] for i in instruction.inputs}
        weights = [i for i, x in inputs.items() if i in self.given and is_large_and_narrow(x)]
        if weights and is_loop(instruction):
            Loop(instruction).run(values, {})
            return
        if weights and (instruction.name == "dot_general" or jaxprs.is_call(instruction.equation)):
            computed = [inputs[i] for i in self.floats(inputs) if i not in self.given]
            inputs |= {i: hints.widened_after(computed, inputs[i]) for i in weights if computed}
        outputs = jaxprs.replay(instruction.equation, [inputs[i] for i in instruction.inputs])
        values.update(zip(instruction.outputs, outputs, strict=True))

    def floats(self, numbers: Iterable[int]) -> list[int]:
        """Those of the values that are floating-point arrays."""
        arrays = [i for i in numbers if isinstance(self._types[i], jax.core.ShapedArray)]
        return [i for i in arrays if jax.dtypes.issubdtype(self._types[i].dtype, jnp.inexact)]
