"""Fine-tune all of GPT-2 in Flax NNX, stepping each layer inside the backward pass.

Compare the optimizers' peak memory on a short batch (the default) and on a long one
(--batch 2 --context 1024). Ctrl-C saves a gradtx or lean run, and the same command resumes it.
A finished run writes a folder that --model and Hugging Face's transformers can load.
"""

import argparse
import signal
import sys
import threading
import time
from pathlib import Path

import char_model
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from memory import peak_memory
from tqdm import tqdm

import gradtx

DTYPES = {"optax": jnp.float32, "gradtx": jnp.float32, "lean": jnp.bfloat16}
HELD_OUT_TOKENS = 2048


def adamw(library, schedule, max_norm):
    """The optimizer that every run uses, from `library`, which is `gradtx` or `optax`."""
    tx = library.adamw(schedule, weight_decay=0.1, mask=gpt2.decay_mask)
    if max_norm is None:
        return tx
    return library.chain(library.clip_by_global_norm(max_norm), tx)


def with_optax(loss_fn, schedule, max_norm):
    """The optimizer and the train step. Every gradient exists before any parameter changes."""
    tx = adamw(optax, schedule, max_norm)

    def step(params, state, windows):
        loss, grads = jax.value_and_grad(loss_fn)(params, windows)
        updates, state = tx.update(grads, state, params)
        return loss, optax.apply_updates(params, updates), state

    return tx, step


def with_gradtx(loss_fn, schedule, max_norm):
    """The same arithmetic. Each layer's gradient is used as soon as it exists, and then freed."""
    tx = adamw(gradtx, schedule, max_norm)
    return tx, gradtx.value_and_step(loss_fn, tx)


def with_lean_gradtx(loss_fn, schedule, max_norm):
    """For bfloat16 parameters, with one byte for each of Adam's moments."""
    tx = gradtx.chain(
        gradtx.fused(),
        gradtx.compress_state("int8"),
        adamw(gradtx, schedule, max_norm),
    )
    return tx, gradtx.value_and_step(loss_fn, tx)


OPTIMIZERS = {"optax": with_optax, "gradtx": with_gradtx, "lean": with_lean_gradtx}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's manual)")
parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2: hub name or folder")
parser.add_argument(
    "--optimizer",
    choices=OPTIMIZERS,
    default="gradtx",
    help="AdamW in float32 from optax or gradtx (the default), or lean: bfloat16 with int8 state",
)
parser.add_argument("--batch", type=int, default=1, help="windows of text a step (default: 1)")
parser.add_argument("--context", type=int, default=128, help="tokens a window (default: 128)")
parser.add_argument(
    "--clip",
    type=float,
    metavar="NORM",
    help="clip by the global norm, which takes gradtx a second backward pass (default: no clip)",
)
parser.add_argument("--steps", type=int, help="how many (default: 16)")
parser.add_argument("--learning-rate", type=float, default=1e-4, help="the peak (default: 1e-4)")
parser.add_argument("--quick", action="store_true", help="3 steps, and less held-out text")
parser.add_argument("--explain", action="store_true", help="say when each gradient is released")
parser.add_argument("--out", type=Path, default="out/finetune", help="for model and checkpoint")
args = parser.parse_args()
steps = (3 if args.quick else 16) if args.steps is None else args.steps
if steps < 2:
    parser.error(f"--steps must be at least 2, one of them for warmup, but is {steps}")
if min(args.batch, args.context) < 1:
    parser.error(f"--batch and --context must be positive, but are {args.batch} and {args.context}")
if args.clip is not None and not args.clip > 0:
    parser.error(f"--clip must be positive, but is {args.clip}. Leave it out for no clip")
if args.explain and args.optimizer == "optax":
    parser.error("--explain needs --optimizer gradtx or lean")
if args.text and not args.text.is_file():
    parser.error(f"--text must be a file, but there is none at {args.text}")

try:
    pretrained = gpt2.Pretrained(args.model)
