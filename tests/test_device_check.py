"""The device check covers every feature, and reports what goes wrong."""

import ast
import getpass
import inspect
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from device_check import compare, processes, report, requirements, worker
from device_check.__main__ import main
from device_check.catalogue import GROUPS
from device_check.checks import memory, precision, wrappers
from device_check.records import Result, Setting
from tests.features import Feature

ROOT = Path(__file__).parents[1]
NOTEBOOK = json.loads((ROOT / "device_check/check_device.ipynb").read_text())
CHECKS = {f"{g}/{name}": x for g in GROUPS for name, x in GROUPS[g].checks(True).items()}

# These describe, print or convert on the host, so that a device has no part in them.
ON_THE_HOST = {"from_config", "from_torch", "summary", "to_config", "upgrade_state", "worst_leaves"}
ON_THE_HOST |= {"transformer_matrices"}


def outcome(name):
    return worker.run(name, CHECKS[name])[0]


def test_every_public_function_has_a_check():
    def text(name, check):
        """The check's name, source and arguments. A chain prints as the calls that made it."""
        source = inspect.getsource(getattr(check, "func", check))
        return f"{name.partition('/')[2]}( {source} {getattr(check, 'args', '')}"

    on_results = {k: x for k, x in CHECKS.items() if not k.startswith(("timings", "memory"))}
    called = set(re.findall(r"(\w+)\(", " ".join(map(text, on_results, on_results.values()))))
    called |= set(re.findall(r"gradtx\.(\w+)", inspect.getsource(GROUPS["gradients"])))
    called |= set(re.findall(r"gradtx\.(\w+)", inspect.getsource(GROUPS["devices"])))
    public = {x for x in gradtx.__all__ if x.islower() and callable(getattr(gradtx, x))}
    assert (public | {"MultiSteps", "Rows"}) - called <= ON_THE_HOST


def test_a_slightly_wrong_optimizer_fails(monkeypatch):
    assert outcome("optimizers/sgd").status == "passed"
    sgd = gradtx.sgd
    monkeypatch.setattr(gradtx, "sgd", lambda *x: gradtx.chain(sgd(*x), gradtx.scale(1.003)))
    result = outcome("optimizers/sgd")
    assert result.status == "failed"
    assert result.error == pytest.approx(0.003, rel=1e-2)


def test_lost_master_weights_and_rounding_to_the_nearest_fail():
    lost = Feature(gradtx.identity(), precision.master_weights(24).model)
    assert precision.small_steps([lost], precision.MASTER_24).error > 10 * precision.MASTER_24
    finding = precision.bias(gradtx.identity())
    assert finding.error > 10 * finding.tolerance


def test_a_skipped_step_that_moves_anything_fails():
    leaky = gradtx.chain(gradtx.apply_if_finite(gradtx.sgd(0.1), 3), gradtx.trace(0.5))
    assert wrappers.skips(leaky, np.nan).error > 0.9


def test_comparisons_pass_no_nan_and_no_empty_reference():
    ones = {"a": np.ones(2), "b": np.ones(2)}
    assert compare.relative_error(ones | {"b": np.array([1, np.nan])}, ones) == (
        math.inf,
        1e-3,
        "b",
    )
    assert compare.relative_error(ones, ones | {"a": np.zeros(2)}).error == math.inf
    assert compare.share_that_differs(np.array([0.0, 1.0]), np.array([-0.0, 1.0])).error == 0.5
    assert worker.run("x", lambda: compare.Finding(math.nan, 1))[0].status == "failed"
    with pytest.raises(ValueError, match="all zeros"):
        compare.relative_error(np.zeros(2), np.zeros(2))


def test_the_reference_is_in_float64_and_leaves_the_setting_alone():
    def step(params, state, g):
        return params + g, state

    run = compare.train_on_host(step, jnp.zeros_like, np.float32(1), [np.float32(2**-40)])
    assert run.params[0].item() == 1 + 2**-40
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (f"offload_state needs more than JAX {jax.__version__}", "skipped"),
        ("no lowering", "failed"),
    ],
)
def test_only_a_refusal_that_names_the_version_is_a_skip(message, status):
    def check():
        raise NotImplementedError(message)

    result, _ = worker.run("x", check)
    assert result.status == status and message in result.detail


def test_a_tpus_temporaries_count_towards_its_peak():
    assert memory.device_peak({"peak_bytes_in_use": 5, "peak_bytes_reserved": 2}) == 7
    assert memory.device_peak({"peak_bytes_in_use": 5}) == 5


