"""The benchmark of memory fails where gradtx loses. It sets variables, so it gets a process."""

import subprocess
import sys
from pathlib import Path

import pytest

WASTEFUL = """
import sys
from pathlib import Path

from benchmarks import memory

import gradtx

native = memory.Recipe.native
memory.Recipe.native = lambda self: gradtx.chain(gradtx.ema(0.9), gradtx.ema(0.8), native(self))
memory.RECIPES = {"accumulating": memory.Recipe(accumulates=True)}
memory.UNROLLED_LAYERS = 1
model = memory.SMALL._replace(layers=1, width=256, hidden=512, vocabulary=512, context=8)
memory.SECTIONS["cpu"] = memory.matrix, memory.Target("cpu", model)
memory.run(["cpu"], Path(sys.argv[1]))
"""


@pytest.mark.sweep
def test_a_recipe_with_two_more_slots_fails(tmp_path):
    command = [sys.executable, "-c", WASTEFUL, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1
    assert "cpu: accumulating, scanned" in done.stderr
    assert "MISSED: update to Optax, step to Optax" in done.stdout
