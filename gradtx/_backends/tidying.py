"""Rewrites of a listing that leave its results alone, and make its kernel shorter."""

from collections.abc import Hashable

import jax
import numpy as np

from gradtx._backends.listing import Instruction, Listing
from gradtx._backends.primitives import KNOWN, NAMED_CALLS, name_of
from gradtx._spec import compat

_MERGED = KNOWN | {"reshape"}


def join_broadcasts(listing: Listing) -> None:
    """Under `vmap`, a scalar fills one member and then the stack. Makes it fill the stack."""
    filled_with: dict[int, int] = {}
    for n, instruction in enumerate(listing.instructions):
        equation, inputs, outputs = instruction
        if instruction.name == compat.MARK_VARYING and inputs[0] in filled_with:
            filled_with[outputs[0]] = filled_with[inputs[0]]
        if instruction.name != "broadcast_in_dim":
            continue
        if inputs[0] in filled_with:
            inputs = (filled_with[inputs[0]],)
            equation = equation.replace(params=equation.params | {"broadcast_dimensions": ()})
            listing.instructions[n] = Instruction(equation, inputs, outputs)
        if not listing.types[inputs[0]].shape:
            filled_with[outputs[0]] = inputs[0]


def merge_repeats(listing: Listing) -> None:
    """Computes only once what several stages compute alike, such as the hash of an element."""
    firsts: dict[Hashable, int] = {}
    same: dict[int, int] = {}
    for i, x in listing.constants.items():
        is_key = jax.dtypes.issubdtype(listing.types[i].dtype, jax.dtypes.extended)
        if not (listing.types[i].shape or is_key):
            same[i] = firsts.setdefault((listing.types[i], np.asarray(x).tobytes()), i)
    kept = []
    for instruction in listing.instructions:
        instruction = instruction._replace(inputs=tuple(same.get(i, i) for i in instruction.inputs))
        name = name_of(instruction)
        # Each of the function's results has a buffer of its own.
        if name in _MERGED and (result := instruction.outputs[0]) not in listing.outputs:
            settings = () if name in NAMED_CALLS else tuple(instruction.equation.params.items())
            key = name, settings, instruction.inputs, listing.types[result]
            same[result] = firsts.setdefault(key, result)
            if same[result] != result:
                continue
        kept.append(instruction)
    listing.instructions = kept
