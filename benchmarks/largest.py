"""The largest Llama-shaped model that each recipe fits in a GPU's memory, by the H100's compiler.

A figure is the billions of parameters at which a whole train step's arguments and temporaries
still fit. Nothing runs. It needs JAX's CUDA plugin, but no GPU, and takes minutes for each recipe.
"""

# This import goes before JAX's: it selects the CPU.
from benchmarks import footprint  # isort: skip

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks import results, workloads
from benchmarks.llama import LLAMA_1B, Llama
from benchmarks.recipes import LAYERS, clipped_adamw
from benchmarks.sections import Table, as_text

GIGABYTES = (16, 24, 40, 80)
WIDTHS = range(1024, 16384, 256)


class Recipe(NamedTuple):
    title: str
    tx: Any
    dtype: Any = jnp.bfloat16


def _compressed(format: str) -> Any:
    return gradtx.chain(gradtx.compress_state(format), clipped_adamw(gradtx))


RECIPES = {
    "optax": Recipe("Optax, clip + AdamW, float32", clipped_adamw(optax), jnp.float32),
    "optax_bfloat16": Recipe("Optax, clip + AdamW, bfloat16", clipped_adamw(optax)),
    "optax_adafactor": Recipe("Optax, Adafactor, bfloat16", optax.adafactor(0.01)),
    "float32": Recipe("clip + AdamW, float32", clipped_adamw(gradtx), jnp.float32),
    "int8": Recipe("clip + AdamW, bfloat16, 8-bit state", _compressed("int8")),
    "int4": Recipe("clip + AdamW, bfloat16, 4-bit state", _compressed("int4")),
    "adafactor": Recipe("Adafactor, bfloat16", gradtx.chain(LAYERS, gradtx.adafactor(0.01))),
}
PARTS = {name: recipe.title for name, recipe in RECIPES.items()}


def of_width(width: int) -> Llama:
    """Llama's proportions, with a layer for each 128 of width."""
    changes = {"key_width": width // 4, "hidden": 7 * width // 2, "layers": width // 128}
    return LLAMA_1B._replace(width=width, **changes)


def size(model: Llama) -> int:
    return workloads.size(model.shapes())


def largest(limit: float, bytes_each: Callable[[Llama], float], near: Llama) -> Llama:
    """The most layers that fit, at the width that the bytes a parameter of `near` suggest."""
    wanted = limit / bytes_each(near)
    model = min(map(of_width, WIDTHS), key=lambda x: abs(size(x) - wanted))

    def fits(layers: int, measured: Llama | None = None) -> bool:
        candidate = model._replace(layers=layers)
        return size(candidate) * bytes_each(measured or candidate) <= limit

    layers = max(n for n in range(1, 2 * model.layers) if fits(n, measured=model))
    while not fits(layers):
        layers -= 1
    while fits(layers + 1):
        layers += 1
    return model._replace(layers=layers)


def row(recipe: Recipe) -> dict[str, float]:
    if isinstance(recipe.tx, gradtx.Transform):
        step = footprint.by_value_and_step(recipe.tx)
    else:
        step = footprint.by_update(recipe.tx, optax.apply_updates)

    @functools.cache
    def bytes_each(model: Llama) -> float:
        return footprint.Target("h100", model).bytes_a_parameter(step, recipe.tx, recipe.dtype)

    model, found = LLAMA_1B, {}
    for limit in GIGABYTES:
        model = largest(limit * 1e9, bytes_each, model)
        found[f"{limit} GB"] = size(model) / 1e9
    return found


def run(parts: list[str], out: Path = results.OUT) -> None:
    table: Table = {RECIPES[name].title: row(RECIPES[name]) for name in parts or RECIPES}
    section = {"title": f"Billions of parameters (JAX {jax.__version__})", "table": table}
    results.merge(out / "largest.json", ", ".join(parts or RECIPES), section)
    print(as_text(section))
