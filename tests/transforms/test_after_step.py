import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain, select
from tests.helpers import assert_close, gradients, random_tree, train

PARAMS, GRADS = random_tree(), gradients(30)


@pytest.mark.device
@pytest.mark.parametrize("every", [None, 4])
def test_the_average_follows_its_formula_and_constraints_come_after(every):
    limit = gradtx.constrain(lambda w: jnp.clip(w, -1, 1))
    tx = chain(gradtx.sgd(0.1), gradtx.average_params(0.8, every), limit)
    weights, grads = np.asarray(PARAMS["dense"]["w"]), np.asarray(GRADS["dense"]["w"])
    params, state = train(tx, weights, grads)
    average = None
    for t, g in enumerate(grads, 1):
        weights = weights - 0.1 * g
        average = weights if t == 1 else 0.8 * average + 0.2 * weights
        weights = np.clip(average if every and t % every == 0 else weights, -1, 1)
    assert_close((params, gradtx.averaged_params(tx, state, params)), (weights, average))


def test_the_average_is_the_same_when_packed_grouped_or_frozen():
    shapes = {"a": (3,), "b": (3,), "c": (3,), "d": (3,)}
    start, grads = random_tree(0, shapes), gradients(5, shapes)
    inner = chain(gradtx.sgd(0.1), gradtx.average_params(0.8))
    tx = chain(gradtx.freeze(select("a")), gradtx.packed(), gradtx.partition({0: inner}, 0))
    params, state = train(tx, start, grads)
    plain, plain_state = train(inner, start, grads)
    expected = gradtx.averaged_params(inner, plain_state, plain) | {"a": start["a"]}
    assert_close(gradtx.averaged_params(tx, state, params), expected)
    with pytest.raises(ValueError, match="no average_params"):
        gradtx.averaged_params(gradtx.sgd(0.1), state, params)


def test_one_of_two_averages_is_chosen_by_name():
    tx = chain(gradtx.sgd(1.0), gradtx.average_params(0.5), gradtx.average_params(0.75))
    w, state = train(tx, jnp.zeros(()), jnp.ones(2))
    assert gradtx.averaged_params(tx, state, w, stage="average_params") == -1.5
    assert gradtx.averaged_params(tx, state, w, stage="average_params_2") == -1.25
    with pytest.raises(ValueError, match="both 'average_params' and 'average_params_2'.*stage="):
        gradtx.averaged_params(tx, state, w)
    with pytest.raises(ValueError, match="one of 'average_params', 'average_params_2'"):
        gradtx.averaged_params(tx, state, w, stage="slow")
    with pytest.raises(ValueError, match=r"averaged_params: .*\(tx, state, params\)"):
        gradtx.averaged_params(tx, w, state)


def test_averages_in_different_groups_are_read_together():
    inner, labels = chain(gradtx.sgd(1.0), gradtx.average_params(0.5)), {"a": "a", "b": "b"}
    tx = gradtx.partition({"a": inner, "b": inner}, labels)
    w, state = train(tx, dict.fromkeys("ab", jnp.zeros(())), dict.fromkeys("ab", jnp.ones(2)))
    with warnings.catch_warnings(action="error"):
        assert gradtx.averaged_params(tx, state, w) == {"a": -1.5, "b": -1.5}
    assert gradtx.averaged_params(tx, state, w, stage="b/average_params") == {"a": -2, "b": -1.5}


@pytest.mark.parametrize("pass_tx", [False, True])
def test_one_of_two_schedule_free_stages_is_chosen_by_name(pass_tx):
    tx = gradtx.schedule_free(gradtx.schedule_free_sgd(1.0, b1=0.5), 1.0, b1=0.25)
    w, state = train(tx, jnp.zeros(()), jnp.ones(3))
    options = {"tx": tx} if pass_tx else {}
    for name, b1 in ("schedule_free", 0.5), ("schedule_free_2", 0.25):
        x = gradtx.schedule_free_eval_params(state, w, stage=name, **options)
        assert_close(b1 * x + (1 - b1) * state[name]["z"], w)
    with pytest.raises(ValueError, match="both 'schedule_free' and 'schedule_free_2'"):
        gradtx.schedule_free_eval_params(state, w, **options)


def test_a_constraint_sees_whole_arrays_and_only_its_mask():
    unit = gradtx.constrain(lambda w: w / jnp.linalg.norm(w, axis=0), select("*/w"))
    params, _ = train(chain(gradtx.adam(0.1), unit), PARAMS, GRADS)
    assert_close(np.linalg.norm(params["dense"]["w"], axis=0), np.ones(36))
    assert_close(params["gain"], train(gradtx.adam(0.1), PARAMS, GRADS)[0]["gain"])


@pytest.mark.device
def test_nonnegative_matches_optax():
    ours, theirs = (x.chain(x.sgd(0.5), x.keep_params_nonnegative()) for x in (gradtx, optax))
    params = train(ours, PARAMS, GRADS)[0]
    assert min(x.min() for x in jax.tree.leaves(params)) == 0
    assert_close(params, train(theirs, PARAMS, GRADS)[0])


def test_they_must_follow_the_optimizer():
    with pytest.raises(ValueError, match="average_params.*after adam"):
        chain(gradtx.average_params(0.9), gradtx.adam(0.1))


@pytest.mark.device
@pytest.mark.parametrize(
    "settings",
    [{"patience": 2}, {"patience": 1, "cooldown": 2, "accumulation_size": 2, "min_scale": 0.1}],
)
def test_reduce_on_plateau_matches_optax(settings):
    losses = jnp.maximum(jnp.linspace(2, -1, 30), 1) + 0.01 * random_tree(3, (30,))
    ours = chain(gradtx.sgd(0.1), gradtx.reduce_on_plateau(0.5, **settings))
    theirs = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(0.5, **settings))
    (params, state), (expected, their_state) = (
        train(tx, PARAMS, GRADS, value=losses) for tx in (ours, theirs)
    )
    assert_close(params, expected)
    assert gradtx.metrics(state)["plateau_scale"] == their_state[1].scale < 1
    with pytest.raises(ValueError, match="reduce_on_plateau.*value=loss"):
        ours.update(PARAMS, state)


def test_before_the_first_step_the_average_is_the_current_weights():
    tx = gradtx.chain(gradtx.sgd(1.0), gradtx.average_params(0.5))
    state, pretrained = tx.init(jnp.zeros(2)), jnp.ones(2)
    assert gradtx.averaged_params(tx, state, pretrained).tolist() == [1, 1]
    _, state = tx.step(jnp.full(2, 0.25), state, pretrained)
    assert gradtx.averaged_params(tx, state, pretrained).tolist() == [0.75, 0.75]
    abstract = jax.ShapeDtypeStruct((2,), jnp.float32)
    assert gradtx.averaged_params(tx, state, abstract).tolist() == [0.75, 0.75]
