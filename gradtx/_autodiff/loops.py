"""Running a backward `scan` with the work on each layer's gradient inside it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._backends import hints
from gradtx._backends.listing import Instruction
from gradtx._backends.memory import in_host_memory, with_layer
from gradtx._spec import jaxprs
from gradtx._spec.axes import vary, varying_axes

# Ordering the work on a smaller array would cost more time than it takes memory.
LARGE = 2**16

Conversion = Callable[[jax.Array], jax.Array]


def is_loop(instruction: Instruction) -> bool:
    """Whether it is a `scan` that `Loop` can run."""
    if instruction.name != "scan":
        return False
    equation, body = instruction.equation, _body(instruction)
    return (len(equation.invars), len(equation.outvars)) == (len(body.invars), len(body.outvars))


def is_stacked_output(instruction: Instruction, number: int) -> bool:
    """Whether a value is one that a `scan` stacks, as opposed to one that it carries."""
    if not is_loop(instruction):
        return False
    stacked = are_stacked(instruction.equation.outvars, _body(instruction).outvars)
    return stacked[instruction.outputs.index(number)]


def is_large_and_narrow(x: object) -> bool:
    """Whether it is a half-precision array on the device whose float32 copy would matter."""
    if not isinstance(x, jax.Array) or in_host_memory(x):
        return False
    return x.dtype in (jnp.bfloat16, jnp.float16) and x.size >= LARGE


def _body(instruction: Instruction) -> Any:
    body = instruction.equation.params["jaxpr"]
    return getattr(body, "jaxpr", body)


def are_stacked(outside: Sequence[Any], inside: Sequence[Any]) -> list[bool]:
    return [x.aval.ndim > y.aval.ndim for x, y in zip(outside, inside, strict=True)]


def _is_key(x: object) -> bool:
    return bool(jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key))


class Loop:
    """A `scan`, whose inputs are constants, then carries, then stacked arrays."""

    def __init__(self, instruction: Instruction) -> None:
        self._instruction, equation, body = instruction, instruction.equation, _body(instruction)
        self._carries = are_stacked(equation.outvars, body.outvars).count(False)
        self._constants = are_stacked(equation.invars, body.invars).count(False) - self._carries
        self._consumers: dict[int, Any] = {}
        self._sources: dict[int, tuple[int, list[Conversion]]] = {}

    def add(self, position: int, consumer: Any, number: int, conversions: list[Conversion]) -> None:
        """Hands `consumer` the output `number`, after each of `conversions` in turn."""
        self._consumers[position] = consumer
        self._sources[position] = self._instruction.outputs.index(number), conversions

    def run(self, values: dict[int, Any], unmarked: dict[int, int]) -> dict[int, Any]:
        """Puts the loop's outputs into `values`, and returns each consumer's result.

        `unmarked` leads from a value that is only marked as varying to the same one unmarked.
        """
        settings = self._instruction.equation.params
        inputs = [values[i] for i in self._instruction.inputs]
        constants, inputs = inputs[: self._constants], inputs[self._constants :]
        first, stacked = inputs[: self._carries], inputs[self._carries :]
        arrays = {at: consumer.start() for at, consumer in self._consumers.items()}
        # Weights that are being updated are read from the carry. Read from the old array, they
        # would have to be copied whole.
        places = {id(x): (at, k) for at, own in arrays.items() for k, x in enumerate(own)}
        numbers = self._instruction.inputs[self._constants + self._carries :]
        carried = [places.get(id(values[unmarked.get(i, i)])) for i in numbers]
        narrow = [is_large_and_narrow(x) for x in stacked]

        def step(carry: Any, layer: Any) -> Any:
            (own, arrays), (index, layers) = carry, layer
            for i, place in enumerate(carried):
                if place:
                    at, k = place
                    weights = lax.dynamic_index_in_dim(arrays[at][k], index, keepdims=False)
                    layers[i] = vary(weights, tuple(varying_axes(stacked[i])))
                elif narrow[i]:
                    layers[i] = hints.widened_layer(stacked[i], index)
            outputs = jaxprs.evaluate(settings["jaxpr"], [*constants, *own, *layers], jaxprs.bind)
            arrays, results = self._consume(outputs, arrays, index)
            return (outputs[: self._carries], arrays), (outputs[self._carries :], results)

        layers = [None if carried[i] or narrow[i] else x for i, x in enumerate(stacked)]
        (last, arrays), (outputs, results) = lax.scan(
            step,
            (first, arrays),
            (jnp.arange(settings["length"], dtype=jnp.int32), layers),
            reverse=settings["reverse"],
            unroll=settings["unroll"],
        )
        values.update(zip(self._instruction.outputs, [*last, *outputs], strict=True))
        return {at: x.finish(arrays[at], results[at]) for at, x in self._consumers.items()}

    def _consume(self, outputs: list[Any], arrays: dict[int, Any], index: jax.Array) -> Any:
        gradients = {}
        for at, (output, conversions) in self._sources.items():
            gradients[at] = jnp.asarray(outputs[output])
            for convert in conversions:
                gradients[at] = convert(gradients[at])

        carries = [x for x in outputs[: self._carries] if not _is_key(x)]
        layers = {at: x[None] for at, x in gradients.items()}
        return consume(self._consumers, layers, arrays, index, carries)


def consume(
    consumers: dict[int, Any],
    gradients: dict[int, jax.Array],
    arrays: dict[int, Any],
    index: jax.Array,
    earlier: Sequence[jax.Array] = (),
) -> Any:
    """Hands each consumer a part of its gradient, once `earlier` are computed.

    Returns their `arrays` with that part written, and what they leave to be stacked.
    """

    def run() -> dict[int, Any]:
        return {at: x.layer(gradients[at], arrays[at], index) for at, x in consumers.items()}

    writes = any(arrays.values())
    done = hints.computed_apart([*earlier, *gradients.values()], run) if writes else run()
    updated = {at: list(own) for at, own in arrays.items()}
    for at, (layers, _) in done.items():
        for k, layer in layers.items():
            updated[at][k] = with_layer(arrays[at][k], layer, index)
    return updated, {at: results for at, (_, results) in done.items()}
