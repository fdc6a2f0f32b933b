"""Races gradtx against Optax and PyTorch on JAX's default device.

Each case replaces its own entry in suite.json, so the suite can be run in pieces. The table, in
suite.md, and the chart, in suite.png, cover all that the file holds.
"""

import argparse
import gc
import sys
from pathlib import Path

import jax

from benchmarks import harness, report, results, workloads
from benchmarks.bars import Race
from benchmarks.cases import CASES, SLOW, Contenders


def _run(contenders: Contenders, rounds: int, compiles: int) -> tuple[Race, dict[str, str]]:
    """The figures of the contenders that can run here, and why the others cannot."""
    skipped = {name: x.reason for name, x in contenders.items() if isinstance(x, harness.Skipped)}
    entered = {name: x for name, x in contenders.items() if isinstance(x, harness.Contender)}
    return harness.race(entered, rounds, compiles), skipped


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="cases:\n" + "\n".join(f"  {name:19}{x.__doc__}" for name, x in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", help=f"by default all but {' and '.join(SLOW)}")
    parser.add_argument("--rounds", type=int, default=11, help="samples of each step time")
    parser.add_argument("--compiles", type=int, default=1, help="samples of each compile time")
    parser.add_argument("--report", action="store_true", help="run nothing; report from the JSON")
    parser.add_argument("--tiny", action="store_true", help="try the cases out on toy trees")
    parser.add_argument("--out", type=Path, default=results.OUT)
    args = parser.parse_args(argv)
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case {', '.join(unknown)}. The cases are {', '.join(CASES)}.")
    if min(args.rounds, args.compiles) < 1:
        parser.error("--rounds and --compiles must be at least 1.")

    path = args.out / ("tiny.json" if args.tiny else "suite.json")
    trees = workloads.TINY_TREES if args.tiny else workloads.TREES
    usual = [name for name in CASES if name not in SLOW]
    for name in () if args.report else args.cases or usual:
        case = CASES[name]
        print(f"{name}: {case.__doc__}", file=sys.stderr)
        race, skipped = _run(case(trees), args.rounds, args.compiles)
        machine = results.machine() + (", on toy trees" if args.tiny else "")
        entry = {"title": case.__doc__, "machine": machine, "race": race, "skipped": skipped}
        results.merge(path, name, entry)
        jax.clear_caches()
        gc.collect()

    stored = results.load(path)
    stored = {name: stored[name] for name in CASES if name in stored}
    if not stored:
        parser.error(f"{path} holds no results yet.")
    path.with_suffix(".md").write_text(report.text(stored) + "\n", encoding="utf-8")
    report.chart(stored, path.with_suffix(".png"))
    asked = {name: stored[name] for name in args.cases if name in stored}
    print(report.text(asked or stored))
    print(f"Wrote {path.with_suffix('.md')} and {path.with_suffix('.png')} from {path}.")


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)  # Compile times are from scratch.
    main()
