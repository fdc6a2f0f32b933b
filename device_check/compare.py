"""Training on the device and on the host, and measuring how far the two are apart."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Step
from benchmarks.workloads import PyTree

TOLERANCE = 1e-3
"""Accelerators approximate powers, roots and quotients. A detour through bfloat16 costs more."""


class Finding(NamedTuple):
    error: float
    tolerance: float
    where: str = ""


class Skip(Exception):
    """A check cannot run here, for the reason in the message."""


Checks = dict[str, Callable[[], Any]]


def copied(tree: PyTree) -> PyTree:
    """As NumPy arrays that survive a donation."""
    return jax.tree.map(np.array, tree)


def in_float64(tree: PyTree) -> PyTree:
    """As NumPy arrays, with real numbers in float64 and complex ones in complex128."""

    def widen(x: np.ndarray) -> np.ndarray:
        if jnp.issubdtype(x.dtype, jnp.floating):
            return x.astype(np.float64)
        return x.astype(np.complex128) if x.dtype.kind == "c" else x

    return jax.tree.map(widen, copied(tree))


def draw(shapes: dict[str, Any], seed: int = 0, dtype: Any = np.float32, scale: float = 1) -> Any:
    """Normal values for a dict of shapes, drawn on the host."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: np.asarray(scale * rng.normal(size=shape)).astype(dtype),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """JAX runs on the CPU in here, with float64. Pass it NumPy arrays, not the device's."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield
    finally:
        jax.config.update("jax_enable_x64", before)


class Run(NamedTuple):
    """The parameters and the state after each step, on the host."""

    params: list[PyTree]
    states: list[PyTree]


def train(step: Step, init: Callable[[PyTree], PyTree], params: PyTree, inputs: Iterable) -> Run:
    """A loop as users write it: `init` outside `jit`, and a step that donates its arguments."""
    params, run = jax.device_put(copied(params)), Run([], [])
    state, step = init(params), jax.jit(step, donate_argnums=(0, 1))
    for x in inputs:
        params, state = step(params, state, x)
        run.params.append(copied(params))
        run.states.append(copied(state))
    return run


def train_on_host(step: Step, init: Callable, params: PyTree, inputs: Iterable) -> Run:
    """`train` in float64, without donation."""
    params, run = in_float64(params), Run([], [])
    with on_host():
        # Such a program runs only a few times, so optimising it would not pay.
        step = jax.jit(step, compiler_options={"xla_backend_optimization_level": 0})
        state = copied(init(params))
        for x in inputs:
            params, state = copied(step(params, state, in_float64(x)))
            run.params.append(params)
            run.states.append(state)
    return run


def stacked(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def relative_error(found: PyTree, expected: PyTree, tolerance: float = TOLERANCE) -> Finding:
    """The largest of the leaves' errors, each in relative norm."""
    found, expected = in_float64((found, expected))
    if not any(x.any() for x in jax.tree.leaves(expected)):
        raise ValueError("the reference is all zeros, so the check would show nothing.")

    def error(x: np.ndarray, y: np.ndarray) -> float:
        distance, size = (float(np.linalg.norm(np.ravel(z))) for z in (x - y, y))
        if distance == 0:
            return 0.0
        return distance / size if size and math.isfinite(distance) else math.inf

    return _worst_leaf(error, found, expected, tolerance)


def error_of_changes(
    start: PyTree, found: Sequence[PyTree], expected: Sequence[PyTree], tolerance: float = TOLERANCE
) -> Finding:
    """Compares how far the parameters have moved. Their values would hide an error in a step."""
    start, *runs = in_float64((start, stacked(found), stacked(expected)))
    return relative_error(*(jax.tree.map(np.subtract, x, start) for x in runs), tolerance)


def share_that_differs(found: PyTree, expected: PyTree, tolerance: float = 0) -> Finding:
    """The largest share of a leaf's elements whose bits differ."""

    def share(x: np.ndarray, y: np.ndarray) -> float:
        if x.dtype != y.dtype:
            return 1.0
        return float(
            np.mean(np.ravel(x).view(f"u{x.itemsize}") != np.ravel(y).view(f"u{y.itemsize}"))
        )

    return _worst_leaf(share, copied(found), copied(expected), tolerance)


def worst(*findings: Finding) -> Finding:
    """The one that fails, or else the one that is nearest to its tolerance."""

    def severity(x: Finding) -> float:
        if not x.error <= x.tolerance:
            return math.inf
        return x.error / x.tolerance if x.tolerance else 0

    return max(findings, key=severity)


def _worst_leaf(measure: Callable, found: PyTree, expected: PyTree, tolerance: float) -> Finding:
    def finding(path: Any, x: np.ndarray, y: np.ndarray) -> Finding:
        where = jax.tree_util.keystr(path, simple=True, separator="/")
        if x.shape != y.shape:
            raise ValueError(f"{where!r} should have shape {y.shape}, but has {x.shape}.")
        return Finding(measure(x, y), tolerance, where)

    findings = jax.tree.map_with_path(finding, found, expected)
    return worst(*jax.tree.leaves(findings, is_leaf=lambda x: isinstance(x, Finding)))
