"""Running a traced pass again, so that the CPU widens or gathers a weight only while in use."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._autodiff.loops import LARGE, Loop, is_large_and_narrow, is_loop
from gradtx._backends import hints
from gradtx._backends.listing import Instruction, Listing
from gradtx._backends.memory import in_host_memory
from gradtx._spec import compat, jaxprs
from gradtx._spec.axes import may_be_split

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
        given = {i: x for i, x in inputs.items() if i in self.given}
        if is_loop(instruction) and any(map(is_large_and_narrow, given.values())):
            Loop(instruction).run(values, {})
            return
        if instruction.name == "dot_general" or jaxprs.is_call(instruction.equation):
            computed = [inputs[i] for i in self.floats(inputs) if i not in given]
            weights = [i for i in self.floats(given) if computed and _needs_copy(given[i])]
            inputs |= {i: hints.copied_after(computed, given[i]) for i in weights}
        outputs = jaxprs.replay(instruction.equation, [inputs[i] for i in instruction.inputs])
        values.update(zip(instruction.outputs, outputs, strict=True))

    def floats(self, numbers: Iterable[int]) -> list[int]:
        """Those of the values that are floating-point arrays."""
        arrays = [i for i in numbers if isinstance(self._types[i], jax.core.ShapedArray)]
        return [i for i in arrays if jax.dtypes.issubdtype(self._types[i].dtype, jnp.inexact)]


def _needs_copy(x: object) -> bool:
    """Whether a product would read a float32 copy of a weight, or one gathered from its shards."""
    is_large = isinstance(x, jax.Array) and x.size >= LARGE and not in_host_memory(x)
    return is_large_and_narrow(x) or (is_large and may_be_split(x))
