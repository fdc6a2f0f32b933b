"""Fine-tune all of GPT-2 in Flax NNX, with accumulation, a clip, AdamW and a moving average.

Compare the optimizers' peak memory on a short batch (the default) and on a long one
(--context 1024 --loss-chunk 256). Ctrl-C saves a gradtx or lean run, and the same command resumes
it. A finished run writes the averaged weights to a folder that --model and Hugging Face's
transformers can load.
"""

import argparse
import math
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
import gradtx.flax

DTYPES = {"optax": jnp.float32, "gradtx": jnp.float32, "lean": jnp.bfloat16}
HELD_OUT_TOKENS = 2048


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's manual)")
parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2: hub name or folder")
parser.add_argument(
    "--optimizer",
    choices=DTYPES,
    default="gradtx",
    help="optax or gradtx (the default) in float32, or lean: bfloat16 weights and 8-bit state",
)
parser.add_argument("--batch", type=int, default=1, help="windows a micro-batch (default: 1)")
parser.add_argument("--context", type=int, default=128, help="tokens a window (default: 128)")
parser.add_argument(
    "--accumulate", type=int, default=4, metavar="K", help="micro-batches a step (default: 4)"
)
parser.add_argument(
    "--clip",
    type=float,
    default=1.0,
    metavar="NORM",
    help="the gradient's largest global norm, or inf for no clip (default: 1)",
)
parser.add_argument(
    "--average",
    type=float,
    default=0.9,
    metavar="DECAY",
    help="of the weights' moving average, which is evaluated and exported (default: 0.9)",
)
parser.add_argument(
    "--loss-chunk",
    type=int,
    metavar="TOKENS",
    help="compute the logits of so many tokens at a time (default: all at once)",
)
parser.add_argument("--steps", type=int, help="of the optimizer (default: 16)")
parser.add_argument("--learning-rate", type=float, default=1e-4, help="the peak (default: 1e-4)")
parser.add_argument("--quick", action="store_true", help="3 steps, and less held-out text")
parser.add_argument("--explain", action="store_true", help="say what the step keeps in memory")
parser.add_argument("--out", type=Path, default="out/finetune", help="for model and checkpoint")
args = parser.parse_args()
steps = (3 if args.quick else 16) if args.steps is None else args.steps
if steps < 2:
    parser.error(f"--steps must be at least 2, one of them for warmup, but is {steps}")
if min(args.batch, args.context) < 1:
    parser.error(f"--batch and --context must be positive, but are {args.batch} and {args.context}")
if args.accumulate < 1:
    parser.error(f"--accumulate must be positive, but is {args.accumulate}. For none, pass 1")
if not args.clip > 0:
    parser.error(f"--clip must be positive, but is {args.clip}. For no clip, pass inf")
if not 0 <= args.average < 1:
    parser.error(
        f"--average must be in [0, 1), but is {args.average}. For the last weights, pass 0"
    )
if args.loss_chunk is not None and args.loss_chunk < 1:
    parser.error(f"--loss-chunk must be positive, but is {args.loss_chunk}. Or leave it out")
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
source = str(pretrained.folder.resolve()) if Path(args.model).is_dir() else args.model
if resuming and (paused := gpt2.metadata_of(paused_file).get("model", source)) != source:
    parser.error(f"{out} holds a paused run of {paused}, not of {source}. Choose another --out")
weights = paused_file if resuming else pretrained.weights
model = gpt2.load(pretrained.config, weights, DTYPES[args.optimizer])
graph = nnx.graphdef(model)


def loss_of(model, windows):
    features, targets = model.features(windows[:, :-1]), windows[:, 1:]
    if args.loss_chunk:
        return gpt2.chunked_loss(features, model.wte.embedding[...], targets, args.loss_chunk)
    return gpt2.token_losses(features, model.wte.embedding[...], targets).mean()


def loss_of_params(params, windows):
    return loss_of(nnx.merge(graph, params), windows)


def micro_batches(step):
    return char_model.batch(train, step, (args.accumulate, args.batch), args.context)


