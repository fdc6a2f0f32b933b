"""What a back end is given: a pure function and its arrays, for each leaf."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import lax

Stored = tuple[dict[str, Any], ...]
"""For each operation on a leaf, the arrays that it keeps in the state, by name."""

Result = tuple[jax.Array, Stored]
"""The leaf's new value, and what was written: stored arrays, and reports, which replace none."""


class Arguments(NamedTuple):
    """The arrays that a leaf's function takes."""

    value: Any
    factor: Any
    """A scalar by which the value is multiplied first, or `None`."""
    param: Any
    stored: Stored
    inputs: Any
    """All else that is only read, such as scalars and masks."""
    layer: Any = None
    """Where the arrays are one layer of a stacked parameter's, the index of that layer."""

    def any_count(self) -> jax.Array | None:
        """An integer among the inputs whose value only the run can tell."""
        for x in jax.tree.leaves(self.inputs):
            if isinstance(x, jax.core.Tracer) and x.shape == () and x.dtype == np.int32:
                return x
        return None


class PerLayer(NamedTuple):
    """An input that has the leaf's rank and its first axis, and so is cut into layers with it."""

    array: Any


class Job(NamedTuple):
    """All the work that is pending on one leaf."""

    function: Any
    """From `Arguments` to a `Result`. Equal functions share a trace."""
    arguments: Any
    """Its `Arguments`."""
    members: tuple[int, ...]
    """The leaf's positions in the tree, for messages."""
    elementwise: bool
    """Whether the time goes into streaming the leaf through memory, and not into products."""
    replaces_param: bool
    """Whether the new value is the new parameter."""
    reports: bool = False
    """Whether it is known to write reports, which have to read the arrays that it overwrites."""


class Operand(NamedTuple):
    """A leaf's value, as a reduction reads it: `array` in `dtype`, times any `factor`."""

    array: jax.Array
    factor: Any
    dtype: np.dtype
    runs: tuple[int, ...] = ()
    """For `Backend.squares`, the shape of the result, as `gradtx_sums` takes it."""


Reduction = Callable[[jax.Array], jax.Array]


class Backend(Protocol):
    def run(self, jobs: Iterable[Job]) -> Iterable[Result]:
        """The result of each job. They do not depend on each other."""

    def reduce(self, operands: Sequence[Operand], reduction: Reduction) -> list[jax.Array]:
        """Partial results that together cover every element of the operands once."""

    def squares(self, operands: Sequence[Operand]) -> list[jax.Array]:
        """For each operand, the sum of the squares in each of its `runs`."""


class FlatFunction(NamedTuple):
    """A job's function on a list of distinct arrays, as tracing and calling want it."""

    function: Any
    structure: Any
    places: tuple[int, ...]
    """For each leaf of the `Arguments`, which of the arrays it is."""

    def __call__(self, *arrays: Any) -> Result:
        result: Result = self.function(self.arguments(arrays))
        return result

    def arguments(self, arrays: Sequence[Any]) -> Arguments:
        arguments: Arguments = self.structure.unflatten([arrays[i] for i in self.places])
        return arguments


def flatten(job: Job) -> tuple[FlatFunction, list[Any]]:
    """Several operations often take the same array, which is then passed once."""
    leaves, structure = jax.tree.flatten(job.arguments)
    arrays = {id(x): x for x in leaves}
    place_of = {key: i for i, key in enumerate(arrays)}
    places = tuple([place_of[id(x)] for x in leaves])
    return FlatFunction(job.function, structure, places), list(arrays.values())


def replaced_arrays(written: Stored, stored: Stored) -> Iterator[tuple[Any, Any]]:
    """Each array that a function writes, and the stored one that it replaces, if there is one."""
    for new, old in zip(written, stored, strict=True):
        for name in sorted(new):
            yield from itertools.zip_longest(
                jax.tree.leaves(new[name]), jax.tree.leaves(old.get(name))
            )


def jitted(function: Any) -> Any:
    """A new `jit` of a leaf's function, which shares no trace with any other."""

    def leaf_function(*arrays: Any) -> Any:
        return function(*arrays)

    return jax.jit(leaf_function)


def is_staging() -> bool:
    """Whether the caller is being traced into a larger program, as under `jit`."""
    return isinstance(lax.stop_gradient(_ZERO), jax.core.Tracer)


_ZERO = np.zeros((), np.float32)
