"""The device check's runner reports what goes wrong, and its tests cover every feature."""

import ast
import getpass
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import gradtx
from device_check import memory, report, requirements, running
from device_check.results import Result, Setting
from tests.helpers import widened

ROOT = Path(__file__).parents[1]
NOTEBOOK = json.loads((ROOT / "device_check/check_device.ipynb").read_text())

# These describe, print or convert on the host, so that a device has no part in them.
ON_THE_HOST = {"from_config", "from_torch", "summary", "to_config", "upgrade_state", "worst_leaves"}
ALIASES = {"multi_transform"}


def names_in_device_tests(file):
    """The names that a file's code uses, apart from its tests that are not marked."""
    body = ast.parse(Path(file).read_text("utf-8")).body
    marks = [x for x in body if ast.unparse(x).startswith("pytestmark")]
    for statement in body:
        if getattr(statement, "name", "").startswith("test_"):
            # A mark may also stand in a table of cases, which a decorator then names.
            decorators = " ".join(map(ast.unparse, [*marks, *statement.decorator_list]))
            if not re.search("device|DEVICES|OPTIMIZERS", decorators):
                continue
        yield from re.findall(r"\w+", ast.unparse(statement))


def test_every_public_function_is_used_by_a_device_test():
    files = [*running.test_files(), ROOT / "tests/cases.py", ROOT / "tests/features.py"]
    used = {name for file in files for name in names_in_device_tests(file)}
    public = {x for x in gradtx.__all__ if x.islower() and callable(getattr(gradtx, x))}
    assert public - used <= ON_THE_HOST | ALIASES


def test_only_tight_tolerances_are_widened_and_only_for_an_accelerator(monkeypatch):
    tolerances = [0, 1e-6, 1e-4, 0.1]
    assert list(map(widened, tolerances)) == tolerances
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert list(map(widened, tolerances)) == pytest.approx([0, 3e-5, 1e-3, 0.1])


def test_a_tpus_temporaries_count_towards_its_peak():
    assert memory.device_peak({"peak_bytes_in_use": 5, "peak_bytes_reserved": 2}) == 7
    assert memory.device_peak({"peak_bytes_in_use": 5}) == 5


def test_the_report_names_the_device_first_and_no_user_or_folder(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=/scratch/secret/dump")
    message = r"ada: '/home/Ada Lovelace/secret/a.py', C:\Users\secret\b.py, leaf dense/w/x"
    results = [
        Result("tests/t.py::raises", "failed", message),
        Result("tests/t.py::old", "skipped", "see /opt/secret/c.py"),
        Result("timings/step", "measured", rows=[{"Speed": "2.00x"}]),
    ]
    setting = Setting("gpu", "Tesla T4", 1, "0.2.0", ["timings/step"], {"timings": "About."})
    text = report.of_results(setting, results, {"jax": "0.7.2"}, [])
    assert text.splitlines()[0] == "# gradtx 0.2.0 on 1 x Tesla T4 (GPU)"
    assert "1 failed, 0 passed, 1 measured, 1 skipped" in text
    assert re.search(r"tests/t.py +\| 0 +\| 1 +\| 1", text)
    assert all(x in text for x in ("a.py", "b.py", "c.py", "dense/w/x", "jax 0.7.2", "2.00x"))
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
import os, time, jax, pytest

pytestmark = getattr(pytest.mark, "device")
SPOILED = []

def test_wrong(): assert 2 < 1
def test_dies(): os._exit(9)
def test_hangs(): time.sleep(600)
def test_too_new(): raise NotImplementedError("offload_state() needs JAX 9")
def test_not_lowered(): raise NotImplementedError("no lowering")
def test_spoils_the_device():
    SPOILED.append(True)
    raise jax.errors.JaxRuntimeError("an illegal address")
def test_right(): assert not SPOILED and "XLA_FLAGS" not in os.environ
"""

RUN_TROUBLE = """
import json, os, pathlib, re
from device_check import running
running.ROOT = pathlib.Path.cwd()
os.environ.update(running.environment())
names = re.findall(r"def (test_\\w+)", open("tests/test_trouble.py").read())
results = []
running.run_tests([f"tests/test_trouble.py::{name}" for name in names], 2, results.append)
print(json.dumps(results))
"""


@pytest.mark.sweep
def test_no_trouble_stops_the_other_tests(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_trouble.py").write_text(TROUBLE)
    shutil.copy(ROOT / "tests/conftest.py", tmp_path / "tests")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("XLA_FLAGS")
    printed = subprocess.check_output([sys.executable, "-c", RUN_TROUBLE], cwd=tmp_path)
    found = {name.partition("::test_")[2]: rest for name, *rest in json.loads(printed)}
    expected = {
        "wrong": ("failed", "assert 2 < 1"),
        "dies": ("failed", "died"),
        "hangs": ("failed", "after 2 s"),
        "too_new": ("skipped", "needs JAX 9"),
        "not_lowered": ("failed", "no lowering"),
        "spoils_the_device": ("failed", "an illegal address"),
        "right": ("passed", ""),
    }
    for name, (status, words) in expected.items():
        assert found[name][0] == status and words in found[name][1], name


def test_a_measurement_that_hangs_is_a_failure():
    result = running.measure("timings/clip + AdamW", small=True, timeout=0.01)
    assert result.status == "failed" and "after 0.01 s" in result.detail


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
    """On one test and one measurement."""
    monkeypatch.chdir(ROOT / "device_check")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    run_notebook(ARGUMENTS="--small equals_optax[sm3] memory/gradtx")
    text = capsys.readouterr().out
    assert "on the CPU, not an accelerator" in text
    assert "0 failed, 1 passed, 1 measured" in text
    assert float(re.search(r"\| process \| ([\d.]+)", text)[1]) > 12  # Weights and two moments.
