"""FSDP under jit: the batch, the parameters and the optimizer's state are split over a mesh."""

import argparse
import functools

import char_model
import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a tiny model, for a few seconds")
args = parser.parse_args()
steps, width, layers = (40, 32, 1) if args.quick else (300, 128, 2)

jax.config.update("jax_num_cpu_devices", 4)  # No effect where there is an accelerator.
mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
split, replicated = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
train, held_out = map(char_model.encode, char_model.manual())
model = char_model.Transformer(width, layers)

# No `data_parallel` here: under jit, the compiler adds the collectives.
tx = gradtx.chain(
    gradtx.clip_by_global_norm(1.0),
    gradtx.adamw(3e-3, weight_decay=0.1, mask=gradtx.select(min_ndim=2)),
)

# Parameters and state are born sharded, so neither has to fit on one device.
init = functools.partial(char_model.init, model)
param_shardings = jax.tree.map(
    lambda x: replicated if x.shape[0] % mesh.size else split, jax.eval_shape(init)
)
params = jax.jit(init, out_shardings=param_shardings)()
state_shardings = gradtx.state_shardings(tx, params)
state = jax.jit(tx.init, out_shardings=state_shardings)(params)


@functools.partial(
    jax.jit, out_shardings=(param_shardings, state_shardings, replicated), donate_argnums=(0, 1)
)
def train_step(params, state, windows):
    loss, grads = jax.value_and_grad(char_model.loss, argnums=1)(model, params, windows)
    params, state = tx.step(grads, state, params)
    return params, state, loss


losses = []
for step in range(steps):
    windows = jax.device_put(char_model.batch(train, step, (4 * mesh.size,)), split)
    params, state, loss = train_step(params, state, windows)
    losses.append(float(loss))

for name, tree in {"Parameters": params, "State": state}.items():
    whole = sum(x.nbytes for x in jax.tree.leaves(tree))
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))
    print(
        f"{name}: {held / 1e3:.0f} kB on each of {mesh.size} devices, {whole / 1e3:.0f} kB in all"
    )
print(f"Training loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
print(f"Held-out loss: {char_model.held_out_loss(model, params, held_out):.4f} nats per character")
