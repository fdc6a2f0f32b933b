"""Checks that contenders compute the same thing, and then times them in turn.

A machine's speed drifts, so each round samples every contender once. Compare ratios from one race,
not times from two.
"""

import gc
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import PyTree, nbytes, size

Step = Callable[[PyTree, PyTree, Any], tuple[PyTree, PyTree]]  # (params, state, input)
Figures = dict[str, Any]

# A tolerance. Rounding a weight to bfloat16 is an error of some percent of two steps' change.
ROUNDED = 0.1


class Skipped(NamedTuple):
    """Stands in for a contender that cannot run here."""

    reason: str


class Disagreement(Exception):
    """A contender does not compute what its peer does."""


class Contender:
    """Calls `params, state = step(params, state, x)`, as it is, for `x` cycling through `inputs`.

    Args:
        inputs: Usually gradients. With none, the contender is not run.
        peer: The name of the contender that this one is checked against and compared with.
        tolerance: How far a leaf's change may be from the peer's, in relative norm. `None` is for
            a yardstick, which is not meant to compute the same.
        window: The calls that make one whole step. Only whole steps are checked and timed.
        view: Takes the parameters, and returns what to check in place of them.
    """

    def __init__(
        self,
        step: Step,
        params: PyTree,
        state: PyTree,
        inputs: Sequence[Any],
        *,
        peer: str | None = None,
        tolerance: float | None = 1e-4,
        window: int = 1,
        view: Callable[[PyTree], PyTree] = lambda params: params,
    ) -> None:
        self.step, self.params, self.state = step, params, state
        self.runs, self._inputs = bool(inputs), itertools.cycle(inputs)
        self.peer, self.tolerance, self.window, self._view = peer, tolerance, window, view

    def compile(self) -> float | None:
        """Prepares `step`, and returns the seconds that tracing and compiling took, if any."""
        return None

    def advance(self, steps: int) -> float:
        """Takes whole steps, and returns the mean seconds a call."""
        calls, start = steps * self.window, time.perf_counter()
        for x in itertools.islice(self._inputs, calls):
            self.params, self.state = self.step(self.params, self.state, x)
        self.wait()
        return (time.perf_counter() - start) / calls

    def wait(self) -> None:
        jax.block_until_ready((self.params, self.state))

    def snapshot(self) -> list[np.ndarray]:
        return [np.array(x, np.float32) for x in jax.tree.leaves(self._view(self.params))]

    def memory(self) -> Figures:
        return {
            "parameters": size(self.params),
            "largest_leaf": max(map(size, jax.tree.leaves(self.params))),
            "param_bytes": nbytes(self.params),
            "state_bytes": nbytes(self.state),
            "temp_bytes": None,
        }


class Jitted(Contender):
    """Compiles `step`, with the state and its own copy of the parameters donated.

    Given `jax.ShapeDtypeStruct`s, it is compiled and not run.
    """

    def __init__(
        self, step: Step, params: PyTree, state: PyTree, inputs: Sequence[Any], **options: Any
    ) -> None:
        concrete = _is_concrete(params)
        params = jax.tree.map(jnp.copy, params) if concrete else params
        super().__init__(step, params, state, inputs if concrete else (), **options)
        self._source, self._example = step, inputs[0]

    def build_kernels(self) -> None:
        """Lowers `step` once, so that `compile` finds the kernels of `fused` in the cache."""
        jax.jit(self._source, donate_argnums=(0, 1)).lower(self.params, self.state, self._example)

    def compile(self) -> float:
        jax.clear_caches()
        gc.collect()
        start = time.perf_counter()
        jitted = jax.jit(self._source, donate_argnums=(0, 1))
        self._compiled = jitted.lower(self.params, self.state, self._example).compile()
        self.step = self._compiled
        return time.perf_counter() - start

    def memory(self) -> Figures:
        analysis: Any = self._compiled.memory_analysis()
        return super().memory() | {"temp_bytes": analysis.temp_size_in_bytes}