def test_the_report_names_the_device_first_and_no_user_or_folder(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=/scratch/secret/dump")
    message = r"ada: '/home/Ada Lovelace/secret/a.py', C:\Users\secret\b.py, leaf dense/w/x"
    results = [
        Result("g/raises", "failed", message),
        Result("g/wrong", "failed", "w", 0.5, 1e-3),
        Result("g/old", "skipped", "see /opt/secret/c.py"),
    ]
    setting = Setting("gpu", "Tesla T4", 1, "0.2.0", [x.name for x in results], {"g": "About."})
    text = report.of_results(setting, results, {"jax": "0.7.2"}, False, 1)
    assert text.splitlines()[0] == "# gradtx 0.2.0 on 1 x Tesla T4 (GPU)"
    assert "2 failed, 0 passed" in text
    assert re.search(r"g/wrong +\| 0.5 +\| 0.001", text)
    assert all(x in text for x in ("a.py", "b.py", "c.py", "dense/w/x", "jax 0.7.2"))
    assert not re.search("ada|lovelace|secret", text, re.IGNORECASE)


def test_jax_is_never_installed_or_replaced(monkeypatch):
    installed, commands = {"jax": "0.7.2", "jaxlib": "0.7.2", "optax": "0.2.6"}, []

    def pip(command):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(requirements, "_installed", installed.get)
    monkeypatch.setattr(subprocess, "run", pip)
    assert "optax>=" in requirements.problem(install=False)
    for version in "0.7.1", None:
        monkeypatch.setitem(installed, "jax", version)
        assert "does not install JAX" in requirements.problem(install=True)
    assert commands == []
    installed["jax"] = "0.7.2"
    assert requirements.problem(install=True) is None
    assert [x for x in commands[0] if x.startswith("jax")] == ["jax==0.7.2", "jaxlib==0.7.2"]


def test_the_parent_process_does_not_import_jax():
    code = "import sys, device_check.__main__; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


TROUBLE = """
import os, sys, time
from device_check.compare import Finding

ABOUT, GROUPS = "Trouble.", dict.fromkeys(["trouble", "memory"], sys.modules[__name__])

def checks(small):
    return {
        "wrong": lambda: Finding(2, 1),
        "raises": lambda: 1 / 0,
        "dies": lambda: (print("last words", flush=True), os._exit(9)),
        "hangs": lambda: time.sleep(600),
        "right": lambda: Finding(0, 1),
        "pid 1": lambda: [{"pid": f"pid={os.getpid()}"}],
        "pid 2": lambda: [{"pid": f"pid={os.getpid()}"}],
    }
"""


@pytest.mark.sweep
def test_no_trouble_stops_the_other_checks(tmp_path, monkeypatch, capsys):
    (tmp_path / "trouble.py").write_text(TROUBLE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    names = [f"trouble/{x}" for x in ("wrong", "raises", "dies", "right")]
    assert main([*names, "memory/pid"], "trouble") == 1
    text = capsys.readouterr().out
    assert "3 failed, 1 passed, 2 measured" in text
    assert all(x in text for x in ("ZeroDivisionError", "status 9", "last words"))
    assert len(set(re.findall(r"pid=\d+", text))) == 2
    (hung,) = processes.Runner("trouble", True, timeout=2).results(["trouble/hangs"])
    assert hung.status == "failed" and "after 2 s" in hung.detail


def run_notebook(cells=slice(None), **fields):
    """Executes the code cells, with form fields filled in as Colab does it."""
    names = {}
    for cell in [x for x in NOTEBOOK["cells"] if x["cell_type"] == "code"][cells]:
        source = "".join(cell["source"])
        for name, value in fields.items():
            source = source.replace(f'{name} = ""  # @param', f"{name} = {value!r}  # @param")
        exec(source, names)
    return names


def test_the_notebook_has_no_outputs_and_leaves_the_device_to_the_check():
    code = [x for x in NOTEBOOK["cells"] if x["cell_type"] == "code"]
    assert all(x["outputs"] == [] and x["execution_count"] is None for x in code)
    nodes = [node for x in code for node in ast.walk(ast.parse("".join(x["source"])))]
    imported = {x.module for x in nodes if isinstance(x, ast.ImportFrom)}
    imported |= {y.name for x in nodes if isinstance(x, ast.Import) for y in x.names}
    assert imported <= sys.stdlib_module_names


def test_the_notebook_finds_its_source_or_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        run_notebook()
    with pytest.raises(RuntimeError, match="git could not clone"):
        run_notebook(SOURCE=str(tmp_path / "missing.zip"))
    Path("project/device_check").mkdir(parents=True)
    Path("project/device_check/__init__.py").touch()  # Or an installed checkout would be run.
    Path("project/device_check/__main__.py").write_text("raise SystemExit(1)")
    archive = shutil.make_archive("upload", "zip", ".", "project")
    git = ["git", "-C", "project", "-c", "user.name=x", "-c", "user.email=x@example.com"]
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "x"]:
        subprocess.run([*git, *command], check=True, capture_output=True)
    for source in archive, (tmp_path / "project").as_uri():
        with pytest.raises(RuntimeError, match="The check failed"):
            run_notebook(SOURCE=source)


@pytest.mark.sweep
def test_the_notebook_runs(monkeypatch, capsys):
    """On one check of each kind, since `make check-device` runs them all."""
    monkeypatch.chdir(ROOT / "device_check")
    monkeypatch.setitem(os.environ, "PIP_NO_INDEX", "1")
    run_notebook(ARGUMENTS="--small optimizers/yogi timings/NAdam memory/gradtx")
    text = capsys.readouterr().out
    assert "on the CPU, not an accelerator" in text
    assert "0 failed, 1 passed, 2 measured" in text
    assert float(re.search(r"\| process \| ([\d.]+)", text)[1]) > 12  # Weights and two moments.
