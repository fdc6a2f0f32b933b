"""The evaluation weights of schedule-free training, in every layout of the state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.helpers import assert_close, assert_same_bits, at, gradients, on_host, random_tree, train

SHAPES = {"a": (5,), "b": (5,)}
PARAMS, GRADS = random_tree(0, SHAPES), gradients(12, SHAPES)
RATE = optax.linear_schedule(0.02, 0.2, 6)
TX = gradtx.schedule_free(gradtx.rmsprop(RATE), RATE, 0.8)


@pytest.fixture(scope="module")
def expected():
    theirs = optax.contrib.schedule_free(optax.rmsprop(RATE), RATE, 0.8)
    with on_host():
        params, state = train(theirs, PARAMS, GRADS)
        return jax.device_get(optax.contrib.schedule_free_eval_params(state, params))


@pytest.mark.mostly_swept("alone", "foreign chain")
@pytest.mark.device
@pytest.mark.parametrize(
    "tx",
    [
        TX,
        gradtx.schedule_free(optax.rmsprop(RATE), RATE, 0.8),
        gradtx.partition({"a": TX, "b": TX}, {"a": "a", "b": "b"}),
        optax.chain(TX),
    ],
    ids=["alone", "foreign base", "groups", "foreign chain"],
)
def test_evaluation_weights_equal_optax(tx, expected):
    params, state = train(tx, PARAMS, GRADS)
    assert_close(gradtx.schedule_free_eval_params(state, params), expected)


def test_packed_needs_the_optimizer(expected):
    tx = gradtx.chain(gradtx.packed(), TX)
    params, state = train(tx, PARAMS, GRADS)
    assert_close(gradtx.schedule_free_eval_params(state, params, tx=tx), expected)
    with pytest.raises(ValueError, match="'z' of 'a' has shape .* pass the optimizer as `tx=`"):
        gradtx.schedule_free_eval_params(state, params)


def test_shards_need_the_optimizer(expected):
    tx = gradtx.chain(gradtx.data_parallel("x", shard_state=True), TX)

    def replica(_):
        params, state = train(tx, PARAMS, GRADS)
        with pytest.raises(ValueError, match="pass the optimizer as `tx=`"):
            gradtx.schedule_free_eval_params(state, params)
        return gradtx.schedule_free_eval_params(state, params, tx=tx)

    assert_close(at(jax.pmap(replica, "x")(np.zeros(2)), 1), expected)


@pytest.mark.device
def test_master_weights_lose_no_bits(expected):
    tx = gradtx.chain(gradtx.master_weights(), TX)
    state = tx.init(jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS))
    params, state = gradtx.with_master_params(tx, state, PARAMS)
    params, state = train(tx, params, GRADS, state, use_step=True)
    masters = gradtx.master_params(tx, state, params)
    assert_close(gradtx.schedule_free_eval_params(state, masters), expected)
    rounded = gradtx.schedule_free_eval_params(state, params)
    assert rounded["a"].dtype == jnp.bfloat16
    assert_close(rounded, expected, 2.0**-7)


def test_frozen_leaves_are_returned_as_they_are(expected):
    params, state = train(gradtx.chain(gradtx.freeze(gradtx.select("a")), TX), PARAMS, GRADS)
    found = gradtx.schedule_free_eval_params(state, params)
    assert_same_bits(found["a"], PARAMS["a"])
    assert_close(found["b"], expected["b"])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no schedule_free stage"):
        gradtx.schedule_free_eval_params(gradtx.adam(0.1).init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match=r"`b1` must be a number in \(0, 1\]"):
        gradtx.schedule_free_adamw(b1=0.0)
    with pytest.raises(ValueError, match="`warmup_steps` or a schedule"):
        gradtx.schedule_free_sgd(RATE, 10)
