"""Moving the optimizer's work on each gradient into the backward pass that computes it."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._autodiff.backward import BackwardPass
from gradtx._autodiff.explicit import ExplicitPass
from gradtx._backends.by_layer import Verdicts, carried, one_layer
from gradtx._backends.jobs import Backend, Job, Operand, Reduction, Result, Stored

Step = tuple[Job, Backend]


class Scheduler:
    """Takes the jobs and the reductions of one step, in place of their back ends.

    It knows a gradient by its identity. Work on any other value goes straight to the back end, so
    whatever a chain does, the result is that of the plain step.
    """

    def __init__(self, backward: BackwardPass) -> None:
        self._backward: Any = backward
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

    def enter_auto_axes(self, mesh: Any, outside: Any, inside: Any) -> None:
        """The stages get `inside` for `outside`, because they run on Auto axes."""
        self._backward = ExplicitPass(self._backward, mesh, outside, inside)

    def run(self, jobs: Iterable[Step]) -> list[Result]:
        jobs, results, positions = list(jobs), {}, {}
        consumers, waiting = dict[int, Any](), collections.defaultdict(list)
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
        self, operands: dict[tuple[int, ...], Operand], reduction: Reduction, backend: Backend
    ) -> list[jax.Array]:
        own, others = self._reduce(operands, lambda x: backend.reduce([x], reduction))
        parts = backend.reduce(list(others.values()), reduction) if others else []
        return parts + jax.tree.leaves(own)

    def squares(
        self, operands: dict[tuple[int, ...], Operand], backend: Backend
    ) -> list[jax.Array]:
        def squares(x: Operand) -> list[jax.Array]:  # It may be given one layer.
            return backend.squares([x._replace(runs=x.array.shape[: len(x.runs)])])

        own, others = self._reduce(operands, squares)
        found = dict(zip(others, backend.squares(list(others.values())), strict=True))
        for at, (sums,) in own.items():
            runs = operands[(at,)].runs
            found[(at,)] = sums.reshape(runs) if runs else jnp.sum(sums)
        return [found[members] for members in operands]

    def _reduce(
        self, operands: dict[tuple[int, ...], Operand], reduce: Callable[[Operand], Any]
    ) -> tuple[dict[int, Any], dict[tuple[int, ...], Operand]]:
        """By position, the results for the gradients that it knows, and the other operands."""
        consumers, others = dict[int, Any](), {}
        for members, operand in operands.items():
            if (steps := self._steps_to(members, operand.array)) is None:
                others[members] = operand
            else:
                consumers[members[0]] = _Reduce(steps, self._verdicts, operand, reduce)
        own = self._pass(consumers) if consumers else {}
        if own:
            # XLA would take a later pass for this one, and keep its gradients for it.
            parts = [x.ravel().astype(jnp.float32) for x in jax.tree.leaves(own)]
            self._norm = [jnp.sum(jnp.concatenate(parts))]
        return own, others

    def _pass(self, consumers: dict[int, Any]) -> dict[int, Any]:
        notes: dict[int, str] = {}
        results: dict[int, Any] = self._backward.run(consumers, self._norm, notes)
        # A gradient that any one pass keeps takes its memory, whatever the other passes do.
        kept = {at: note for at, note in self.notes.items() if note.startswith("kept")}
        self.notes |= notes | kept
        return results

    def _steps_to(self, members: tuple[int, ...], value: Any) -> list[Step] | None:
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

    def whole(self, gradient: jax.Array) -> Any:
        return self._reduce(self._run(gradient)[0])

    def start(self) -> list[Any]:
        return []

    def layer(self, gradient: jax.Array, arrays: list[Any], index: jax.Array) -> tuple[Any, Any]:
        return {}, self._reduce(self._run(gradient, index)[0])

    def finish(self, arrays: list[Any], stacked: Any) -> Any:
        return stacked


class _Update(_Steps):
    """The last job writes slots, or the parameter, or both. Its reports are stacked."""

    @property
    def _job(self) -> Job:
        return self._steps[-1][0]

    def whole(self, gradient: jax.Array) -> Any:
        return self._run(gradient)

    def why_not_by_layer(self) -> str | None:
        if reason := super().why_not_by_layer():
            return reason
        verdict = self._verdicts[self._job]
        if not isinstance(verdict.places[0], int):
            return "a later stage needs the whole update"
        if verdict.changes_type:
            return "the step changes the type of the parameter or of a slot"
        return None

    def start(self) -> list[Any]:
        return carried(self._job)

    def layer(self, gradient: jax.Array, arrays: list[Any], index: jax.Array) -> tuple[Any, Any]:
        current = {id(old): new for old, new in zip(self.start(), arrays, strict=True)}
        result = jax.tree.leaves(self._run(gradient, index, current))
        pairs = list(zip(jax.tree.leaves(self._verdicts[self._job].places), result, strict=True))
        reports = [x[0] for place, x in pairs if not isinstance(place, int)]
        return {place: x for place, x in pairs if isinstance(place, int)}, reports

    def finish(self, arrays: list[Any], stacked: Any) -> Any:
        reports, places = iter(stacked), self._verdicts[self._job].places
        return jax.tree.map(lambda k: arrays[k] if isinstance(k, int) else next(reports), places)
