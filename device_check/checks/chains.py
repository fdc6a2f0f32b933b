"""The chains of the conformance suite, which have the options and stages that Optax lacks."""

import contextlib
from functools import partial
from typing import Any

import jax
import numpy as np

import gradtx
from device_check import compare
from device_check.compare import TOLERANCE, Checks, Finding, draw
from tests.cases import CASES, EXTRA, SHAPES
from tests.features import FEATURES

ABOUT = """Six calls of `step`, against the same chain in float64 on the host, where the test suite
holds it to Optax, PyTorch and Keras. Errors are relative norms of the parameters' changes."""

STEPS = 6
MULTIPLY_MATRICES = ("muon", "normuon", "soap", "hyperball")
# Other groups hold these to a reference that is not gradtx's own.
ELSEWHERE = {
    *(FEATURES.keys() - {"partition"}),  # Only this partition has `set_to_zero`.
    *("fused", "master_weights_24", "compress_bfloat16", "compress_int8", "foreign"),
    *("adabelief", "adadelta", "adafactor", "adamaxw", "adan", "ademamix", "fromage", "lamb"),
    *("lars", "lion", "novograd", "polyak_sgd", "prodigy", "radam", "rprop", "signum", "sm3"),
    *("yogi", "unitwise", "blockwise", "stateless"),
}


def checks(small: bool) -> Checks:
    found: Checks = {
        name: partial(as_on_host, tx, name in MULTIPLY_MATRICES)
        for name, tx in CASES.items()
        if name not in ELSEWHERE
    }
    return found | {"aliases": aliases, "outside jit": eagerly, "add_noise": noise}


def as_on_host(tx: Any, multiplies_matrices: bool = False) -> Finding:
    def step(params: Any, state: Any, grads: Any) -> Any:
        return tx.step(grads, state, params, **EXTRA)

    params, grads = _problem()
    # Only here, so that a stray product in any other rule shows with the device's own precision.
    exactly = jax.default_matmul_precision("highest")
    with exactly if multiplies_matrices else contextlib.nullcontext():
        run = compare.train(step, tx.init, params, grads)
    expected = compare.train_on_host(step, tx.init, params, grads).params
    # A last bit can tip a bfloat16 slot to its next value, and turn an eigenvector further.
    is_rounded = any(x.ndim and x.itemsize < 4 for x in jax.tree.leaves(run.states[0]))
    tolerance = 1e-2 if is_rounded or multiplies_matrices else TOLERANCE
    return compare.error_of_changes(params, run.params, expected, tolerance)


def aliases() -> Finding:
    """The constructors that no case of the test suite's tables calls."""
    base = gradtx.named_chain(
        ("rms", gradtx.scale_by_rms()), ("rate", gradtx.scale_by_learning_rate(0.1))
    )
    groups = {"free": gradtx.schedule_free(base, 0.1), "rest": gradtx.sgd(0.1)}
    return as_on_host(
        gradtx.multi_transform(groups, {"free": gradtx.select("dense/*")}, default="rest")
    )


def eagerly() -> Finding:
    tx = gradtx.chain(gradtx.skip_nonfinite(), gradtx.clip_by_global_norm(1.0), CASES["adamw"])

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return gradtx.apply_updates(params, updates), state

    start, grads = _problem()
    params, found = jax.device_put(start), []
    state = tx.init(params)
    for g in grads:
        params, state = step(params, state, jax.device_put(g))
        found.append(params)
    expected = compare.train_on_host(step, tx.init, start, grads).params
    return compare.error_of_changes(start, found, expected)


def noise() -> Finding:
    """Two steps' noise is uncorrelated, with a variance of `eta / t**gamma`."""
    tx, zeros = gradtx.add_noise(4.0, 2.0, 7), np.zeros(2**16, np.float32)
    run = compare.train(lambda _, state, g: tx.update(g, state), tx.init, zeros, [zeros] * 2)
    samples = compare.in_float64(np.stack(run.params))
    return compare.relative_error(samples @ samples.T / zeros.size, np.diag([4.0, 1.0]), 3e-2)


def _problem() -> tuple[Any, list[Any]]:
    # Small parameters, since float32 cannot show a small change of a large one.
    return draw(SHAPES, scale=0.1), [draw(SHAPES, 1 + step) for step in range(STEPS)]
