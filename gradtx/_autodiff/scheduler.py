"""Moving the optimizer's work on each gradient into the backward pass that computes it."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._autodiff.backward import BackwardPass
from gradtx._autodiff.explicit import ExplicitPass
from gradtx._backends.by_layer import carried_type, one_layer, traced, why_not_by_layer
from gradtx._backends.jobs import (
    Backend,
    Job,
    Operand,
    Reduction,
    Result,
    Stored,
    flatten,
    replaced_arrays,
)

Step = tuple[Job, Backend]


class Scheduler:
    """Takes the jobs and the reductions of one step, in place of their back ends.

    It knows a gradient by its identity. Work on any other value goes straight to the back end, so
    whatever a chain does, the result is that of the plain step.
    """

    def __init__(self, backward: BackwardPass) -> None:
        self._backward: Any = backward
        self._norm: list[jax.Array] = []
        self._verdicts: dict[Hashable, str | None] = {}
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
        consumers, others = dict[int, Any](), []
        for members, operand in operands.items():
            if (steps := self._steps_to(members, operand.array)) is None:
                others.append(operand)
            else:
                consumers[members[0]] = _Reduce(steps, self._verdicts, operand, reduction, backend)
        parts = backend.reduce(others, reduction) if others else []
        if consumers:
            own = jax.tree.leaves(self._pass(consumers))
            # XLA would take a later pass for this one, and keep its gradients for it.
            self._norm = [jnp.sum(jnp.concatenate([x.ravel().astype(jnp.float32) for x in own]))]
            parts += own
        return parts

    def _pass(self, consumers: dict[int, Any]) -> dict[int, Any]:
        notes: dict[int, str] = {}
        results: dict[int, Any] = self._backward.run(consumers, self._norm, notes)
        # A gradient that any one pass keeps takes its memory, whatever the other passes do.
        kept = {at: note for at, note in self.notes.items() if note.startswith("kept")}
        self.notes |= notes | kept
        return results

    def _steps_to(self, members: tuple[int, ...], value: Any) -> list[Step] | None:
        known, steps = self._known.get(members[0], (None, []))
        if isinstance(self._backward, ExplicitPass) and value is not known:
            value = self._backward.outside(value)
        return steps if len(members) == 1 and known is not None and value is known else None


class _Steps:
    """Jobs that run one after another on a gradient, or on one layer of it."""

    def __init__(self, steps: list[Step], verdicts: dict[Hashable, str | None]) -> None:
        self._steps, self._verdicts = steps, verdicts

    def why_not_by_layer(self) -> str | None:
        for job, _ in self._steps:
            function, arrays = flatten(job)
            key = function, tuple(map(jax.typeof, arrays))
            if key not in self._verdicts:
                self._verdicts[key] = why_not_by_layer(job)
            if self._verdicts[key]:
                return self._verdicts[key]
        return None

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
        self,
        steps: list[Step],
        verdicts: Any,
        operand: Operand,
        reduction: Reduction,
        backend: Backend,
    ) -> None:
        super().__init__(steps, verdicts)
        self._reduce = lambda value: backend.reduce([operand._replace(array=value)], reduction)

    def whole(self, gradient: jax.Array) -> Any:
        return self._reduce(self._run(gradient)[0])

    def start(self) -> list[Any]:
        return []

    def layer(self, gradient: jax.Array, arrays: list[Any], index: jax.Array) -> tuple[Any, Any]:
        return {}, self._reduce(self._run(gradient, index)[0])

    def finish(self, arrays: list[Any], stacked: Any) -> Any:
        return stacked


class _Update(_Steps):
    """The last job writes slots, or the parameter, or both."""

    def __init__(self, steps: list[Step], verdicts: Any) -> None:
        super().__init__(steps, verdicts)
        self._job = job = steps[-1][0]
        self._param = [job.arguments.param] if job.replaces_param else []
        self._result: Any = None

    def whole(self, gradient: jax.Array) -> Any:
        return self._run(gradient)

    def why_not_by_layer(self) -> str | None:
        if reason := super().why_not_by_layer():
            return reason
        # Which of the carried arrays each result goes to.
        listing, (value, written) = traced(self._job)
        places = jax.tree.unflatten(
            jax.tree.structure(self._job.arguments.stored),
            range(len(self._param), len(self.start())),
        )
        place_of = dict(replaced_arrays(written, places))
        if self._job.replaces_param:
            place_of[value] = 0
        if value not in place_of or None in place_of.values():
            return "a later stage needs the whole update"
        arrays = self.start()
        if any(
            carried_type(listing.types[i]) != carried_type(jax.typeof(arrays[k]))
            for i, k in place_of.items()
        ):
            return "the step changes the type of the parameter or of a slot"
        own = tuple(
            {name: old[name] for name in new} for new, old in zip(written, places, strict=True)
        )
        self._result = place_of[value], own
        return None

    def start(self) -> list[Any]:
        return [*self._param, *jax.tree.leaves(self._job.arguments.stored)]

    def layer(self, gradient: jax.Array, arrays: list[Any], index: jax.Array) -> tuple[Any, Any]:
        current = {id(old): new for old, new in zip(self.start(), arrays, strict=True)}
        result = self._run(gradient, index, current)
        return dict(zip(jax.tree.leaves(self._result), jax.tree.leaves(result), strict=True)), None

    def finish(self, arrays: list[Any], stacked: Any) -> Any:
        return jax.tree.map(arrays.__getitem__, self._result)
