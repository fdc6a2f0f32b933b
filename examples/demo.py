"""Train a small transformer on Python's manual, in float16, on all devices.

Ctrl-C saves the run, and the same command resumes it.
"""

import argparse
import signal
import sys
import threading
from pathlib import Path

import char_model
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import gradtx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a tiny model, for a few seconds")
parser.add_argument("--out", type=Path, default="out/demo", help="for the plot and the checkpoint")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
steps, width, layers = (150, 32, 1) if args.quick else (1200, 128, 2)

jax.config.update("jax_num_cpu_devices", 2)  # No effect where there is an accelerator.
batch_shape = (jax.local_device_count(), 8)
train, held_out = map(char_model.encode, char_model.manual())
model = char_model.Transformer(width, layers, dtype=jnp.float16)

schedule = gradtx.warmup_cosine_decay_schedule(0.0, 5e-3, steps // 20, steps)
tx = gradtx.chain(
    gradtx.fused(),  # One kernel for each leaf. Without a C compiler, it warns and uses XLA.
    gradtx.data_parallel("batch"),  # Averages the gradients over devices.
    gradtx.dynamic_loss_scale(),  # Unscales them. On overflow, skips everything below.
    gradtx.clip_by_global_norm(1.0),
    gradtx.adamw(schedule, weight_decay=0.1, mask=gradtx.select(min_ndim=2)),
)


def train_step(params, state, windows):
    def scaled_loss(params):
        loss = char_model.loss(model, params, windows)
        return gradtx.scale_loss(loss, state), loss

    grads, loss = jax.grad(scaled_loss, has_aux=True)(params)
    params, state = tx.step(grads, state, params)
    return params, state, {"loss": jax.lax.pmean(loss, "batch"), **gradtx.metrics(state)}


# Only the batch has a device axis. Every device holds the same parameters and state.
train_step = jax.pmap(
    train_step, "batch", in_axes=(None, None, 0), out_axes=None, donate_argnums=(0, 1)
)
everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), "batch"), jax.P())

name = f"{width}x{layers}"
model_file, state_file = args.out / f"{name}.msgpack", args.out / f"{name}.safetensors"
if model_file.exists():
    saved = flax.serialization.msgpack_restore(model_file.read_bytes())
    params, losses = jax.device_put(saved["params"], everywhere), saved["losses"]
    state = gradtx.load_state(state_file, tx, params)
    print(f"Resuming at step {len(losses)}.")
else:
    params, losses = jax.device_put(char_model.init(model), everywhere), []
    state = tx.init(params)

interrupted = threading.Event()  # Ctrl-C takes effect between steps, never in the middle of one.
signal.signal(signal.SIGINT, lambda *_: interrupted.set())

with tqdm(range(len(losses), steps), initial=len(losses), total=steps, unit="step") as bar:
    for step in bar:
        params, state, log = train_step(params, state, char_model.batch(train, step, batch_shape))
        losses.append(float(log["loss"]))
        status = "loss {loss:.3f}, grad norm {grad_norm:.2f}, scale {loss_scale:.0f}"
        bar.set_postfix_str(status.format(**jax.device_get(log)), refresh=False)
        if interrupted.is_set():
            break

model_file.unlink(missing_ok=True)  # It marks a whole checkpoint, so it goes first and comes last.
if interrupted.is_set():
    gradtx.save_state(state_file, tx, state, params)
    draft = model_file.with_suffix(".draft")
    draft.write_bytes(flax.serialization.msgpack_serialize({"params": params, "losses": losses}))
    draft.replace(model_file)
    print(f"Saved at step {len(losses)}. Run the same command to resume.")
    sys.exit(128 + signal.SIGINT)
state_file.unlink(missing_ok=True)
signal.signal(signal.SIGINT, signal.default_int_handler)

final = char_model.held_out_loss(model, params, held_out)
figure = Figure(layout="tight")
axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss (nats per character)"})
axes.plot(np.arange(1, steps + 1), losses, linewidth=0.7, label="training")
axes.plot(steps, final, "o", label="held out")
axes.legend()
figure.savefig(args.out / "loss.png")

print(f"Training loss: {losses[0]:.4f} -> {losses[-1]:.4f}, plotted in {args.out / 'loss.png'}")
print(f"Steps skipped on overflow: {steps - gradtx.metrics(state)['step']}")
print(f"Held-out loss: {final:.4f} nats per character")
prompt = char_model.encode("When a function is called, the interpreter evaluates each of the")
print(f"Sample:\n{char_model.sample(model, params, prompt, 300)}")
