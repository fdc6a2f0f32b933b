"""Running a leaf's function on one layer of a stacked parameter, where that gives the same."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from gradtx._backends.jobs import Job, PerLayer, flatten, replaced_arrays
from gradtx._backends.listing import Instruction, Listing
from gradtx._backends.memory import in_host_memory, layer_of, on_device
from gradtx._backends.primitives import (
    BLOCK_MAX,
    EACH_LAYER,
    ELEMENTWISE,
    PACK,
    PROGRESSION,
    SPREAD,
    SUMS,
    UNPACK,
    name_of,
)
from gradtx._spec import compat

_ALONG_ROWS = {BLOCK_MAX, SPREAD, PACK, UNPACK}
_ELEMENTWISE = ELEMENTWISE | {
    *("pow", "exp2", "expm1", "log1p", "logistic", "erf_inv", "sin", "cos", "nextafter", "rem"),
    *("real", "imag", "conj", "complex", "psum", "psum_invariant", *_ALONG_ROWS, SUMS),
}
# These only rearrange, so one layer may take more or fewer of them than the whole stack does.
_REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy"}


class _MixesLayers(Exception):
    pass


def one_layer(job: Job, index: jax.Array, value: jax.Array, current: Mapping[int, Any]) -> Job:
    """The job on `value`, which is one layer, or the run of as many as it has with this `index`.

    `current` has, by id, what now stands for the job's arrays.
    """
    arguments = job.arguments
    own = jax.tree.leaves((arguments.param, arguments.stored, _per_layer(arguments.inputs)))
    layers = {id(x): layer_of(current.get(id(x), x), index, len(value)) for x in own}
    layers[id(arguments.value)] = value
    arguments = jax.tree.map(lambda x: layers.get(id(x), x), arguments)
    return job._replace(
        function=job.function.for_layers(len(value)), arguments=arguments._replace(layer=index)
    )


def _per_layer(inputs: Any) -> list[Any]:
    found = jax.tree.leaves(inputs, is_leaf=lambda x: isinstance(x, PerLayer))
    return [x.array for x in found if isinstance(x, PerLayer)]


class Loopable(NamedTuple):
    """Whether running a job on each layer in turn gives the same, and where its results then go."""

    why_not: str | None = None
    places: Any = None
    """A `Result` that has, for each array, the place in `carried(job)` of the one that it
    overwrites. Where it overwrites none, as a report does, it has the array's type."""
    changes_type: bool = False
    """Whether a result could not be carried through a loop in place of what it overwrites."""


def carried(job: Job) -> list[Any]:
    """The arrays that a job may overwrite."""
    param = [job.arguments.param] if job.replaces_param else []
    return [*param, *jax.tree.leaves(job.arguments.stored)]


def loopable(job: Job) -> Loopable:
    function, arrays = flatten(job)
    numbers, shape = function.arguments(range(len(arrays))), job.arguments.value.shape
    own = set(jax.tree.leaves((numbers.value, numbers.param, numbers.stored)))
    if any(arrays[i].shape[:1] != shape[:1] for i in own):
        return Loopable("a stage keeps a slot that has no axis for the layers")
    own.update(_per_layer(numbers.inputs))
    whole, (value, written) = _traced(job)
    if reason := _why_not(job, whole, own, index=len(arrays)):
        return Loopable(reason)
    old, first = carried(job), int(job.replaces_param)
    stored = jax.tree.unflatten(jax.tree.structure(job.arguments.stored), range(first, len(old)))
    pairs = list(replaced_arrays(written, stored))
    pairs.insert(0, (value, 0 if job.replaces_param else dict(pairs).get(value)))
    places = [whole.types[new] if k is None else k for new, k in pairs]
    changes_type = any(
        k is not None and carried_type(whole.types[new]) != carried_type(jax.typeof(old[k]))
        for new, k in pairs
    )
    structure = jax.tree.structure((value, written))
    return Loopable(None, jax.tree.unflatten(structure, places), changes_type)


def _traced(job: Job) -> tuple[Listing, Any]:
    """The job's instructions, and its `Result` in terms of their values' numbers."""
    function, arrays = flatten(job)
    trace = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)
    closed, shapes = trace(
        *(jax.eval_shape(on_device, x) if in_host_memory(x) else x for x in arrays)
    )
    listing = _listing(closed)
    return listing, jax.tree.unflatten(jax.tree.structure(shapes), listing.outputs)


