"""Races gradtx against Optax and PyTorch on JAX's default device.

Each case replaces its own entry in suite.json, so the suite can be run in pieces. The table, in
suite.md, and the chart, in suite.png, cover all that the file holds. The cases `scaling` and
`fused_chains_gpt2` are slow, and run only when they are named.
"""

import gc
import sys
from pathlib import Path

import jax

from benchmarks import harness, results, workloads
from benchmarks.bars import Race
from benchmarks.cases import CASES, SLOW
from benchmarks.field import Contenders
from benchmarks.report import chart, text

PARTS = {name: case.__doc__ for name, case in CASES.items()}


def _race(contenders: Contenders, rounds: int, compiles: int) -> tuple[Race, dict[str, str]]:
    """The figures of the contenders that can run here, and why the others cannot."""
    skipped = {name: x.reason for name, x in contenders.items() if isinstance(x, harness.Skipped)}
    entered = {name: x for name, x in contenders.items() if isinstance(x, harness.Contender)}
    return harness.race(entered, rounds, compiles), skipped


def run(
    parts: list[str],
    rounds: int = 11,
    compiles: int = 1,
    report: bool = False,
    tiny: bool = False,
    out: Path = results.OUT,
) -> None:
    path = out / ("tiny.json" if tiny else "suite.json")
    trees = workloads.TINY_TREES if tiny else workloads.TREES
    usual = [name for name in CASES if name not in SLOW]
    for name in () if report else parts or usual:
        case = CASES[name]
        print(f"{name}: {case.__doc__}", file=sys.stderr)
        race, skipped = _race(case(trees), rounds, compiles)
        machine = results.machine() + (", on toy trees" if tiny else "")
        entry = {"title": case.__doc__, "machine": machine, "race": race, "skipped": skipped}
        results.merge(path, name, entry)
        jax.clear_caches()
        gc.collect()

    stored = results.load(path)
    stored = {name: stored[name] for name in CASES if name in stored}
    if not stored:
        sys.exit(f"{path} holds no results yet.")
    path.with_suffix(".md").write_text(text(stored) + "\n", encoding="utf-8")
    chart(stored, path.with_suffix(".png"))
    asked = {name: stored[name] for name in parts if name in stored}
    print(text(asked or stored))
    print(f"Wrote {path.with_suffix('.md')} and {path.with_suffix('.png')} from {path}.")
