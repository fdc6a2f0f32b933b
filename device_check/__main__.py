"""Checks gradtx on JAX's default device, and prints a Markdown report to paste into a bug.

It runs the tests that are marked `device`, times the headline cases beside Optax, and reads the
peak memory. The exit status is 1 if a check fails, and 2 if none could run.
"""

import argparse
import os
import sys
import time
from pathlib import Path

from device_check import report, requirements, running
from device_check.results import Result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m device_check", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the checks whose names contain one of these")
    parser.add_argument("--small", action="store_true", help="time and measure toy models")
    parser.add_argument("--list", action="store_true", help="print the checks' names, and stop")
    parser.add_argument("--install", action="store_true", help="first pip-install what is missing")
    parser.add_argument("--out", type=Path, help="also write the report to this file")
    parser.add_argument("--timeout", type=float, default=600, help="seconds that a check may take")
    args = parser.parse_args()
    if not args.timeout > 0:
        parser.error("--timeout must be positive.")
    if args.out and args.out.is_dir():
        parser.error(f"--out must name a file, but {args.out} is a folder.")

    if problem := requirements.problem(args.install):
        print(problem, file=sys.stderr)
        return 2
    os.environ.update(running.environment())
    start = time.monotonic()
    try:
        setting, tests = running.setting(), running.test_names()
    except running.Stopped as error:
        _publish(report.of_no_start(str(error), requirements.versions()), args.out)
        return 2

    every = [*tests, *setting.measurements]
    if unknown := [word for word in args.only if not any(word in name for name in every)]:
        parser.error(f"no check's name contains {unknown[0]!r}. --list prints the names.")
    names = [name for name in every if not args.only or any(word in name for word in args.only)]
    if args.list:
        print("\n".join(names))
        return 0

    print(f"Checking gradtx on {report.device(setting)}", file=sys.stderr, flush=True)
    results: list[Result] = []

    def record(result: Result) -> None:
        results.append(result)
        progress = f"{len(results)}/{len(names)} {result.status}: {result.name}"
        print(progress, file=sys.stderr, flush=True)

    running.run_tests([name for name in names if name in tests], args.timeout, record)
    for name in names:
        if name in setting.measurements:
            record(running.measure(name, args.small, args.timeout))

    notes = [f"It took {time.monotonic() - start:.0f} s."]
    if len(names) < len(every):
        notes.append(f"Only {len(names)} of the {len(every)} checks were asked for.")
    if args.small:
        notes.append("Times and memory are of toy models, and say nothing about real ones.")
    _publish(report.of_results(setting, results, requirements.versions(), notes), args.out)
    return int(any(result.status == "failed" for result in results))


def _publish(text: str, out: Path | None) -> None:
    print(text)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A Windows pipe cannot take all of Unicode.
    sys.exit(main())
