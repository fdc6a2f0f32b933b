"""Which calls outside `jit` go to Optax's own code."""

import jax
import jax.numpy as jnp
import optax as theirs
import pytest

from gradtx import optax as ours
from gradtx._chain import driver
from tests.helpers import assert_same_bits

W = {"a": jnp.array([1.0, -2.0]), "b": jnp.ones((2, 2))}


@pytest.fixture
def uses_engine(monkeypatch):
    calls, run = [], driver._run
    monkeypatch.setattr(driver, "_run", lambda *args: calls.append(None) or run(*args))

    def check(tx, params, grads=None, around=lambda f: f):
        calls.clear()
        around(tx.update)(params if grads is None else grads, tx.init(params), params)
        return bool(calls)

    return check


@pytest.mark.parametrize(
    "make",
    [
        lambda o: o.sgd(0.1, 0.9),
        lambda o: o.chain(o.clip_by_global_norm(1.0), o.stateless(lambda g, _: g), o.adamw(0.1)),
        lambda o: o.partition({0: o.masked(o.adam(0.1), True), 1: o.sgd(0.1)}, {"a": 0, "b": 1}),
        lambda o: o.inject_hyperparams(o.adam)(0.1),
    ],
)
def test_a_small_float32_tree_takes_optaxs_step_unless_it_is_jitted(make, uses_engine):
    tx, reference = make(ours), make(theirs)
    assert not uses_engine(tx, W)
    updates, state = reference.update(W, reference.init(W), W)
    assert_same_bits(tx.step(W, tx.init(W), W), (theirs.apply_updates(W, updates), state))
    assert uses_engine(tx, W, around=jax.jit)


@pytest.mark.parametrize(
    "params",
    [
        jnp.ones(2, jnp.bfloat16),
        W | {"n": jnp.arange(2)},
        W | {"_overwrite_with_gradient": jnp.ones(1)},
        [jnp.ones(2)] * 5,
    ],
    ids=["half", "integer", "statistic", "many"],
)
def test_other_trees_keep_the_engine(params, uses_engine):
    assert uses_engine(ours.adamw(0.1), params)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ours.adam(0.1, mu_dtype=jnp.bfloat16),
        lambda: ours.chain(ours.clip(1.0), ours.rmsprop(0.1, centered=True)),
        lambda: ours.adam(0.1, b2=0.99999),
        lambda: ours.masked(ours.adamw(0.1, mask=lambda params: True), True),
        lambda: ours.apply_if_finite(ours.sgd(0.1), 1),
        lambda: ours.MultiSteps(ours.sgd(0.1), 2),
    ],
)
def test_so_do_optimizers_whose_results_differ(make, uses_engine):
    assert uses_engine(make(), W)


def test_so_does_a_gradient_that_is_none(uses_engine):
    assert uses_engine(ours.sgd(0.1, 0.9), W, W | {"a": None})


def test_a_derivative_at_a_zero_gradient_is_still_finite():
    tx = ours.adam(0.1)
    assert jnp.isfinite(jax.grad(lambda g: tx.update(g, tx.init(1.0))[0])(jnp.zeros(())))


def test_and_so_is_that_by_a_hyperparameter():
    def update(b2):
        tx = ours.adam(0.1, b2=b2)
        return tx.update(jnp.zeros(()), tx.init(jnp.ones(())))[0]

    assert jnp.isfinite(jax.grad(update)(0.9))
