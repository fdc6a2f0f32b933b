"""Guards, groups, accumulation and the other features that have a plain model."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks.harness import through_step
from device_check import compare, models
from device_check.compare import Checks, Finding, draw
from device_check.models import ADAM, SHAPES
from tests.features import FEATURES, Feature

ABOUT = """Six steps of each feature with Adam, against a plain NumPy model in float64. Errors are
relative norms of the parameters' changes, or for a skipped step the share of elements that
changed."""

# What each guard is given at the third step, and must skip.
BAD = {"skip_nonfinite": np.nan, "dynamic_loss_scale": np.inf, "skip_spikes": 1e6}
PRODUCTION = ("dynamic_loss_scale", "accumulate", "packed", "freeze", "clip_by_global_norm")
ADAMW = gradtx.adamw(0.1, weight_decay=0.1)
ELSEWHERE = ("data_parallel", "master_weights", "stochastic_rounding")


def checks(small: bool) -> Checks:
    found = Checks()
    for name, feature in FEATURES.items():
        if name.strip() not in ELSEWHERE:
            chain = {"scale_by_adam": [ADAM], "average_params": [ADAM, feature]}
            label = "a stage of Optax's" if name == "trace" else name
            found[label] = partial(modelled, chain.get(name, [feature, ADAM]), BAD.get(name))
    together = [*(FEATURES[name] for name in PRODUCTION), ADAM]
    found |= {
        "five together": partial(modelled, together, np.nan),
        "five together, by update": partial(modelled, together, np.nan, models.by_update),
        "five together, fused": partial(modelled, [models.fused(), *together], np.nan),
        "zero_nans": zero_nans,
    }
    for name, bad in BAD.items():
        found[f"a step that {name} skips"] = partial(
            skips, gradtx.chain(FEATURES[name].tx, ADAMW), bad
        )
    lean = gradtx.fused(strict=True), gradtx.master_weights(24), gradtx.compress_state("int8")
    return found | {
        "a step that apply_if_finite skips": partial(
            skips, gradtx.apply_if_finite(ADAMW, 3), np.nan
        ),
        "a skipped step, fused, master 24, int8": partial(
            skips, gradtx.chain(gradtx.skip_nonfinite(), *lean, ADAMW), np.nan, jnp.bfloat16
        ),
    }


def modelled(chain: list[Feature], bad: float | None, step_for: Any = through_step) -> Finding:
    grads = models.gradients()
    for step, g in enumerate(grads):  # Idle rows, for `lazy_rows`.
        g["a"][step % 3] = g["v"][step % 2] = 0
    if bad is not None:
        grads[2]["a"][-1, -1, -1] = bad
    return models.follows(chain, draw(SHAPES, scale=0.1), grads, step_for=step_for)


def skips(tx: Any, bad: float, dtype: Any = np.float32) -> Finding:
    """The parameters, every slot and the count of steps keep their bits."""
    grads = models.gradients(dtype)[:3]
    grads[2]["a"][-1, -1, -1] = bad
    run = compare.train(through_step(tx), tx.init, draw(SHAPES, 0, dtype), grads)
    skipped = [bool(gradtx.metrics(state)["skipped"]) for state in run.states]
    if skipped != [False, False, True]:
        raise AssertionError(f"of three steps only the last is bad, but `skipped` was {skipped}.")

    def kept(step: int) -> Any:
        state = run.states[step]
        slots = jax.tree.map(lambda x: x if x.ndim else None, state)
        return {"params": run.params[step], "slots": slots, "step": gradtx.metrics(state)["step"]}

    return compare.share_that_differs(kept(2), kept(1))


def zero_nans() -> Finding:
    tx, g = gradtx.zero_nans(), np.array([np.nan, np.inf, 1], np.float32)
    found, _ = jax.jit(tx.update)(g, tx.init(g))
    return compare.share_that_differs(found, np.array([0, np.inf, 1], np.float32))
