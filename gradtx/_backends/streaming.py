"""The back end for slots in host memory, which passes them through the device a few at a time.

Left to itself, the TPU's compiler fetches all of them at the start of the step, and nothing is
saved. So each leaf's fetch is made to wait until an earlier leaf is finished.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax

from gradtx._backends.by_layer import Verdicts, carried, carried_type, one_layer
from gradtx._backends.jobs import (
    Backend,
    Job,
    Operand,
    Reduction,
    Result,
    flatten,
    is_staging,
)
from gradtx._backends.memory import in_host_memory, layer_of, on_device, to_memory_of, with_layer
from gradtx._spec.axes import may_be_split, varying_axes, zeros_of

# With two leaves on the device, one can travel while the other is worked on.
_IN_FLIGHT = 2
# From this size on, a stack of layers travels one layer at a time.
_LARGE = 2**22


class Streaming(Backend):
    """Lives for one call of `update`. What a job writes goes to the memory that it came from."""

    loop_rank: int = 3

    def __init__(self, inner: Backend) -> None:
        self.inner, self._verdicts = inner, Verdicts()

    def run(self, jobs: Iterable[Job]) -> Iterable[Result]:
        jobs = list(jobs)
        streamed = [i for i, job in enumerate(jobs) if _reads_host(job)]
        others = sorted(set(range(len(jobs))).difference(streamed))
        results = dict(zip(others, self.inner.run(jobs[i] for i in others), strict=True))
        # Leaves of like size take like times, so that neighbours overlap best.
        streamed.sort(key=lambda i: jobs[i].arguments.value.size)
        for turn, i in enumerate(streamed):
            if not is_staging():
                job = jobs[i]
            elif turn < _IN_FLIGHT:
                job, _ = _after(jobs[i].arguments.value, jobs[i])
            else:
                earlier = streamed[turn - _IN_FLIGHT]
                job, results[earlier] = _after(results[earlier], jobs[i])
            results[i] = self._run_one(job)
        return [results[i] for i in range(len(jobs))]

    def reduce(self, operands: Sequence[Operand], reduction: Reduction) -> list[jax.Array]:
        return self.inner.reduce(operands, reduction)

    def squares(self, operands: Sequence[Operand]) -> list[jax.Array]:
        return self.inner.squares(operands)

    def extended(self, wrap: Callable[[Backend], Backend]) -> Backend:
        return Streaming(self.inner.extended(wrap))

    def _run_one(self, job: Job) -> Result:
        if is_staging() and _is_worth_a_loop(job):
            verdict = self._verdicts[job]
            if not (verdict.why_not or verdict.changes_type):
                return self._by_layers(job, _first_results(job, verdict.places))
        function, arrays = flatten(job)
        fetched = function.arguments([on_device(x) for x in arrays])
        ((value, written),) = self.inner.run([job._replace(arguments=fetched)])
        return value, tuple(map(_sent_back, written, job.arguments.stored))

    def _by_layers(self, job: Job, old: Result) -> Result:
        value = job.arguments.value

        def turn(index: jax.Array, results: Result) -> Any:
            # Reading from the results leaves the old arrays dead, so that XLA need not copy them.
            pairs = zip(jax.tree.leaves(old), jax.tree.leaves(results), strict=True)
            current = {id(x): result for x, result in pairs}
            own = layer_of(current.get(id(value), value), index)
            (layers,) = self.inner.run([one_layer(job, index, own, current)])
            return jax.tree.map(lambda x, layer: with_layer(x, layer, index), results, layers)

        result: Result = lax.fori_loop(0, len(value), turn, old)
        return result


def _is_worth_a_loop(job: Job) -> bool:
    value = job.arguments.value
    return value.ndim >= Streaming.loop_rank and value.size >= _LARGE and not may_be_split(value)


def _first_results(job: Job, places: Any) -> Result:
    """The arrays that a loop over the layers writes the job's result into."""
    old, value = carried(job), job.arguments.value

    def first(place: Any) -> Any:
        return old[place] if isinstance(place, int) else zeros_of(place)

    new, written = places
    if isinstance(new, int) and not job.replaces_param:
        new = jax.typeof(old[new])  # It is also a slot's value, but has to be on the device.
    fits = not isinstance(new, int) and carried_type(new) == carried_type(jax.typeof(value))
    return value if fits else first(new), jax.tree.map(first, written)


def _reads_host(job: Job) -> bool:
    return any(map(in_host_memory, jax.tree.leaves(job.arguments)))


def _after(earlier: Any, job: Job) -> tuple[Job, Any]:
    """The job, whose arrays cannot leave the host until `earlier` is ready, and `earlier`."""
    function, arrays = flatten(job)
    waiting = {i: x for i, x in enumerate(arrays) if in_host_memory(x)}
    if len(set(map(varying_axes, jax.tree.leaves((earlier, waiting))))) > 1:
        return job, earlier  # A barrier would mark them all as varying over the same axes.
    earlier, waiting = _together((earlier, waiting))
    arguments = function.arguments([waiting.get(i, x) for i, x in enumerate(arrays)])
    return job._replace(arguments=arguments), earlier


@jax.custom_jvp
def _together(arrays: Any) -> Any:
    """A barrier that tangents go past. JAX 0.10 would give a slot's zero one the wrong memory."""
    return lax.optimization_barrier(arrays)


_together.defjvp(lambda primals, tangents: (_together(*primals), *tangents), symbolic_zeros=True)


def _sent_back(written: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    return {
        name: jax.tree.map(to_memory_of, new, stored[name]) if name in stored else new
        for name, new in written.items()
    }