def optimizer(step: Step, tx: Any, params: PyTree, inputs: Sequence[Any], **options: Any) -> Jitted:
    """A contender that starts from `tx.init(params)`."""
    state = tx.init(params) if _is_concrete(params) else jax.eval_shape(tx.init, params)
    return Jitted(step, params, state, inputs, **options)


def through_update(tx: Any, apply_updates: Callable[[PyTree, PyTree], PyTree]) -> Step:
    def step(params: PyTree, state: PyTree, grads: PyTree) -> tuple[PyTree, PyTree]:
        updates, state = tx.update(grads, state, params)
        return apply_updates(params, updates), state

    return step


def through_step(tx: Any) -> Step:
    return lambda params, state, grads: tx.step(grads, state, params)


def race(
    contenders: Mapping[str, Contender],
    rounds: int = 11,
    compiles: int = 1,
    sample_seconds: float = 0.1,
) -> dict[str, Figures]:
    """Compiles, checks and times the contenders, and returns each one's figures.

    Args:
        rounds: How many samples of each one's step time to take.
        compiles: How many of its compile time.
        sample_seconds: A sample is the mean over as many steps as fill this time.

    Returns:
        By name: `peer`; `step_seconds` and `compile_seconds`, each as from `spread`; the counts
        `parameters` and `largest_leaf`; `param_bytes`, `state_bytes` and `temp_bytes`. What does
        not apply is `None`.
    """
    names = list(contenders)
    for i, (name, contender) in enumerate(contenders.items()):
        if contender.peer not in (None, *names[:i]):
            raise ValueError(f"the peer of {name!r}, {contender.peer!r}, must come before it.")
    compile_times = interleave({name: x.compile for name, x in contenders.items()}, compiles)
    running = {name: x for name, x in contenders.items() if x.runs}
    check(running)

    def sampler(contender: Contender) -> Callable[[], float]:
        steps = math.ceil(sample_seconds / (contender.advance(1) * contender.window))

        def sample() -> float:
            contender.advance(1)  # Untimed: the previous contender may still be freeing memory.
            return contender.advance(steps)

        return sample

    step_times = interleave({name: sampler(x) for name, x in running.items()}, rounds)
    return {
        name: {
            "peer": contender.peer,
            "step_seconds": spread(step_times.get(name, ())),
            "compile_seconds": spread(compile_times[name]),
            **contender.memory(),
        }
        for name, contender in contenders.items()
    }


def check(contenders: Mapping[str, Contender], steps: int = 2) -> None:
    """Raises `Disagreement` unless each contender changes its parameters as its peer does."""
    peers, changes = {x.peer for x in contenders.values()}, {}
    for name, contender in contenders.items():
        before = contender.snapshot()
        contender.advance(steps)
        change = list(map(np.subtract, contender.snapshot(), before))
        if name in peers:
            changes[name] = change
        if contender.peer and contender.tolerance is not None:
            reason = _difference(change, changes[contender.peer], contender.tolerance)
            if reason:
                raise Disagreement(f"{name!r} cannot stand beside {contender.peer!r}: {reason}.")


def _difference(found: list[np.ndarray], expected: list[np.ndarray], limit: float) -> str | None:
    if [x.shape for x in found] != [x.shape for x in expected]:
        return "their parameters have different shapes"
    if not any(x.any() for x in expected):
        return "the peer changed nothing"
    for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        error, change = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
        if not error <= limit * change:  # A NaN fails too.
            return f"they differ by {error:.3g} in leaf {i}, which the peer changed by {change:.3g}"
    return None


def interleave(samplers: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Calls each sampler once a round, and starts each round one further along."""
    names, samples = list(samplers), {name: [] for name in samplers}
    for start in range(rounds):
        for i in range(len(names)):
            name = names[(start + i) % len(names)]
            samples[name].append(samplers[name]())
    return samples


def spread(samples: Iterable[float | None]) -> Figures | None:
    """The `median`, the `low` and `high` quartiles, and the `samples` themselves."""
    found = [x for x in samples if x is not None]
    if not found:
        return None
    low, median, high = np.quantile(found, [0.25, 0.5, 0.75]).tolist()
    return {"median": median, "low": low, "high": high, "samples": found}


def _is_concrete(tree: PyTree) -> bool:
    return not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree))
