"""Trains the demo's model with five optimizers, at a few rates each, and plots the best runs.

Each optimizer replaces its own entry in optimizers.json, so the sweep can be run in pieces. The
table and the plot cover all that the file holds.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import gradtx
from benchmarks import results
from examples import char_model

BATCH, CONTEXT, CHECKS = 8, 64, 10
MATRICES = gradtx.select(min_ndim=2)
RATES = {
    "adamw": (1e-3, 3e-3, 1e-2),
    "lion": (3e-4, 1e-3, 3e-3),
    "muon": (1e-3, 3e-3, 1e-2, 3e-2),
    "soap": (1e-3, 3e-3, 1e-2, 3e-2),
    "schedule_free_adamw": (1e-3, 3e-3, 1e-2, 3e-2),
}


def build(name: str, rate: Any, steps: int) -> gradtx.Transform:
    """All warm up over a tenth of the run, and all but schedule-free then decay to zero."""
    schedule = gradtx.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps)
    decay = {"weight_decay": 0.1, "mask": MATRICES}
    hidden = ~gradtx.select("embed/*", "head/*")
    optimizers = {
        "adamw": gradtx.adamw(schedule, b2=0.95, **decay),
        "lion": gradtx.lion(schedule, weight_decay=1.0, mask=MATRICES),
        "muon": gradtx.muon(
            schedule, weight_decay=0.1, adam_b2=0.95, consistent_rms=0.2, muon_mask=hidden
        ),
        "soap": gradtx.soap(schedule, **decay),
        "schedule_free_adamw": gradtx.schedule_free_adamw(rate, steps // 10, b2=0.95, **decay),
    }
    return gradtx.chain(gradtx.clip_by_global_norm(1.0), optimizers[name])


def trainer(name: str, steps: int) -> Callable[[float], dict[str, Any]]:
    """A function from a rate to one run's curve. The rate is traced, so runs share one program."""
    model = char_model.Transformer()
    tokens, held_out = map(char_model.encode, char_model.manual())
    batches = char_model.batch(tokens, 0, (steps, BATCH), CONTEXT)
    sample = char_model.batch(held_out, 0, (64,), CONTEXT)
    loss, start = functools.partial(char_model.loss, model), char_model.init(model)

    def step(params: Any, state: Any, windows: jax.Array, rate: jax.Array) -> Any:
        return build(name, rate, steps).step(jax.grad(loss)(params, windows), state, params)

    @jax.jit
    def evaluate(params: Any, state: Any) -> jax.Array:
        averaged = name.startswith("schedule_free")
        return loss(gradtx.schedule_free_eval_params(state, params) if averaged else params, sample)

    init = jax.jit(lambda params, rate: (params, build(name, rate, steps).init(params)))
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*init(start, 1.0), batches[0], 1.0)
    compiled = lowered.compile()

    def run(rate: float) -> dict[str, Any]:
        (params, state), seconds, done, points = init(start, rate), 0.0, 0, []
        for stretch in np.array_split(batches, CHECKS):
            began = time.perf_counter()
            for windows in stretch:
                params, state = compiled(params, state, windows, rate)
            jax.block_until_ready(params)
            seconds, done = seconds + time.perf_counter() - began, done + len(stretch)
            points.append(
                {"step": done, "seconds": seconds, "loss": float(evaluate(params, state))}
            )
        return {"rate": rate, "points": points}

    return run


def final(run: dict[str, Any]) -> float:
    return float(np.nan_to_num(run["points"][-1]["loss"], nan=np.inf))


def table(stored: dict[str, Any]) -> str:
    rows = [
        [
            name,
            ", ".join(f"{run['rate']:g}: {final(run):.3f}" for run in entry["runs"]),
            f"{np.median([run['points'][-1]['seconds'] for run in entry['runs']]):.1f}",
        ]
        for name, entry in stored.items()
    ]
    return results.markdown(["Optimizer", "Rate: final held-out loss", "Seconds a run"], rows)


def plot(stored: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = dict(zip(("step", "seconds"), figure.subplots(1, 2, sharey=True), strict=True))
    for name, entry in stored.items():
        best = min(entry["runs"], key=final)
        for x, panel in panels.items():
            curve = ([point[key] for point in best["points"]] for key in (x, "loss"))
            panel.plot(*curve, marker=".", label=f"{name}, rate {best['rate']:g}")
    panels["step"].set(xlabel="steps", ylabel="held-out loss, nats per character")
    panels["seconds"].set(xlabel="seconds of training")
    panels["seconds"].legend(frameon=False)
    for panel in panels.values():
        panel.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimizers", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(RATES)}; all by default")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--rates", type=float, nargs="+", help="in place of the usual ones")
    parser.add_argument("--out", type=Path, default=results.OUT)
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in RATES]:
        parser.error(f"no optimizer {', '.join(unknown)}. They are {', '.join(RATES)}.")
    if args.steps < CHECKS:
        parser.error(f"--steps must be at least {CHECKS}.")

    path = args.out / "optimizers.json"
    for name in args.names or RATES:
        runs = list(map(trainer(name, args.steps), args.rates or RATES[name]))
        results.merge(path, name, {"machine": results.machine(), "runs": runs})
    stored = results.load(path)
    plot(stored, path.with_suffix(".png"))
    print(table(stored), f"Wrote {path} and {path.with_suffix('.png')}.", sep="\n")


if __name__ == "__main__":
    main()
