import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain
from tests.helpers import assert_close, assert_same_bits, at, gradients, random_tree, train

PARAMS, GRADS = random_tree(), gradients(12)
W = jnp.ones(())


def history(tx, grads, scaled=False):
    """The metrics after each of a scalar's gradients."""

    def body(carry, g):
        params, state = carry
        carry = tx.step(gradtx.scale_loss(g, state) if scaled else g, state, params)
        return carry, gradtx.metrics(carry[1]) | {"param": carry[0]}

    return jax.lax.scan(body, (W, tx.init(W)), jnp.array(grads, jnp.float32))[1]


@pytest.mark.parametrize("bad", [jnp.nan, -jnp.inf, 1e20])
def test_a_bad_step_is_as_if_it_never_was(bad):
    inner = chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(lambda t: 0.1 / (1 + t)))
    grads = GRADS | {"gain": GRADS["gain"].at[4].set(bad)}
    params, state = train(chain(gradtx.skip_nonfinite(), inner), PARAMS, grads)
    assert_close(params, train(inner, PARAMS, at(GRADS, np.arange(12) != 4))[0], 1e-6)
    assert (gradtx.metrics(state)["step"], gradtx.metrics(state)["total_skips"]) == (11, 1)


def test_a_skip_reports_the_bad_norm_and_keeps_minus_zero():
    tx, params = chain(gradtx.skip_nonfinite(), gradtx.clip_by_global_norm(1.0)), -jnp.zeros(2)
    updates, state = tx.update(jnp.array([jnp.inf, 1]), tx.init(params), params)
    assert gradtx.metrics(state)["grad_norm"] == jnp.inf
    assert_same_bits(optax.apply_updates(params, updates), params)


def test_a_guard_after_a_clip_still_sees_the_overflow():
    tx, grads = chain(gradtx.clip_by_global_norm(1.0), gradtx.skip_nonfinite()), jnp.full(2, 1e20)
    assert gradtx.metrics(tx.update(grads, tx.init(grads))[1])["skipped"]


def test_a_lone_element_overflows_like_any_other():
    assert history(gradtx.skip_nonfinite(), [1e19, 1e20])["skipped"].tolist() == [False, True]


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.skip_nonfinite(),
        chain(gradtx.sgd(0.1), gradtx.skip_nonfinite()),
        optax.chain(gradtx.dynamic_loss_scale(), optax.sgd(0.1)),
    ],
)
def test_alone_last_or_in_optax_it_emits_zeros(tx):
    updates, state = tx.update(jnp.array([jnp.nan, 1]), tx.init(jnp.ones(2)))
    assert updates.tolist() == [0, 0]
    assert gradtx.metrics(state)["skipped"]


def test_apply_if_finite_never_gives_in_and_governs_only_its_inner():
    tx = chain(gradtx.apply_if_finite(gradtx.adam(0.1), 2), gradtx.trace(0.5))
    found = history(tx, [1, np.nan, np.nan, np.nan, np.nan, 1])
    assert found["stalled"].tolist() == [False, False, False, True, True, False]
    assert found["step"].tolist() == [1, 1, 1, 1, 1, 2]
    assert_close(found["param"][:3], np.array([0.9, 0.85, 0.825]))  # The trace coasts on.


def test_the_scale_grows_on_the_nth_good_step_and_backs_off():
    tx = chain(gradtx.dynamic_loss_scale(8.0, growth_interval=2, max_scale=16), gradtx.sgd(0.5))
    found = history(tx, [3, 3, 3, np.inf, 3, 3, 3, 3], scaled=True)
    assert found["loss_scale"].tolist() == [8, 16, 16, 8, 8, 16, 16, 16]
    assert found["grad_norm"].tolist() == [3, 3, 3, np.inf, 3, 3, 3, 3]
    assert found["param"][-1] == 1 - 7 * 1.5


def test_it_trains_again_after_2000_overflows():
    tx = chain(gradtx.dynamic_loss_scale(), gradtx.sgd(0.5))
    found = history(tx, [np.inf] * 2000 + [1], scaled=True)
    assert (found["loss_scale"][-2], found["consecutive_skips"][-2]) == (1, 2000)
    assert found["param"][-2:].tolist() == [1, 0.5]


def test_it_unscales_before_it_tests():
    found = history(chain(gradtx.static_loss_scale(2.0**60), gradtx.sgd(0.5)), [64], scaled=True)
    assert found["param"] == -31


def test_scaling_rescues_a_float16_gradient():
    def loss(w):
        return (w.astype(jnp.float16) * jnp.float16(1e-4)).astype(jnp.float32) * 1e-4

    tx = chain(gradtx.dynamic_loss_scale(), gradtx.sgd(1.0))
    state = tx.init(W)
    update, _ = tx.update(jax.grad(lambda w: gradtx.scale_loss(loss(w), state))(W), state)
    assert jax.grad(loss)(W) == 0
    assert update == pytest.approx(-1e-8, 1e-2)
    with pytest.raises(ValueError, match="dynamic_loss_scale"):
        gradtx.scale_loss(W, gradtx.sgd(1.0).init(W))


def test_what_stands_before_a_loss_scale():
    with pytest.raises(ValueError, match="dynamic_loss_scale.*apply_if_finite"):
        gradtx.apply_if_finite(gradtx.dynamic_loss_scale(), 3)
    with pytest.warns(UserWarning, match="clip_by_global_norm.*scaled gradients"):
        chain(gradtx.clip_by_global_norm(1.0), gradtx.dynamic_loss_scale())


def test_a_spike_is_skipped_and_a_new_level_is_accepted():
    norms = [1] * 10 + [100] + [1] * 5 + [np.nan] + [100] * 10 + [1e4]
    skipped = history(chain(gradtx.skip_spikes(patience=3), gradtx.sgd(0.1)), norms)["skipped"]
    assert np.flatnonzero(skipped).tolist() == [10, 16, 17, 18, 19, 27]


def test_a_fixed_limit_holds_from_the_first_step_and_for_ever():
    skipped = history(gradtx.skip_spikes(None, max_norm=10), [11] * 20 + [0.1] * 9 + [9])["skipped"]
    assert skipped.tolist() == [True] * 20 + [False] * 10
