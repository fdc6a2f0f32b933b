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

from gradtx._backends import hints, phases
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
from gradtx._backends.reductions import reduce_all, squares_of_each
from gradtx._backends.salts import with_salts_at_run_time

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
                if job.reports:  # Its scratch space is in use until its value has been computed.
                    written.append(results[i][0])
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
            body = functools.partial(phases.run, function) if in_phases else function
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
