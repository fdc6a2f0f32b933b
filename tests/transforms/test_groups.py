import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from gradtx import chain, select
from tests.helpers import assert_close, assert_same_bits, at, gradients, random_tree, train

PARAMS, GRADS = random_tree(), gradients(20)
LABELS = {"dense": {"w": "fast", "b": "slow"}, "gain": "slow"}


def grouped(library, labels, **kwargs):
    fast = library.chain(library.clip_by_global_norm(0.5), library.adamw(0.1))
    slow = library.sgd(library.linear_schedule(0.1, 0.0, 40), 0.9)
    groups = library.multi_transform({"fast": fast, "slow": slow}, labels, **kwargs)
    return library.chain(library.clip_by_global_norm(3.0), groups)


@pytest.mark.mostly_swept("labels0-*", "labels2-*")
@pytest.mark.parametrize(
    ("labels", "default"),
    [
        (LABELS, None),
        (lambda params: jax.tree.map(lambda x: "fast" if x.ndim == 2 else "slow", params), None),
        ({"fast": select("*/w")}, "slow"),
        ({"fast": select(min_ndim=1) & ~select("*b"), "slow": select("gain") | select("*b")}, None),
    ],
)
def test_partition_matches_optax(labels, default):
    params, state = train(grouped(gradtx, labels, default=default), PARAMS, GRADS)
    assert_close(params, train(grouped(optax, LABELS), PARAMS, GRADS)[0])
    assert state["partition"]["fast"]["adam"]["mu"]["gain"] is None
    found = gradtx.metrics(state)
    assert (found["step"], found["fast/step"]) == (20, 20)
    assert found["slow/learning_rate"] == pytest.approx(0.1 * (1 - 19 / 40))
    assert found["fast/grad_norm"] < 3 < found["grad_norm"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"fast": select("dense/*"), "slow": select("*b", "gain")}, "overlap.*'dense/b'"),
        ({"fast": select("dense/w"), "slow": select("gain")}, "no group takes 'dense/b'"),
        ({"fast": select("w"), "slow": select("gain")}, "matches no.*'dense/w'"),
        ({"fats": select("*")}, "no group 'fats'.*'fast'"),
        ({"dense": "fast", "gain": "fast"}, "no parameter is in the group 'slow'"),
        ({"dense": "fast", "gain": "slwo"}, "'slwo' of 'gain'"),
    ],
)
def test_every_leaf_is_routed_once(labels, message):
    with pytest.raises(ValueError, match=message):
        grouped(gradtx, labels).init(PARAMS)


def test_a_pattern_is_judged_on_the_whole_tree():
    tx = chain(gradtx.freeze(select("gain")), gradtx.adamw(0.1, mask=~select("gain")))
    assert tx.init(PARAMS)["adam"]["mu"]["gain"] is None


def test_frozen_leaves_count_for_nothing():
    rest = chain(gradtx.skip_nonfinite(), gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.1))
    poisoned = GRADS | {"gain": GRADS["gain"] * jnp.nan}
    params, _ = train(chain(gradtx.freeze(select("gain")), rest), PARAMS, poisoned)
    assert_same_bits(params["gain"], PARAMS["gain"])
    assert_close(params["dense"], train(rest, PARAMS["dense"], GRADS["dense"])[0])


def test_masked_and_a_last_freeze_match_optax():
    mask = {"dense": True, "gain": False}

    def build(library):
        held = {"dense": {"w": False, "b": True}, "gain": False}
        inner = library.masked(library.scale_by_adam(), mask)
        return library.chain(inner, library.scale(-0.1), library.freeze(held))

    assert_close(train(build(gradtx), PARAMS, GRADS)[0], train(build(optax), PARAMS, GRADS)[0])


def test_a_selector_is_a_mask_for_optax_too():
    tx = optax.add_decayed_weights(1.0, select("gain"))
    updates, _ = tx.update(at(GRADS, 0), tx.init(PARAMS), PARAMS)
    assert_same_bits(updates, at(GRADS, 0) | {"gain": GRADS["gain"][0] + PARAMS["gain"]})


def test_keywords_like_the_parameters_can_be_masked_too():
    def add(g, state, params=None, *, other):
        return jax.tree.map(jnp.add, g, other), state

    tx = gradtx.masked((lambda p: (), add), select("gain"), mask_compatible_extra_args=True)
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), other=PARAMS)
    assert_same_bits(updates, PARAMS | {"gain": 2 * PARAMS["gain"]})


def test_stages_of_the_whole_tree_are_refused_in_a_group():
    with pytest.raises(ValueError, match="partition: dynamic_loss_scale.*whole tree"):
        gradtx.partition({"a": gradtx.dynamic_loss_scale()}, "a")
    with pytest.raises(ValueError, match="masked: data_parallel.*whole tree"):
        gradtx.masked(gradtx.data_parallel("i"), True)


def test_an_empty_list_of_patterns_is_refused():
    config = {"name": "sgd", "learning_rate": 0.1, "weight_decay": 0.1}
    tx = gradtx.from_config(config | {"mask": {"name": "select", "patterns": []}})
    with pytest.raises(ValueError, match="neither a pattern nor `min_ndim`"):
        tx.init({"w": jnp.ones(2)})
