"""Times `save_state` and `load_state`: against plain safetensors, and against the number of leaves.

The memory figures need Linux.
"""

import gc
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

import gradtx
from benchmarks import results, workloads
from benchmarks.workloads import PyTree

TX = gradtx.adamw(1e-3)
Calls = dict[str, Callable[[], Any]]


def calls(params: PyTree, folder: Path) -> tuple[Calls, int]:
    """Saving and loading one random state in both ways, and the size of that state."""
    state = workloads.random_like(jax.eval_shape(TX.init, params))
    ours, plain = folder / "gradtx.safetensors", folder / "plain.safetensors"

    def save_plainly() -> None:
        arrays = {str(i): np.asarray(x) for i, x in enumerate(jax.tree.leaves(state))}
        safetensors.numpy.save_file(arrays, plain)
        for path in plain, folder:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    return {
        "save": lambda: gradtx.save_state(ours, TX, state, params),
        "plain save": save_plainly,
        "load": lambda: jax.block_until_ready(gradtx.load_state(ours, TX, params)),
        "plain load": lambda: safetensors.numpy.load_file(plain),
    }, workloads.nbytes(state)


def median_seconds(contenders: Calls, rounds: int) -> dict[str, float]:
    """Takes turns, so that a drift in the machine's speed hits all alike. One round warms up."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, call in contenders.items():
            gc.collect()
            start = time.perf_counter()
            result = call()
            samples[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def extra_bytes(call: Callable[[], Any]) -> int:
    """By how much resident memory peaks above its level before the call."""

    def status(field: str) -> int:
        text = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", text)[0])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def against_safetensors(params: PyTree, folder: Path, rounds: int) -> str:
    contenders, size = calls(params, folder)
    seconds, rows = median_seconds(contenders, rounds), []
    for name in "save", "load":
        ours, plain = seconds[name], seconds[f"plain {name}"]
        copies = extra_bytes(contenders[name]) / size
        rows.append(
            [name, f"{ours:.2f} s", f"{plain:.2f} s", f"{ours / plain:.2f}", f"{copies:.2f}"]
        )
    header = [f"{size / 1e9:.2f} GB", "gradtx", "safetensors", "ratio", "extra copies in memory"]
    return results.markdown(header, rows)


def against_leaves(few: PyTree, many: PyTree, folder: Path, rounds: int) -> str:
    contenders, counts = {}, [len(jax.tree.leaves(params)) for params in (few, many)]
    for i, params in enumerate((few, many)):
        both = calls(params, folder / str(i))[0]
        contenders |= {f"{name} {i}": both[name] for name in ("save", "load")}
    seconds, rows = median_seconds(contenders, rounds), []
    for name in "save", "load":
        small, large = seconds[f"{name} 0"], seconds[f"{name} 1"]
        rows.append([name, f"{small:.3f} s", f"{large:.3f} s", f"{large / small:.1f}"])
    return results.markdown(["", *(f"{n:,} leaves" for n in counts), "ratio"], rows)


def run(rounds: int = 5, folder: Path | None = None, tiny: bool = False) -> None:
    trees = workloads.TINY_TREES if tiny else workloads.TREES
    with tempfile.TemporaryDirectory(dir=folder) as name:
        print(results.machine(), end="\n\n")
        print(against_safetensors(trees["gpt2"], Path(name), rounds), end="\n\n")
        print(against_leaves(trees["deep"], trees["deeper"], Path(name), rounds))
