"""Fine-tune distilgpt2 in Flax NNX, in bfloat16 with master weights, on a text of your choice.

Ctrl-C saves a gradtx run, and the same command resumes it.
"""

import argparse
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import char_model
import gpt2
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from flax import nnx
from tqdm import tqdm

import gradtx

ACCUMULATE, BATCH, CONTEXT = 4, 1, 128


def with_gradtx(schedule):
    """The optimizer, its step, and each parameter's dtype: all bfloat16."""
    tx = gradtx.chain(
        gradtx.freeze(gradtx.select("wte/*", "wpe/*")),
        gradtx.accumulate(ACCUMULATE),
        gradtx.master_weights(),
        gradtx.clip_by_global_norm(1.0),
        gradtx.adamw(schedule, weight_decay=0.1, mask=gradtx.select(min_ndim=2)),
    )
    return tx, tx.step, lambda name: jnp.bfloat16


def with_optax(schedule):
    """The same in Optax. Trained parameters are their own float32 masters, cast at each use."""

    def labels(params):
        return nnx.map_state(lambda path, _: "frozen" if is_frozen(path[0]) else "trained", params)

    def matrices(params):
        return jax.tree.map(lambda x: x.ndim >= 2, params)

    def is_frozen(name):
        return name.startswith(("wte", "wpe"))

    def step(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    inner = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1, mask=matrices)
    )
    trained = optax.MultiSteps(inner, ACCUMULATE)
    tx = optax.partition({"trained": trained, "frozen": optax.set_to_zero()}, labels)
    return tx, step, lambda name: jnp.bfloat16 if is_frozen(name) else jnp.float32


def peak_memory():
    """Bytes: an accelerator's own figure, or on CPU the peak resident size of this process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (sys.platform == "darwin" or 1024)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's manual)")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2: hub name or folder")
parser.add_argument("--optimizer", choices=["gradtx", "optax"], default="gradtx")
parser.add_argument("--steps", type=int, help=f"steps of {ACCUMULATE} batches each (default: 16)")
parser.add_argument("--learning-rate", type=float, default=1e-4, help="the peak (default: 1e-4)")
parser.add_argument("--quick", action="store_true", help="3 steps, and less held-out text")
parser.add_argument("--out", type=Path, default="out/finetune", help="for weights and checkpoint")
args = parser.parse_args()
steps = (3 if args.quick else 16) if args.steps is None else args.steps
if steps < 2:
    parser.error(f"--steps must be at least 2, one of them for warmup, but is {steps}")
if args.text and not args.text.is_file():
    parser.error(f"--text must be a file, but there is none at {args.text}")

folder = Path(args.model)
if not folder.is_dir():
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(huggingface_hub.snapshot_download(args.model, allow_patterns=files))

if args.text:
    text = args.text.read_text("utf-8")
    texts = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
else:  # Without indentation and line wrapping, which would be most of what there is to learn.
    texts = [" ".join(text.split()) for text in char_model.manual()]
tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
train, held_out = (np.array(tokenizer.encode(text).ids, np.int32) for text in texts)
if min(len(train), len(held_out)) <= CONTEXT:
    parser.error(f"--text is too short: its last tenth, held out, needs over {CONTEXT} tokens")

schedule = gradtx.warmup_cosine_decay_schedule(
    args.learning_rate / 10, args.learning_rate, max(1, steps // 10), steps
)
build = with_gradtx if args.optimizer == "gradtx" else with_optax
tx, optimizer_step, param_dtype = build(schedule)

out = args.out / args.optimizer
out.mkdir(parents=True, exist_ok=True)
paused_file, state_file = out / "paused.safetensors", out / "optimizer.safetensors"
resuming = state_file.exists()
weights = paused_file if resuming else folder / "model.safetensors"
graph, params = nnx.split(gpt2.load(folder / "config.json", weights, jnp.bfloat16, param_dtype))
state = gradtx.load_state(state_file, tx, params) if resuming else tx.init(params)
first = int(gradtx.metrics(state)["step"]) if resuming else 0
if resuming:
    print(f"Resuming at step {first}.")


@jax.jit
def loss_of(params, windows):
    logits = nnx.merge(graph, params)(windows[:, :-1])
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), windows[:, 1:, None], axis=-1).mean()


@jax.jit(donate_argnums=(0, 1))
def train_step(params, state, windows):
    loss, grads = jax.value_and_grad(loss_of)(params, windows)
    params, state = optimizer_step(grads, state, params)
    return params, state, loss


def held_out_loss(params):
    batches = char_model.batch(held_out, 0, (4 if args.quick else 16, BATCH), CONTEXT)
    return np.mean([float(loss_of(params, windows)) for windows in batches])


interrupted = threading.Event()  # Ctrl-C takes effect between steps, never in the middle of one.
if args.optimizer == "gradtx":
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())

before, seconds = held_out_loss(params), []
with tqdm(range(first, steps), initial=first, total=steps, unit="step") as bar:
    for step in bar:
        start = time.perf_counter()
        for windows in char_model.batch(train, step, (ACCUMULATE, BATCH), CONTEXT):
            params, state, loss = jax.block_until_ready(train_step(params, state, windows))
        seconds.append(time.perf_counter() - start)
        bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        if interrupted.is_set():
            break

state_file.unlink(missing_ok=True)  # It marks a whole checkpoint, so it goes first and comes last.
if interrupted.is_set() and first + len(seconds) < steps:
    gpt2.save(paused_file, params)
    gradtx.save_state(state_file, tx, state, params)
    print(f"Saved at step {first + len(seconds)}. Run the same command to resume.")
    sys.exit(128 + signal.SIGINT)
paused_file.unlink(missing_ok=True)

print(f"Held-out loss: {before:.4f} -> {held_out_loss(params):.4f} nats per token")
print(f"Median step: {np.median(seconds):.2f} s for {ACCUMULATE * BATCH * CONTEXT} tokens")
print(f"Peak memory: {peak_memory() / 1e6:.0f} MB")
gpt2.save(out / "model.safetensors", params)
print(f"Weights: {out / 'model.safetensors'}")
