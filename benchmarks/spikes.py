"""The held-out loss of each clip when some gradients are huge.

It trains the model of the benchmark `precision`. About every fiftieth batch is replaced by random
characters, and its loss is multiplied by 1,000. A seed fixes the first weights, the batches and
the spikes for all clips alike. It fails unless the running norm is within 1% of the global norm,
and no clip at all is 5% above it.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import gradtx
from benchmarks import results
from benchmarks.precision import BAR, BATCH, CONTEXT, MODEL, PEAK_RATE
from benchmarks.recipes import DECAY, MAX_NORM
from benchmarks.workloads import PyTree
from examples import char_model

SHARE, SIZE, CLEARLY_WORSE = 0.02, 1000.0, 5.0
GLOBAL, RUNNING, NONE = "clip_by_global_norm", "clip_by_running_norm", "no clip"
CLIPS = {
    GLOBAL: gradtx.clip_by_global_norm(MAX_NORM),
    RUNNING: gradtx.clip_by_running_norm(),
    NONE: gradtx.identity(),
}


def trainer(clip: Any, steps: int) -> Callable[[int, float], float]:
    """A function from a seed and the share of spikes to the held-out loss."""
    schedule = gradtx.warmup_cosine_decay_schedule(0.0, PEAK_RATE, steps // 20, steps)
    adamw = gradtx.adamw(schedule, weight_decay=DECAY, mask=gradtx.select(min_ndim=2))
    tx = gradtx.chain(clip, adamw)

    def loss(params: PyTree, windows: jax.Array, factor: jax.Array) -> jax.Array:
        return factor * char_model.loss(MODEL, params, windows)

    def step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, None]:
        return gradtx.value_and_step(loss, tx)(*carry, *inputs)[1:], None

    @jax.jit
    def train(params: PyTree, *inputs: jax.Array) -> PyTree:
        return jax.lax.scan(step, (params, tx.init(params)), inputs)[0][0]

    def run(seed: int, share: float) -> float:
        text, held_out = map(char_model.encode, char_model.manual())
        batches = char_model.batch(text, seed, (steps, BATCH), CONTEXT)
        rng = np.random.default_rng([seed, 1])
        is_spike = rng.random(steps) < share
        batches[is_spike] = rng.integers(128, size=batches[is_spike].shape)
        params = train(char_model.init(MODEL, seed), batches, np.where(is_spike, SIZE, 1))
        return char_model.held_out_loss(MODEL, params, held_out, CONTEXT)

    return run


def run(steps: int = 2000, seeds: int = 3) -> None:
    losses = {}
    for name, clip in CLIPS.items():
        train = trainer(clip, steps)
        losses[name] = np.array([[train(seed, x) for x in (SHARE, 0)] for seed in range(seeds)])
    excess = {name: 100 * (x / losses[GLOBAL] - 1).mean(axis=0) for name, x in losses.items()}
    rows = [
        [name, *(f"{x:.4f} ({y:+.2f}%)" for x, y in zip(losses[name].mean(0), above, strict=True))]
        for name, above in excess.items()
    ]
    print(results.markdown(["Clip", "With spikes", "Without"], rows))
    print(f"\nNats a character after {steps} steps, {seeds} seeds.")
    if not excess[RUNNING][0] <= BAR:
        sys.exit(f"{RUNNING} is more than {BAR:g}% above {GLOBAL}.")
    if excess[NONE][0] < CLEARLY_WORSE:
        sys.exit("The spikes do too little harm to tell the clips apart.")
