"""What a back end is given: a pure function and its arrays, for each leaf."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from gradtx._spec.arguments import PyTree

Stored = tuple[dict[str, Any], ...]
"""For each operation on a leaf, the arrays that it keeps in the state, by name."""

Result = tuple[jax.Array, Stored]
"""The leaf's new value, and what was written: stored arrays, and reports, which replace none."""


class Arguments(NamedTuple):
    """The arrays that a leaf's function takes."""

    value: jax.Array
    factor: jax.Array | None
    """A scalar by which the value is multiplied first."""
    param: jax.Array | None
    stored: Stored
    inputs: PyTree
    """All else that is only read, such as scalars and masks."""
    layer: jax.Array | None = None
    """Where the arrays are one of equal parts along the parameter's first axis, its index."""

    def any_count(self) -> jax.Array | None:
        """An integer among the inputs whose value only the run can tell."""
        for x in jax.tree.leaves(self.inputs):
            if isinstance(x, jax.core.Tracer) and x.shape == () and x.dtype == np.int32:
                return x
        return None


class PerLayer(NamedTuple):
    """An input that has the leaf's rank and its first axis, and so is cut into layers with it."""

    array: jax.Array


class LeafFunction(Protocol):
    """A pure function of one leaf's arrays. Equal ones share a trace."""

    def __call__(self, arguments: Arguments) -> Result: ...

    def for_layers(self, size: int) -> "LeafFunction":
        """The function for arrays of shape `(size, ...)`, cut from the first axis of this one's."""


class Job(NamedTuple):
    """All the work that is pending on one leaf."""

    function: LeafFunction
    arguments: Arguments
    members: tuple[int, ...]
    """The leaf's positions in the tree."""
    backend: "Backend"
    """The leaf's own. It may reach another one of the same `queue`."""
    elementwise: bool
    """Whether the time goes into streaming the leaf through memory, and not into products."""
    replaces_param: bool
    """Whether the new value is the new parameter."""
    reports: bool = False
    """Whether it is known to write reports, which have to read the arrays that it overwrites."""


class Operand(NamedTuple):
    """A leaf's value, as a reduction reads it: `array` in `dtype`, times any `factor`."""

    array: jax.Array
    factor: jax.Array | None
    dtype: np.dtype
    members: tuple[int, ...]
    runs: tuple[int, ...] = ()
    """For `Backend.squares`, the shape of the result, as `gradtx_sums` takes it."""


Reduction = Callable[[jax.Array], jax.Array]


class Backend:
    """Runs the work of one call of the optimizer. One back end may wrap another."""

    loop_rank: int | None = None
    """If it takes leaves one after another: the rank from which it may go layer by layer."""

    def run(self, jobs: Iterable[Job]) -> Iterable[Result]:
        """The result of each job. They do not depend on each other."""
        raise NotImplementedError

    def reduce(self, operands: Sequence[Operand], reduction: Reduction) -> list[jax.Array]:
        """Partial results that together cover every element of the operands once."""
        raise NotImplementedError

    def squares(self, operands: Sequence[Operand]) -> list[jax.Array]:
        """For each operand, the sum of the squares in each of its `runs`."""
        raise NotImplementedError

    def extended(self, wrap: Callable[["Backend"], "Backend"]) -> "Backend":
        """This back end with `wrap` round the part of it that does the arithmetic."""
        return wrap(self)

    def takes_by_layer(self, members: tuple[int, ...]) -> bool:
        """Whether it gets this leaf's gradient one layer at a time, and need never hold it all."""
        return False

    @property
    def queue(self) -> object:
        """Jobs whose back ends have the same one are handed over in one call of `run`."""
        return self

    def enter_auto_axes(self, mesh: AbstractMesh, outside: PyTree, inside: PyTree) -> None:
        """Tells it that the stages get `inside` for `outside`, because they run on Auto axes."""


class FlatFunction(NamedTuple):
    """A job's function on a list of distinct arrays, as tracing and calling want it."""

    function: LeafFunction
    structure: Any
    places: tuple[int, ...]
    """For each leaf of the `Arguments`, which of the arrays it is."""

    def __call__(self, *arrays: Any) -> Result:
        return self.function(self.arguments(arrays))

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
