"""What a narrow accumulator and a narrow average cost in held-out loss.

It trains the model of the benchmark `precision` on windows of several micro-batches. A seed fixes
the first weights and the batches for all options alike. It fails if an option is 1% above float32.
"""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks import results
from benchmarks.precision import BAR, BATCH, CONTEXT, MODEL, PEAK_RATE, cast
from benchmarks.recipes import clipped_adamw
from benchmarks.workloads import PyTree
from examples import char_model

AVERAGE_DECAY = 0.99


class Option(NamedTuple):
    accumulator: str = "float32"
    average: str = "float32"
    is_lean: bool = False
    """Whether the weights are bfloat16, and Adam's moments have 8 bits."""


OPTIONS = {
    "float32": Option(),
    "bfloat16 accumulator": Option(accumulator="bfloat16"),
    "8-bit accumulator": Option(accumulator="int8"),
    "bfloat16 average": Option(average="bfloat16"),
    "the last two, bfloat16 weights and 8-bit state": Option("int8", "bfloat16", is_lean=True),
}


def trainer(option: Option, steps: int, window: int) -> Callable[[int], list[float]]:
    """A function from a seed to the held-out losses of the last weights and of their average."""
    schedule = gradtx.warmup_cosine_decay_schedule(0.0, PEAK_RATE, steps // 20, steps)
    tx = gradtx.chain(
        gradtx.accumulate(window, option.accumulator),
        *[gradtx.compress_state("int8")] * option.is_lean,
        clipped_adamw(gradtx, schedule, mask=gradtx.select(min_ndim=2)),
        gradtx.average_params(AVERAGE_DECAY, dtype=option.average),
    )

    def loss(params: PyTree, windows: jax.Array) -> jax.Array:
        return char_model.loss(MODEL, cast(params, jnp.float32), windows)

    def step(carry: PyTree, windows: jax.Array) -> tuple[PyTree, None]:
        return gradtx.value_and_step(loss, tx)(*carry, windows)[1:], None

    @jax.jit
    def train(params: PyTree, batches: jax.Array) -> list[PyTree]:
        params = cast(params, jnp.bfloat16 if option.is_lean else jnp.float32)
        (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), batches)
        return cast([params, gradtx.averaged_params(tx, state, params)], jnp.float32)

    def run(seed: int) -> list[float]:
        text, held_out = map(char_model.encode, char_model.manual())
        batches = char_model.batch(text, seed, (steps * window, BATCH), CONTEXT)
        loss_of = functools.partial(char_model.held_out_loss, MODEL, tokens=held_out)
        return [loss_of(x, context=CONTEXT) for x in train(char_model.init(MODEL, seed), batches)]

    return run


def run(steps: int = 1000, seeds: int = 3, window: int = 4) -> None:
    losses = {
        name: np.array(list(map(trainer(option, steps, window), range(seeds))))
        for name, option in OPTIONS.items()
    }
    excess = {name: 100 * (x / losses["float32"] - 1).mean(axis=0) for name, x in losses.items()}
    rows = [
        [name, *(f"{x:.4f} ({y:+.2f}%)" for x, y in zip(losses[name].mean(0), above, strict=True))]
        for name, above in excess.items()
    ]
    print(results.markdown(["Option", "Last weights", "Their average"], rows))
    print(f"\nNats a character after {steps} steps of {window} micro-batches, {seeds} seeds.")
    if missed := [name for name, above in excess.items() if not above.max() <= BAR]:
        sys.exit(f"More than {BAR:g}% above float32: {'; '.join(missed)}.")
