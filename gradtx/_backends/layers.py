"""Running the function of a large stack of layers in a loop, one layer at a time.

The function is traced for the whole leaf, and its instructions are then run on slices. So noise
and all else that depends on an element's place come out as they do for the whole leaf.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._backends import hints
from gradtx._backends.jobs import FlatFunction, Job, Result, flatten, replaced_arrays
from gradtx._backends.kernel import ELEMENTWISE
from gradtx._backends.listing import Instruction, Listing
from gradtx._backends.memory import layer_of, on_device, with_layer
from gradtx._spec.axes import vary, varying_axes
from gradtx._spec.jaxprs import bind

_LARGE = 2**22
_SHAPE_SETTING = {"reshape": "new_sizes", "broadcast_in_dim": "shape", "slice": "limit_indices"}
"""The primitives that name the length of the first axis, and the parameter in which they do."""


def by_layers(job: Job, loops: dict[Hashable, Any]) -> Result | None:
    """The job's result, or `None` if it is not worth a loop or its layers depend on each other.

    `loops` remembers the functions that have been traced.
    """
    value = job.arguments.value
    if not job.elementwise or value.ndim < 3 or value.size < _LARGE or _may_be_split(value):
        return None
    function, arrays = flatten(job)
    key = function, tuple(map(jax.typeof, arrays))
    if key not in loops:
        loops[key] = _Loop(function, arrays, job.replaces_param)
    return loops[key].run(arrays) if loops[key].is_possible() else None


def _may_be_split(x: jax.Array) -> bool:
    """Taking one layer would gather all of them, if the compiler has split the first axis."""
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))


class _Loop:
    """Values are known by their numbers in the listing, which starts with the arguments."""

    def __init__(self, function: FlatFunction, arrays: list[Any], replaces_param: bool) -> None:
        trace = jax.make_jaxpr(lambda *x: function(*map(on_device, x)), return_shape=True)
        closed, shapes = trace(*arrays)
        self._listing = listing = Listing(closed, inline=lambda call: not _is_kept_whole(call))
        self._has_effects = bool(closed.effects)
        structure: Any = jax.tree.structure(shapes)
        self._unflatten = structure.unflatten
        arguments = function.arguments(range(len(arrays)))
        self._length = arrays[arguments.value].shape[0]

        rank = arrays[arguments.value].ndim
        self._stacks = {i for i, x in enumerate(arrays) if self._has_layers(i) and x.ndim == rank}
        self._sliced, self._body = set(self._stacks), []
        for instruction in listing.needed_for(listing.outputs):
            if not self._sliced.isdisjoint(instruction.inputs):
                self._body.append(instruction)
                self._sliced.update(instruction.outputs)

        written = structure.unflatten(range(len(listing.outputs)))[1]
        old = dict(replaced_arrays(written, arguments.stored))
        old[0] = arguments.param if replaces_param else arguments.value
        self._overwrites = {
            at: i for at, i in old.items() if self._fits(i, listing.outputs[at], arrays)
        }
        """For each result that is written in place, its argument."""
        self._writes_in_place = len(self._overwrites.keys() | {0}) == len(listing.outputs)

    def is_possible(self) -> bool:
        return (
            not self._has_effects
            and self._writes_in_place
            and self._sliced.issuperset(self._listing.outputs)
            and all(map(self._keeps_layers_apart, self._body))
        )

    def run(self, arrays: list[Any]) -> Result:
        first = []
        for at, i in enumerate(self._listing.outputs):
            if at in self._overwrites:
                first.append(arrays[self._overwrites[at]])
            else:
                aval = self._listing.types[i]
                zeros = jnp.zeros(aval.shape, aval.dtype)
                first.append(vary(zeros, tuple(aval.manual_axis_type.varying)))
        results = lax.fori_loop(0, self._length, functools.partial(self._turn, arrays), first)
        result: Result = self._unflatten(results)
        return result

    def _turn(self, arrays: list[Any], index: jax.Array, results: list[Any]) -> list[Any]:
        # Reading from the results leaves the old arrays dead, so that XLA need not copy them.
        whole = dict(enumerate(arrays)) | {i: results[at] for at, i in self._overwrites.items()}
        layers = {i: layer_of(whole[i], index) for i in self._stacks}
        read = dict.fromkeys(i for x in self._body for i in x.inputs if i not in self._sliced)
        for i, x in zip(read, self._listing.evaluate(list(read), whole), strict=True):
            layers[i] = layer_of(x, index) if self._has_layers(i) else on_device(x)
        for instruction in self._body:
            outputs = _on_one_layer(instruction, [layers[i] for i in instruction.inputs])
            layers.update(zip(instruction.outputs, outputs, strict=True))
        pairs = zip(results, self._listing.outputs, strict=True)
        return [with_layer(result, layers[i], index) for result, i in pairs]

    def _has_layers(self, i: int) -> bool:
        return bool(self._listing.types[i].shape[:1] == (self._length,))

    def _fits(self, old: int | None, new: int, arrays: list[Any]) -> bool:
        if old is None:
            return False
        x, aval = arrays[old], self._listing.types[new]
        wanted = aval.shape, aval.dtype, frozenset(aval.manual_axis_type.varying)
        return (x.shape, x.dtype, varying_axes(x)) == wanted

    def _keeps_layers_apart(self, instruction: Instruction) -> bool:
        settings, name = instruction.equation.params, instruction.name
        if not all(map(self._has_layers, instruction.outputs)):
            return False
        if name == "broadcast_in_dim":
            return bool(settings["broadcast_dimensions"][0] == 0)
        if name == "reshape":
            return settings["dimensions"] is None
        if name == "pad":
            return not any(settings["padding_config"][0])
        if name == "reduce_max":
            return 0 not in settings["axes"]
        return name in ELEMENTWISE | {"slice", "device_put"} or _is_kept_whole(instruction.equation)


def _is_kept_whole(equation: Any) -> bool:
    """Whether it is the hint that has a branch for each platform, and is elementwise in all."""
    return bool(equation.params.get("name") == "gradtx_computed_once")


def _on_one_layer(instruction: Instruction, inputs: list[Any]) -> Any:
    equation = instruction.equation
    if instruction.name == "device_put":
        return inputs  # `layer_of` has fetched them.
    if _is_kept_whole(equation):
        return [hints.gradtx_computed_once(*inputs)]
    if setting := _SHAPE_SETTING.get(instruction.name):
        shape = (1, *equation.params[setting][1:])
        equation = equation.replace(params=equation.params | {setting: shape})
    return bind(equation, inputs)
