"""The held-out loss of a small version of the demo's model under each precision option.

Weights and gradients have the option's dtype. The layers compute in float32, so that only the
optimizer's rounding differs. A seed fixes the first weights and the batches for all options alike.
Finished runs are kept in precision.json and not repeated, so this can be run in pieces.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import gradtx
from benchmarks import results
from benchmarks.harness import through_step, through_update
from benchmarks.recipes import PRECISION_OPTIONS, clipped_adamw
from benchmarks.report import COLOURS
from benchmarks.workloads import PyTree
from examples import char_model
from gradtx import optax as gradtx_optax

MODEL = char_model.Transformer(width=64, layers=1)
BATCH, CONTEXT, PEAK_RATE = 8, 32, 3e-3
BASELINE, BAR = "Optax, float32", 1.0  # Every gradtx option is to be within this many percent.

# The library, the parameters' dtype, and the stages before the optimizer.
OPTIONS = {
    BASELINE: (optax, jnp.float32, ()),
    "Optax, bfloat16": (optax, jnp.bfloat16, ()),
    **{f"gradtx, {name}": (gradtx, *option) for name, option in PRECISION_OPTIONS.items()},
    "gradtx.optax, bfloat16": (gradtx_optax, jnp.bfloat16, ()),
}
PARTS = dict.fromkeys(OPTIONS, "")
Losses = Mapping[str, np.ndarray]  # By option, one for each seed.


def trainer(option: str, steps: int) -> Callable[[int], float]:
    """A function from a seed to the held-out loss. All seeds share one compilation."""
    library, dtype, stages = OPTIONS[option]
    schedule = library.warmup_cosine_decay_schedule(0.0, PEAK_RATE, steps // 20, steps)
    matrices = functools.partial(jax.tree.map, lambda x: x.ndim > 1)
    tx = library.chain(*stages, clipped_adamw(library, schedule, mask=matrices))
    apply = through_step(tx) if library is gradtx else through_update(tx, optax.apply_updates)

    def step(carry: PyTree, windows: jax.Array) -> tuple[PyTree, None]:
        params, state = carry
        grads = jax.grad(char_model.loss, 1)(MODEL, cast(params, jnp.float32), windows)
        return apply(params, state, cast(grads, dtype)), None

    @jax.jit
    def train(params: PyTree, batches: jax.Array) -> PyTree:
        params = cast(params, dtype)
        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), batches)
        return cast(params, jnp.float32)

    def run(seed: int) -> float:
        text, held_out = map(char_model.encode, char_model.manual())
        batches = char_model.batch(text, seed, (steps, BATCH), CONTEXT)
        return char_model.held_out_loss(MODEL, train(_first(seed), batches), held_out, CONTEXT)

    return run


@functools.cache
def _first(seed: int) -> PyTree:
    return char_model.init(MODEL, seed)


def cast(tree: PyTree, dtype: Any) -> PyTree:
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def excess(losses: Losses, option: str) -> np.ndarray:
    """By how many percent each seed's loss is above the same seed's in float32."""
    return 100 * (losses[option] / losses[BASELINE] - 1)


def table(losses: Losses) -> str:
    rows = []
    for option, found in losses.items():
        mean = excess(losses, option).mean()
        bar = f"within {BAR:g}%: {'met' if abs(mean) <= BAR else 'MISSED'}"
        seeds = ", ".join(f"{x:+.2f}" for x in excess(losses, option))
        judged = OPTIONS[option][0] is not optax
        rows.append([option, f"{found.mean():.4f}", f"{mean:+.2f}", seeds, bar if judged else ""])
    return results.markdown(["Option", "Held-out loss", "Above float32, %", "By seed", "Bar"], rows)


def plot(losses: Losses, path: Path) -> None:
    figure = Figure((7.5, 1 + 0.3 * len(losses)), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(-BAR, BAR, color="0.93")
    axes.axvline(0, color="0.6", linewidth=0.8)
    for option in losses:
        above, colour = excess(losses, option), COLOURS["Optax" if "Optax" in option else "gradtx"]
        axes.plot(above, [option] * len(above), "o", color=colour, alpha=0.7)
    axes.set_xlabel(f"held-out loss above float32, % (a dot for each seed; shaded: ±{BAR:g}%)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def run(
    parts: list[str],
    steps: int = 2000,
    seeds: int = 3,
    limit: int | None = None,
    fresh: bool = False,
    out: Path = results.OUT,
) -> None:
    path, every = out / "precision.json", range(seeds)
    stored = results.load(path)

    def key(option: str, seed: int) -> str:
        return f"{option}; {steps} steps; seed {seed}"

    def missing(option: str) -> list[int]:
        return [seed for seed in every if key(option, seed) not in stored]

    asked = parts or OPTIONS
    runs = {BASELINE: missing(BASELINE)} | {x: every if fresh else missing(x) for x in asked}
    for option in [x for x in runs if runs[x]][:limit]:
        train = trainer(option, steps)
        for seed in runs[option]:
            results.merge(path, key(option, seed), loss := train(seed))
            print(f"{key(option, seed)}: {loss:.4f}", file=sys.stderr)

    stored = results.load(path)
    left = [x for x in OPTIONS if missing(x)]
    if left:
        print(f"Not yet run: {'; '.join(left)}.")
    if BASELINE not in left:
        losses = {x: np.array([stored[key(x, s)] for s in every]) for x in OPTIONS if x not in left}
        plot(losses, path.with_suffix(".png"))
        print(table(losses))
        print(f"\nNats a character after {steps} steps, on {results.machine()}.")
        print(f"Wrote {path.with_suffix('.png')} from {path}.")
