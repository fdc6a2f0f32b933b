"""The process that uses the device. It reads a request from its input, and prints records."""

import importlib
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import gradtx
from benchmarks import kernels, results
from device_check.compare import Finding, Skip
from device_check.records import MARK, Result, Setting

_PACKAGE = Path(gradtx.__file__).parent


def run(name: str, check: Callable[[], Any]) -> tuple[Result, bool]:
    """The check's result, and whether this process can go on after it."""
    try:
        found = check()
    except Exception as error:
        if _is_unsupported(error):
            return Result(name, "skipped", str(error)), True
        # After an error on a GPU, every later call in the process may fail too.
        is_sound = not isinstance(error, jax.errors.JaxRuntimeError)
        return Result(name, "failed", _described(error)), is_sound
    if not isinstance(found, Finding):
        return Result(name, "measured", rows=found), True
    status = "passed" if found.error <= found.tolerance else "failed"
    return Result(name, status, found.where, found.error, found.tolerance), True


def _is_unsupported(error: Exception) -> bool:
    # gradtx names the version of JAX that it cannot serve. JAX raises the same exception for an
    # operation that a device lacks, and that is a failure.
    if isinstance(error, NotImplementedError):
        return jax.__version__ in str(error)
    return isinstance(error, Skip) or kernels.NO_COMPILER in str(error)


def _described(error: Exception) -> str:
    """The exception, and the innermost line of gradtx through which it passed."""
    text = f"{type(error).__name__}: {error}".strip()
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if (path := Path(frame.filename)).is_relative_to(_PACKAGE):
            return f"In {path.relative_to(_PACKAGE.parent).as_posix()}:{frame.lineno}\n{text}"
    return text


def _send(record: Any) -> None:
    sys.stdout.write(f"{MARK}{json.dumps(record)}\n")
    sys.stdout.flush()


def main() -> None:
    request = json.load(sys.stdin)
    groups = importlib.import_module(request["catalogue"]).GROUPS
    checks = {
        f"{group}/{name}": check
        for group, module in groups.items()
        for name, check in module.checks(request["small"]).items()
    }
    if request["names"] is None:
        about = {group: " ".join(module.ABOUT.split()) for group, module in groups.items()}
        device = jax.default_backend(), results.device(), jax.local_device_count()
        _send(Setting(*device, gradtx.__version__, list(checks), about))
        return
    for name in request["names"]:
        result, is_sound = run(name, checks[name])
        _send((result, is_sound))
        if not is_sound:
            return


if __name__ == "__main__":
    main()
