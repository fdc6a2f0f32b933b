"""Every example, in its quick mode, run as a user runs it."""

import ast
import json
import math
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from flax import nnx

from benchmarks.__main__ import main
from tests.helpers import assert_close, flags_for_one_device

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = ["demo", "embeddings", "equinox_terrain", "finetune", "fsdp", "unfreeze", "zero"]
GUESSING = math.log(128)  # The loss of a uniform guess at the next character.
NO_COMPILER = "there is no working C compiler"
MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json"]

# Every script runs under this hook. It needs Linux's /proc, and does nothing elsewhere.
OPEN_FILES_AS_ON_WINDOWS = """
import glob, os, sys

def refuse_to_move_or_remove_open_files(event, args):
    for path in args[: {"os.remove": 1, "os.rename": 2}.get(event, 0)]:
        path = os.path.realpath(os.fsdecode(path))
        if path.endswith((".safetensors", ".msgpack", ".json", ".draft")):
            with open("/proc/self/maps") as maps:
                held = [*maps.read().split(), *map(os.path.realpath, glob.glob("/proc/self/fd/*"))]
            if path in held:
                raise PermissionError(f"Windows cannot move or remove {path}, which is open")

if sys.platform == "linux":
    sys.addaudithook(refuse_to_move_or_remove_open_files)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a script and gives what it printed. Scripts that run again reuse their compilations.

    They compile without optimisation. Tests of the longer runs clear the flags.
    """
    folder = tmp_path_factory.mktemp("examples")
    (folder / "sitecustomize.py").write_text(OPEN_FILES_AS_ON_WINDOWS)
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(EXAMPLES.parent)]),
        "HF_HUB_OFFLINE": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_FLAGS": flags_for_one_device(),
    }

    def run(script, *args, interrupt=False, **variables):
        command = [sys.executable, EXAMPLES / f"{script}.py", "--quick", *args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=folder, env=env | variables, bufsize=0, **pipes
        ) as process:
            early = b""
            if interrupt:
                while b"step/s" not in early and (more := process.stderr.read(1024)):
                    early += more  # Until the progress bar appears.
                process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate()
        assert process.returncode == (130 if interrupt else 0), (early + stderr).decode()
        return (stdout + stderr).decode()

    return run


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