def held_out_loss(params):
    """Takes one window at a time, so that it needs less memory than a train step."""
    count = max(1, HELD_OUT_TOKENS // args.context // (4 if args.quick else 1))
    batches = char_model.batch(held_out, 0, (count, 1), args.context)
    return np.mean([float(jax.jit(loss_of_params)(params, windows)) for windows in batches])


def clipped_adamw(library):
    """What every run does with the mean gradient. `library` is `gradtx` or `optax`."""
    schedule = library.warmup_cosine_decay_schedule(
        args.learning_rate / 10, args.learning_rate, max(1, steps // 10), steps
    )
    adamw = library.adamw(schedule, weight_decay=0.1, mask=gpt2.decay_mask)
    if math.isinf(args.clip):
        return adamw
    return library.chain(library.clip_by_global_norm(args.clip), adamw)


class WithGradtx:
    """Each layer's gradient goes into the accumulator as soon as it exists, and is then freed."""

    def __init__(self):
        if args.optimizer == "lean":
            self.tx = gradtx.chain(
                gradtx.fused(),
                gradtx.compress_state("int8"),
                gradtx.accumulate(args.accumulate, dtype="int8"),
                clipped_adamw(gradtx),
                gradtx.average_params(args.average, dtype="bfloat16"),
            )
        else:
            self.tx = gradtx.chain(
                gradtx.accumulate(args.accumulate),
                clipped_adamw(gradtx),
                gradtx.average_params(args.average),
            )

        def create(model):
            return gradtx.flax.Optimizer(model, self.tx, wrt=nnx.Param)

        if resuming:  # From shapes alone, so that no fresh state lies beside the loaded one.
            self.optimizer = nnx.eval_shape(create, model)
            gradtx.flax.load_optimizer(state_file, self.optimizer, model)
        else:
            self.optimizer = create(model)

    # Without donation, the old weights and state would stay in memory beside the new ones.
    @staticmethod
    @nnx.jit(donate_argnums=(0, 1))
    def micro_step(model, optimizer, windows):
        return optimizer.value_and_step(loss_of, model, windows)

    def step(self, step):
        return [self.micro_step(model, self.optimizer, x) for x in micro_batches(step)]

    def averaged(self):
        """The moving average, written over the model's weights so that it takes no memory."""

        def read(params, state):
            return gradtx.averaged_params(self.tx, state, params)

        read = jax.jit(read, donate_argnums=0, keep_unused=True)
        return read(nnx.state(model), self.optimizer.opt_state)


class WithOptax:
    """The same arithmetic. All the gradients of a micro-batch exist before the first is used."""

    def __init__(self):
        tx = optax.MultiSteps(clipped_adamw(optax), args.accumulate)
        self.optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        self.average = jax.tree.map(jnp.copy, nnx.state(model))

    @staticmethod
    @nnx.jit(donate_argnums=(0, 1))
    def micro_step(model, optimizer, windows):
        # `nnx.value_and_grad` would take more memory: it writes back a copy of the scanned layers.
        loss, grads = jax.value_and_grad(loss_of_params)(nnx.state(model), windows)
        optimizer.update(model, grads)
        return loss

    mix = staticmethod(jax.jit(optax.incremental_update, donate_argnums=1))

    def step(self, step):
        losses = [self.micro_step(model, self.optimizer, x) for x in micro_batches(step)]
        share = 1 - args.average if step else 1.0  # It starts as the weights after the first step.
        self.average = jax.block_until_ready(self.mix(nnx.state(model), self.average, share))
        return losses

    def averaged(self):
        return self.average


before = held_out_loss(nnx.state(model))
trainer = WithOptax() if args.optimizer == "optax" else WithGradtx()
first = int(gradtx.metrics(trainer.optimizer)["step"]) if resuming else 0
if resuming:
    print(f"Resuming at step {first}.")
if args.explain:
    shapes = jax.eval_shape(lambda params: (params, trainer.tx.init(params)), nnx.state(model))
    print(gradtx.value_and_step(loss_of_params, trainer.tx).explain(*shapes, micro_batches(0)[0]))
jax.block_until_ready(nnx.state(trainer.optimizer))
peak_before = peak_memory()

interrupted = threading.Event()  # Ctrl-C takes effect between steps, never in the middle of one.
if args.optimizer != "optax":
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())

seconds = []
with tqdm(range(first, steps), initial=first, total=steps, unit="step") as bar:
    for step in bar:
        start = time.perf_counter()
        loss = np.mean(trainer.step(step))  # This waits for the step to end.
        seconds.append(time.perf_counter() - start)
        bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        if interrupted.is_set():
            break

state_file.unlink(missing_ok=True)  # It marks a whole checkpoint, so it goes first and comes last.
if interrupted.is_set() and first + len(seconds) < steps:
    gpt2.save(paused_file, nnx.state(model), model=source)
    gradtx.flax.save_optimizer(state_file, trainer.optimizer, model)
    print(f"Saved at step {first + len(seconds)}. Run the same command to resume.")
    sys.exit(128 + signal.SIGINT)
paused_file.unlink(missing_ok=True)

averaged = jax.block_until_ready(trainer.averaged())
del trainer.optimizer  # Frees its state.
print(f"Held-out loss: {before:.4f} -> {held_out_loss(averaged):.4f} nats per token")
timed = seconds[1:] or seconds  # The first step compiles.
tokens = args.accumulate * args.batch * args.context
print(f"Median step: {np.median(timed):.3f} s for {tokens} tokens")
print(f"Peak memory: {peak_memory() / 1e6:.0f} MB ({peak_before / 1e6:.0f} MB before training)")
pretrained.export(out, averaged)
print(f"Tuned model: {out}")
