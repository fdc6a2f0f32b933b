"""Every example, in its quick mode, run as a user runs it."""

import ast
import math
import os
import re
import runpy
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.examples.running import EXAMPLES, GPT2_SCRIPTS, figures, parse_and_exit

SCRIPTS = ["demo", "embeddings", "equinox_terrain", "fsdp", "zero"]
GUESSING = math.log(128)  # The loss of a uniform guess at the next character.
NO_COMPILER = "there is no working C compiler"


def test_every_script_is_tested_and_documented():
    modules = {"char_model", "gpt2", "memory"}
    scripts = SCRIPTS + GPT2_SCRIPTS
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*scripts, *modules}
    page = (EXAMPLES.parent / "docs" / "examples.md").read_text()
    assert [script for script in scripts if f"`{script}.py`" not in page] == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_help(script, monkeypatch, capsys):
    assert parse_and_exit(script, ["--help"], monkeypatch) == 0
    assert "--quick" in capsys.readouterr().out


POSIX_ONLY = re.compile(
    r"(resource|fcntl|pwd|grp|termios|tty|pty|curses|readline|syslog|posix)(\..*)?"
    r"|os\.(sched_\w+|[gs]ete?[ug]id|getpg\w+|setsid|fork\w*|killpg|wait[34]?|nice|uname"
    r"|sysconf|getloadavg|statvfs|mkfifo|[fl]?chown|pread|pwrite|sync|fdatasync|posix_\w+)"
    r"|signal\.(SIG(?!(INT|TERM|ABRT|FPE|ILL|SEGV|_DFL|_IGN)$)\w+|alarm|pause|setitimer|pthread_\w+)"
    r"|/(proc|dev|tmp)/.*"
)


def unfit_for_windows(node):
    """The code under `node` that Windows would run, and that fails or differs there."""
    names, children = [], ast.iter_child_nodes(node)
    match node:
        case ast.If() if ast.unparse(node.test) == "sys.platform == 'win32'":
            children = node.body
        case ast.Import():
            names = [x.name for x in node.names]
        case ast.ImportFrom():
            names = [f"{node.module}.{x.name}" for x in node.names]
        case ast.Attribute():
            names = [ast.unparse(node)]
        case ast.Constant(value=str()):
            names = [node.value]
        case ast.Call():
            function, call = ast.unparse(node.func).split(".")[-1], ast.unparse(node)
            is_text = function in ("open", "read_text", "write_text")
            if is_text and not re.search(r"'utf-8'|'[rwax]b'", call):
                yield call  # The default encoding is not UTF-8.
            if function == "rename":
                yield call  # Unlike `replace`, it fails if the target exists.
    yield from filter(POSIX_ONLY.fullmatch, names)
    for child in children:
        yield from unfit_for_windows(child)


def test_no_example_uses_what_windows_lacks():
    for path in EXAMPLES.glob("*.py"):
        assert list(unfit_for_windows(ast.parse(path.read_text("utf-8")))) == [], path.name


@pytest.mark.parametrize(
    "code",
    [
        "import resource",
        "if sys.platform == 'win32': from os import sched_getaffinity",
        "os.kill(pid, signal.SIGKILL)",
        "json.loads(path.read_text())",
        "open(path, 'w')",
        "Path('/proc/self/status')",
        "draft.rename(path)",
    ],
)
def test_the_search_for_what_windows_lacks_finds(code):
    assert len(list(unfit_for_windows(ast.parse(code)))) == 1


def test_peak_memory_is_in_bytes_here_and_on_windows(monkeypatch):
    peak_memory = runpy.run_path(str(EXAMPLES / "memory.py"))["peak_memory"]
    held = np.ones(50_000_000, np.uint8)
    assert held.nbytes < peak_memory() < 1000 * held.nbytes

    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=1, peak_wset=2))
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setitem(sys.modules, "resource", None)
        windows.setitem(sys.modules, "psutil", SimpleNamespace(Process=lambda: process))
        assert peak_memory() == 2


@pytest.mark.sweep
def test_demo_learns_resumes_exactly_and_then_starts_afresh(run, tmp_path):
    stopped = run("demo", "--out", tmp_path, interrupt=True, XLA_FLAGS="")
    (step,) = re.findall(r"Saved at step (\d+)", stopped)
    resumed = run("demo", "--out", tmp_path, XLA_FLAGS="")
    assert f"Resuming at step {step}." in resumed
    assert [path.name for path in tmp_path.iterdir()] == ["loss.png"]
    plot = (tmp_path / "loss.png").read_bytes()

    unbroken = run("demo", "--out", tmp_path, XLA_FLAGS="")
    assert "Resuming" not in unbroken
    assert (NO_COMPILER in unbroken) == (
        shutil.which(os.environ.get("CC", "cc").split()[0]) is None
    )
    assert re.search(r"150/150.*loss \d\.\d+, grad norm \d\.\d+, scale \d+", unbroken)
    assert figures(unbroken, "Held-out loss")[0] < 0.6 * GUESSING
    assert figures(resumed, "Held-out loss") == figures(unbroken, "Held-out loss")
    assert plot == (tmp_path / "loss.png").read_bytes()  # So is the whole curve.


@pytest.mark.sweep
def test_demo_warns_once_and_learns_without_a_c_compiler(run, tmp_path):
    output = run("demo", "--out", tmp_path, CC="/nonexistent", XLA_FLAGS="")
    assert output.count(NO_COMPILER) == 1
    assert figures(output, "Held-out loss")[0] < 0.6 * GUESSING


@pytest.mark.sweep
def test_row_sparse_embeddings_learn_as_dense_ones_do(run):
    output = run("embeddings", XLA_FLAGS="")
    untrained, dense, sparse = (figures(output, x) for x in ("untrained", "dense", "row-sparse"))
    for loss, accuracy, _ in (dense, sparse):
        assert loss < untrained[0] - 0.1
        assert accuracy > 3 * untrained[1]
    assert sparse[0] != dense[0]  # Lazy Adam is not dense Adam.


@pytest.mark.sweep
def test_zero_and_fsdp_split_their_memory_and_train_alike(run):
    zero, fsdp = run("zero"), run("fsdp")
    (parameters,) = figures(zero, "Parameters")
    for held, devices, _ in (figures(zero, "State"), figures(fsdp, "State")):
        assert devices == 4
        assert held == pytest.approx(2 * parameters / 4, rel=0.03)  # Adam has two slots.
    assert figures(fsdp, "Parameters")[0] == pytest.approx(parameters / 4, rel=0.03)
    assert figures(zero, "Held-out loss")[0] < 0.7 * GUESSING
    assert figures(zero, "Held-out loss") == pytest.approx(figures(fsdp, "Held-out loss"), abs=1e-3)


@pytest.mark.sweep
def test_equinox_model_learns_the_terrain(run):
    before, after = figures(run("equinox_terrain"), "Held-out error")
    assert after < 0.6 * before
