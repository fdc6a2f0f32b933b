"""Keeping results between runs, and printing them as tables."""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

import gradtx
from benchmarks.tables import markdown as markdown

OUT = Path("out/bench")


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def merge(path: Path, key: str, value: Any) -> None:
    """Sets one entry of a JSON file, and keeps what earlier runs left under other keys."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.draft")
    draft.write_text(json.dumps(load(path) | {key: value}, indent=1) + "\n")
    draft.replace(path)


def device() -> str:
    """The kind of device that JAX runs on."""
    kind = jax.devices()[0].device_kind
    if kind != "cpu":
        return kind
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {model[1] if model else platform.machine()}"


def machine() -> str:
    """The device that JAX runs on, and the versions that matter."""
    versions = f"JAX {jax.__version__}, Optax {importlib.metadata.version('optax')}"
    return f"{device()}; gradtx {gradtx.__version__}, {versions}"
