"""Fit an Equinox network to a real landscape, and predict its height at points it has not seen.

The data is the elevation model of the Jacksboro fault, Tennessee, that ships with Matplotlib.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.cbook import get_sample_data

import gradtx


class Terrain(eqx.Module):
    """Height from position, through fixed random Fourier features."""

    frequencies: jax.Array
    mlp: eqx.nn.MLP

    def __init__(self, width, key):
        first, second = jax.random.split(key)
        self.frequencies = 40 * jax.random.normal(first, (width, 2))
        self.mlp = eqx.nn.MLP(2 * width, "scalar", width, depth=3, key=second)

    def __call__(self, position):
        phases = self.frequencies @ position
        return self.mlp(jnp.concatenate([jnp.sin(phases), jnp.cos(phases)]))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a tiny model, for a few seconds")
args = parser.parse_args()
steps, width = (200, 32) if args.quick else (4000, 128)

metres = get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype(np.float32)
positions = np.indices(metres.shape, np.float32).reshape(2, -1).T / max(metres.shape)
heights = (metres.ravel() - metres.mean()) / metres.std()
rng = np.random.default_rng(0)
held_out, train = np.split(rng.permutation(heights.size), [heights.size // 10])

schedule = gradtx.warmup_cosine_decay_schedule(0.0, 1e-2, steps // 20, steps)
tx = gradtx.chain(
    gradtx.freeze(gradtx.select("frequencies")),  # A path is a module's field names joined by "/".
    gradtx.clip_by_global_norm(1.0),
    gradtx.adamw(schedule, weight_decay=0.01, mask=gradtx.select("mlp/*/weight")),
)
model = Terrain(width, jax.random.key(0))
state = tx.init(eqx.filter(model, eqx.is_array))


@eqx.filter_jit
def squared_error(model, positions, heights):
    return jnp.mean((jax.vmap(model)(positions) - heights) ** 2)


@eqx.filter_jit(donate="all-except-first")
def train_step(batch, model, state):
    grads = eqx.filter_grad(squared_error)(model, *batch)
    updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state


def held_out_error(model):
    return metres.std() * np.sqrt(squared_error(model, positions[held_out], heights[held_out]))


before = held_out_error(model)
for _ in range(steps):
    points = rng.choice(train, 512)
    model, state = train_step((positions[points], heights[points]), model, state)
print(f"Held-out error: {before:.1f} -> {held_out_error(model):.1f} m (root mean square)")
