"""Runs examples/finetune.py with each of its optimizers: peak memory, step time and held-out loss.

Each run is a process of its own, so the peak is that run's. The optimizers take turns, and each
round starts with another one. The model is downloaded unless `--model` is a folder.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables import markdown

SCRIPT = Path(__file__).parents[1] / "examples" / "finetune.py"
OPTIMIZERS = ["optax", "gradtx", "lean"]
PARTS = {
    "short": "4 micro-batches of 128 tokens",
    "long": "4 micro-batches of 1,024 tokens",
    "chunked": "4 micro-batches of 1,024 tokens, the loss in chunks of 256",
}
OPTIONS = {
    "short": ["--context=128"],
    "long": ["--context=1024"],
    "chunked": ["--context=1024", "--loss-chunk=256"],
}


class Run(NamedTuple):
    megabytes: float
    seconds: float
    loss_before: float
    loss_after: float


def run_example(options: Sequence[str]) -> Run:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, str(SCRIPT), *options, f"--out={out}"]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"`{' '.join(command)}` failed:\n{done.stderr}")

    def figures(pattern: str) -> list[float]:
        found = re.search(pattern, done.stdout)
        if found is None:
            sys.exit(f"The example printed nothing like {pattern!r}:\n{done.stdout}")
        return [float(x) for x in found.groups()]

    return Run(
        *figures(r"Peak memory: (\S+) MB"),
        *figures(r"Median step: (\S+) s"),
        *figures(r"Held-out loss: (\S+) -> (\S+)"),
    )


def measure(options: Sequence[str], rounds: int) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in OPTIMIZERS}
    for n in range(rounds):
        first = n % len(OPTIMIZERS)
        for name in OPTIMIZERS[first:] + OPTIMIZERS[:first]:
            runs[name].append(run_example([*options, f"--optimizer={name}"]))
            print(f"Round {n + 1}, {name}: {runs[name][-1]}", file=sys.stderr)
    return runs


def median(runs: Sequence[Run]) -> Run:
    return Run(*(statistics.median(column) for column in zip(*runs, strict=True)))


def row(runs: Sequence[Run], by_optax: Sequence[Run]) -> list[str]:
    """A ratio is the median of the rounds' own, in which the machine's drift cancels."""
    ratios = [
        Run(*(x / y for x, y in zip(ours, theirs, strict=True)))
        for ours, theirs in zip(runs, by_optax, strict=True)
    ]
    own, ratio = median(runs), median(ratios)
    return [
        f"{own.megabytes:,.0f} MB ({ratio.megabytes:.2f}x)",
        f"{own.seconds:.2f} s ({ratio.seconds:.2f}x)",
        f"{own.loss_before:.3f} → {own.loss_after:.3f} ({ratio.loss_after:.3f}x)",
    ]


def run(
    parts: list[str], rounds: int = 3, steps: int = 20, model: str = "openai-community/gpt2"
) -> None:
    table = []
    for part in parts or PARTS:
        print(f"{part}: {PARTS[part]}", file=sys.stderr)
        runs = measure([*OPTIONS[part], f"--steps={steps}", f"--model={model}"], rounds)
        for name in OPTIMIZERS:
            title = PARTS[part] if name == "optax" else ""
            table.append([title, f"`{name}`", *row(runs[name], runs["optax"])])
    print(markdown(["A step", "Optimizer", "Peak memory", "Median step", "Held-out loss"], table))

    # Only now, since JAX would take an accelerator's memory from the runs.
    from benchmarks.results import machine

    print(f"\nMedians of {rounds} interleaved rounds of {steps} steps, with ratios to Optax.")
    print(f"{model} on {machine()}.")
