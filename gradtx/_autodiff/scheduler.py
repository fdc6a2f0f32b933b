"""Moving the optimizer's work on each gradient into the backward pass that computes it."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from gradtx._autodiff.backward import BackwardPass, Consumer
from gradtx._autodiff.explicit import ExplicitPass
from gradtx._backends import hints
from gradtx._backends.by_layer import Verdicts, carried, one_layer
from gradtx._backends.jobs import Backend, Job, Operand, Reduction, Result, Stored
from gradtx._spec.arguments import PyTree

Step = tuple[Job, Backend]

_ONE_PASS = "kept for its norm: a second backward pass would keep activations, which take more"


class Scheduled(Backend):
    """The back end that has `inner` do its work on a gradient inside the backward pass."""

    loop_rank = 2

    def __init__(self, scheduler: "Scheduler", inner: Backend) -> None:
        self._scheduler, self.inner = scheduler, inner

    def run(self, jobs: Iterable[Job]) -> list[Result]:
        return self._scheduler.run((job, cast(Scheduled, job.backend).inner) for job in jobs)

    def reduce(self, operands: Sequence[Operand], reduction: Reduction) -> list[jax.Array]:
        return self._scheduler.reduce(operands, reduction, self.inner)

    def squares(self, operands: Sequence[Operand]) -> list[jax.Array]:
        return self._scheduler.squares(operands, self.inner)

    def extended(self, wrap: Callable[[Backend], Backend]) -> Backend:
        return Scheduled(self._scheduler, self.inner.extended(wrap))

    def takes_by_layer(self, members: tuple[int, ...]) -> bool:
        return self._scheduler.comes_by_layer(members[0])

    @property
    def queue(self) -> object:
        return self._scheduler  # Each call of `run` costs a backward pass.

    def enter_auto_axes(self, mesh: AbstractMesh, outside: PyTree, inside: PyTree) -> None:
        self._scheduler.enter_auto_axes(mesh, outside, inside)


class Scheduler:
    """Places the jobs and the reductions of one step in its backward pass.

    It knows a gradient by its identity. Work on any other value goes straight to the back end, so
    whatever a chain does, the result is that of the plain step.
    """

    def __init__(self, backward: BackwardPass) -> None:
        self._traced = backward
        self._backward: BackwardPass | ExplicitPass = backward
        self._norm: list[jax.Array] = []
        self._verdicts = Verdicts()
        self.notes: dict[int, str] = {}
        """By position, what became of each gradient."""
        self._known: dict[int, tuple[jax.Array, list[Step]]] = {}
        """By position, a gradient or what has been made of it, and the steps that made that."""
        if backward.has_effects:
            reason = "kept: the backward pass has side effects, so it cannot be run again"
            self.notes = dict.fromkeys(backward.gradients, reason)
        else:
            self._known = {at: (x, []) for at, x in backward.gradients.items()}

    def comes_by_layer(self, at: int) -> bool:
        return at in self._known and self._traced.comes_by_layer(at)

    def wait_for(self, arrays: list[jax.Array]) -> None:
        """Has the next pass start only when these small arrays are ready."""
        parts = [x.ravel().astype(jnp.float32) for x in arrays]
        self._norm = [jnp.sum(jnp.concatenate(parts))]

    def enter_auto_axes(self, mesh: AbstractMesh, outside: PyTree, inside: PyTree) -> None:
        self._backward = ExplicitPass(self._traced, mesh, outside, inside)

    def run(self, jobs: Iterable[Step]) -> list[Result]:
        jobs, results, positions = list(jobs), {}, {}
        consumers, waiting = dict[int, Consumer](), collections.defaultdict(list)
        for i, (job, backend) in enumerate(jobs):
            steps = self._steps_to(job.members, job.arguments.value)
            if steps is not None and (job.replaces_param or jax.tree.leaves(job.arguments.stored)):
                positions[i] = job.members[0]
                consumers[positions[i]] = _Update([*steps, (job, backend)], self._verdicts)
            else:
                waiting[backend].append(i)
        if consumers:
            done = self._pass(consumers)
            results = {i: done[position] for i, position in positions.items()}
        for backend, group in waiting.items():
            results.update(zip(group, backend.run([jobs[i][0] for i in group]), strict=True))
            # This work keeps nothing, so it can be done again wherever its result is needed.
            for i in group:
                job = jobs[i][0]
                if (steps := self._steps_to(job.members, job.arguments.value)) is not None:
                    self._known[job.members[0]] = results[i][0], [*steps, jobs[i]]
        return [results[i] for i in range(len(jobs))]

    def reduce(
        self, operands: Sequence[Operand], reduction: Reduction, backend: Backend
    ) -> list[jax.Array]:
        own, others = self._reduce(operands, lambda x: backend.reduce([x], reduction))
        parts = backend.reduce(others, reduction) if others else []
        return parts + jax.tree.leaves(own)

    def squares(self, operands: Sequence[Operand], backend: Backend) -> list[jax.Array]:
        def squares(x: Operand) -> list[jax.Array]:  # It may be given one layer.
            return backend.squares([x._replace(runs=x.array.shape[: len(x.runs)])])

        own, others = self._reduce(operands, squares)
        sums_of_others, found = iter(backend.squares(others)), []
        for x in operands:
            if x.members[0] not in own:
                found.append(next(sums_of_others))
                continue
            (sums,) = own[x.members[0]]
            found.append(sums.reshape(x.runs) if x.runs else jnp.sum(sums))
        return found

    def _reduce(
        self, operands: Sequence[Operand], reduce: Callable[[Operand], Any]
    ) -> tuple[dict[int, Any], list[Operand]]:
        """By position, the results for the gradients that it knows, and the other operands."""
        consumers, others = dict[int, Consumer](), []
        for operand in operands:
            if (steps := self._steps_to(operand.members, operand.array)) is None:
                others.append(operand)
            else:
                consumers[operand.members[0]] = _Reduce(steps, self._verdicts, operand, reduce)
        if consumers and not self._traced.repeating_saves_memory:
            self.notes |= dict.fromkeys(consumers, _ONE_PASS)
            self._known = {at: x for at, x in self._known.items() if at not in consumers}
            return {}, list(operands)
        own = self._pass(consumers) if consumers else {}
        if own:
            # XLA would take a later pass for this one, and keep its gradients for it.
            self.wait_for(jax.tree.leaves(own))
        return own, others

    def _pass(self, consumers: dict[int, Consumer]) -> dict[int, Any]:
        notes: dict[int, str] = {}
        results = self._backward.run(consumers, self._norm, notes)
        # A gradient that any one pass keeps takes its memory, whatever the other passes do.
        kept = {at: note for at, note in self.notes.items() if note.startswith("kept")}
        self.notes |= notes | kept
        return results

    def _steps_to(self, members: tuple[int, ...], value: jax.Array) -> list[Step] | None:
        known, steps = self._known.get(members[0], (None, []))
        if value is not known:
            value = self._backward.outside(value)
        return steps if len(members) == 1 and known is not None and value is known else None


class _Steps:
    """Jobs that run one after another on a gradient, or on one layer of it."""

    def __init__(self, steps: list[Step], verdicts: Verdicts) -> None:
        self._steps, self._verdicts = steps, verdicts

    def why_not_by_layer(self) -> str | None:
        return next(filter(None, (self._verdicts[job].why_not for job, _ in self._steps)), None)

    def _run(self, value: jax.Array, index: Any = None, current: Any = None) -> Result:
        """With an `index`, `value` is that layer. See `one_layer` for `current`."""
        written: Stored = ()
        for job, backend in self._steps:
            if index is None:
                job = job._replace(arguments=job.arguments._replace(value=value))
            else:
                job = one_layer(job, index, value, current or {})
            ((value, written),) = backend.run([job])
        return value, written


class _Reduce(_Steps):
    def __init__(
        self, steps: list[Step], verdicts: Verdicts, operand: Operand, reduce: Callable[..., Any]
    ) -> None:
        super().__init__(steps, verdicts)
        self._reduce = lambda value: reduce(operand._replace(array=value))

    def whole(self, gradient: jax.Array, after: list[jax.Array]) -> Any:
        return self._reduce(self._run(gradient)[0])

    def start(self) -> list[jax.Array]:
        return []

    def layer(
        self, gradient: jax.Array, arrays: list[jax.Array], index: jax.Array
    ) -> tuple[Any, Any]:
        return {}, self._reduce(self._run(gradient, index)[0])

    def finish(self, arrays: list[jax.Array], stacked: Any) -> Any:
        return stacked


class _Update(_Steps):
    """The last job writes slots, or the parameter, or both. Its reports are stacked."""

    @property
    def _job(self) -> Job:
        return self._steps[-1][0]

    def whole(self, gradient: jax.Array, after: list[jax.Array]) -> Any:
        (job, backend), earlier = self._steps[-1], self._steps[:-1]
        if after and job.replaces_param:
            factor = job.arguments.factor
            factor = hints.ready_after(after, jnp.float32(1) if factor is None else factor)
            job = job._replace(arguments=job.arguments._replace(factor=factor))
        return _Steps([*earlier, (job, backend)], self._verdicts)._run(gradient)

    def why_not_by_layer(self) -> str | None:
        if reason := super().why_not_by_layer():
            return reason
        verdict = self._verdicts[self._job]
        if not isinstance(verdict.places[0], int):
            return "a later stage needs the whole update"
        if verdict.changes_type:
            return "the step changes the type of the parameter or of a slot"
        return None

    def start(self) -> list[jax.Array]:
        return carried(self._job)

    def layer(
        self, gradient: jax.Array, arrays: list[jax.Array], index: jax.Array
    ) -> tuple[Any, Any]:
        current = {id(old): new for old, new in zip(self.start(), arrays, strict=True)}
        result = jax.tree.leaves(self._run(gradient, index, current))
        pairs = list(zip(jax.tree.leaves(self._verdicts[self._job].places), result, strict=True))
        reports = [x for place, x in pairs if not isinstance(place, int)]
        return {place: x for place, x in pairs if isinstance(place, int)}, reports

    def finish(self, arrays: list[jax.Array], stacked: Any) -> Any:
        reports = iter(x.reshape(-1, *x.shape[2:]) for x in stacked)
        places = self._verdicts[self._job].places
        return jax.tree.map(lambda k: arrays[k] if isinstance(k, int) else next(reports), places)
