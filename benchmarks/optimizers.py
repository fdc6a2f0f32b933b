"""Asks whether a matrix optimizer reaches AdamW's held-out loss in fewer steps, and in less time.

The demo's model trains on the demo's text. AdamW gets all the steps, and each other recipe its own
whole schedule over half of them, and over two thirds if that was not enough. One search, on seed 0,
finds the rate and decay for every recipe and length. The best setting is then run on all seeds.

Finished runs are kept in optimizers.json and are not repeated, so the study can be run in pieces.
Seconds come from `--time`, which takes single steps of all recipes in turn, on a quiet machine.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import gradtx
from benchmarks import results
from examples import char_model

CONTEXT, CHECKS = 64, 5
RECIPES = {  # The rate and the decay at which the search starts.
    "adamw": (4e-3, 1.6),
    "muon": (16e-3, 1.6),
    "normuon": (16e-3, 1.6),
    "muon_hyperball": (32e-3, 1.6),
    "soap": (16e-3, 1.6),
    "kl_soap": (16e-3, 1.6),
    "kl_soap_hyperball": (32e-3, 1.6),
}
VARIANTS = ("muon_polar_express", "muon_bfloat16", "muon_split_qkv", "normuon_split_qkv")
"""Each runs at the best setting of the recipe that its name starts with, for half the steps."""

PARTS = dict.fromkeys([*RECIPES, *VARIANTS], "")
PLOTTED = (*RECIPES, "normuon_split_qkv")

Setting = tuple[float, float]
"""A rate and a weight decay."""


def build(name: str, rate: Any, decay: Any) -> gradtx.Transform:
    """A recipe. Embeddings, the head and vectors always get AdamW, at the same rate."""
    decayed = gradtx.select(min_ndim=2)
    tx = gradtx.adamw(rate, b2=0.95, weight_decay=decay, mask=decayed)
    if name != "adamw":
        groups = {"hidden": for_hidden_matrices(name, rate, decay), "rest": tx}
        hidden = decayed & gradtx.select("block*")
        tx = gradtx.partition(groups, {"hidden": hidden}, default="rest")
    return gradtx.chain(gradtx.clip_by_global_norm(1.0), tx)


def for_hidden_matrices(name: str, rate: Any, decay: Any) -> gradtx.Transform:
    muon = functools.partial(gradtx.muon, rate, weight_decay=decay, consistent_rms=0.2)
    normuon = functools.partial(gradtx.normuon, rate, weight_decay=decay, consistent_rms=0.2)
    split = gradtx.transformer_matrices({"*/qkv/kernel": gradtx.matrix(blocks=3)})
    recipes: dict[str, Callable[[], gradtx.Transform]] = {
        "muon": muon,
        "muon_polar_express": lambda: muon(ns_coeffs="polar_express"),
        "muon_bfloat16": lambda: muon(ns_dtype="bfloat16"),
        "muon_split_qkv": lambda: muon(matrices=split),
        "normuon": normuon,
        "normuon_split_qkv": lambda: normuon(matrices=split),
        "muon_hyperball": lambda: gradtx.chain(gradtx.scale_by_muon(), gradtx.hyperball(rate)),
        "soap": lambda: gradtx.soap(rate, weight_decay=decay),
        "kl_soap": lambda: gradtx.soap(rate, weight_decay=decay, kl=True),
        "kl_soap_hyperball": lambda: gradtx.chain(
            gradtx.scale_by_soap(kl=True), gradtx.hyperball(rate)
        ),
    }
    return recipes[name]()


class Study:
    """Runs what the file at `path` does not hold yet."""

    def __init__(self, path: Path, batch: int) -> None:
        self.path, self.batch, self.model = path, batch, char_model.Transformer()
        self.tokens, held_out = map(char_model.encode, char_model.manual())
        windows = np.lib.stride_tricks.sliding_window_view(held_out, CONTEXT + 1)
        self.held_out = windows[:: 2 * CONTEXT]  # Half of the text, to save time.
        self.loss = jax.jit(functools.partial(char_model.loss, self.model))
        self.start = functools.cache(functools.partial(char_model.init, self.model))
        self.programs = functools.cache(self._programs)

    def _programs(self, name: str) -> tuple[Any, Any]:
        """`init` and the train step. The rate and the decay are traced, so all runs share them."""

        def step(params: Any, state: Any, windows: jax.Array, *setting: jax.Array) -> Any:
            return build(name, *setting).step(jax.grad(self.loss)(params, windows), state, params)

        init = jax.jit(lambda params, *setting: (params, build(name, *setting).init(params)))
        return init, jax.jit(step, donate_argnums=(0, 1))

    def curve(self, name: str, steps: int, setting: Setting, seed: int) -> list[list[float]]:
        """Pairs of a step and the held-out loss. The seed picks the first weights and the data."""
        (rate, decay), points = setting, []
        key = f"{name}, {steps} steps of {self.batch}, rate {rate:g}, decay {decay:g}, seed {seed}"
        if key not in results.load(self.path):
            schedule = gradtx.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps)
            rates = np.asarray(jax.vmap(schedule)(np.arange(steps))).tolist()
            batches = char_model.batch(self.tokens, seed, (steps, self.batch), CONTEXT)
            init, step = self.programs(name)
            params, state = init(self.start(seed), rate, decay)
            for stretch in np.array_split(np.arange(steps), CHECKS):
                for i in stretch:
                    params, state = step(params, state, batches[i], rates[i], decay)
                loss = float(self.loss(params, self.held_out))
                points.append([int(i) + 1, loss if np.isfinite(loss) else np.inf])
            results.merge(self.path, key, points)
            print(f"{key}: {points[-1][1]:.4f}", flush=True)
        return results.load(self.path)[key]

    def tuned(self, name: str, steps: int) -> Setting:
        """A setting that no factor of two in the rate, or of four in the decay, improves."""

        def loss(setting: Setting) -> float:
            return self.curve(name, steps, setting, seed=0)[-1][1]

        best, before = RECIPES[name], None
        while best != before:
            before = best
            for by_rate, by_decay in (2, 1), (1 / 2, 1), (1, 4), (1, 1 / 4):
                # A gain of less than 0.005 is far below the difference between two seeds.
                while loss(best) - 0.005 > loss(near := (best[0] * by_rate, best[1] * by_decay)):
                    best = near
        return best

    def row(self, name: str, steps: int, setting: Setting, seeds: int) -> dict[str, Any]:
        curves = [self.curve(name, steps, setting, seed) for seed in range(seeds)]
        losses = [curve[-1][1] for curve in curves]
        return {
            "name": name,
            "steps": steps,
            "setting": setting,
            "curves": curves,
            "losses": losses,
        }

    def rows(self, names: list[str], steps: int, seeds: int) -> list[dict[str, Any]]:
        """AdamW's row, and one or two for each other recipe."""
        rows = [self.row("adamw", steps, self.tuned("adamw", steps), seeds)]
        for name in (name for name in names if name != "adamw"):
            setting = self.tuned(name if name in RECIPES else name.partition("_")[0], steps // 2)
            rows.append(self.row(name, steps // 2, setting, seeds))
            if name in RECIPES and np.mean(rows[-1]["losses"]) > np.mean(rows[0]["losses"]):
                longer = 2 * steps // 3
                rows.append(self.row(name, longer, self.tuned(name, longer), seeds))
        return rows

    def seconds_a_step(self, names: list[str], rounds: int = 4) -> dict[str, float]:
        """The median of the rounds. A round is ten steps, of which one refreshes SOAP's bases."""
        batches = char_model.batch(self.tokens, 0, (10, self.batch), CONTEXT)
        runs = {name: self.programs(name)[0](self.start(0), 1e-3, 0.1) for name in names}
        seconds: dict[str, list[float]] = {name: [] for name in names}
        for stretch in [batches[:1], *[batches] * rounds]:  # The first only compiles.
            for name in names:
                began = perf_counter()
                for windows in stretch:
                    runs[name] = self.programs(name)[1](*runs[name], windows, 1e-3, 0.1)
                jax.block_until_ready(runs[name])
                seconds[name].append((perf_counter() - began) / len(stretch))
        return {name: float(np.median(times[1:])) for name, times in seconds.items()}


def table(rows: list[dict[str, Any]], seconds: dict[str, float]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        losses = row["losses"]
        return [
            row["name"],
            *(f"{x:g}" for x in (*row["setting"], row["steps"])),
            f"{np.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})",
            f"{row['steps'] * seconds.get(row['name'], np.nan):.1f}",
        ]

    header = ["Recipe", "Rate", "Decay", "Steps", "Held-out loss (range of seeds)", "Seconds"]
    return results.markdown(header, list(map(cells, rows)))


def plot(rows: list[dict[str, Any]], seconds: dict[str, float], path: Path) -> None:
    """Each recipe's last row, as the mean over the seeds."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    for name, row in {row["name"]: row for row in rows}.items():
        if name in PLOTTED:
            steps, loss = np.mean(row["curves"], axis=0).T
            color = "black" if name == "adamw" else f"C{PLOTTED.index(name) - 1}"
            for panel, unit in (by_steps, 1), (by_seconds, seconds.get(name, np.nan)):
                panel.plot(steps * unit, loss, marker=".", color=color, label=name)
                panel.grid(visible=True, alpha=0.3)
                if name == "adamw":
                    panel.axhline(loss[-1], color=color, linestyle=":", linewidth=1)
    by_steps.set(xlabel="steps", ylabel="held-out loss, nats per character")
    by_seconds.set(xlabel="seconds of training")
    by_steps.legend(frameon=False)
    figure.savefig(path, dpi=110)


def run(
    parts: list[str],
    steps: int = 300,
    batch: int = 32,
    seeds: int = 3,
    time: bool = False,
    out: Path = results.OUT,
) -> None:
    path, names = out / "optimizers.json", parts or list(PARTS)
    study, timing = Study(path, batch), f"seconds a step of {batch}"
    rows = study.rows(names, steps, seeds)
    if time:
        results.merge(path, timing, study.seconds_a_step(list(dict.fromkeys(["adamw", *names]))))
        results.merge(path, "machine", results.machine())
    seconds = results.load(path).get(timing, {})
    plot(rows, seconds, path.with_suffix(".png"))
    print(table(rows, seconds), f"Wrote {path} and {path.with_suffix('.png')}.", sep="\n")
