"""Calling the examples, and reading what they print."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
# These need NNX, so only test_gpt2.py may run them: CI tries the other files on a JAX without it.
GPT2_SCRIPTS = ["finetune", "unfreeze"]


def figures(output, label):
    """The numbers on the line that starts with `label`."""
    (line,) = re.findall(rf"^{label}:(.*)", output, re.MULTILINE)
    return [float(x) for x in re.findall(r"\d+\.?\d*|\bnan\b|\binf\b", line)]


def parse_and_exit(script, args, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    return stopped.value.code
