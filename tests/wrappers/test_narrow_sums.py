"""The accumulator and the average in fewer bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx import accumulate, average_params, chain
from tests.helpers import assert_close, assert_same_bits, gradients, nbytes, random_tree, train

SHAPES = {"stack": (3, 8, 40), "matrix": (16, 64), "vector": (64,), "scalar": ()}
PARAMS, GRADS = random_tree(shapes=SHAPES), gradients(8, SHAPES)
CLIPPED = chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(1.0))


def window_means(dtype, grads):
    tx = chain(accumulate(len(grads), dtype), gradtx.sgd(1.0))
    return -np.asarray(train(tx, jnp.zeros(grads.shape[1:]), grads, use_step=True)[0], np.float64)


@pytest.mark.mostly_swept("*-1")
@pytest.mark.parametrize(("dtype", "unit"), [("bfloat16", 1), ("int8", 1), ("int8", 2.0**-96)])
def test_a_long_window_has_no_bias(dtype, unit):
    """Rounding to the nearest would stop adding after some calls, and drop the small columns."""
    row = np.float32([1.03, -0.77, 3e-3, -2e-5, 1e-5, 4e-6, 0.0, 0.4])
    found = window_means(dtype, jnp.broadcast_to(unit * row, (300, 4096, 8))) / unit
    error_of_mean = found.std(axis=0) / 64
    assert np.all(np.abs(found.mean(axis=0) - row) <= 4 * error_of_mean)
    assert np.all(error_of_mean <= 0.05 * np.abs(row))


def test_the_roundings_of_two_windows_are_independent():
    tx = chain(accumulate(2, "int8"), gradtx.sgd(1.0))
    zeros, grads = jnp.zeros((256, 32)), jnp.full((2, 256, 32), 1.03)
    first, state = train(tx, zeros, grads)
    second, _ = train(tx, zeros, grads, state)
    assert abs(np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]) < 0.05


@pytest.mark.mostly_swept("int8-plain")
@pytest.mark.parametrize("first", ["plain", "fused", "packed", "offload_state"])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_later_stages_get_the_sum_that_is_stored(dtype, first):
    stages = [] if first == "plain" else [getattr(gradtx, first)()]
    tx = chain(*stages, accumulate(8, dtype), CLIPPED)
    params, state = train(tx, PARAMS, GRADS, use_step=True)
    stored = gradtx.export_state(tx, state, params)
    means = {k: np.float32(stored[f"accumulate/sum/{k}"]) / 8 for k in SHAPES}
    assert_close(params, CLIPPED.step(means, CLIPPED.init(PARAMS), PARAMS)[0])
    assert_close(means["stack"], GRADS["stack"].mean(0), tol=0.3)


def test_the_bytes():
    params = jnp.zeros((256, 64))

    def size(tx):
        return round(nbytes(tx.init(params)) / params.size, 2)

    assert [size(chain(accumulate(2, x), CLIPPED)) for x in (None, jnp.bfloat16, "int8")] == [
        pytest.approx(x, abs=0.01) for x in (4, 2, 1.03)
    ]
    assert size(average_params(0.9, dtype="bfloat16")) == 2


@pytest.mark.mostly_swept("False")
@pytest.mark.parametrize("guard_first", [True, False])
def test_a_nan_in_an_8_bit_window_is_dropped(guard_first):
    stages = [gradtx.skip_nonfinite(), accumulate(2, "int8")]
    tx = chain(*(stages if guard_first else stages[::-1]), gradtx.sgd(1.0))
    grads = jnp.ones((5 if guard_first else 4, 4, 32)).at[1, 0, 0].set(jnp.nan)
    params, _ = train(tx, jnp.zeros((4, 32)), grads, use_step=True)
    np.testing.assert_array_equal(params, -2 if guard_first else -1)


@pytest.mark.sweep
def test_an_open_window_resumes_and_changes_its_format(tmp_path):
    tx = chain(accumulate(3, "int8"), gradtx.adam(0.1), average_params(0.9, dtype="bfloat16"))
    params, state = train(tx, PARAMS, GRADS)
    gradtx.save_state(tmp_path / "state", tx, state, params)
    assert_same_bits(gradtx.load_state(tmp_path / "state", tx, params), state)
    wide = chain(accumulate(3), gradtx.adam(0.1), average_params(0.9))
    loaded = gradtx.load_state(tmp_path / "state", wide, params)
    assert_close(loaded["accumulate"]["sum"]["vector"], GRADS["vector"][6:].sum(0), tol=0.02)
    assert gradtx.from_config(gradtx.to_config(tx)) == tx


def after_two_windows(rate, dtype):
    tx, params = chain(accumulate(2, dtype), gradtx.sgd(0.5)), PARAMS["matrix"]

    def step(carry, _):
        params, state = carry
        return tx.step(rate * jnp.sin(params), state, params), None

    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=4)
    return jnp.sum(params**2)


@pytest.mark.sweep
def test_a_bfloat16_sum_has_first_and_second_derivatives():
    both = jax.jit(jax.value_and_grad(jax.grad(after_two_windows)), static_argnums=1)
    assert_close(both(0.5, "bfloat16"), both(0.5, "float32"), tol=0.02)


def test_an_8_bit_sum_refuses_a_derivative():
    with pytest.raises(TypeError, match='"int8" or "int4" cannot be differentiated'):
        jax.eval_shape(lambda rate: jax.grad(after_two_windows)(rate, "int8"), 0.5)


def test_a_bfloat16_average_follows_steps_that_it_cannot_hold():
    def average(dtype):
        tx = chain(gradtx.sgd(1.0), average_params(0.999, dtype=dtype))
        params, state = train(tx, jnp.ones(8192), jnp.full((2000, 8192), -1e-4))
        return np.asarray(gradtx.averaged_params(tx, state, params), np.float64)

    narrow, exact = average("bfloat16"), average("float32")
    assert exact.mean() > 1.1
    assert abs(narrow.mean() - exact.mean()) < 6e-4  # A bfloat16 has steps of 8e-3 there.
    assert np.std(narrow - exact) < 0.025


@pytest.mark.parametrize(
    "build", [lambda: accumulate(2, "float16"), lambda: average_params(0.9, dtype="int8")]
)
def test_other_formats_are_refused(build):
    with pytest.raises(ValueError, match="`dtype` must be one of 'float32', 'bfloat16'"):
        build()
