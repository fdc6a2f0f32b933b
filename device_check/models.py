"""Holding a chain of the test suite's features to their plain NumPy models."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import gradtx
from benchmarks.harness import Step, through_step, through_update
from benchmarks.workloads import PyTree
from device_check.compare import TOLERANCE, Finding, draw, error_of_changes, in_float64, train
from tests import features, plain
from tests.features import FEATURES, Feature

# The features select leaves by these names. A TPU's kernels take "a", which has over 65,536
# elements, and `packed` stacks "b" and "c".
SHAPES = {"a": (3, 128, 256), "b": (3, 5), "c": (3, 5), "v": (3,), "s": ()}
STEPS = 6

ADAM = FEATURES["scale_by_adam"]
INT8 = FEATURES["compress_state"]
SMALL_RATE = Feature(gradtx.scale(-1e-3), plain.rule(lambda g, *_: -1e-3 * g))
"""Most of its steps are too small to move a bfloat16 weight."""


def fused() -> Feature:
    return Feature(gradtx.fused(strict=True), plain.through)


def master_weights(bits: int) -> Feature:
    return Feature(gradtx.master_weights(bits), plain.through)


def by_update(tx: Any) -> Step:
    return through_update(tx, gradtx.apply_updates)


def gradients(dtype: Any = np.float32, shapes: Any = SHAPES) -> list[PyTree]:
    return [draw(shapes, 1 + step, dtype) for step in range(STEPS)]


def follows(
    chain: Sequence[Feature],
    params: PyTree,
    grads: Sequence[PyTree],
    tolerance: float = TOLERANCE,
    step_for: Callable[[Any], Step] = through_step,
    inputs: Sequence[Any] | None = None,
) -> Finding:
    """Trains on `inputs`, which stand for the dense `grads` that the models are given."""
    tx = features.chain_of(chain)
    run = train(step_for(tx), tx.init, params, grads if inputs is None else inputs)
    found = run.params
    if "master_weights" in run.states[0]:
        found = list(map(jax.jit(lambda *x: gradtx.master_params(tx, *x)), run.states, found))
    of_one_replica = [jax.tree.map(lambda x: x[None], g) for g in in_float64(list(grads))]
    with np.errstate(invalid="ignore"):
        expected = plain.train(
            features.models_of(chain),
            in_float64(params),
            of_one_replica,
            lambda t: features.stored_rounding(tx, run.states[t], params, lambda key: 1e-4),
        )
    return error_of_changes(params, found, first_replica(expected, params), tolerance)


def first_replica(history: Sequence[PyTree], params: PyTree) -> list[PyTree]:
    """A model's parameters get an axis of replicas with their first update."""
    return [jax.tree.map(lambda x, p: x.reshape(-1, *p.shape)[0], x, params) for x in history]
