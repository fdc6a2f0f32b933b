"""What a comparison with Optax cannot show: noise, shards, and inputs that Optax does not take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.helpers import assert_close, assert_same_bits, at, gradients, random_tree, train


def updates(tx, g, steps):
    def step(state, _):
        return tx.update(g, state)[::-1]

    return jax.jit(lambda: jax.lax.scan(step, tx.init(g), length=steps)[1])()


@pytest.mark.device
def test_noise_is_fresh_normal_and_annealed():
    found = updates(gradtx.add_noise(4.0, 2.0, 7), [jnp.ones(20_000)] * 2, 3)
    standard = np.concatenate([(x - 1) * np.array([[1], [2], [3]]) / 2 for x in found])
    np.testing.assert_allclose(standard @ standard.T / 20_000, np.eye(6), atol=0.04)
    np.testing.assert_allclose((standard**4).mean(), 3, atol=0.1)


def test_a_seed_a_key_and_a_raw_key_are_the_same_noise():
    g = jnp.zeros(4)
    keys = 7, jax.random.key(7), jax.random.PRNGKey(7)
    first, *others = (gradtx.add_noise(1.0, 0.0, key).init(g) for key in keys)
    traced = jax.jit(lambda key: gradtx.add_noise(1.0, 0.0, seed=key).init(g))(keys[1])
    assert_same_bits([*others, traced], [first] * 3)
    assert first["add_noise"]["rng_key"].dtype == jnp.uint32
    one, other = (updates(gradtx.noisy_sgd(1.0, key=key), g, 1) for key in (7, 8))
    assert np.all(one != other)
    with pytest.raises(TypeError, match="`key` must be a whole number or a PRNG key"):
        gradtx.add_noise(1.0, 0.0, 0.5)
    with pytest.raises(ValueError, match="not both"):
        gradtx.add_noise(1.0, 0.0, 1, seed=2)


@pytest.mark.mostly_swept("novograd", "prodigy")
@pytest.mark.parametrize(
    "tx",
    [
        gradtx.chain(gradtx.zero_nans(), gradtx.add_noise(1.0, 0.5), gradtx.lamb(0.1)),
        gradtx.chain(gradtx.clip_by_block_rms(0.9), gradtx.novograd(0.1, weight_decay=0.1)),
        gradtx.chain(gradtx.scale_by_param_block_rms(), gradtx.polyak_sgd(f_min=-1.0)),
        gradtx.prodigy(estim_lr0=0.1),
    ],
    ids=["lamb", "novograd", "polyak_sgd", "prodigy"],
)
def test_sums_cover_whole_leaves_under_shards_and_packing(tx):
    shapes = {"a": (5,), "b": (5,), "gain": ()}
    params, losses = random_tree(0, shapes), np.ones(6, np.float32)
    grads = jax.tree.map(lambda g: g + 1, gradients(6, shapes))
    split = gradtx.chain(gradtx.data_parallel("x", shard_state=True), gradtx.packed(), tx)
    found = jax.pmap(lambda _: train(split, params, grads, value=losses)[0], "x")(np.zeros(3))
    assert_close(at(found, 2), train(tx, params, grads, value=losses)[0])


def test_prodigy_reports_a_growing_estimate_that_a_zero_gradient_leaves_alone():
    tx, params = gradtx.prodigy(), jnp.zeros(3)
    for g, low, high in ((0.0, 0.99e-6, 1.01e-6), (1.0, 1e-4, np.inf)):
        _, state = train(tx, params, jnp.full((20, 3), g))
        assert low < gradtx.metrics(state)["estim_lr"] < high


@pytest.mark.device
def test_zero_nans_reports_each_leaf():
    tx, g = gradtx.zero_nans(), {"a": jnp.array([np.nan, np.inf]), "b": jnp.ones(2)}
    cleaned, state = jax.jit(tx.update)(g, tx.init(g))
    assert_same_bits(cleaned, g | {"a": jnp.array([0, np.inf])})
    assert state["zero_nans"]["found_nan"] == {"a": 1, "b": 0}


def test_block_rms_of_rows_is_that_of_the_table():
    tx, table = gradtx.clip_by_block_rms(1.0), jnp.zeros((4, 2))
    rows = gradtx.Rows(jnp.array([1]), jnp.full((1, 2), 8.0))
    assert_close(jax.jit(tx.update)(rows, tx.init(table), table)[0].values, np.full((1, 2), 2))
    with pytest.raises(ValueError, match="size of the table is not known"):
        tx.update(rows, tx.init(table))


@pytest.mark.mostly_swept("sm3")
@pytest.mark.parametrize("name", ["adadelta", "prodigy", "sm3"])
def test_a_complex_phase_turns_the_steps_and_keeps_their_size(name):
    tx, phase = getattr(gradtx, name)(1.0), np.complex64(0.6 + 0.8j)
    params, grads = jnp.zeros((2, 3)), gradients(6, (2, 3)) + 1
    expected = phase * train(tx, params, grads)[0]
    np.testing.assert_allclose(train(tx, phase * params, phase * grads)[0], expected, rtol=1e-4)


def test_adafactor_has_no_memory_until_its_offset():
    found = updates(gradtx.scale_by_factored_rms(step_offset=2), jnp.array([-3.0, 2.0]), 4)
    assert_close(found, np.tile([-1, 1], (4, 1)))


def test_stateless_stages_have_no_state_and_work_without_parameters():
    tx = gradtx.stateless_with_tree_map(lambda g, param: -g if param is None else g)
    assert tx.init([jnp.ones(1)]) == {}
    assert tx.update([jnp.ones(1)], {}) == ([-1], {})


@pytest.mark.device
def test_incremental_update_blends_in_float32_and_copies_integers():
    new = {"w": jnp.bfloat16(3), "count": jnp.array(7), "absent": None}
    old = {"w": jnp.float32(1), "count": jnp.array(2), "absent": None}
    found = gradtx.incremental_update(new, old, 2.0**-10)
    assert_same_bits(found, new | {"w": jnp.float32(1 + 2.0**-9)})
    with pytest.raises(ValueError, match=r"at 'w', the shapes \(2,\) and \(\) differ"):
        gradtx.incremental_update(new | {"w": jnp.ones(2)}, old, 0.5)


def test_what_cannot_work_is_refused_by_name():
    params = {"w": jnp.ones(2, jnp.complex64)}
    with pytest.raises(ValueError, match="rprop.*real leaves, but 'w' is complex64"):
        gradtx.rprop(0.1).init(params)
    with pytest.raises(ValueError, match="distinct axes of 'w', which has 1"):
        gradtx.adaptive_grad_clip(0.1, axis=1).init(params)
    with pytest.raises(TypeError, match="`betas` must be a pair"):
        gradtx.prodigy(betas=0.9)
    tx = gradtx.polyak_sgd()
    with pytest.raises(ValueError, match="polyak_sgd.*value=loss"):
        tx.update(params, tx.init(params))
