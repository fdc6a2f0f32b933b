"""Running a traced backward pass again, and handing each gradient on as soon as it is complete."""

import collections
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from gradtx._autodiff.blocks import Blocks
from gradtx._autodiff.loops import LARGE, Conversion, Loop, is_stacked_output
from gradtx._autodiff.replaying import KEEPS_LAYERS, VIEWS, Replay
from gradtx._backends import hints
from gradtx._backends.listing import Instruction, Listing
from gradtx._chain.plans import over_arrays
from gradtx._spec import compat
from gradtx._spec.axes import may_be_split

# A smaller matrix is not worth a loop of its own.
_TABLE = 2**22
# Activations of fewer bytes decide nothing.
_FEW_BYTES = 2**20


class Consumer(Protocol):
    """What is to be done with one gradient."""

    def whole(self, gradient: jax.Array, after: list[jax.Array]) -> Any:
        """The result, from the whole gradient. It overwrites nothing until `after` are ready."""

    def why_not_by_layer(self) -> str | None:
        """Why it cannot take one layer of a stacked gradient at a time, if it cannot."""

    def start(self) -> list[jax.Array]:
        """The stacked arrays that `layer` reads and updates."""

    def layer(
        self, gradient: jax.Array, arrays: list[jax.Array], index: jax.Array
    ) -> tuple[Any, Any]:
        """Takes one layer, of shape `(1, ...)`, or one block of a matrix's rows.

        Returns the new layers of `arrays`, by their places in it, and anything to be stacked.
        """

    def finish(self, arrays: list[jax.Array], stacked: Any) -> Any:
        """The result, after the last layer."""


