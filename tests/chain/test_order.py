"""A chain that cannot be meant is refused, and its nearest sensible neighbours are not."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import accumulate, chain, compress_state, masked, scale, scale_by_adam, select
from gradtx import optax as drop_in
from tests.helpers import assert_close, train

PARAMS = {"a": np.ones((2, 4), jnp.bfloat16), "b": np.ones((2, 4), jnp.bfloat16)}
A, B = select("a"), select("b")
ADAM, SGD, CLIP = gradtx.adam(0.1), gradtx.sgd(0.1), gradtx.clip_by_global_norm(1.0)
GUARD, LOSS_SCALE = gradtx.skip_nonfinite(), gradtx.dynamic_loss_scale()
DECAY, BY_PATH = gradtx.add_decayed_weights(0.1), gradtx.scale_by_path({"a": 0.5})
WARMUP, LIMIT = gradtx.linear_schedule(0.0, 0.1, 1000), gradtx.keep_params_nonnegative()
MASTER, NOTHING = gradtx.master_weights(), "no optimizer among them"

REFUSED = {
    "clip before loss scale": (chain(CLIP, LOSS_SCALE, ADAM), "loss_scale: clip_by_global_norm"),
    "foreign before loss scale": (chain(optax.clip(1.0), LOSS_SCALE, ADAM), "scaled gradients"),
    "decay after adam": (chain(ADAM, DECAY), "would grow.*before the learning rate"),
    "scheduled decay": (chain(ADAM, gradtx.add_decayed_weights(WARMUP)), "would grow"),
    "decay after a schedule": (chain(gradtx.scale_by_schedule(-1 * WARMUP), DECAY), "would grow"),
    "decay after a group": (chain(masked(ADAM, A), DECAY, masked(SGD, B)), "for 'a'.*would grow"),
    "decay after optax": (chain(optax.adam(0.1), DECAY), "would grow"),
    "warm-up before adam": (chain(gradtx.scale_by_schedule(WARMUP), ADAM), "undoes it"),
    "factor before lars": (chain(BY_PATH, gradtx.lars(0.1)), "undoes it"),
    "factor before adam": (chain(BY_PATH, ADAM), "scale_by_path.*before adam.*undoes it"),
    "factor before lion": (chain(BY_PATH, gradtx.lion(0.1)), "undoes it"),
    "factor before muon": (chain(BY_PATH, gradtx.muon(0.1)), "undoes it"),
    "plateau before adam": (chain(gradtx.reduce_on_plateau(), ADAM), "undoes it"),
    "rate before adam": (chain(gradtx.scale_by_learning_rate(0.1), scale_by_adam()), "undoes it"),
    "two rates": (chain(masked(ADAM, A), SGD), "for 'a'.*uphill again"),
    "scale after constraint": (chain(SGD, LIMIT, scale(2.0)), "nonnegative.*scale changes it"),
    "foreign after constraint": (chain(SGD, LIMIT, optax.scale(2.0)), "changes it afterwards"),
    "scale after average": (chain(SGD, gradtx.average_params(0.5), scale(2.0)), "changes it"),
    "guard after adam": (chain(ADAM, GUARD), "skip_nonfinite.*after adam.*before the optimizer"),
    "guard after optax": (chain(optax.adam(0.1), gradtx.skip_spikes()), "keep a NaN"),
    "accumulate in optax": (optax.chain(accumulate(4), ADAM), f"accumulate.*{NOTHING}"),
    "accumulate a clip": (optax.chain(chain(accumulate(4), CLIP), ADAM), NOTHING),
    "accumulate last": (chain(ADAM, accumulate(4)), NOTHING),
    "compress last": (chain(ADAM, compress_state("int8")), "not the slots of adam"),
    "compress in masked": (chain(masked(compress_state("int8"), A), ADAM), "`mask=`"),
    "compress the rate": (chain(scale_by_adam(), compress_state("int8"), SGD), "slots of"),
    "count last": (chain(ADAM, gradtx.count_per_leaf()), NOTHING),
    "fused in optax": (optax.chain(gradtx.fused(), ADAM), NOTHING),
    "packed last": (chain(ADAM, gradtx.packed()), NOTHING),
    "master in optax": (optax.chain(MASTER, ADAM), NOTHING),
    "master round a part": (chain(MASTER, scale_by_adam()), NOTHING),
    "master in foreign": (chain(optax.masked(chain(MASTER, ADAM), True)), "outer `gradtx.chain`"),
    "tracked in optax": (optax.chain(gradtx.track_norms(), ADAM), NOTHING),
    "tracked too early": (chain(masked(gradtx.track_norms(), A), SGD), "end of its group"),
    "all frozen": (chain(gradtx.freeze(select("*")), ADAM), "selects every parameter"),
}

ALLOWED = {
    "decay before the rate": chain(scale_by_adam(), DECAY, scale(-0.1)),
    "negative decay": chain(ADAM, gradtx.add_decayed_weights(-1 * WARMUP)),
    "decay of other leaves": chain(masked(ADAM, A), masked(chain(DECAY, SGD), B)),
    "factor before sgd": chain(BY_PATH, gradtx.sgd(0.1, 0.9)),
    "factor of other leaves": chain(masked(chain(BY_PATH, SGD), A), masked(ADAM, B)),
    "guard of other leaves": chain(masked(ADAM, A), masked(chain(GUARD, ADAM), B)),
    "a second guard": chain(GUARD, ADAM, gradtx.skip_spikes()),
    "guard without slots before it": chain(gradtx.zero_nans(), SGD, GUARD),
    "nothing to compress": chain(compress_state("int8"), SGD),
    "master last": chain(ADAM, MASTER),
    "ascent": chain(scale_by_adam(), scale(0.1)),
    "maximize": chain(scale(-1.0), ADAM),
    "one player maximizes": chain(masked(scale(-1.0), A), optax.adam(0.1)),
    "decay inside optax's stages": chain(optax.scale_by_adam(), DECAY, optax.scale(-0.1)),
    "a foreign rate": chain(scale_by_adam(), optax.scale(-0.1)),
    "the rest frozen": chain(gradtx.freeze(B), masked(ADAM, A)),
    "the rest zeroed": chain(masked(gradtx.set_to_zero(), B), masked(ADAM, A)),
    "all frozen on purpose": chain(gradtx.freeze(True), ADAM),
}


def trace_step(tx, grads=PARAMS):
    return jax.eval_shape(lambda: tx.step(grads, tx.init(PARAMS), PARAMS))


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_at_init(name):
    tx, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(tx.init, PARAMS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ALLOWED)
def test_it_is_allowed(name):
    assert trace_step(ALLOWED[name])[0]["a"].dtype == jnp.bfloat16


def test_a_refused_chain_still_opens_but_takes_no_step():
    wrong, state = chain(ADAM, GUARD), chain(GUARD, ADAM).init(PARAMS)
    assert pickle.loads(pickle.dumps(wrong)) == gradtx.from_config(gradtx.to_config(wrong)) == wrong
    with pytest.raises(ValueError, match="before the optimizer"):
        wrong.update(PARAMS, state, PARAMS)


@pytest.mark.parametrize(
    ("tx", "paths"),
    [
        (masked(ADAM, A), "'b'"),
        (chain(scale(0.5), masked(ADAM, A)), "'b'"),
        (gradtx.partition({"a": ADAM, "b": CLIP}, {"a": "a", "b": "b"}), "'b'"),
        (chain(masked(ADAM, A), BY_PATH), "'b'"),
        (chain(optax.clip(1.0), masked(ADAM, A)), "'b'"),
        (gradtx.adadelta(), "'a', 'b'"),
        (chain(scale(0.5), scale_by_adam()), "'a', 'b'"),
    ],
)
def test_step_refuses_leaves_that_would_climb(tx, paths):
    with pytest.raises(ValueError, match=f"no learning rate reaches {paths}, so"):
        trace_step(tx)
    jax.eval_shape(lambda: tx.update(PARAMS, tx.init(PARAMS), PARAMS))  # It may be a part.


def test_the_drop_in_keeps_optaxs_meaning():
    def build(x):
        return x.chain(x.masked(x.adam(0.1), {"a": True, "b": False}), x.add_decayed_weights(0.1))

    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    grads = jax.tree.map(lambda x: jnp.ones((3, 2)), params)
    expected = train(build(optax), params, grads)
    assert_close(train(build(drop_in), params, grads, use_step=True), expected)


@pytest.mark.parametrize("front", [gradtx.identity(), gradtx.packed(), accumulate(2)])
def test_a_leaf_may_not_fall_behind_a_shared_count(front):
    with pytest.raises(ValueError, match="adam.*'b' is `None`.*count_per_leaf"):
        trace_step(chain(front, ADAM), PARAMS | {"b": None})


def test_nor_without_params():
    with pytest.raises(ValueError, match="'b' is `None`.*count_per_leaf"):
        ADAM.update(PARAMS | {"b": None}, ADAM.init(PARAMS))


@pytest.mark.parametrize(
    "tx", [gradtx.sgd(0.1, 0.9), gradtx.rmsprop(0.1), chain(gradtx.freeze(B), ADAM)]
)
def test_a_leaf_may_rest_where_no_count_matters(tx):
    assert trace_step(tx, PARAMS | {"b": None})[0]["b"].shape == (2, 4)


def test_with_its_own_count_a_late_leaf_moves_as_in_pytorch():
    tx, params = chain(gradtx.count_per_leaf(), gradtx.adam(1e-2)), {"a": 0.0, "b": 0.0}
    params, state = train(tx, params, {"a": jnp.ones(1000), "b": None}, use_step=True)
    params, _ = train(tx, params, {"a": jnp.ones(20), "b": jnp.ones(20)}, state, use_step=True)
    assert params["b"] == pytest.approx(-0.2, rel=1e-4)
