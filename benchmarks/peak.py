"""Trains a model with the shapes of Llama 3.2 1B on an accelerator, beside Optax and PyTorch.

It reads the allocator's peak, and times a call. The peak is a high-water mark for a whole process,
so each row has a process of its own. Rows that accumulate are timed over whole windows.
"""

import math
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import llama, results, workloads
from benchmarks.harness import Figures
from benchmarks.recipes import AVERAGE_DECAY, DECAY, LAYERS, RATE, WINDOW, Recipe, clipped_adamw
from benchmarks.sections import as_text
from benchmarks.transformer import compiled_bytes, in_backward_pass, plain
from gradtx import optax as gradtx_optax

TINY = llama.Llama(layers=2, width=128, key_width=64, hidden=256, vocabulary=256, context=16)


class Run(NamedTuple):
    """A train step that is ready to start."""

    start: Callable[[], Callable[[], Any]]
    """Allocates the model, and returns a function that takes one call and returns its loss."""
    peak: Callable[[], int | None]
    estimate: int | None = None


def with_jax(build: Callable, tx: Any, dtype: Any, model: llama.Llama) -> Run:
    shapes = model.shapes(dtype)
    jitted = jax.jit(build(tx, llama.loss), donate_argnums=(0, 1))
    step = jitted.lower(shapes, jax.eval_shape(tx.init, shapes), model.tokens()).compile()

    def start() -> Callable[[], Any]:
        params, tokens = jax.jit(partial(model.init, dtype))(), jnp.asarray(model.tokens())
        state = jax.jit(tx.init)(params)

        def call() -> jax.Array:
            nonlocal params, state
            loss, params, state = step(params, state, tokens)
            return loss

        return call

    def peak() -> int | None:
        stats = jax.local_devices()[0].memory_stats()
        return device_peak(stats) if stats else None

    return Run(start, peak, compiled_bytes(step))


def with_pytorch(recipe: Recipe, dtype: str, model: llama.Llama) -> Run:
    from benchmarks import pytorch_llama

    return Run(partial(pytorch_llama.start, model, recipe, dtype), pytorch_llama.peak)


def device_peak(stats: dict[str, int]) -> int:
    return stats["peak_bytes_in_use"] + stats.get("peak_bytes_reserved", 0)


def _in_float32(name: str, recipe: Recipe) -> dict[str, Callable[[llama.Llama], Run]]:
    return {
        f"{name}/pytorch": partial(with_pytorch, recipe, "float32"),
        f"{name}/optax": partial(with_jax, plain, recipe.spelled_for(optax), jnp.float32),
        f"{name}/drop_in": partial(with_jax, plain, recipe.spelled_for(gradtx_optax), jnp.float32),
        f"{name}/step": partial(with_jax, plain, recipe.native(), jnp.float32),
        f"{name}/value_and_step": partial(with_jax, in_backward_pass, recipe.native(), jnp.float32),
    }


def _in_bfloat16(build: Callable, *stages: Any) -> Callable[[llama.Llama], Run]:
    tx = stages[0] if len(stages) == 1 else gradtx.chain(*stages)
    return partial(with_jax, build, tx, jnp.bfloat16)


INT8, INT4 = gradtx.compress_state("int8"), gradtx.compress_state("int4")
ADAMW, RUNNING = gradtx.adamw(RATE, weight_decay=DECAY), gradtx.clip_by_running_norm()
ROWS = {
    **_in_float32("plain", Recipe()),
    **_in_float32("real", Recipe(accumulates=True, averages=True)),
    "real/lean": _in_bfloat16(
        in_backward_pass,
        gradtx.accumulate(WINDOW, "int8"),
        INT8,
        clipped_adamw(gradtx),
        gradtx.average_params(AVERAGE_DECAY, dtype="bfloat16"),
    ),
    "bfloat16/pytorch": partial(with_pytorch, Recipe(), "bfloat16"),
    "bfloat16/optax": _in_bfloat16(plain, clipped_adamw(optax)),
    "bfloat16/step": _in_bfloat16(plain, clipped_adamw(gradtx)),
    "int8/step": _in_bfloat16(plain, INT8, clipped_adamw(gradtx)),
    "int8/value_and_step": _in_bfloat16(in_backward_pass, INT8, clipped_adamw(gradtx)),
    "int8/running_norm": _in_bfloat16(in_backward_pass, LAYERS, RUNNING, INT8, ADAMW),
    "int8/no_clip": _in_bfloat16(in_backward_pass, INT8, ADAMW),
    "int4/running_norm": _in_bfloat16(in_backward_pass, LAYERS, RUNNING, INT4, ADAMW),
    "adafactor/optax": _in_bfloat16(plain, optax.adafactor(0.01)),
    "adafactor/per_layer": _in_bfloat16(in_backward_pass, LAYERS, gradtx.adafactor(0.01)),
}
PARTS = dict.fromkeys(ROWS, "")


def measure(run: Run, model: llama.Llama, rounds: int) -> Figures:
    call, seconds = run.start(), []
    first = float(call())
    for _ in range(1 + rounds):
        start = time.perf_counter()
        losses = [call() for _ in range(WINDOW)]
        last = float(losses[-1])
        seconds.append((time.perf_counter() - start) / WINDOW)
    if not (math.isfinite(last) and last < first):
        raise FloatingPointError(f"the loss went from {first} to {last}.")
    size, peak = workloads.size(model.shapes()), run.peak()
    row = {"A call, ms": 1e3 * float(np.median(seconds[1:]))}
    if peak is not None:
        row |= {"Peak, GB": peak / 1e9, "Bytes a parameter": peak / size}
    return row if run.estimate is None else row | {"By the compiler": run.estimate / size}


def _row(name: str, model: llama.Llama, rounds: int) -> tuple[str, Figures]:
    return results.machine(), measure(ROWS[name](model), model, rounds)


def run(parts: list[str], rounds: int = 5, tiny: bool = False, out: Path = results.OUT) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the device.
    model, table = TINY if tiny else llama.LLAMA_1B, {}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in parts or ROWS:
            machine, table[name] = pool.submit(_row, name, model, rounds).result()
    section = {"title": f"{model}; {machine}", "table": table}
    results.merge(out / "peak.json", str(model), section)
    print(as_text(section))
