"""Keeping results between runs, and printing them as tables."""

import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import gradtx

OUT = Path("out/bench")


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def merge(path: Path, key: str, value: Any) -> None:
    """Sets one entry of a JSON file, and keeps what earlier runs left under other keys."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.draft")
    draft.write_text(json.dumps(load(path) | {key: value}, indent=1) + "\n")
    draft.replace(path)


def machine() -> str:
    """The device that JAX runs on, and the versions that matter."""
    device = jax.devices()[0].device_kind
    if device == "cpu":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        device = f"{cores} cores of {model[1] if model else platform.machine()}"
    versions = f"JAX {jax.__version__}, Optax {importlib.metadata.version('optax')}"
    return f"{device}; gradtx {gradtx.__version__}, {versions}"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, padded so that it reads in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
