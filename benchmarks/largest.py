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
DEPTHS = range(8, 100)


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


def of_depth(layers: int) -> Llama:
    """Llama's proportions: about 128 of width for each layer."""
    width = 256 * (layers // 2)
    return LLAMA_1B._replace(
        layers=layers, width=width, key_width=width // 4, hidden=7 * width // 2
    )


def size(layers: int) -> int:
    return workloads.size(of_depth(layers).shapes())


def deepest(limit: float, bytes_each: Callable[[int], float], start: int) -> int:
    """The most layers that fit. Bytes a parameter change slowly, so `start` gives a close guess."""
    layers = max(n for n in DEPTHS if size(n) * bytes_each(start) <= limit)
    while size(layers) * bytes_each(layers) > limit:
        layers -= 1
    while size(layers + 1) * bytes_each(layers + 1) <= limit:
        layers += 1
    return layers


def row(recipe: Recipe) -> dict[str, float]:
    if isinstance(recipe.tx, gradtx.Transform):
        step = footprint.by_value_and_step(recipe.tx)
    else:
        step = footprint.by_update(recipe.tx, optax.apply_updates)

    @functools.cache
    def bytes_each(layers: int) -> float:
        target = footprint.Target("h100", of_depth(layers))
        return target.bytes_a_parameter(step, recipe.tx, recipe.dtype)

    layers, found = LLAMA_1B.layers, {}
    for limit in GIGABYTES:
        layers = deepest(limit * 1e9, bytes_each, layers)
        found[f"{limit} GB"] = size(layers) / 1e9
    return found


def run(parts: list[str], out: Path = results.OUT) -> None:
    table: Table = {RECIPES[name].title: row(RECIPES[name]) for name in parts or RECIPES}
    section = {"title": f"Billions of parameters (JAX {jax.__version__})", "table": table}
    results.merge(out / "largest.json", ", ".join(parts or RECIPES), section)
    print(as_text(section))
