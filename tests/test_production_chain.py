"""The chain that opens the manual, with an overflow and a resume on fewer replicas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.helpers import assert_close, at, gradients, random_tree, train

SCHEDULE = gradtx.warmup_cosine_decay_schedule(0.01, 0.1, 1, 10)
MATRICES = gradtx.select(min_ndim=2)
TX = gradtx.chain(
    gradtx.data_parallel("batch", shard_state=True),
    gradtx.dynamic_loss_scale(),
    gradtx.accumulate(4),
    gradtx.master_weights(),
    gradtx.clip_by_global_norm(1.0),
    gradtx.adamw(SCHEDULE, weight_decay=0.1, mask=MATRICES),
)


def run(params, state, grads):
    """Trains on gradients of shape (calls, replicas, ...). Returns the master weights too."""

    def replica(state, grads):
        def call(carry, g):
            scaled = jax.tree.map(lambda x: gradtx.scale_loss(x, carry[1]), g)
            return TX.step(scaled, carry[1], carry[0]), None

        new, state = jax.lax.scan(call, (params, state), grads)[0]
        return new, state, gradtx.master_params(TX, state, new)

    return jax.device_get(jax.pmap(replica, "batch", in_axes=(0, 1))(state, grads))


@pytest.mark.sweep
def test_equals_float32_optax_on_the_whole_batch(tmp_path):
    start, grads = random_tree(dtype=jnp.float16), gradients(17, lead=(4,))
    grads["gain"] = grads["gain"].at[2, 3].set(jnp.inf)

    def fresh(replicas):
        return jax.pmap(lambda _: TX.init(start), "batch")(np.arange(replicas))

    params, state, _ = run(start, fresh(4), at(grads, np.s_[:7]))  # Stops within a window.
    gradtx.save_state(tmp_path / "state", TX, state, start)
    state = gradtx.load_state(tmp_path / "state", TX, start, like=fresh(2))
    pairs = jax.tree.map(lambda g: (g[7:, :2] + g[7:, 2:]) / 2, grads)
    _, state, master = run(at(params, 0), state, pairs)

    def windows(g):
        return np.delete(g, 2, 0).reshape(4, 16, *g.shape[2:]).mean(1)

    adamw = optax.adamw(SCHEDULE, weight_decay=0.1, mask=MATRICES)
    wide = jax.tree.map(lambda x: x.astype("float32"), start)
    reference = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    assert_close(at(master, 1), train(reference, wide, jax.tree.map(windows, grads))[0])
    found = at(gradtx.metrics(state), 0)
    assert (found["step"], found["total_skips"], found["loss_scale"]) == (4, 1, 2**15)
