"""The benchmark of a whole train step, on a toy model. It sets variables, so it gets a process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.sweep
def test_memory_and_time_of_a_toy_model(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "whole_step", "cpu", "time", "--tiny"]
    done = subprocess.run(
        [*command, "--out", tmp_path], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "value_and_step ≤ 13.3" in done.stdout
    saved = json.loads((tmp_path / "whole_step_tiny.json").read_text())

    # Parameters and two moments take 12 bytes, and a whole gradient takes 4 more.
    for name in ("AdamW, float32", "clip + AdamW, float32"):
        row = saved["cpu"]["table"][name]
        assert 12 < row["value_and_step"] < 16 <= min(row["Plain step"], row["Optax"])

    times = saved["time"]["table"]
    for name in ("AdamW", "clip + AdamW"):
        ours, plain = times[f"{name}, value_and_step"], times[f"{name}, plain step"]
        assert abs(ours["Ratio"] - ours["Step, ms"] / plain["Step, ms"]) < 1e-9
