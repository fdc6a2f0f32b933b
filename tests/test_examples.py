"""Every example, in its quick mode, run as a user runs it."""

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

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = ["demo", "embeddings", "equinox_terrain", "finetune", "fsdp", "zero"]
GUESSING = math.log(128)  # The loss of a uniform guess at the next character.
NO_COMPILER = "there is no working C compiler"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a script and gives what it printed. Scripts that run again reuse their compilations."""
    folder = tmp_path_factory.mktemp("examples")
    env = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_FLAGS": "",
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
    modules = {"char_model", "gpt2"}
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*SCRIPTS, *modules}
    page = (EXAMPLES.parent / "docs" / "examples.md").read_text()
    assert [script for script in SCRIPTS if f"`{script}.py`" not in page] == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_help(script, monkeypatch, capsys):
    assert parse_and_exit(script, ["--help"], monkeypatch) == 0
    assert "--quick" in capsys.readouterr().out


def test_demo_learns_resumes_exactly_and_then_starts_afresh(run, tmp_path):
    stopped = run("demo", "--out", tmp_path, interrupt=True)
    (step,) = re.findall(r"Saved at step (\d+)", stopped)
    resumed = run("demo", "--out", tmp_path)
    assert f"Resuming at step {step}." in resumed
    assert [path.name for path in tmp_path.iterdir()] == ["loss.png"]
    plot = (tmp_path / "loss.png").read_bytes()

    unbroken = run("demo", "--out", tmp_path)
    assert "Resuming" not in unbroken
    assert (NO_COMPILER in unbroken) == (
        shutil.which(os.environ.get("CC", "cc").split()[0]) is None
    )
    assert re.search(r"150/150.*loss \d\.\d+, grad norm \d\.\d+, scale \d+", unbroken)
    assert figures(unbroken, "Held-out loss")[0] < 0.6 * GUESSING
    assert figures(resumed, "Held-out loss") == figures(unbroken, "Held-out loss")
    assert plot == (tmp_path / "loss.png").read_bytes()  # So is the whole curve.


def test_demo_warns_once_and_learns_without_a_c_compiler(run, tmp_path):
    output = run("demo", "--out", tmp_path, CC="/nonexistent")
    assert output.count(NO_COMPILER) == 1
    assert figures(output, "Held-out loss")[0] < 0.6 * GUESSING


def test_row_sparse_embeddings_learn_as_dense_ones_do(run):
    output = run("embeddings")
    untrained, dense, sparse = (figures(output, x) for x in ("untrained", "dense", "row-sparse"))
    for loss, accuracy, _ in (dense, sparse):
        assert loss < untrained[0] - 0.1
        assert accuracy > 3 * untrained[1]
    assert sparse[0] != dense[0]  # Lazy Adam is not dense Adam.


def test_zero_and_fsdp_split_their_memory_and_train_alike(run):
    zero, fsdp = run("zero"), run("fsdp")
    (parameters,) = figures(zero, "Parameters")
    for held, devices, _ in (figures(zero, "State"), figures(fsdp, "State")):
        assert devices == 4
        assert held == pytest.approx(2 * parameters / 4, rel=0.03)  # Adam has two slots.
    assert figures(fsdp, "Parameters")[0] == pytest.approx(parameters / 4, rel=0.03)
    assert figures(zero, "Held-out loss")[0] < 0.7 * GUESSING
    assert figures(zero, "Held-out loss") == pytest.approx(figures(fsdp, "Held-out loss"), abs=1e-3)


def test_equinox_model_learns_the_terrain(run):
    before, after = figures(run("equinox_terrain"), "Held-out error")
    assert after < 0.6 * before


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A random one-layer GPT-2 over characters, in the files and names that the hub serves."""
    folder, d = tmp_path_factory.mktemp("gpt2"), 16
    config = {"n_embd": d, "n_head": 2, "n_layer": 1, "n_positions": 128, "vocab_size": 256}
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 1e-5}))

    shapes = {"ln_f": (d,), "h.0.ln_1": (d,), "h.0.ln_2": (d,)}
    shapes |= {"h.0.attn.c_attn": (d, 3 * d), "h.0.attn.c_proj": (d, d)}
    shapes |= {"h.0.mlp.c_fc": (d, 4 * d), "h.0.mlp.c_proj": (4 * d, d)}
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


def test_finetune_resumes_keeps_embeddings_frozen_and_agrees_with_optax(run, tiny_gpt2, tmp_path):
    options = ["--model", tiny_gpt2, "--out", tmp_path, "--learning-rate", "0.03", "--steps", "8"]
    stopped = run("finetune", *options, interrupt=True)
    (step,) = re.findall(r"Saved at step (\d+)", stopped)
    resumed = run("finetune", *options)
    assert f"Resuming at step {step}." in resumed
    assert [path.name for path in (tmp_path / "gradtx").iterdir()] == ["model.safetensors"]

    before, after = figures(run("finetune", *options, "--optimizer", "optax"), "Held-out loss")
    assert after < before - 0.2
    assert figures(resumed, "Held-out loss")[1] == pytest.approx(after, abs=2e-3)

    initial = safetensors.numpy.load_file(tiny_gpt2 / "model.safetensors")
    tuned = safetensors.numpy.load_file(tmp_path / "gradtx" / "model.safetensors")
    assert {x.dtype for x in tuned.values()} == {np.dtype(jnp.bfloat16)}
    same = {k for k, x in tuned.items() if (x == initial[f"transformer.{k}"].astype(x.dtype)).all()}
    assert same == {"wte.weight", "wpe.weight"}


def test_finetune_refuses_a_missing_or_short_text(tiny_gpt2, tmp_path, monkeypatch, capsys):
    args = ["--model", tiny_gpt2, "--text", tmp_path / "mine.txt"]
    assert parse_and_exit("finetune", args, monkeypatch) == 2
    assert "there is none at" in capsys.readouterr().err
    (tmp_path / "mine.txt").write_text("Too short to hold a tenth out. " * 10)
    assert parse_and_exit("finetune", args, monkeypatch) == 2
    assert "too short" in capsys.readouterr().err
