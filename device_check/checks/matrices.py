"""Muon, SOAP and their variants."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import gradtx
from benchmarks.harness import through_step, through_update
from device_check import compare
from device_check.compare import Checks, Finding, draw
from tests.optimizers import test_soap, test_variants

ABOUT = """Against Optax in float64 on the host, and against traces recorded from published
implementations. Matrix products are in full float32, except where the name says "default
precision": there a GPU may use TF32 and a TPU bfloat16. Errors are relative norms."""

SHAPES = {"oblong": (128, 512), "square": (64, 64), "bias": (64,)}


def checks(small: bool) -> Checks:
    return {
        "muon": partial(muon, "highest", compare.TOLERANCE),
        "muon, default precision": partial(muon, None, 0.1),
        "muon, bfloat16 iteration": partial(muon, None, 0.1, ns_dtype="bfloat16"),
        "soap, recorded": recorded_soap,
        "soap, default precision": soap_trains,
        **{
            f"{name}, recorded": partial(recorded_variant, name, test_variants.AS_RECORDED[name])
            for name in ("normuon", "hyperball", "kl_soap")
        },
    }


def muon(precision: str | None, tolerance: float, **options: Any) -> Finding:
    ours, theirs = gradtx.muon(0.1, **options), optax.contrib.muon(0.1)
    params, *grads = (draw(SHAPES, seed) for seed in range(4))
    with jax.default_matmul_precision(precision):
        found = compare.train(through_step(ours), ours.init, params, grads).params
    step = through_update(theirs, optax.apply_updates)
    expected = compare.train_on_host(step, theirs.init, params, grads).params
    return compare.error_of_changes(params, found, expected, tolerance)


def recorded_soap() -> Finding:
    grads, weights = (test_soap.recorded(part, test_soap.DENSE) for part in ("grads", "weights"))
    start = jax.tree.map(lambda g: np.zeros(g.shape[1:], np.float32), grads)
    found = compare.stacked(_replay(test_soap.AS_RECORDED, start, grads))
    return compare.relative_error(found, weights, 1e-2)


def recorded_variant(name: str, tx: Any) -> Finding:
    start, grads, last = map(test_variants.recorded, ("start", "grads", name))
    return compare.error_of_changes(start, _replay(tx, start, grads)[-1:], [last], 1e-2)


def _replay(tx: Any, start: Any, grads: Any) -> list[Any]:
    count = len(jax.tree.leaves(grads)[0])
    steps = [{key: g[t].astype(np.float32) for key, g in grads.items()} for t in range(count)]
    with jax.default_matmul_precision("highest"):
        return compare.train(through_step(tx), tx.init, start, steps).params


def soap_trains() -> Finding:
    """Rounding turns the bases, and with them the steps, so this compares the falling losses."""
    tx = gradtx.soap(0.03, precondition_frequency=5)
    start, *noise = (draw({"w": (64, 64)}, seed) for seed in range(41))

    def step(params: Any, state: Any, noise: Any) -> Any:
        return tx.step({"w": params["w"] + 0.3 * noise["w"]}, state, params)

    def losses(train: Any) -> Any:
        history = compare.in_float64(train(step, tx.init, start, noise).params)
        return np.array([np.mean(params["w"] ** 2) for params in history])

    return compare.relative_error(losses(compare.train), losses(compare.train_on_host), 0.1)
