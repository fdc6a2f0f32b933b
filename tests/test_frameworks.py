"""Flax Linen, Flax NNX and Equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import gradtx
from gradtx import chain, select
from tests.helpers import assert_close, assert_same_bits, random_tree

X = random_tree(0, (8, 8))


def ours(*wrappers, mask):
    adamw = gradtx.adamw(0.01, weight_decay=0.5, mask=mask)
    return chain(*wrappers, gradtx.clip_by_global_norm(1.0), adamw)


def theirs():
    def matrices(params):
        return jax.tree.map(lambda x: x.ndim == 2, params)

    adamw = optax.adamw(0.01, weight_decay=0.5, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


WRAPPERS = pytest.mark.parametrize(
    ("wrappers", "tol"),
    [
        ((), 1e-5),
        ((gradtx.packed(), gradtx.skip_nonfinite(), gradtx.master_weights()), 1e-5),
        ((gradtx.compress_state("int8"), gradtx.inject_hyperparams(gradtx.scale)(1.0)), 1e-2),
    ],
)


@pytest.mark.mostly_swept("wrappers1-*")
@WRAPPERS
def test_linen_train_state_with_partitioned_boxes(wrappers, tol):
    boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
    model = nn.Sequential([nn.Dense(8, kernel_init=boxed), nn.Dense(8, kernel_init=boxed)])
    params = model.init(jax.random.key(0), X)["params"]

    @jax.jit
    def step(state):
        grads = jax.grad(lambda p: jnp.mean(model.apply({"params": p}, X) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    def run(tx):
        return step(step(TrainState.create(apply_fn=None, params=params, tx=tx))).params

    assert_close(run(ours(*wrappers, mask=select("layers_?/kernel"))), run(theirs()), tol)


@pytest.mark.mostly_swept("wrappers2-*")
@WRAPPERS
def test_nnx_optimizer(wrappers, tol):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.mean(m(X) ** 2))(model))

    def run(tx):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(3):
            step(model, optimizer)
        return jax.tree.leaves(nnx.state(model)), optimizer.opt_state

    params, state = run(ours(*wrappers, mask=select("layers/?/kernel")))
    assert gradtx.metrics(state)["step"] == 3
    assert_close(params, run(theirs())[0], tol)


def test_nnx_with_frozen_leaves_rows_and_a_loss_scale():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(9, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
    tx = chain(gradtx.freeze(select("*/kernel")), gradtx.dynamic_loss_scale(), gradtx.adamw(0.1))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    table, kernel = model.layers[0].embedding[...], model.layers[1].kernel[...]

    @nnx.jit
    def step(model, optimizer):
        graph, params = nnx.split(model)

        def loss(params):
            value = jnp.sum(nnx.merge(graph, params)(jnp.array([2, 2, 5])))
            return gradtx.scale_loss(value, optimizer.opt_state)

        optimizer.update(model, gradtx.value_and_row_grad(loss, select("*embedding"))(params)[1])

    step(model, optimizer)
    assert np.flatnonzero((model.layers[0].embedding[...] != table).any(1)).tolist() == [2, 5]
    assert_same_bits(model.layers[1].kernel[...], kernel)


@pytest.mark.mostly_swept("wrappers1-*")
@WRAPPERS
def test_equinox(wrappers, tol):
    def run(tx):
        model = eqx.nn.MLP(8, 8, 8, 1, key=jax.random.key(0))
        state = tx.init(eqx.filter(model, eqx.is_array))

        @eqx.filter_jit
        def step(model, state):
            grads = eqx.filter_grad(lambda m: jnp.mean(jax.vmap(m)(X) ** 2))(model)
            updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
            return eqx.apply_updates(model, updates), state

        return jax.tree.leaves(eqx.filter(step(*step(model, state))[0], eqx.is_array))

    assert_close(run(ours(*wrappers, mask=select("layers/?/weight"))), run(theirs()), tol)


def test_an_equinox_module_is_a_mask_and_may_be_passed_whole():
    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    tx = gradtx.sgd(1.0, weight_decay=1.0, mask=jax.tree.map(lambda x: x.ndim == 2, params))
    new, _ = tx.step(jax.tree.map(jnp.zeros_like, params), tx.init(params), model)
    assert not new.layers[0].weight.any()
    assert_same_bits(new.layers[0].bias, model.layers[0].bias)
    assert new.activation is model.activation


def test_the_statistics_of_an_equinox_model_advance_once_under_value_and_step():
    def make(key):
        norm = eqx.nn.BatchNorm(8, axis_name="batch", momentum=0.5, mode="batch")
        return eqx.nn.Sequential([eqx.nn.Linear(8, 8, use_bias=False, key=key), norm])

    model, statistics = eqx.nn.make_with_state(make)(jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, statistics):
        batched = jax.vmap(eqx.combine(params, static), (0, None), (0, None), axis_name="batch")
        y, statistics = batched(X, statistics)
        return jnp.mean((y - X) ** 2), statistics

    @jax.jit
    def by_optax(params, statistics):
        value, grads = jax.value_and_grad(loss, has_aux=True)(params, statistics)
        updates, _ = theirs().update(grads, theirs().init(params), params)
        return value, optax.apply_updates(params, updates)

    tx, wanted = ours(mask=select(min_ndim=2)), by_optax(params, statistics)
    step = gradtx.value_and_step(loss, tx, has_aux=True).jit(donate_argnums=2)
    assert_close(step(params, tx.init(params), statistics)[:2], wanted)
