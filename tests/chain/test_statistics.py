"""Flax's float8 statistics are overwritten by what comes as their gradient, and never trained."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
import gradtx.flax
from gradtx import accumulate, chain
from gradtx import optax as drop_in
from tests.helpers import assert_close, train

STATISTICS = "_overwrite_with_gradient"
ADAMW = chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.1))


def tree(w, amax):
    return {"params": {"w": jnp.asarray(w)}, STATISTICS: {"amax": jnp.asarray(amax)}}


PARAMS = tree(1.0, 1.0)


def by_train_state(tx, grads):
    first = gradtx.flax.TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    return jax.lax.scan(lambda x, g: (x.apply_gradients(grads=g), None), first, grads)[0].params


WAYS = {
    "step": lambda tx, grads: train(tx, PARAMS, grads, use_step=True)[0],
    "update": lambda tx, grads: train(tx, PARAMS, grads)[0],
    "TrainState": by_train_state,
}
GUARD, NAN = gradtx.skip_nonfinite(), np.nan


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("front", "w", "amax", "expected"),
    [
        (gradtx.static_loss_scale(8), [1.0, 1.0], [200.0, 109.0], 109),
        (accumulate(2), [1.0] * 4, [300.0, 200.0, 109.0, 5.0], 109),
        (GUARD, [1.0, NAN], [109.0, 7.0], 109),
        (chain(GUARD, accumulate(2)), [1.0, NAN, 1.0], [5.0, 300.0, 109.0], 109),
        (chain(accumulate(2), GUARD), [NAN, 1.0], [np.inf, 7.0], 1),
    ],
    ids=["overwritten", "window", "skipped", "skipped call", "skipped window"],
)
def test_the_statistic_after_some_calls(way, front, w, amax, expected):
    assert WAYS[way](chain(front, ADAMW), tree(w, amax))[STATISTICS]["amax"] == expected


def test_train_state_reads_optaxs_guard_too():
    tx = drop_in.apply_if_finite(drop_in.sgd(0.1), 3)
    assert by_train_state(tx, tree([1.0, NAN], [109.0, 7.0]))[STATISTICS]["amax"] == 109


def test_it_is_in_no_norm_and_has_no_slot():
    params, state = train(ADAMW, PARAMS, tree([0.5], [109.0]), use_step=True)
    assert gradtx.metrics(state)["grad_norm"] == gradtx.global_norm(tree(0.5, 109.0)) == 0.5
    assert state["adam"]["mu"][STATISTICS]["amax"] is None
    assert_close(params["params"]["w"], np.float32(0.9), 1e-4)


def test_it_is_the_largest_over_the_replicas():
    tx = chain(gradtx.data_parallel("i"), ADAMW)
    step = jax.vmap(lambda g: tx.step(g, tx.init(PARAMS), PARAMS)[0], axis_name="i")
    assert jax.jit(step)(tree([1.0, 1.0], [109.0, 5.0]))[STATISTICS]["amax"].tolist() == [109, 109]


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.1)),
        drop_in.chain(drop_in.clip_by_global_norm(1.0), drop_in.adamw(0.1)),
        drop_in.chain(optax.clip(1.0), drop_in.adamw(0.1)),
        drop_in.MultiSteps(drop_in.adamw(0.1), 2),
    ],
)
def test_beside_optax(tx):
    assert WAYS["update"](tx, tree([1.0], [109.0]))[STATISTICS]["amax"] == 109


def test_an_update_never_takes_a_scale_to_zero():
    assert 1e-9 <= WAYS["update"](ADAMW, tree([1.0], [1e-9]))[STATISTICS]["amax"] < 1e-7


def test_update_needs_the_old_value():
    tx = gradtx.sgd(0.1)
    with pytest.raises(ValueError, match="`params`"):
        tx.update(PARAMS, tx.init(PARAMS))


def test_value_and_step_on_a_float8_layer():
    import flax.linen as nn

    model, x = nn.Dense(2, dot_general_cls=nn.Fp8DotGeneral), jnp.full((1, 2), 109.0)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    step = jax.jit(gradtx.value_and_step(lambda v: model.apply(v, x).sum(), ADAMW))
    (found,) = step(variables, ADAMW.init(variables))[1][STATISTICS].values()
    assert found["input_amax_history"].max() == 109


def test_the_drop_in_keeps_optaxs_state():
    ours, theirs = (jax.tree.structure(x.adam(0.1).init(PARAMS)) for x in (drop_in, optax))
    assert ours == theirs
