"""Steps far below a format's spacing add up, in either direction and in every format."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain, master_weights
from tests.helpers import train

BOTH_PATHS = pytest.mark.parametrize("use_step", [False, True])
FLOAT8 = pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])


@BOTH_PATHS
def test_24_bits_move_upward_as_they_do_downward(use_step):
    tx, start = chain(master_weights(24), gradtx.adam(2e-5)), jnp.full(2, 1.25, jnp.bfloat16)
    params, state = train(tx, start, jnp.tile(jnp.array([-1.0, 1]), (10_000, 1)), use_step=use_step)
    np.testing.assert_allclose(gradtx.master_params(tx, state, params), [1.45, 1.05], atol=5e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_24_bits_decay_weights_of_both_signs(dtype):
    tx = chain(master_weights(24), gradtx.adamw(1e-4, weight_decay=0.1))
    start = jnp.array([-0.02, 0.02], dtype)
    params, state = train(tx, start, jnp.zeros((50_000, 2)))
    expected = np.asarray(start, float) * (1 - 1e-5) ** 50_000
    np.testing.assert_allclose(gradtx.master_params(tx, state, params), expected, rtol=2e-3)


class Fading(gradtx.Rule):
    slot: gradtx.Slot

    def slots(self):
        return {"level": self.slot}

    def apply(self, g, slots, scalars, leaf):
        slots["level"] = 0.999 * slots["level"]
        return g


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float8_e4m3fn", None), ("float8_e5m2", None), ("bfloat16", lambda shape: (4000,))],
)
def test_a_slot_of_any_narrow_dtype_and_shape_keeps_decaying(dtype, shape):
    tx = Fading(gradtx.Slot(1.0, dtype=dtype, shape=shape))
    _, state = train(tx, jnp.zeros(4096), jnp.zeros((1000, 4096)))
    assert np.asarray(state["fading"]["level"], float).mean() == pytest.approx(0.368, abs=0.012)


@pytest.mark.mostly_swept("320.0-*-True")
@BOTH_PATHS
@FLOAT8
@pytest.mark.parametrize("start", [1.0, 320.0])
def test_float8_parameters_train_with_stochastic_rounding(start, dtype, use_step):
    tx, n = chain(gradtx.stochastic_rounding(), gradtx.sgd(1e-3 * start)), 20_000
    params, _ = train(tx, jnp.full(n, start, dtype), jnp.ones((100, n)), use_step=use_step)
    assert np.asarray(params, float).mean() == pytest.approx(0.9 * start, rel=6e-3)


@pytest.mark.mostly_swept("<lambda>0")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.masked(tx, True),
        lambda tx: optax.MultiSteps(tx, 1),
        lambda tx: optax.apply_if_finite(tx, 3),
    ],
)
def test_an_optimizer_inside_a_foreign_stage_is_rounded_outside_it(wrap):
    tx = chain(gradtx.skip_nonfinite(), wrap(gradtx.sgd(1e-3)))
    params, _ = train(tx, {"w": jnp.ones(512, "bfloat16")}, {"w": jnp.ones((500, 512))})
    assert np.asarray(params["w"], float).mean() == pytest.approx(0.5, abs=5e-3)


@pytest.mark.mostly_swept("1-bfloat16-*")
@pytest.mark.parametrize(("dtype", "spacing"), [("float16", 2.0**-10), ("bfloat16", 2.0**-7)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_residual_of_minus_128_carries_downward(dtype, spacing, sign):
    """The step is too small for the float32 sum, which stays on the tie between two parameters."""
    tx = gradtx.chain(gradtx.master_weights(24), gradtx.scale(1.0))
    start = sign * (1.25 + spacing * (1.5 if sign > 0 else 0.5))
    params = jnp.full(4096, start, dtype)
    params, state = gradtx.with_master_params(tx, tx.init(params), jnp.full(4096, start))
    step = jnp.full(4096, -(2.0**-25))
    params, state = jax.lax.fori_loop(
        0, 2048, lambda _, x: tx.step(step, x[1], x[0]), (params, state)
    )
    moved = np.asarray(gradtx.master_params(tx, state, params), float).mean() - start
    assert moved == pytest.approx(-(2.0**-14), rel=0.05)


def test_a_format_without_infinity_is_not_rounded_up_to_nan():
    tx = chain(gradtx.stochastic_rounding(), gradtx.scale(1.0))
    params, _ = train(tx, jnp.full(500, 448, "float8_e4m3fn"), jnp.ones((1, 500)), use_step=True)
    assert (params == 448).all()
