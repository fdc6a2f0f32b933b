"""The back end that hands each leaf's function to a kernel, and to XLA where there is none."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx._backends.cpu import calls as cpu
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
)
from gradtx._backends.kernel import Kernel, Unfusable, kernel_for
from gradtx._backends.platforms import PlatformCall
from gradtx._backends.reductions import reduce_all, squares_of_each
from gradtx._backends.shards import Runner, Split, on_shards, split_of
from gradtx._backends.xla import Xla
from gradtx._spec import compat
from gradtx._spec.axes import vary
from gradtx._spec.numerics import sum_of_squares

Report = Callable[[tuple[int, ...], str | None], None]
"""Is given a job's members, and why it has no kernel, or `None` if it has one."""


class _Entry(NamedTuple):
    """A job without its arrays, which are known by their places among those of all jobs."""

    job: Job
    function: FlatFunction
    places: list[int]
    kernel: Kernel
    results: Any
    """The structure of its `Result`."""
    split: Split | None

    @property
    def work(self) -> tuple[Kernel, Split | None]:
        """Entries in which this is equal share a runner."""
        return self.kernel, self.split


class Fused(Backend):
    """Lives for one call of `update`."""

    def __init__(self, fallback: Backend, report: Report) -> None:
        self._fallback: Backend = fallback
        self._reports: tuple[Report, ...] = (report,)
        if isinstance(fallback, Fused):  # It would have no kernel for what is left to it.
            self._fallback, self._reports = fallback._fallback, (report, *fallback._reports)
        self._kernels: dict[Hashable, tuple[Kernel | None, Any, str | None]] = {}

    def run(self, jobs: Iterable[Job]) -> Iterable[Result]:
        jobs, entries, arrays = list(jobs), {}, dict[int, tuple[int, Any]]()
        staging = is_staging()
        for i, job in enumerate(jobs):
            function, own = flatten(job)
            kernel, results, reason = self._kernel(job, function, own)
            self._report(job.members, reason)
            # Outside `jit` nothing can be written in place, and each call would be compiled.
            if kernel is not None and staging:
                places = [arrays.setdefault(id(x), (len(arrays), x))[0] for x in own]
                # An entry outlives the trace, so it has its arguments' places, and no arrays.
                bare = job._replace(arguments=function.arguments(places), backend=Backend())
                split = split_of(job.arguments)
                entries[i] = _Entry(bare, function, places, kernel, results, split)
        others = [i for i in range(len(jobs)) if i not in entries]
        done = dict(zip(others, self._fallback.run(jobs[i] for i in others), strict=True))
        if entries:
            results = self._call(list(entries.values()), [x for _, x in arrays.values()])
            done.update(zip(entries, results, strict=True))
        return [done[i] for i in range(len(jobs))]

    def reduce(self, operands: Sequence[Operand], reduction: Reduction) -> list[jax.Array]:
        if reduction is not sum_of_squares or not _has_summing_kernel(operands):
            return self._fallback.reduce(operands, reduction)
        arrays = jax.tree.leaves([operand[:2] for operand in operands])
        total = jax.make_jaxpr(_scalar_like)(list({jax.typeof(x): x for x in arrays}.values()))
        return _sum(
            operands,
            lambda operands: [jnp.sum(jnp.stack(cpu.sums_of_squares(operands)))],
            lambda operands: [jnp.sum(jnp.stack(reduce_all(operands, reduction)))],
            total.out_avals,
        )

    def squares(self, operands: Sequence[Operand]) -> list[jax.Array]:
        if not _has_summing_kernel(operands):
            return self._fallback.squares(operands)
        types = jax.make_jaxpr(lambda: squares_of_each(operands))().out_avals
        return _sum(operands, cpu.squares_of_each, squares_of_each, types)

    def _report(self, members: tuple[int, ...], reason: str | None) -> None:
        for report in self._reports:
            report(members, reason)

    def _kernel(self, job: Job, function: FlatFunction, arrays: list[Any]) -> Any:
        key = function, tuple(map(jax.typeof, arrays))
        if key not in self._kernels:
            trace = jax.make_jaxpr(lambda *arrays: function(*arrays), return_shape=True)
            closed, shapes = trace(*arrays)
            results = jax.tree.structure(shapes)
            try:
                kernel = kernel_for(closed, function, job.replaces_param, results)
                if kernel is not None and jax.default_backend() == "cpu":
                    cpu.check(kernel)
                self._kernels[key] = kernel, results, None
            except Unfusable as error:
                self._kernels[key] = None, results, str(error)
        return self._kernels[key]

    def _call(self, entries: list[_Entry], arrays: list[Any]) -> list[Result]:
        report = self._report

        def on_transform(reason: str) -> None:
            for entry in entries:
                report(entry.job.members, reason)

        def native(platform: str, may_be_split: bool) -> Any:
            runners = {}
            for entry in {entry.work: entry for entry in entries}.values():
                try:
                    runners[entry.work] = _runner(*entry.work, platform, may_be_split)
                except Unfusable as error:
                    report(entry.job.members, str(error))
            return functools.partial(_run, entries, runners)

        types = [x.kernel.listing.types[i] for x in entries for i in x.kernel.listing.outputs]
        call = PlatformCall(functools.partial(_run, entries, {}), native, types, on_transform)
        flat = iter(call(*arrays))
        return [x.results.unflatten(itertools.islice(flat, x.results.num_leaves)) for x in entries]