def test_every_script_is_tested_and_documented():
    modules = {"char_model", "gpt2", "memory"}
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*SCRIPTS, *modules}
    page = (EXAMPLES.parent / "docs" / "examples.md").read_text()
    assert [script for script in SCRIPTS if f"`{script}.py`" not in page] == []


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


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A random two-layer GPT-2 over characters, in the files and names that the hub serves."""
    folder, d = tmp_path_factory.mktemp("gpt2"), 16
    config = {"n_embd": d, "n_head": 2, "n_layer": 2, "n_positions": 128, "vocab_size": 256}
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 1e-5}))

    shapes = {"ln_f": (d,)}
    for h in ("h.0", "h.1"):
        shapes |= {f"{h}.ln_1": (d,), f"{h}.ln_2": (d,)}
        shapes |= {f"{h}.attn.c_attn": (d, 3 * d), f"{h}.attn.c_proj": (d, d)}
        shapes |= {f"{h}.mlp.c_fc": (d, 4 * d), f"{h}.mlp.c_proj": (4 * d, d)}
    shapes = (
        {"wte.weight": (256, d), "wpe.weight": (128, d)}
        | {f"{name}.weight": shape for name, shape in shapes.items()}
        | {f"{name}.bias": shape[-1:] for name, shape in shapes.items()}
    )
    rng = np.random.default_rng(0)
    arrays = {
        f"transformer.{k}": 0.3 * rng.standard_normal(s, np.float32) for k, s in shapes.items()
    }
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")

    characters = tokenizers.models.BPE({chr(i): i for i in range(256)}, [], unk_token="?")
    tokenizers.Tokenizer(characters).save(str(folder / "tokenizer.json"))
    return folder


def tensors(folder):
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    return {name.removeprefix("transformer."): x for name, x in arrays.items()}


def test_gpt2_stacks_its_layers_decays_only_matrices_and_saves_what_it_read(tiny_gpt2, tmp_path):
    gpt2 = runpy.run_path(str(EXAMPLES / "gpt2.py"))
    config, initial = json.loads((tiny_gpt2 / "config.json").read_text()), tensors(tiny_gpt2)
    params = nnx.state(gpt2["load"](config, tiny_gpt2 / "model.safetensors", jnp.float32))
    stacked = np.stack([initial[f"h.{i}.mlp.c_fc.bias"] for i in range(2)])
    np.testing.assert_array_equal(params["h"]["mlp"]["c_fc"]["bias"][...], stacked)

    mask = gpt2["decay_mask"](params)
    without_decayed = jax.tree.map(lambda decays, x: jnp.where(decays, 0, x), mask, params)
    gpt2["save"](tmp_path / "model.safetensors", without_decayed)
    expected = {name: np.zeros_like(x) if x.ndim == 2 else x for name, x in initial.items()}
    np.testing.assert_equal(tensors(tmp_path), expected)


def test_the_chunked_loss_is_the_whole_one_in_less_memory():
    gpt2, rng = runpy.run_path(str(EXAMPLES / "gpt2.py")), np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(2, 100, 4), (500, 4)]]
    targets = rng.integers(500, size=(2, 100))

    def compiled(loss):
        return jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()

    whole = compiled(lambda x, table: gpt2["token_losses"](x, table, targets).mean())
    chunked = compiled(lambda x, table: gpt2["chunked_loss"](x, table, targets, 16))  # 8 are left.
    assert_close(chunked(*arrays), whole(*arrays))
    sizes = [x.memory_analysis().temp_size_in_bytes for x in (chunked, whole)]
    assert sizes[0] < sizes[1] / 4


@pytest.fixture(scope="module")
def finetune(run, tiny_gpt2):
    def finetune(out, *args, **options):
        shared = ["--learning-rate", "0.03", "--steps", "12", "--batch", "2", "--context", "32"]
        shared += ["--accumulate", "2", "--average", "0.5"]
        shared += ["--clip", "0.5", "--model", tiny_gpt2, "--out", out]
        return run("finetune", *shared, *args, **options)

    return finetune


@pytest.fixture(scope="module")
def optax_run(finetune, tmp_path_factory):
    out = tmp_path_factory.mktemp("optax")
    return out, finetune(out, "--optimizer", "optax")


def assert_loads_again(finetune, out, optimizer, output):
    """A second run starts from the first one's final loss, and can replace the folder it read."""
    folder = out / optimizer
    assert f"Tuned model: {folder}" in output
    first = tensors(folder)
    again = finetune(out, "--optimizer", optimizer, "--model", folder)
    assert figures(again, "Held-out loss")[0] == figures(output, "Held-out loss")[1]
    assert sorted(path.name for path in folder.iterdir()) == MODEL_FILES
    assert (tensors(folder)["wte.weight"] != first["wte.weight"]).any()


@pytest.mark.sweep
def test_finetune_learns_and_its_output_loads_again(finetune, optax_run):
    out, output = optax_run
    before, after = figures(output, "Held-out loss")
    assert after < before - 1
    assert_loads_again(finetune, out, "optax", output)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("optimizer", "dtype", "tolerance"),
    [("gradtx", jnp.float32, 2e-4), ("lean", jnp.bfloat16, 0.05)],
)
def test_finetune_resumes_agrees_with_optax_and_loads_again(
    optimizer, dtype, tolerance, finetune, optax_run, tiny_gpt2, tmp_path
):
    stopped = finetune(tmp_path, "--optimizer", optimizer, interrupt=True)
    (step,) = re.findall(r"Saved at step (\d+)", stopped)
    resumed = finetune(tmp_path, "--optimizer", optimizer, "--explain", "--loss-chunk", "24")
    assert f"Resuming at step {step}." in resumed
    assert re.search(r"^h/mlp/c_fc/kernel\S*: \w", resumed, re.MULTILINE)
    assert re.search(r"^  value_and_step +[\d,]+ bytes", resumed, re.MULTILINE)
    optax_loss = figures(optax_run[1], "Held-out loss")[1]
    assert figures(resumed, "Held-out loss")[1] == pytest.approx(optax_loss, abs=tolerance)
    assert figures(resumed, "Median step")[1] == 2 * 2 * 32

    tuned = tensors(tmp_path / optimizer)
    assert tuned.keys() == tensors(tiny_gpt2).keys()
    for name, initial in tensors(tiny_gpt2).items():
        assert (tuned[name].shape, tuned[name].dtype) == (initial.shape, dtype)
        assert (tuned[name] != initial.astype(dtype)).any()
    assert_loads_again(finetune, tmp_path, optimizer, resumed)