except ValueError as error:
    parser.error(f"--model: {error}")
positions = pretrained.config["n_positions"]
if args.context > positions:
    parser.error(f"--context must be at most the model's {positions} positions")

if args.text:
    text = args.text.read_text("utf-8")
    texts = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
else:  # Without indentation and line wrapping, which would be most of what there is to learn.
    texts = [" ".join(text.split()) for text in char_model.manual()]
train, held_out = map(pretrained.encode, texts)
if min(len(train), len(held_out)) <= args.context:
    parser.error(f"--text is too short: its last tenth, held out, needs over {args.context} tokens")

out = args.out / args.optimizer
out.mkdir(parents=True, exist_ok=True)
paused_file, state_file = out / "paused.safetensors", out / "optimizer.safetensors"
resuming = state_file.exists()
model = str(pretrained.folder.resolve()) if Path(args.model).is_dir() else args.model
if resuming and (paused := gpt2.metadata_of(paused_file).get("model", model)) != model:
    parser.error(f"{out} holds a paused run of {paused}, not of {model}. Choose another --out")
weights = paused_file if resuming else pretrained.weights
graph, params = nnx.split(gpt2.load(pretrained.config, weights, DTYPES[args.optimizer]))


def loss_of(params, windows):
    logits = nnx.merge(graph, params)(windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def batch_at(step):
    return char_model.batch(train, step, (args.batch,), args.context)


def held_out_loss(params):
    """Takes one window at a time, so that it needs less memory than a train step."""
    count = max(1, HELD_OUT_TOKENS // args.context // (4 if args.quick else 1))
    batches = char_model.batch(held_out, 0, (count, 1), args.context)
    return np.mean([float(jax.jit(loss_of)(params, windows)) for windows in batches])


schedule = gradtx.warmup_cosine_decay_schedule(
    args.learning_rate / 10, args.learning_rate, max(1, steps // 10), steps
)
tx, value_and_step = OPTIMIZERS[args.optimizer](loss_of, schedule, args.clip)
# Without donation, the old parameters and state would stay in memory beside the new ones.
train_step = jax.jit(value_and_step, donate_argnums=(0, 1))

before = held_out_loss(params)
state = gradtx.load_state(state_file, tx, params) if resuming else jax.jit(tx.init)(params)
first = int(gradtx.metrics(state)["step"]) if resuming else 0
if resuming:
    print(f"Resuming at step {first}.")
if args.explain:
    for path, sentence in value_and_step.explain(params, state, batch_at(first)).items():
        print(f"{path}: {sentence}")
jax.block_until_ready(state)
peak_before = peak_memory()

interrupted = threading.Event()  # Ctrl-C takes effect between steps, never in the middle of one.
if args.optimizer != "optax":
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())

seconds = []
with tqdm(range(first, steps), initial=first, total=steps, unit="step") as bar:
    for step in bar:
        start = time.perf_counter()
        loss, params, state = jax.block_until_ready(train_step(params, state, batch_at(step)))
        seconds.append(time.perf_counter() - start)
        bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        if interrupted.is_set():
            break

state_file.unlink(missing_ok=True)  # It marks a whole checkpoint, so it goes first and comes last.
if interrupted.is_set() and first + len(seconds) < steps:
    gpt2.save(paused_file, params, model=model)
    gradtx.save_state(state_file, tx, state, params)
    print(f"Saved at step {first + len(seconds)}. Run the same command to resume.")
    sys.exit(128 + signal.SIGINT)
paused_file.unlink(missing_ok=True)

print(f"Held-out loss: {before:.4f} -> {held_out_loss(params):.4f} nats per token")
timed = seconds[1:] or seconds  # The first step compiles.
print(f"Median step: {np.median(timed):.2f} s for {args.batch * args.context} tokens")
print(f"Peak memory: {peak_memory() / 1e6:.0f} MB ({peak_before / 1e6:.0f} MB before training)")
pretrained.export(out, params)
print(f"Tuned model: {out}")
