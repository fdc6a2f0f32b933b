"""Running a leaf's function on one layer of a stacked parameter, where that gives the same."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gradtx._backends.jobs import Job, flatten
from gradtx._backends.kernel import BLOCK_MAX, ELEMENTWISE, PROGRESSION, SPREAD, name_of
from gradtx._backends.listing import Instruction, Listing
from gradtx._backends.memory import layer_of

_ELEMENTWISE = ELEMENTWISE | {
    *("pow", "exp2", "expm1", "log1p", "logistic", "erf_inv", "sin", "cos", "nextafter", "rem"),
    *("real", "imag", "conj", "complex", "psum", "psum_invariant", BLOCK_MAX, SPREAD),
}
# These only rearrange, so one layer may take more or fewer of them than the whole stack does.
_REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy"}


class _MixesLayers(Exception):
    pass


def one_layer(job: Job, index: jax.Array, value: jax.Array, current: Mapping[int, Any]) -> Job:
    """The job on one layer's `value`. `current` has, by id, what now stands for its arrays."""
    arguments = job.arguments
    own = jax.tree.leaves((arguments.param, arguments.stored))
    layers = {id(x): layer_of(current.get(id(x), x), index) for x in own}
    layers[id(arguments.value)] = value
    arguments = jax.tree.map(lambda x: layers.get(id(x), x), arguments)
    return job._replace(
        function=job.function.for_one_layer(), arguments=arguments._replace(layer=index)
    )


def traced(job: Job) -> tuple[Listing, Any]:
    """The job's instructions, and its `Result` in terms of their values' numbers."""
    function, arrays = flatten(job)
    closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arrays)
    listing = _listing(closed)
    return listing, jax.tree.unflatten(jax.tree.structure(shapes), listing.outputs)


def why_not_by_layer(job: Job) -> str | None:
    """Why running the job on each layer in turn would not give the same, if it would not."""
    function, arrays = flatten(job)
    numbers, shape = function.arguments(range(len(arrays))), job.arguments.value.shape
    own = set(jax.tree.leaves((numbers.value, numbers.param, numbers.stored)))
    if any(arrays[i].ndim != len(shape) or arrays[i].shape[:-1] != shape[:-1] for i in own):
        return "a stage keeps a slot that is not shaped like the parameter"
    whole, layer = traced(job)[0], list[Listing]()

    def trace_one(index: jax.Array) -> None:
        value = layer_of(job.arguments.value, index)
        layer.append(traced(one_layer(job, index, value, {}))[0])

    try:
        _follow(whole, own, shape[0])
        jax.make_jaxpr(trace_one)(np.int32(0))
    except _MixesLayers as error:
        return f"a stage needs the whole leaf for its `{error}`"
    except (ValueError, TypeError):  # The rule has an array of its own, of the stack's shape.
        return "a stage cannot take one layer"
    return None if _signature(whole) == _signature(layer[0]) else "a stage reads the leaf's size"


def _listing(closed: Any) -> Listing:
    return Listing(
        closed, inline=lambda call: not call.params.get("name", "").startswith("gradtx_")
    )


def _follow(listing: Listing, given: set[int], layers: int) -> set[int]:
    """The values whose first axis counts the layers. Raises if any instruction mixes them."""
    layered = set(given)
    for instruction in listing.needed_for(listing.outputs):
        name, inputs = name_of(instruction), instruction.inputs
        shape = getattr(listing.types[instruction.outputs[0]], "shape", ())
        if not layered.isdisjoint(inputs):
            if not _keeps_layers(instruction, listing, layered, layers):
                raise _MixesLayers(name)
            layered.update(instruction.outputs)
        elif shape[:1] == (layers,) and _is_the_same_in_each_layer(instruction, listing):
            layered.update(instruction.outputs)
    if any(i not in layered for i in listing.outputs):
        raise _MixesLayers("result")
    return layered


def _is_the_same_in_each_layer(instruction: Instruction, listing: Listing) -> bool:
    """A progression is not, but a layer's own starts where the layers before it have ended."""
    if name_of(instruction) == PROGRESSION:
        return not listing.types[instruction.inputs[0]].shape
    if instruction.name != "broadcast_in_dim":
        return False
    axes = instruction.equation.params["broadcast_dimensions"]
    return 0 not in axes or listing.types[instruction.inputs[0]].shape[0] == 1


def _keeps_layers(
    instruction: Instruction, listing: Listing, layered: set[int], layers: int
) -> bool:
    name, settings, inputs = name_of(instruction), instruction.equation.params, instruction.inputs
    if any(listing.types[i].shape[:1] != (layers,) for i in instruction.outputs):
        return False
    if any(listing.types[i].shape[:1] not in ((), (1,)) for i in inputs if i not in layered):
        return False
    match name:
        case "broadcast_in_dim":
            return bool(settings["broadcast_dimensions"][0] == 0)
        case "reshape":
            return settings["dimensions"] is None
        case "transpose":
            return bool(settings["permutation"][0] == 0)
        case "squeeze":
            return 0 not in settings["dimensions"]
        case "reduce_sum" | "reduce_max" | "reduce_min" | "reduce_and" | "reduce_or":
            return 0 not in settings["axes"]
        case "dot_general":
            batch_axes = settings["dimension_numbers"][1]
            return layered.issuperset(inputs) and all(tuple(x[:1]) == (0,) for x in batch_axes)
        case "cond":
            for branch in settings["branches"]:
                _follow(
                    _listing(branch), {k for k, i in enumerate(inputs[1:]) if i in layered}, layers
                )
            return True
    # Blocks lie along the last axis, which for a stack of scalars is that of the layers.
    has_axes = name not in (BLOCK_MAX, SPREAD) or len(listing.types[inputs[0]].shape) > 1
    return name in _ELEMENTWISE and has_axes


def _signature(listing: Listing) -> list[Any]:
    """The arithmetic and its floating-point constants, which must not follow the stack's size."""
    found: list[Any] = []
    for instruction in listing.needed_for(listing.outputs):
        # Noise is hashed from integers, to which a layer adds its offset.
        is_float = any(_is_float(listing.types[i]) for i in instruction.outputs)
        if instruction.name in _REARRANGING or not is_float:
            continue
        constants = [listing.constants.get(i) for i in instruction.inputs]
        numbers = [np.asarray(x).tobytes() for x in constants if _is_number(x)]
        branches = instruction.equation.params.get("branches", ())
        found.append((instruction.name, numbers, [_signature(_listing(x)) for x in branches]))
    return found


def _is_number(x: Any) -> bool:
    return x is not None and not isinstance(x, jax.core.Tracer) and np.ndim(x) == 0


def _is_float(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, np.inexact))
