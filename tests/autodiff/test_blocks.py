"""The gradient of a table or a head, in blocks of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain
from gradtx._autodiff import backward
from tests.autodiff.models import assert_steps_alike, batch, explained

ROWS, WIDTH, IN_BLOCKS = 72, 32, "released in blocks"
ADAMW, CLIP = gradtx.adamw(1e-2, eps=1e-3), gradtx.clip_by_global_norm(0.1)


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    monkeypatch.setattr(backward, "_TABLE", 1024)


def weights(dtype=jnp.float32, rows=ROWS):
    rng = np.random.default_rng(0)
    shapes = {"table": (rows, WIDTH), "head": (WIDTH, ROWS)}
    return {k: jnp.asarray(rng.normal(size=x) / 4, dtype) for k, x in shapes.items()}


def loss_with(lookup=lambda table, ids: table[ids], tied=True):
    def loss(params, tokens):
        # The ids reach most blocks, and some are negative or beyond the table.
        x = jnp.tanh(lookup(params["table"], 9 * tokens - 4))
        logits = (x @ (params["table"].T if tied else params["head"])).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    return loss


CHAINS = {
    "clip": chain(CLIP, gradtx.sgd(0.5, 0.9)),
    "accumulate": chain(gradtx.accumulate(2, "int8"), CLIP, ADAMW),
    "noise": gradtx.noisy_sgd(0.1, key=1),
    "tracked": chain(gradtx.track_norms(), CLIP, ADAMW),
    "int4": chain(gradtx.compress_state("int4"), ADAMW),
    "lean": chain(gradtx.fused(), gradtx.compress_state("int8"), ADAMW),
    "offloaded": chain(gradtx.offload_state(), ADAMW),
}


@pytest.mark.mostly_swept("clip", "noise")
@pytest.mark.parametrize("name", CHAINS)
def test_a_tied_table_is_stepped_in_blocks_to_the_same_result(name):
    params = weights()
    assert explained(loss_with(), CHAINS[name], params)["table"].startswith(IN_BLOCKS)
    assert_steps_alike(loss_with(), CHAINS[name], params)


@pytest.mark.sweep
def test_half_precision_blocks_get_the_noise_and_the_residuals_of_the_whole():
    # In half precision, XLA may round a tied table's two gradients before or after it adds them.
    loss, params = loss_with(tied=False), weights(jnp.bfloat16)
    for tx in ADAMW, chain(gradtx.master_weights(24), ADAMW):
        assert explained(loss, tx, params)["head"].startswith(IN_BLOCKS)
        assert_steps_alike(loss, tx, params)


LOOKUPS = {
    "take": (lambda table, ids: jnp.take(table, ids, axis=0, fill_value=0), True),
    "unsigned": (lambda table, ids: table[(ids % ROWS).astype(jnp.uint8)], True),
    "cast": (lambda table, ids: table.astype(jnp.float16)[ids].astype(table.dtype), True),
    "clipped": (lambda table, ids: table.at[ids].get(mode="clip"), False),
    "columns": (lambda table, ids: table.T[ids % WIDTH, :WIDTH], False),
    "scaled": (lambda table, ids: (3 * table)[ids], False),
}


@pytest.mark.mostly_swept("clipped")
@pytest.mark.parametrize("name", LOOKUPS)
def test_ways_of_looking_rows_up(name):
    lookup, is_cut = LOOKUPS[name]
    loss, tx = loss_with(lookup, tied=False), gradtx.sgd(0.5)
    sentences = explained(loss, tx, weights())
    assert sentences["table"].startswith(IN_BLOCKS) == is_cut
    assert sentences["head"].startswith(IN_BLOCKS)
    assert_steps_alike(loss, tx, weights(), steps=2)


def test_it_stays_whole_where_blocks_would_be_wrong_or_save_nothing():
    def is_cut(tx=ADAMW, rows=ROWS, tokens=8):
        params, step = weights(rows=rows), gradtx.value_and_step(loss_with(), tx)
        sentences = step.explain(params, jax.eval_shape(tx.init, params), batch(0, (tokens,)))
        return sentences["table"].startswith(IN_BLOCKS)

    assert is_cut()
    assert not is_cut(tx=gradtx.lamb(0.1))
    assert not is_cut(rows=73)
    assert not is_cut(tokens=64)  # The logits are larger than the table.
