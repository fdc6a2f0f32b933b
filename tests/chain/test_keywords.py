"""`weight=`, `value=` and `rows=` reach every stage that reads them, or are refused."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradtx
from gradtx import MultiSteps, accumulate, chain, data_parallel, masked, select
from tests.helpers import assert_close, train

SGD, ZERO = gradtx.sgd(1.0), jnp.zeros(())
GRADS, WEIGHTS = jnp.array([1.0, 5]), jnp.array([3.0, 1])
PAIR, PAIR_GRADS = {"a": ZERO, "b": ZERO}, {"a": GRADS, "b": GRADS}
ONES = jnp.ones(2)


@pytest.mark.parametrize("front", [gradtx.identity(), gradtx.packed()])
def test_each_scope_gets_the_weight(front):
    tx = chain(front, *(masked(MultiSteps(SGD, 2), select(name)) for name in "ab"))
    assert train(tx, PAIR, PAIR_GRADS, weight=WEIGHTS)[0] == {"a": -2, "b": -2}


def test_a_weight_that_only_some_leaves_have_had_is_refused():
    tx = chain(masked(MultiSteps(gradtx.scale(1.0), 2), select("a")), accumulate(2), SGD)
    with pytest.raises(ValueError, match="accumulate.*`weight=` to 'a', but not"):
        train(tx, PAIR, PAIR_GRADS, weight=WEIGHTS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(gradtx.clip(9.0), tx),
        lambda tx: optax.named_chain(("x", tx)),
        lambda tx: optax.masked(tx, True),
        lambda tx: optax.apply_if_finite(tx, 3),
        lambda tx: optax.partition({"x": tx}, "x"),
        lambda tx: chain(optax.chain(tx)),
    ],
)
def test_optaxs_wrappers_hand_keywords_on(wrap):
    assert train(wrap(chain(accumulate(2), SGD)), ZERO, GRADS, weight=WEIGHTS)[0] == -2


def test_a_transform_is_a_static_argument_and_can_be_copied():
    tx = chain(accumulate(2), SGD)
    assert jax.jit(lambda tx, w: tx.init(w))(tx, ZERO).keys() == tx.init(ZERO).keys()
    assert pickle.loads(pickle.dumps(tx)) == copy.deepcopy(tx) == tx


@pytest.mark.parametrize(("keywords", "mean"), [({}, 3), ({"weight": WEIGHTS}, 2)])
def test_later_stages_get_the_windows_mean_loss(keywords, mean):
    def echo(updates, state, params, *, value):
        return -value, state

    grads = jnp.ones(4)
    keywords = jax.tree.map(lambda x: jnp.tile(x, 2), keywords | {"value": GRADS})
    for reader in gradtx.polyak_sgd(100.0), (lambda params: (), echo):
        assert train(chain(accumulate(2), reader), ZERO, grads, **keywords)[0] == -2 * mean
    tx = chain(accumulate(2), SGD, gradtx.reduce_on_plateau())
    assert train(tx, ZERO, grads, **keywords)[1]["reduce_on_plateau"]["best_value"] == mean


def test_a_skipped_micro_batch_adds_no_loss():
    tx = chain(gradtx.skip_nonfinite(), accumulate(2), gradtx.polyak_sgd(100.0))
    assert train(tx, ZERO, jnp.array([1, np.nan, 1]), value=jnp.array([1.0, 99, 5]))[0] == -3


@pytest.mark.parametrize("order", [1, -1])
def test_the_loss_is_weighted_across_replicas(order):
    tx = chain(*[data_parallel("i"), accumulate(2)][::order], gradtx.polyak_sgd(100.0))
    values, weights = np.array([[1.0, 2], [4, 8]], "f"), np.array([[4.0, 1], [0, 3]], "f")
    run = jax.vmap(lambda v, w: train(tx, ZERO, ONES, value=v, weight=w)[0], axis_name="i")
    assert_close(run(values, weights), -np.average(values, weights=weights) * ONES)


@pytest.mark.parametrize(("name", "reader"), [("weight", "accumulate"), ("rows", "lazy_rows")])
def test_a_keyword_that_no_stage_reads_is_refused(name, reader):
    with pytest.raises(ValueError, match=f"sgd.step: `{name}=` would have no effect.*{reader}"):
        SGD.step(ONES, SGD.init(ONES), ONES, **{name: 2})


def test_other_libraries_can_hold_a_transform():
    holder = dataclasses.make_dataclass("Holder", ["tx"])(SGD)
    assert dataclasses.asdict(holder) == {"tx": SGD}
    assert "sgd" in repr(nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), SGD, wrt=nnx.Param))


@pytest.mark.parametrize("reader", [optax.polyak_sgd(100.0), optax.chain(gradtx.polyak_sgd(100.0))])
def test_a_reader_inside_an_optax_chain_gets_the_mean_loss(reader):
    assert train(chain(accumulate(2), reader), ZERO, ONES, value=GRADS)[0] == -3


def test_a_reader_gets_the_mean_loss_however_it_asks():
    def echo(updates, state, params, **keywords):
        return -keywords.get("value", 0.0) + 0 * updates, state

    tx = chain(accumulate(2), (lambda params: (), echo), gradtx.scale(1.0))
    assert train(tx, ZERO, ONES, value=GRADS)[0] == -3


def test_a_nan_loss_early_in_a_window_is_not_forgotten():
    tx = chain(accumulate(2), gradtx.polyak_sgd(100.0))
    assert np.isnan(train(tx, ZERO, ONES, value=jnp.array([np.nan, 5]))[0])


def test_a_weight_that_an_optax_chain_could_apply_twice_is_refused():
    tx = optax.chain(data_parallel("i"), MultiSteps(SGD, 2))
    with pytest.raises(ValueError, match="data_parallel reads `weight=`.*one `gradtx.chain`"):
        jax.vmap(lambda g: tx.update(g, tx.init(g), weight=g), axis_name="i")(GRADS)


def test_update_refuses_it_too_unless_it_may_be_another_parts():
    with pytest.raises(ValueError, match="`rows=` would have no effect"):
        SGD.update(ONES, SGD.init(ONES), rows={"": [0]})
    tx = optax.chain(gradtx.clip(9.0), chain(accumulate(2), SGD))
    assert train(tx, ZERO, GRADS, weight=WEIGHTS)[0] == -2


def test_a_group_of_optax_may_ignore_the_weight_or_be_frozen():
    frozen = chain(gradtx.freeze(select("b")), SGD)
    tx = optax.partition({"a": chain(accumulate(2), SGD), "b": frozen}, {"a": "a", "b": "b"})
    assert train(tx, PAIR, PAIR_GRADS, weight=WEIGHTS)[0] == {"a": -2, "b": 0}


def test_a_misspelt_keyword_is_refused():
    tx = chain(accumulate(2), SGD)
    with pytest.raises(ValueError, match="`weights=`. Did you mean `weight=`"):
        tx.step(ZERO, tx.init(ZERO), ZERO, weights=3.0)
    assert tx.step(ZERO, tx.init(ZERO), ZERO, weight_decay=3.0)[0] == 0  # Another part's, maybe.
