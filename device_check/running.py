"""Running the tests and the measurements, in one other process at a time.

This process never starts JAX: a TPU serves only one, and the peak memory is a high-water mark for a
whole process. It also outlives a process that a compiler or a driver brings down.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from device_check.requirements import ROOT
from device_check.results import Result, Setting

_PYTEST = ["--disable-plugin-autoload", "-p", "xdist.plugin", "-p", "no:cacheprovider", "-q"]
_SECONDS_TO_START = 600


class Stopped(Exception):
    """A process failed, died or hung."""


def environment() -> dict[str, str]:
    """The variables that the other processes need."""
    variables = {
        "GRADTX_TEST_ON_DEVICE": "1",
        "JAX_ENABLE_X64": "0",
        "JAX_ENABLE_COMPILATION_CACHE": "0",  # Compile times are from scratch.
        "PYTEST_ADDOPTS": "",
        "PYTHONIOENCODING": "utf-8",
        # Left alone, JAX takes three quarters of a GPU, which fails if something else is using it.
        "XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    }
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms and "cpu" not in platforms.split(","):  # The references run there.
        variables["JAX_PLATFORMS"] = f"{platforms},cpu"
    return variables


def setting() -> Setting:
    return Setting(*json.loads(_output_of("device_check.measure")[-1]))


def measure(name: str, small: bool, timeout: float) -> Result:
    size = "small" if small else "full"
    try:
        lines = _output_of("device_check.measure", name, size, timeout=timeout)
    except Stopped as error:
        return Result(name, "failed", str(error))
    return Result(*json.loads(lines[-1]))


def test_files() -> list[str]:
    """Those with marked tests. The others import libraries that the check does not install."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [str(file) for file in files if "pytest.mark.device" in file.read_text("utf-8")]


def test_names() -> list[str]:
    lines = _output_of("pytest", *_PYTEST, "--collect-only", "-m", "device", *test_files())
    return lines[: lines.index("")]


def run_tests(names: list[str], timeout: float, record: Callable[[Result], None]) -> None:
    """Gives `record` the result of each test. pytest-xdist replaces a worker that dies."""
    import pytest  # It may only just have been installed.

    if not names:
        return
    options = [*_PYTEST, "-n", "1", f"--max-worker-restart={len(names)}", "--tb=line"]
    options += ["-o", f"faulthandler_timeout={timeout}", "-o", "faulthandler_exit_on_timeout=true"]
    recorder = _Recorder(record, timeout)
    with contextlib.chdir(ROOT), contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main([*options, *names], plugins=[recorder])
    if status == pytest.ExitCode.INTERRUPTED and "KeyboardInterrupt" in output.getvalue():
        raise KeyboardInterrupt
    for name in names:
        if name not in recorder.finished:
            record(Result(name, "failed", f"pytest stopped early.\n{output.getvalue()}"))


class _Recorder:
    """A plugin for pytest, which turns its reports into results."""

    def __init__(self, record: Callable[[Result], None], timeout: float) -> None:
        self.record, self.timeout, self.finished = record, timeout, set[str]()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.nodeid in self.finished or (report.passed and report.when != "call"):
            return
        if report.passed:
            detail = ""
        elif report.skipped:
            detail = report.longrepr[2].removeprefix("Skipped: ")
        elif crash := getattr(report.longrepr, "reprcrash", None):
            detail = f"In {crash.path}:{crash.lineno}\n{crash.message}"
        else:
            detail = f"The process died, or was stopped after {self.timeout:g} s."
        self.finished.add(report.nodeid)
        self.record(Result(report.nodeid, report.outcome, detail))


def _output_of(module: str, *args: str, timeout: float = _SECONDS_TO_START) -> list[str]:
    """The lines that `python -m module` prints."""
    command = [sys.executable, "-m", module, *args]
    try:
        done = subprocess.run(
            command,
            cwd=ROOT,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise Stopped(f"The process was stopped after {timeout:g} s.") from None
    if done.returncode:
        last = (done.stdout + done.stderr).splitlines()[-20:]
        raise Stopped("\n".join([f"The process ended with status {done.returncode}.", *last]))
    return done.stdout.splitlines()