@pytest.mark.sweep
def test_finetune_evaluates_the_average(finetune, optax_run, tmp_path):
    last = finetune(tmp_path, "--average", "0")
    assert figures(last, "Held-out loss")[1] != figures(optax_run[1], "Held-out loss")[1]


@pytest.mark.sweep
def test_the_benchmark_of_finetune_compares_its_optimizers(tiny_gpt2, monkeypatch, capsys):
    monkeypatch.setenv("XLA_FLAGS", flags_for_one_device())
    main(["finetune", "short", "--rounds=1", f"--model={tiny_gpt2}"])
    rows = re.findall(r"`(\w+)` *\| [\d,]+ MB \((\S+)x\) .* → (\S+)", capsys.readouterr().out)
    names, peaks, losses = zip(*rows, strict=True)
    assert names == ("optax", "gradtx", "lean")
    assert peaks[0] == "1.00"
    assert losses[0] == losses[1]


@pytest.mark.sweep
def test_finetune_does_not_resume_another_model(finetune, tiny_gpt2, tmp_path, monkeypatch, capsys):
    finetune(tmp_path, interrupt=True)
    other = shutil.copytree(tiny_gpt2, tmp_path / "other")
    assert parse_and_exit("finetune", ["--model", other, "--out", tmp_path], monkeypatch) == 2
    assert f"a paused run of {tiny_gpt2.resolve()}, not of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--context", 129], "at most the model's 128 positions"),
        (["--batch", 0], "must be positive"),
        (["--clip", 0], "For no clip, pass inf"),
        (["--accumulate", 0], "For none, pass 1"),
        (["--average", 1], "must be in [0, 1)"),
        (["--loss-chunk", 0], "must be positive"),
        (["--explain", "--optimizer", "optax"], "--explain needs"),
    ],
)
def test_finetune_refuses_bad_options(args, message, tiny_gpt2, monkeypatch, capsys):
    assert parse_and_exit("finetune", ["--model", tiny_gpt2, *args], monkeypatch) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("script", ["finetune", "unfreeze"])
def test_a_model_that_cannot_be_used_is_refused(script, tiny_gpt2, tmp_path, monkeypatch, capsys):
    def refusal(model):
        assert parse_and_exit(script, ["--model", model], monkeypatch) == 2
        return capsys.readouterr().err

    assert "is no folder" in refusal(tmp_path / "mistyped")  # Nor a name, so no hub is asked.
    shutil.copy(tiny_gpt2 / "model.safetensors", tmp_path)
    assert "has no config.json and no tokenizer.json" in refusal(tmp_path)
    shutil.copy(tiny_gpt2 / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"activation_function": "relu"}))
    assert "activation_function must be 'gelu_new'" in refusal(tmp_path)


def test_finetune_refuses_a_missing_or_short_text(tiny_gpt2, tmp_path, monkeypatch, capsys):
    args = ["--model", tiny_gpt2, "--text", tmp_path / "mine.txt"]
    assert parse_and_exit("finetune", args, monkeypatch) == 2
    assert "there is none at" in capsys.readouterr().err
    (tmp_path / "mine.txt").write_text("Too short to hold a tenth out. " * 10)
    assert parse_and_exit("finetune", args, monkeypatch) == 2
    assert "too short" in capsys.readouterr().err


@pytest.mark.sweep
def test_unfreezing_learns_in_both_phases_and_names_the_overflow(run, tiny_gpt2, tmp_path):
    options = ["--model", tiny_gpt2, "--learning-rate", "0.01", "--steps", "8", "--out", tmp_path]
    output = run("unfreeze", *options)
    phases = ("at first", "after LoRA", "after full tuning")
    first, second, third = (figures(output, f"Held-out loss {x}")[0] for x in phases)
    assert first > second > third
    assert "h/mlp/c_fc/kernel, layer 1: the gradient is infinite" in output
    assert "Warning" not in output
    assert (tmp_path / "norms.png").stat().st_size
