import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx import chain, master_weights, select, stochastic_rounding
from tests.helpers import assert_close, assert_same_bits, at, gradients, nbytes, random_tree, train

pytestmark = pytest.mark.optimized

BOTH_PATHS = pytest.mark.parametrize("use_step", [False, True])
HALVES = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


@pytest.mark.mostly_swept("32-*-float16-False")
@BOTH_PATHS
@HALVES
@pytest.mark.parametrize(("bits", "tol"), [(32, 1e-5), (24, 1e-3)])
def test_trains_as_float32_for_1000_steps(bits, tol, dtype, use_step):
    start, grads = random_tree(dtype=dtype), gradients(1000, dtype=dtype)
    adamw = gradtx.adamw(3e-3, weight_decay=0.1)
    tx = chain(master_weights(bits), adamw)
    params, state = train(tx, start, grads, use_step=use_step)
    expected, _ = train(adamw, cast(start, "float32"), cast(grads, "float32"))
    assert_close(gradtx.master_params(tx, state, params), expected, tol)
    assert_close(params, expected, 2.0**-8)
    # Besides the residuals there is the count, and for 24 bits that number itself.
    assert nbytes(state["master_weights"]) == (217 * 4 + 4 if bits == 32 else 217 + 8)


@pytest.mark.mostly_swept("*-False")
@pytest.mark.device
@BOTH_PATHS
@pytest.mark.parametrize("wrapper", [master_weights(), master_weights(24), stochastic_rounding()])
def test_small_steps_add_up(wrapper, use_step):
    ones = jnp.ones((100, 4096), jnp.bfloat16)
    params, _ = train(chain(wrapper, gradtx.sgd(1e-3)), ones[0], ones, use_step=use_step)
    assert np.mean(np.asarray(params, float)) == pytest.approx(0.9, abs=2e-3)


@pytest.mark.device
def test_one_byte_keeps_steps_below_its_own_grid():
    tx, ones = chain(master_weights(24), gradtx.sgd(1e-6)), jnp.ones((3000, 8), jnp.bfloat16)
    params, state = train(tx, ones[0], ones)
    assert_close(gradtx.master_params(tx, state, params), np.full(8, 0.997), 1e-4)


def test_float32_leaves_cost_nothing():
    state = chain(master_weights(), gradtx.sgd(1.0)).init(random_tree())
    assert nbytes(state["master_weights"]) == 4


@pytest.mark.mostly_swept("24")
@pytest.mark.parametrize("bits", [32, 24])
def test_an_edit_is_not_undone(bits):
    tx, ones = chain(master_weights(bits), gradtx.sgd(1e-3)), jnp.ones((5, 3), jnp.bfloat16)
    params, state = train(tx, ones[0], ones)
    params, _ = train(tx, params.at[0].set(-4), ones, state)
    assert params[0] == -4


@pytest.mark.device
@HALVES
@pytest.mark.parametrize("front", [gradtx.identity(), gradtx.packed(), gradtx.freeze(select("a"))])
def test_starts_from_a_float32_checkpoint(front, dtype):
    wide = random_tree(0, {"a": (4,), "b": (4,), "c": (4,)}) | {"n": jnp.arange(2)}
    halves = cast(wide, dtype) | {"n": wide["n"]}
    tx = chain(front, master_weights(), gradtx.adam(0.1))
    params, state = gradtx.with_master_params(tx, tx.init(halves), wide)
    assert_same_bits(params, halves)
    assert_same_bits(gradtx.master_params(tx, state, params)["c"], wide["c"])


def test_starts_from_a_checkpoint_with_mixed_dtypes():
    wide = random_tree(0, {"a": (4,), "b": (4,), "c": (4,)})
    mixed = cast(wide, jnp.bfloat16) | {"b": wide["b"]}
    tx = chain(master_weights(24), gradtx.adam(0.1))
    params, state = gradtx.with_master_params(tx, tx.init(mixed), wide)
    assert_same_bits(params, mixed)
    assert_close(gradtx.master_params(tx, state, params), wide, 2.0**-16)
    tx = chain(gradtx.packed(), tx)
    with pytest.raises(ValueError, match="like="):
        gradtx.with_master_params(tx, tx.init(mixed), wide)
    assert_same_bits(gradtx.with_master_params(tx, tx.init(mixed), wide, like=mixed)[0], mixed)


@pytest.mark.device
@BOTH_PATHS
@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [("bfloat16", -3.0, 0.005), ("float16", 1.0, -1e-4), ("float16", 2.0**-20, 2.0**-26)],
)
def test_stochastic_rounding_is_unbiased(dtype, start, step, use_step):
    tx, n = chain(stochastic_rounding(), gradtx.scale(step)), 40_000
    params, _ = train(tx, jnp.full(n, start, dtype), jnp.ones((1, n)), use_step=use_step)
    moved = np.asarray(params, float) - start
    assert len(set(moved)) == 2
    assert moved.mean() == pytest.approx(step, rel=0.04)


def test_stochastic_rounding_resumes_and_differs_by_leaf_and_seed():
    start, grads = [jnp.ones(64, "bfloat16")] * 2, [jnp.ones((10, 64))] * 2
    tx = chain(stochastic_rounding(), gradtx.sgd(1e-3))
    whole, state = train(tx, start, grads)
    params, half = train(tx, start, at(grads, slice(5)))
    assert_same_bits(train(tx, params, at(grads, slice(5)), half)[0], whole)
    assert nbytes(state) == 12
    other = train(chain(stochastic_rounding(1), gradtx.sgd(1e-3)), start, grads)[0]
    assert (whole[0] != whole[1]).any()
    assert (whole[0] != other[0]).any()


def test_two_ways_of_rounding_are_refused():
    with pytest.raises(ValueError, match="master_weights.*stochastic_rounding"):
        chain(master_weights(), stochastic_rounding())