class BackwardPass:
    """Traces `differentiate(params, scale) -> (value, gradients)`, and runs it once as it is.

    So `gradients` are ordinary arrays, which anything may read. If nothing does, `jit` drops them.
    """

    def __init__(
        self, differentiate: Callable[..., Any], params: dict[int, Any], scale: Any
    ) -> None:
        found: list[Any] = []

        def arrays_of(params: dict[int, Any], scale: Any) -> Any:
            value, gradients = differentiate(params, scale)
            rebuild, arrays = over_arrays(lambda value: value, value)
            found.append(rebuild)
            return gradients, arrays

        closed = jax.make_jaxpr(arrays_of)(params, scale)
        self._listing = listing = Listing(closed, inline=_is_plain_call)
        self._scale = len(params)
        self._params = {position: i for i, position in enumerate(sorted(params))}
        self._numbers = dict(zip(sorted(params), listing.outputs, strict=False))
        self._values = listing.constants | dict(
            enumerate([*map(params.get, sorted(params)), scale])
        )
        self._replay = Replay(listing, self._values)
        self._maker = {i: x for x in listing.instructions for i in x.outputs}
        self._backward, self._seeded = list[Instruction](), {self._scale}
        for instruction in listing.instructions:
            self._replay.run(instruction, self._values)
            if not self._seeded.isdisjoint(instruction.inputs):
                self._backward.append(instruction)
                self._seeded.update(instruction.outputs)
        self.gradients = {at: jnp.asarray(self._values[i]) for at, i in self._numbers.items()}
        self.value = found[0](
            [jnp.asarray(self._values[i]) for i in listing.outputs[len(params) :]]
        )
        self.has_effects = any(compat.has_effects(x.equation) for x in self._backward)
        """Whether it prints or writes, and so must not run again."""

    def outside(self, x: object) -> Any:
        """The caller's array for one that the stages were given. Here they are the same."""
        return x

    @property
    def repeating_saves_memory(self) -> bool:
        """Whether to run twice, and keep the activations meanwhile, or to keep the gradients."""
        read = {i for instruction in self._backward for i in instruction.inputs}
        activations = self._listing.nbytes(read - self._seeded - self._replay.given)
        gradients = self._listing.nbytes(self._seeded.intersection(self._numbers.values()))
        # By the compilers, two passes saved with activations of 0.8 gradients, and lost with 1.3.
        return activations < max(0.75 * gradients, _FEW_BYTES)

    def comes_by_layer(self, at: int) -> bool:
        """Whether a gradient is what a backward loop stacks."""
        number, _ = self._origin(at)
        is_made = number in self._seeded and number in self._maker
        return is_made and is_stacked_output(self._maker[number], number)

    def run(
        self, consumers: dict[int, Consumer], after: list[jax.Array], notes: dict[int, str]
    ) -> dict[int, Any]:
        """Each consumer's result, from a pass that does not start until `after` is ready."""
        wanted = [self._numbers[at] for at in consumers]
        needed = {id(x) for x in self._listing.needed_for(wanted)}
        instructions = [x for x in self._backward if id(x) in needed]
        loops, due = self._schedule(consumers, instructions, notes)
        in_blocks = self._in_blocks(consumers)
        notes |= dict.fromkeys(in_blocks, _IN_BLOCKS)
        values: dict[int, Any] = dict(self._values)
        marks = [x for x in self._listing.instructions if x.name == compat.MARK_VARYING]
        unmarked = {new: old for x in marks for new, old in zip(x.outputs, x.inputs, strict=True)}
        results, earlier = {}, None
        if after:
            values[self._scale] = hints.ready_after(after, jnp.asarray(values[self._scale]))
        for n, instruction in enumerate([*instructions, None]):
            for at, waits_for in due[n].items():
                gradient = jnp.asarray(values[self._numbers[at]])
                if at in in_blocks:
                    results[at] = in_blocks[at].run(values, consumers[at])
                else:
                    results[at] = consumers[at].whole(gradient, [values[i] for i in waits_for])
                earlier = jax.tree.leaves(results[at]) if gradient.size >= LARGE else earlier
            if instruction is None:
                break
            # Left to itself, XLA would compute all the gradients before it used the first.
            if earlier is not None and (i := self._cotangent(instruction)) is not None:
                values[i], earlier = hints.ready_after(earlier, values[i]), None
            if n in loops:
                results |= loops[n].run(values, unmarked)
            else:
                self._replay.run(instruction, values)
        return results

    def _schedule(
        self, consumers: dict[int, Consumer], instructions: list[Instruction], notes: dict[int, str]
    ) -> tuple[dict[int, Loop], dict[int, dict[int, list[int]]]]:
        """The loops that take consumers in, and before which instruction each other one is due.

        With each of those go the results of the last instruction that reads its parameter.
        """
        maker = {i: n for n, x in enumerate(instructions) for i in x.outputs}
        last_read = {i: n for n, x in enumerate(instructions) for i in x.inputs}
        for x in reversed(self._listing.instructions):
            if x.name in VIEWS and x.outputs[0] in last_read:
                last_read[x.inputs[0]] = max(last_read.get(x.inputs[0], 0), last_read[x.outputs[0]])
        loops = dict[int, Loop]()
        due = collections.defaultdict[int, dict[int, list[int]]](dict)
        for at, consumer in consumers.items():
            number, conversions = self._origin(at)
            if self.comes_by_layer(at):
                reason = consumer.why_not_by_layer()
                notes[at] = f"kept until its loop ends: {reason}" if reason else _BY_LAYER
                if reason is None:
                    loop = loops.setdefault(maker[number], Loop(self._maker[number]))
                    loop.add(at, consumer, number, conversions)
                    continue
            elif number not in self._seeded:
                notes[at] = "unused: the loss does not depend on it"
            else:
                is_sum = number in maker and self._maker[number].name == "add_any"
                notes[at] = _AFTER_LAST_USE if is_sum else _ON_ARRIVAL
            if self.gradients[at].size < LARGE:
                due[len(instructions)][at] = []
                continue
            # The parameter is overwritten, so the pass must have finished reading it. Unless XLA
            # can see that too, it copies the parameter.
            reader = last_read.get(self._params[at], -1)
            read = self._replay.floats(instructions[reader].outputs) if reader >= 0 else []
            ready = max(maker.get(self._numbers[at], -1), reader) + 1
            due[ready][at] = [] if maker.get(number) == reader else read[:1]
        return loops, due

    def _origin(self, at: int) -> tuple[int, list[Conversion]]:
        """The value that a gradient is, but for some conversions, and those."""
        number, conversions = self._numbers[at], list[Conversion]()
        while number in self._maker and self._maker[number].name in KEEPS_LAYERS:
            conversions.insert(0, self._conversion(self._maker[number]))
            number = self._maker[number].inputs[0]
        return number, conversions

    def _in_blocks(self, consumers: dict[int, Consumer]) -> dict[int, Blocks]:
        """The matrices that are so much of the model that they are best taken in blocks of rows."""
        types, found = self._listing.types, {}
        least = max(_TABLE, sum(types[i].size for i in self._params.values()) // 16)
        for at, consumer in consumers.items():
            gradient = self.gradients[at]
            if gradient.ndim == 2 and gradient.size >= least and not may_be_split(gradient):
                blocks = Blocks(self._numbers[at], self._maker, self._listing)
                if blocks.saves_memory and consumer.why_not_by_layer() is None:
                    found[at] = blocks
        return found

    def _conversion(self, instruction: Instruction) -> Conversion:
        """What one of `KEEPS_LAYERS` does to a layer's values."""
        dtype = self._listing.types[instruction.outputs[0]].dtype
        return jnp.conj if instruction.name == "conj" else lambda x: x.astype(dtype)

    def _cotangent(self, instruction: Instruction) -> int | None:
        """The smallest floating-point input that belongs to the backward pass."""
        types = self._listing.types
        own = [i for i in self._replay.floats(instruction.inputs) if i in self._seeded]
        return min(own, key=lambda i: types[i].size, default=None)


_BY_LAYER = "released layer by layer, inside its backward loop"
_IN_BLOCKS = "released in blocks of rows, each as soon as it is computed"
_ON_ARRIVAL = "released as soon as it is computed"
_AFTER_LAST_USE = "released once all the uses of its parameter have been added up"


def _is_plain_call(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` to which the user gave no shardings."""
    if equation.primitive.name != "jit":
        return False
    shardings = *equation.params["in_shardings"], *equation.params["out_shardings"]
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings)
