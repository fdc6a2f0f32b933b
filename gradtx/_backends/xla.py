"""The default back end, which leaves each function to XLA and tells it in what order to work.

XLA's CPU back end runs one loop for each output, and does the first loop of every leaf before the
second of any. By then the leaf has left the cache, and the temporaries of all leaves are alive at
once. So each large leaf is made to wait for the one before it. The TPU's compiler needs the same
queue, or it copies most leaves into on-chip memory and back. The GPU's needs no help.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from gradtx._backends import hints
from gradtx._backends.eager import Traces
from gradtx._backends.jobs import (
    Backend,
    FlatFunction,
    Job,
    Operand,
    Reduction,
    Result,
    flatten,
    is_staging,
    jitted,
    replaced_arrays,
)
from gradtx._backends.listing import Listing
from gradtx._backends.reductions import reduce_all, squares_of_each
from gradtx._backends.salts import with_salts_at_run_time
from gradtx._spec.axes import on_auto_mesh, zeros_of

_LARGE = 2**16


class Xla(Backend):
    """Lives for one call of `update`. Leaves with equal functions and types share one trace."""

    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._jitted: dict[tuple[FlatFunction, bool], Callable[..., Result]] = {}

    def run(self, jobs: Iterable[Job]) -> Iterable[Result]:
        if not is_staging():
            return self._traces.run(jobs)
        results, previous, jobs = {}, None, with_salts_at_run_time(list(jobs))
        # The largest leaf goes last, whatever its name, which suits the TPU best.
        for i, job in sorted(enumerate(jobs), key=lambda pair: pair[1].arguments.value.size):
            if _is_queued(job):
                results[i] = self._stage(_after(previous, job), in_phases=True)
                pairs = replaced_arrays(results[i][1], job.arguments.stored)
                written = [new for new, old in pairs if old is not None and new.size]
                previous = written[-1] if written else previous
            else:
                results[i] = self._stage(job, in_phases=False)
        return [results[i] for i in range(len(results))]

    def reduce(self, operands: Sequence[Operand], reduction: Reduction) -> list[jax.Array]:
        return reduce_all(operands, reduction)

    def squares(self, operands: Sequence[Operand]) -> list[jax.Array]:
        return squares_of_each(operands)

    def _stage(self, job: Job, in_phases: bool) -> Result:
        # Every enclosing trace traces afresh, so a function that reads a global sees its new value.
        function, arrays = flatten(job)
        key = function, in_phases
        if key not in self._jitted:
            body = functools.partial(_in_phases, function) if in_phases else function
            self._jitted[key] = jitted(body)
        return self._jitted[key](*arrays)


def _is_queued(job: Job) -> bool:
    value, stored = job.arguments.value, jax.tree.leaves(job.arguments.stored)
    is_whole = all(x.size <= value.size for x in stored)  # Not so for a few rows of a table.
    return job.elementwise and value.size >= _LARGE and is_whole and bool(stored or job.reports)


def _after(earlier: jax.Array | None, job: Job) -> Job:
    """The job, with a factor that is not ready until `earlier` is."""
    count = job.arguments.any_count()
    if earlier is None or count is None or not jax.typeof(earlier).sharding.mesh.empty:
        return job  # Reading one element of a sharded array would be a collective.
    factor = np.float32(1) if job.arguments.factor is None else job.arguments.factor
    waiting = _ready_after(earlier, factor, count)
    return job._replace(arguments=job.arguments._replace(factor=waiting))


@jax.jit
def _ready_after(earlier: jax.Array, factor: Any, count: jax.Array) -> jax.Array:
    def divided_by_one() -> jax.Array:
        # XLA would copy any cheaper arithmetic into each of the leaf's loops.
        is_ready = hints.always(count) | (earlier[(0,) * earlier.ndim] == 0)
        return jnp.asarray(factor / is_ready)

    return lax.platform_dependent(
        cpu=divided_by_one,
        tpu=lambda: lax.optimization_barrier((earlier, factor))[1],
        default=lambda: factor,
    )


def _in_phases(function: FlatFunction, *arrays: Any) -> Result:
    """Runs a function so that XLA's CPU back end can overwrite its arguments in place.

    First come the stored arrays that the new value is computed from, and then the rest. What is
    inside a `cond` is scheduled on its own, in scratch space that the next `cond` uses again. So
    the first phase gets one if it has a reduction, as a block format does: XLA would otherwise
    encode again for the new value, from copies of the old arrays. The second gets one if it has
    several results, such as a parameter and its residual, since each needs the other's old value.
    Reports, such as the parameter's norm, come between the two, while the old values still exist.
    """
    closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arrays)
    listing, arguments = Listing(closed), function.arguments(arrays)
    structure: Any = jax.tree.structure(shapes)
    known = dict(enumerate(arrays))
    value, written = structure.unflatten(listing.outputs)
    old = {value: arguments.param} | dict(replaced_arrays(written, arguments.stored))

    def run(wanted: list[int], in_own_branch: bool, after: Sequence[int] = ()) -> None:
        def compute() -> list[Any]:
            return listing.evaluate(wanted, known)

        never = [zeros_of(listing.types[i]) if i in reports else old.get(i) for i in wanted]
        count = arguments.any_count()
        fits = all(_has_type(x, listing.types[i]) for x, i in zip(never, wanted, strict=True))
        if in_own_branch and fits and count is not None:
            always = hints.always(count)
            always = hints.ready_after([known[i] for i in after], always) if after else always
            results = lax.platform_dependent(
                cpu=lambda: lax.cond(always, compute, lambda: never), default=compute
            )
        else:
            results = compute()
        known.update(zip(wanted, results, strict=True))

    upstream = {i for instruction in listing.needed_for([value]) for i in instruction.outputs}
    first = [i for i in jax.tree.leaves(written) if i in upstream]
    reports = [i for i in jax.tree.leaves(written) if old[i] is None and i != value]
    rest = [i for i in listing.outputs if i not in first + reports]
    reduces = any(len(jax.tree.leaves(x)) > 1 for new in written for x in new.values())
    if closed.effects:
        return function(*arrays)
    if reduces or reports or len(rest) > 1:
        run(first, in_own_branch=reduces)
        for report in reports:
            # On a mesh it ends in a collective, which XLA cannot join with others inside a `cond`.
            run([report], in_own_branch=not on_auto_mesh(arguments.value))
        run(rest, in_own_branch=len(rest) + len(reports) > 1, after=reports)
    else:
        run(listing.outputs, in_own_branch=False)
    result: Result = structure.unflatten([known[i] for i in listing.outputs])
    return result


def _has_type(x: object, aval: ShapedArray) -> bool:
    return x is not None and jax.typeof(x) == aval
