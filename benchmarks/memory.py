"""The memory of the recipes that people train with, beside Optax's. It fails where gradtx loses.

A figure is a whole train step's arguments and temporaries, in bytes a parameter, with the
parameters and the state donated. It comes from a compiler: nothing runs, and it repeats exactly.
The H100's parts need JAX's CUDA plugin, but no GPU.
"""

# This import goes before JAX's: it selects the CPU.
from benchmarks import footprint  # isort: skip

import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks import results
from benchmarks.footprint import Target
from benchmarks.llama import LLAMA_1B, Llama
from benchmarks.recipes import AVERAGE_DECAY, LAYERS, RATE, WINDOW, Recipe, clipped_adamw
from benchmarks.sections import Table, at_most, print_sections
from gradtx import optax as gradtx_optax

SMALL = Llama(layers=4, width=1024, key_width=256, hidden=4096, vocabulary=8192, context=128)
UNROLLED_LAYERS = 4
LEVEL = 1.01  # A figure within this factor of another is no worse.


RECIPES = {
    "clip + AdamW": Recipe(),
    "accumulating": Recipe(accumulates=True),
    "guarded": Recipe(guards=True),
    "averaged": Recipe(averages=True),
    "all three": Recipe(accumulates=True, guards=True, averages=True),
}


def _optax_bytes(target: Target, recipe: Recipe, library: Any, scanning: bool = False) -> float:
    tx = recipe.spelled_for(library)
    step = footprint.by_update(tx, library.apply_updates)
    return target.bytes_a_parameter(footprint.over_window(step) if scanning else step, tx)


def _beside_optax(target: Target, recipe: Recipe, scanning: bool = False) -> dict[str, Any]:
    """Each way of calling a recipe. With `scanning`, one `jit` takes a whole window."""
    row: dict[str, Any] = {
        "Optax": _optax_bytes(target, recipe, optax, scanning),
        "gradtx.optax": _optax_bytes(target, recipe, gradtx_optax, scanning),
    }
    tx = recipe.native()
    ways = {
        "update": footprint.by_update,
        "step": footprint.by_step,
        "value_and_step": footprint.by_value_and_step,
    }
    for name, way in ways.items():
        row[name] = target.bytes_a_parameter(
            footprint.over_window(way(tx)) if scanning else way(tx), tx
        )
    losses = [f"{name} to Optax" for name, x in row.items() if x > LEVEL * row["Optax"]]
    if row["value_and_step"] > LEVEL * row["step"]:
        losses.append("value_and_step to step")
    return row | {"Bars": "MISSED: " + ", ".join(losses) if losses else "met"}


def matrix(target: Target) -> Table:
    # Each unrolled layer is compiled on its own.
    unrolled = target._replace(scanned=False, model=target.model._replace(layers=UNROLLED_LAYERS))
    table = {f"{name}, scanned": _beside_optax(target, x) for name, x in RECIPES.items()}
    table |= {f"{name}, unrolled": _beside_optax(unrolled, x) for name, x in RECIPES.items()}
    scanning = _beside_optax(target, RECIPES["accumulating"], scanning=True)
    return table | {"accumulating, scanning a window": scanning}


def bars(target: Target) -> Table:
    """The recipes that are meant to save the most, each with the most bytes that it may take."""
    window, lean = gradtx.accumulate(WINDOW, "int8"), gradtx.compress_state("int8")
    adamw, average = clipped_adamw(gradtx), gradtx.average_params(AVERAGE_DECAY, dtype="bfloat16")
    running = gradtx.clip_by_running_norm()
    recipes = {
        "float32, accumulating": (RECIPES["accumulating"].native(), 17.0),
        "lean": (gradtx.chain(lean, adamw), 4.8),
        "lean, 4-bit state": (gradtx.chain(gradtx.compress_state("int4"), adamw), 3.8),
        "lean, 4-bit state, running norm": (
            gradtx.chain(LAYERS, running, gradtx.compress_state("int4"), gradtx.adamw(RATE)),
            3.8,
        ),
        "Adafactor, bfloat16": (gradtx.chain(LAYERS, gradtx.adafactor(RATE)), 2.9),
        "lean, accumulating": (gradtx.chain(window, lean, adamw), 6.1),
        "lean, accumulating after the wrappers": (
            gradtx.chain(gradtx.fused(), gradtx.stochastic_rounding(), lean, window, adamw),
            6.1,
        ),
        "lean, accumulating, averaged": (gradtx.chain(window, lean, adamw, average), 8.2),
        "lean, accumulating, averaged on the host": (
            gradtx.chain(window, lean, adamw, gradtx.offload_state(), average),
            6.6,
        ),
    }
    table = {}
    for name, (tx, bar) in recipes.items():
        step, dtype = (
            footprint.by_value_and_step(tx),
            jnp.float32 if "float32" in name else jnp.bfloat16,
        )
        row = table[name] = {"value_and_step": target.bytes_a_parameter(step, tx, dtype)}
        if "accumulating" in name:
            row["Scanning a window"] = target.bytes_a_parameter(
                footprint.over_window(step), tx, dtype
            )
        at_most(row, dict.fromkeys(row, bar))
    return table


SECTIONS = {
    "cpu": (matrix, Target("cpu", SMALL)),
    "cpu_mesh": (matrix, Target("cpu", SMALL, on_mesh=True)),
    "h100": (matrix, Target("h100", LLAMA_1B)),
    "h100_mesh": (matrix, Target("h100", LLAMA_1B, on_mesh=True)),
    "h100_bars": (bars, Target("h100", LLAMA_1B)),
}
PARTS = {
    "cpu": "CPU compiler, one device",
    "cpu_mesh": "CPU compiler, a mesh of 2 x 2",
    "h100": "H100 compiler, one device",
    "h100_mesh": "H100 compiler, a mesh of 2 x 2",
    "h100_bars": "H100 compiler; lean is bfloat16 weights, and 8-bit state and accumulator",
}


def run(parts: list[str], out: Path = results.OUT) -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    missed = []

    def measure(name: str) -> tuple[str, Table]:
        section, target = SECTIONS[name]
        table = section(target)
        missed.extend(f"{name}: {key}" for key, row in table.items() if "MISSED" in row["Bars"])
        return f"{PARTS[name]} ({target.model}; JAX {jax.__version__})", table

    for name in parts or PARTS:  # A file each, so that parts can run side by side.
        print_sections(out / f"memory_{name}.json", [name], measure, report=False)
    if missed:
        sys.exit("These take too much memory:\n  " + "\n  ".join(missed))