def _why_not(job: Job, whole: Listing, own: set[int], index: int) -> str | None:
    """`own` are the numbers of the leaf's arrays, and `index` is that of the layer's index."""
    layers, layer = len(job.arguments.value), list[Listing]()
    if any(compat.has_effects(x.equation) for x in whole.instructions):
        return "a stage has side effects, which would happen once for each layer"

    def trace_one(index: jax.Array) -> None:
        value = layer_of(job.arguments.value, index)
        layer.append(_traced(one_layer(job, index, value, {}))[0])

    try:
        layered = _follow(whole, own, layers)
        jax.make_jaxpr(trace_one)(np.int32(0))
    except _MixesLayers as error:
        return f"a stage needs the whole leaf for its `{error}`"
    except Exception:  # The rule has worked on the stack, so it relies on the stack's shape.
        return "a stage cannot take one layer"
    if not _noise_follows(layer[0], index):
        return "a stage rounds a slot of its own shape at random"
    formulas = _Formulas(layers)
    is_same = formulas.of(whole, layered) == formulas.of(layer[0], set())
    return None if is_same else "a stage reads the leaf's size"


class Verdicts:
    """`loopable`, worked out once for all jobs with the same function and types."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Loopable] = {}

    def __getitem__(self, job: Job) -> Loopable:
        function, arrays = flatten(job)
        key = function, tuple(map(jax.typeof, arrays))
        if key not in self._found:
            self._found[key] = loopable(job)
        return self._found[key]


def _listing(closed: ClosedJaxpr) -> Listing:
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
    if name == EACH_LAYER:
        return True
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
    has_axes = name not in _ALONG_ROWS or len(listing.types[inputs[0]].shape) > 1
    return name in _ELEMENTWISE and has_axes


def _noise_follows(listing: Listing, index: int) -> bool:
    """Whether all noise depends on the layer's `index`, and so differs from layer to layer."""
    return all(
        any(index in x.inputs for x in listing.needed_for(instruction.inputs))
        for instruction in listing.needed_for(listing.outputs)
        if name_of(instruction) == PROGRESSION
    )


class _Formulas:
    """Numbers values so that two get the same number if they are computed in the same way.

    A rule may read the size of its leaf in Python, and choose a constant or a branch by it. That
    shows as a difference between its formulas for the stack and those for one layer.
    """

    def __init__(self, layers: int) -> None:
        self._layers, self._numbers = layers, dict[Hashable, int]()

    def of(self, listing: Listing, layered: set[int]) -> Hashable:
        """The numbers of the outputs. The first axis of the `layered` values is left aside."""
        found: dict[int, Hashable] = {i: _contents(x) for i, x in listing.constants.items()}
        for instruction in listing.needed_for(listing.outputs):
            # What is neither a constant nor a result is an argument.
            inputs = [found.get(i, ("argument", i)) for i in instruction.inputs]
            if instruction.name in _REARRANGING:
                found[instruction.outputs[0]] = inputs[0]
                continue
            if name_of(instruction) == PROGRESSION:
                inputs = []  # A layer starts its own further on.
            formula = name_of(instruction), *inputs, self._settings(instruction, layered)
            for k, i in enumerate(instruction.outputs):
                aval = listing.types[i]
                shape = aval.shape[1:] if i in layered else aval.shape
                found[i] = self._number((formula, k, aval.dtype, *(n for n in shape if n != 1)))
        return tuple(found.get(i, ("argument", i)) for i in listing.outputs)

    def _settings(self, instruction: Instruction, layered: set[int]) -> Hashable:
        settings = instruction.equation.params
        if instruction.name == "cond":
            given = {k for k, i in enumerate(instruction.inputs[1:]) if i in layered}
            branches = map(_listing, settings["branches"])
            return tuple(
                self.of(x, _follow(x, given, self._layers) if given else set()) for x in branches
            )
        # Axes count from the end, because a product drops a first axis of length one.
        rank = instruction.equation.invars[0].aval.ndim if instruction.inputs else 0
        axes = settings.get("axes", ()) if instruction.name.startswith("reduce_") else ()
        return settings.get("y"), *(axis - rank for axis in axes)

    def _number(self, formula: Hashable) -> int:
        return self._numbers.setdefault(formula, len(self._numbers))


def _contents(constant: Any) -> Hashable:
    is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    if is_key or isinstance(constant, jax.core.Tracer):
        return id(constant)
    return np.asarray(constant).tobytes()


def carried_type(aval: ShapedArray) -> Hashable:
    """What an array must keep, to be carried through a loop."""
    return aval.shape, aval.dtype, compat.axes_varied_over(aval)
