"""Data parallelism with ZeRO-1 under pmap: each device keeps a slice of the optimizer's state."""

import argparse
import functools

import char_model
import jax
import numpy as np

import gradtx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a tiny model, for a few seconds")
args = parser.parse_args()
steps, width, layers = (40, 32, 1) if args.quick else (300, 128, 2)

jax.config.update("jax_num_cpu_devices", 4)  # No effect where there is an accelerator.
devices = jax.local_device_count()
train, held_out = map(char_model.encode, char_model.manual())
model = char_model.Transformer(width, layers)

tx = gradtx.chain(
    gradtx.data_parallel("batch", shard_state=True),  # This keyword is all of ZeRO-1.
    gradtx.clip_by_global_norm(1.0),
    gradtx.adamw(3e-3, weight_decay=0.1, mask=gradtx.select(min_ndim=2)),
)

# The parameters are the same everywhere. The state differs by device, so it is made in the map.
init = jax.pmap(lambda _, p: (p, tx.init(p)), "batch", in_axes=(0, None), out_axes=(None, 0))
params, state = init(np.arange(devices), char_model.init(model))


@functools.partial(
    jax.pmap,
    axis_name="batch",
    in_axes=(None, 0, 0),
    out_axes=(None, 0, None),
    donate_argnums=(0, 1),
)
def train_step(params, state, windows):
    loss, grads = jax.value_and_grad(char_model.loss, argnums=1)(model, params, windows)
    params, state = tx.step(grads, state, params)
    return params, state, jax.lax.pmean(loss, "batch")


losses = []
for step in range(steps):
    params, state, loss = train_step(params, state, char_model.batch(train, step, (devices, 4)))
    losses.append(float(loss))

whole = sum(x.nbytes for x in jax.tree.leaves(state))
held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
print(f"Parameters: {sum(x.nbytes for x in jax.tree.leaves(params)) / 1e3:.0f} kB on each device")
print(f"State: {held / 1e3:.0f} kB on each of {devices} devices, {whole / 1e3:.0f} kB in all")
print(f"Training loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
print(f"Held-out loss: {char_model.held_out_loss(model, params, held_out):.4f} nats per character")
