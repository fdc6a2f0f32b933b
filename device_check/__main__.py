"""Checks gradtx on JAX's default device, and prints a Markdown report to paste into a bug.

It compares each feature's results with float64 references, times the headline cases beside Optax,
and reads the peak memory. The exit status is 1 if a check fails, and 2 if none could run.
"""

import argparse
import sys
import time
from pathlib import Path

from device_check import processes, report, requirements


def main(argv: list[str] | None = None, catalogue: str = "device_check.catalogue") -> int:
    parser = argparse.ArgumentParser(prog="python -m device_check", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the checks whose names contain one of these")
    parser.add_argument("--small", action="store_true", help="time and measure toy models")
    parser.add_argument("--list", action="store_true", help="print the checks' names, and stop")
    parser.add_argument("--install", action="store_true", help="first pip-install what is missing")
    parser.add_argument("--out", type=Path, help="also write the report to this file")
    parser.add_argument("--timeout", type=float, default=600, help="seconds that a check may take")
    args = parser.parse_args(argv)

    if problem := requirements.problem(args.install):
        print(problem, file=sys.stderr)
        return 2
    start, runner = time.monotonic(), processes.Runner(catalogue, args.small, args.timeout)
    try:
        setting = runner.setting()
    except processes.Stopped as error:
        print(report.of_no_start(str(error), requirements.versions()))
        return 2
    if unknown := [x for x in args.only if not any(x in name for name in setting.names)]:
        parser.error(f"no check's name contains {unknown[0]!r}. --list prints the names.")
    names = [name for name in setting.names if not args.only or any(x in name for x in args.only)]
    if args.list:
        print("\n".join(names))
        return 0

    print(f"Checking gradtx on {report.device(setting)}", file=sys.stderr, flush=True)
    results = []
    for result in runner.results(names):
        results.append(result)
        progress = f"{len(results)}/{len(names)} {result.status}: {result.name}"
        print(progress, file=sys.stderr, flush=True)
    seconds = time.monotonic() - start
    text = report.of_results(setting, results, requirements.versions(), args.small, seconds)
    print(text)
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(text + "\n", encoding="utf-8")
    return int(any(result.status == "failed" for result in results))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A Windows pipe cannot take all of Unicode.
    sys.exit(main())
