"""Outside `jit`, functions that differ only in their numbers share one compilation.

A rule is traced with its hyperparameters as Python numbers, so that `1 - b2` is as exact as it is
under `jit`. The floating-point constants of that trace then become arguments.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from gradtx._backends.jobs import FlatFunction, Job, Result, jitted
from gradtx._backends.listing import Listing
from gradtx._spec import compat

_MOST = 1024  # Entries in each cache.
# A dispatch costs more than a leaf this small, so several share one where there are many.
_SMALL, _TOGETHER = 2**14, 12

Calls = Sequence[Sequence[Any]]
"""The arguments of one function, for each of several leaves."""


class Traces:
    """The functions that one optimizer has run outside `jit`. They are freed together with it."""

    def __init__(self) -> None:
        self._callables: dict[Hashable, Any] = {}

    def run(self, jobs: Iterable[Job]) -> list[Result]:
        groups = collections.defaultdict(list)
        for i, job in enumerate(jobs):
            arrays, structure = jax.tree.flatten(job.arguments)
            # The layouts in the function, and the stages' own checks, settle the other shapes.
            types = job.arguments.value.shape, *[getattr(x, "dtype", type(x)) for x in arrays]
            groups[job.function, structure, types].append((i, arrays))
        # JAX traces a function again when a setting, such as the precision of products, changes.
        settings, results = _PROBE.trace().jaxpr, dict[int, Result]()
        for (function, structure, _), members in groups.items():
            positions, calls = zip(*members, strict=True)
            flat = FlatFunction(function, structure, tuple(range(len(calls[0]))))
            results.update(
                zip(positions, self._callable(flat, calls, settings)(calls), strict=True)
            )
        return [results[i] for i in range(len(results))]

    def _callable(self, function: Any, calls: Calls, settings: Any) -> Any:
        arrays = calls[0]
        is_traced = any(isinstance(x, jax.core.Tracer) for call in calls for x in call)
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return functools.partial(itertools.starmap, function)
        key = function, None if is_traced else (settings, *map(jax.typeof, arrays))
        if key not in self._callables:
            if len(self._callables) >= _MOST:
                self._callables.clear()
            own = jitted(function)
            shared = None if is_traced else _shared_call(own.trace(*arrays), len(arrays))
            self._callables[key] = shared or functools.partial(itertools.starmap, own)
        return self._callables[key]


_PROBE = jax.jit(lambda: None)


class _Call(NamedTuple):
    compiled: Callable[..., Any]
    used: tuple[int, ...]
    """The arguments that the function reads. Passing the others would take time."""
    constants: dict[int, jax.Array]
    structure: Any

    def __call__(self, calls: Calls) -> Iterator[Result]:
        first = calls[0]
        shared = {i: first[i] for i in self.used if all(call[i] is first[i] for call in calls)}
        own = [i for i in self.used if i not in shared]
        homes = {
            x[i].sharding if getattr(x[i], "committed", False) else None for x in calls for i in own
        }
        share = len(calls) >= 2 * _TOGETHER and first[0].size <= _SMALL and len(homes) == 1
        together = len(calls) - len(calls) % _TOGETHER if share else 0
        batches = [calls[i : i + _TOGETHER] for i in range(0, together, _TOGETHER)]
        for batch in batches + [[call] for call in calls[together:]]:
            arrays = [{i: call[i] for i in own} for call in batch]
            yield from map(self.structure.unflatten, self.compiled(self.constants | shared, arrays))


@dataclasses.dataclass(frozen=True)
class _Shape:
    """A listing, which equals any other that differs only in its floating-point constants."""

    key: Hashable
    listing: Listing = dataclasses.field(compare=False)


def _shared_call(traced: Any, argument_count: int) -> _Call | None:
    """What runs a traced function, if that holds none of a user's code."""
    if len(traced.jaxpr.in_avals) != argument_count:  # It closes over a value of an outer `grad`.
        return None
    listing = Listing(traced.jaxpr, inline=lambda call: True)
    lifted = tuple(i for i in listing.constants if not _is_small_integer(listing.types[i]))
    try:
        key = _key(listing, lifted)
    except _NotShareable:
        return None
    read = {i for x in listing.needed_for(listing.outputs) for i in x.inputs} | {*listing.outputs}
    used = tuple(i for i in range(argument_count) if i in read)
    constants = {i: jnp.asarray(listing.constants.pop(i), listing.types[i].dtype) for i in lifted}
    structure = jax.tree.structure(traced.out_info)
    return _Call(_compiled(_Shape(key, listing)), used, constants, structure)


@functools.lru_cache(_MOST)
def _compiled(shape: _Shape) -> Callable[..., Any]:
    def leaf_function(shared: dict[int, Any], leaves: list[dict[int, Any]]) -> list[Any]:
        return [shape.listing.evaluate(shape.listing.outputs, shared | own) for own in leaves]

    return jax.jit(leaf_function)


class _NotShareable(Exception):
    """The function has effects, or refers to something that a cache should not keep alive."""


def _is_small_integer(aval: ShapedArray) -> bool:
    return not aval.shape and not jax.dtypes.issubdtype(aval.dtype, jnp.inexact)


def _key(listing: Listing, lifted: Sequence[int] = ()) -> Hashable:
    constants = {i: x for i, x in listing.constants.items() if i not in lifted}
    if any(isinstance(x, jax.Array) or np.ndim(x) for x in constants.values()):
        raise _NotShareable
    steps = []
    for equation, inputs, outputs in listing.instructions:
        if equation.effects:
            raise _NotShareable
        settings = tuple((name, _setting(x)) for name, x in equation.params.items())
        steps.append((equation.primitive, settings, inputs, outputs))
    values = tuple((i, np.asarray(x).tobytes()) for i, x in constants.items())
    return tuple(listing.types), tuple(steps), values, tuple(listing.outputs)


def _setting(x: Any) -> Hashable:
    if isinstance(x, tuple):
        return tuple(map(_setting, x))
    if hasattr(x, "eqns"):
        return _key(Listing(x if hasattr(x, "in_avals") else jax.extend.core.ClosedJaxpr(x, ())))
    if not isinstance(x, Hashable) or compat.is_function(x):
        raise _NotShareable
    return x
