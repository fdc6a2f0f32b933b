"""What the check needs in the user's own environment. It never installs or replaces JAX."""

import importlib.metadata
import platform
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

_REPORTED = re.compile(r"jax|jaxlib|jax.(cuda|rocm).*plugin|jax.metal|libtpu.*|numpy|optax")


def versions() -> dict[str, str]:
    """The operating system, and the versions of Python and of the packages that matter."""
    names = {(x.name or "").lower() for x in importlib.metadata.distributions()}
    packages = {x: importlib.metadata.version(x) for x in sorted(names) if _REPORTED.fullmatch(x)}
    return {platform.system(): platform.machine(), "Python": platform.python_version(), **packages}


def problem(install: bool) -> str | None:
    """Why the check cannot run in this environment, if it cannot."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["check"]]
    missing = [x for x in needed if not _is_met(x)]
    if jax := [x for x in missing if x.startswith("jax>=")]:
        return (
            f"The check needs {jax[0]}, but {sys.executable} has {_installed('jax') or 'no JAX'}. "
            "It does not install JAX, since the build for your accelerator is yours to choose. "
            "Activate the environment that you train in, or name its interpreter:\n"
            "    make check-device PYTHON=path/to/python"
        )
    if not missing:
        return None
    if not install:
        return (
            f"{sys.executable} lacks {', '.join(missing)}. To install that and keep your JAX:\n"
            "    make check-device ARGS=--install    (or: python -m device_check --install)"
        )
    # With these pins, pip fails rather than replace JAX to suit another package.
    pins = [f"{name}=={_installed(name)}" for name in ("jax", "jaxlib") if _installed(name)]
    command = [sys.executable, "-m", "pip", "install", "--quiet", *missing, *pins]
    if subprocess.run(command).returncode:
        return f"pip could not install {', '.join(missing)} beside {' and '.join(pins)}."
    return None


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_met(requirement: str) -> bool:
    """A requirement is `name` or `name>=version`."""
    name, _, least = requirement.partition(">=")
    found = _installed(name)
    return found is not None and _numbers(found) >= _numbers(least)


def _numbers(version: str) -> list[int]:
    return [int(x) for x in re.findall(r"\d+", version)]
