"""The examples that tune GPT-2, on a tiny model in the hub's files."""

import json
import re
import runpy
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from flax import nnx

from benchmarks.__main__ import main
from tests.examples.running import EXAMPLES, GPT2_SCRIPTS, figures, parse_and_exit
from tests.helpers import assert_close, flags_for_one_device

MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json"]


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


@pytest.mark.parametrize("script", GPT2_SCRIPTS)
def test_help(script, monkeypatch, capsys):
    assert parse_and_exit(script, ["--help"], monkeypatch) == 0
    assert "--quick" in capsys.readouterr().out


@pytest.mark.parametrize("script", GPT2_SCRIPTS)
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