def _has_summing_kernel(operands: Sequence[Operand]) -> bool:
    return jax.default_backend() == "cpu" and is_staging() and cpu.can_sum(operands)


def _sum(operands: Sequence[Operand], on_cpu: Any, with_xla: Any, results: Any) -> list[jax.Array]:
    """Calls one of two functions of the operands, whose results have the types `results`."""
    structure: Any
    arrays, structure = jax.tree.flatten([operand[:2] for operand in operands])
    types = [x._replace(array=jax.typeof(x.array), factor=None) for x in operands]

    def on_arrays(function: Any, *arrays: Any) -> Any:
        pairs = zip(structure.unflatten(arrays), types, strict=True)
        return function([x._replace(array=array, factor=factor) for (array, factor), x in pairs])

    def native(platform: str, may_be_split: bool) -> Any:
        has_kernel = platform == "cpu" and not may_be_split and cpu.can_sum(types, build=True)
        return functools.partial(on_arrays, on_cpu if has_kernel else with_xla)

    portable = functools.partial(on_arrays, with_xla)
    return PlatformCall(portable, native, results, lambda reason: None)(*arrays)


def _runner(
    kernel: Kernel, split: Split | None, platform: str, may_be_split: bool
) -> Runner | None:
    """`None` means that XLA does as well on this platform."""
    runner_for: Callable[[Kernel], Runner] = cpu.runner
    if platform == "tpu":
        from gradtx._backends.tpu import calls as tpu  # Pallas is slow to import.

        if not tpu.beats_xla(kernel):
            return None
        runner_for = tpu.runner
    return on_shards(kernel, split, runner_for) if may_be_split else runner_for(kernel)


def _run(entries: list[_Entry], runners: dict[Any, Runner | None], *arrays: Any) -> list[Any]:
    """The flat results of all entries. Those without a runner go through XLA."""
    by_kernel, others, results = collections.defaultdict(list), {}, dict[int, Any]()
    for i, entry in enumerate(entries):
        own = [arrays[place] for place in entry.places]
        if runners.get(entry.work):
            by_kernel[entry.work].append((i, dict(enumerate(own))))
        else:
            others[i] = entry.job._replace(arguments=entry.function.arguments(own))
    results.update(zip(others, Xla(Traces()).run(others.values()), strict=True))
    for (kernel, split), leaves in by_kernel.items():
        listing, seen, runner = kernel.listing, dict[Hashable, Any](), runners[kernel, split]
        assert runner
        operands = [listing.evaluate(kernel.operands, known, seen) for _, known in leaves]
        for (i, known), outputs in zip(leaves, runner(operands), strict=True):
            # A kernel's results do not say over which mapped axes they vary.
            for k, x in zip(kernel.outputs, outputs, strict=True):
                known[k] = vary(x, tuple(compat.axes_varied_over(listing.types[k])))
            results[i] = listing.evaluate(listing.outputs, known, seen)
    return jax.tree.leaves([results[i] for i in range(len(entries))])


def _scalar_like(arrays: list[jax.Array]) -> jax.Array:
    """A float32 scalar that varies over the same mapped axes as any of the arrays."""
    return jnp.sum(jnp.stack([jnp.sum(x.astype(jnp.float32)) for x in arrays]))
