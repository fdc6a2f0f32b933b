import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain
from tests.helpers import assert_close, assert_same_bits, at, gradients, random_tree, train, widened

PARAMS, GRADS = random_tree(), gradients(12)
W, SGD = jnp.ones(()), gradtx.sgd(0.5)


def history(tx, grads, scaled=False):
    """The metrics after each of a scalar's gradients."""

    def body(carry, g):
        params, state = carry
        carry = tx.step(gradtx.scale_loss(g, state) if scaled else g, state, params)
        return carry, gradtx.metrics(carry[1]) | {"param": carry[0]}

    return jax.lax.scan(body, (W, tx.init(W)), jnp.array(grads, jnp.float32))[1]


@pytest.mark.mostly_swept("1e+20")
@pytest.mark.parametrize("bad", [jnp.nan, -jnp.inf, 1e20])
def test_a_bad_step_is_as_if_it_never_was(bad):
    inner = chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(lambda t: 0.1 / (1 + t)))
    grads = GRADS | {"gain": GRADS["gain"].at[4].set(bad)}
    params, state = train(chain(gradtx.skip_nonfinite(), inner), PARAMS, grads)
    assert_close(params, train(inner, PARAMS, at(GRADS, np.arange(12) != 4))[0], 1e-6)
    assert (gradtx.metrics(state)["step"], gradtx.metrics(state)["total_skips"]) == (11, 1)


@pytest.mark.device
def test_a_skip_reports_the_bad_norm_and_keeps_minus_zero():
    tx, params = chain(gradtx.skip_nonfinite(), gradtx.clip_by_global_norm(1.0)), -jnp.zeros(2)
    updates, state = tx.update(jnp.array([jnp.inf, 1]), tx.init(params), params)
    assert gradtx.metrics(state)["grad_norm"] == jnp.inf
    assert_same_bits(optax.apply_updates(params, updates), params)


def test_a_guard_after_a_clip_still_sees_the_overflow():
    tx, grads = chain(gradtx.clip_by_global_norm(1.0), gradtx.skip_nonfinite()), jnp.full(2, 1e20)
    assert gradtx.metrics(tx.update(grads, tx.init(grads))[1])["skipped"]


def test_a_lone_element_overflows_like_any_other():
    assert history(chain(gradtx.skip_nonfinite(), SGD), [1e19, 1e20])["skipped"].tolist() == [
        False,
        True,
    ]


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


@pytest.mark.device
def test_apply_if_finite_never_gives_in_and_governs_only_its_inner():
    tx = chain(gradtx.apply_if_finite(gradtx.adam(0.1), 2), gradtx.trace(0.5))
    found = history(tx, [1, np.nan, np.nan, np.nan, np.nan, 1])
    assert found["stalled"].tolist() == [False, False, False, True, True, False]
    assert found["step"].tolist() == [1, 1, 1, 1, 1, 2]
    assert_close(found["param"][:3], np.array([0.9, 0.85, 0.825]))  # The trace coasts on.


@pytest.mark.device
def test_the_scale_grows_on_the_nth_good_step_and_backs_off():
    tx = chain(gradtx.dynamic_loss_scale(8.0, growth_interval=2, max_scale=16), gradtx.sgd(0.5))
    found = history(tx, [3, 3, 3, np.inf, 3, 3, 3, 3], scaled=True)
    assert found["loss_scale"].tolist() == [8, 16, 16, 8, 8, 16, 16, 16]
    np.testing.assert_allclose(found["grad_norm"], [3, 3, 3, np.inf, 3, 3, 3, 3], widened(1e-7))
    assert found["param"][-1] == 1 - 7 * 1.5


def test_it_trains_again_after_2000_overflows():
    found = history(chain(gradtx.dynamic_loss_scale(), SGD), [np.inf] * 2000 + [1] * 200, True)
    assert (found["loss_scale"][1999], found["consecutive_skips"][1999]) == (2**-14, 2000)
    assert found["param"][1999:2001].tolist() == [1, 0.5]
    assert found["loss_scale"][-1] == 1


@pytest.mark.device
def test_a_gradient_beyond_float16_trains_at_a_scale_below_one():
    tx = chain(gradtx.dynamic_loss_scale(1), gradtx.sgd(1e-5))

    def body(carry, _):
        w, state = carry
        return tx.step(gradtx.scale_loss(1e5, state).astype(jnp.float16), state, w), None

    w, state = jax.lax.scan(body, (W, tx.init(W)), length=101)[0]
    assert (gradtx.metrics(state)["total_skips"], gradtx.metrics(state)["loss_scale"]) == (1, 0.5)
    assert w == pytest.approx(1 - 100, rel=1e-3)


@pytest.mark.device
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


@pytest.mark.device
def test_a_first_scale_that_overflows_float16_is_halved_and_then_trains():
    tx = chain(gradtx.dynamic_loss_scale(2.0**32), gradtx.sgd(1.0))
    slopes = np.random.default_rng(0).uniform(1, 1.5, 4096).astype(np.float32) * 2.0**-27
    slopes[0] = 1.5 * 2.0**-16

    @jax.jit
    def step(params, state):
        def loss(half):
            return gradtx.scale_loss(jnp.sum(half.astype(jnp.float32) * slopes), state)

        # The barrier makes the gradient a real float16 array, as a model's would be.
        grads = jax.lax.optimization_barrier(jax.grad(loss)(params.astype(jnp.float16)))
        return tx.step(grads, state, params)

    params = jnp.zeros(4096)
    state = tx.init(params)
    for taken in range(3):
        params, state = step(params, state)
        np.testing.assert_allclose(params, -taken * slopes, rtol=2e-3)
    assert gradtx.metrics(state)["loss_scale"] == 2.0**31


def test_what_stands_before_a_loss_scale():
    with pytest.raises(ValueError, match="dynamic_loss_scale.*apply_if_finite"):
        gradtx.apply_if_finite(gradtx.dynamic_loss_scale(), 3)


@pytest.mark.device
def test_a_spike_is_skipped_and_a_new_level_is_accepted():
    norms = [1] * 10 + [100] + [1] * 5 + [np.nan] + [100] * 10 + [1e4]
    skipped = history(chain(gradtx.skip_spikes(patience=3), gradtx.sgd(0.1)), norms)["skipped"]
    assert np.flatnonzero(skipped).tolist() == [10, 16, 17, 18, 19, 27]


def test_a_fixed_limit_holds_from_the_first_step_and_for_ever():
    norms = [11] * 20 + [0.1] * 9 + [9, 10]  # The limit itself is allowed.
    skipped = history(chain(gradtx.skip_spikes(None, max_norm=10), SGD), norms)["skipped"]
    assert skipped.tolist() == [True] * 20 + [False] * 11


def skips_for(tx, losses):
    """Which calls are skipped, when the gradient is always one."""
    tx = chain(tx, SGD)

    def body(carry, loss):
        carry = tx.step(W, carry[1], carry[0], value=loss)
        return carry, gradtx.metrics(carry[1])["skipped"]

    return np.flatnonzero(jax.lax.scan(body, (W, tx.init(W)), jnp.array(losses, jnp.float32))[1])


BY_LOSS = gradtx.skip_spikes(loss_deviations=5, patience=2)
CALM = [0.1, -0.1] * 4


@pytest.mark.mostly_swept("-100.0")
@pytest.mark.device
@pytest.mark.parametrize("offset", [3.0, 0.0, -100.0])
def test_a_loss_spike_is_skipped_at_any_level_until_it_lasts(offset):
    # The level is 0.1, and the deviation 0.3. A rise of 1.4 passes, and a fall always does.
    losses = [*CALM, 1.7, 1.5, np.nan, -np.inf, 0.0, 5, 5, 5, 5.1, -9]
    assert list(skips_for(BY_LOSS, np.add(losses, offset))) == [8, 10, 11, 13, 14]


def test_after_accumulate_the_windows_mean_loss_is_judged():
    losses = [*np.repeat(CALM, 2), -3, 3, 4, 0, 0, 0]
    assert list(skips_for(chain(gradtx.accumulate(2), BY_LOSS), losses)) == [19]


def test_replicas_agree_on_a_loss_spike():
    losses = np.array([[*CALM, 4, 5, 0], [*CALM, 0, -5, 0]], np.float32)
    average = gradtx.data_parallel("i")
    for tx in chain(BY_LOSS, average, SGD), chain(average, BY_LOSS, SGD):
        state = jax.vmap(tx.init)(jnp.ones(2))
        step = jax.vmap(lambda s, x, tx=tx: tx.step(W, s, W, value=x)[1], axis_name="i")
        state = jax.lax.scan(lambda s, x, step=step: (step(s, x), None), state, losses.T)[0]
        assert gradtx.metrics(state)["total_skips"].tolist() == [1, 1]


def test_value_and_step_shows_the_guard_the_unscaled_loss():
    tx = chain(gradtx.dynamic_loss_scale(4, growth_interval=1), BY_LOSS, gradtx.sgd(0.0))
    step, state = jax.jit(gradtx.value_and_step(lambda w, x: w + x, tx)), tx.init(W)
    for x in [*CALM, 2.0]:
        state = step(W, state, x)[2]
    assert (gradtx.metrics(state)["skipped"], gradtx.metrics(state)["total_skips"]) == (True, 1)


def test_watching_the_loss_needs_it():
    with pytest.raises(ValueError, match="skip_spikes.*value=loss"):
        BY_LOSS.update(W, BY_LOSS.init(W))


@pytest.mark.mostly_swept("1e+20-*")
@pytest.mark.parametrize("start", [[11, 9, 7, 5, 3], [2, 1e10], []])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e20])
def test_a_runs_start_hides_no_later_spike(start, scale):
    losses = 2 + 0.02 * np.random.default_rng(0).normal(size=100)
    losses[: len(start)], losses[[20, 60]] = start, 4
    tx = gradtx.skip_spikes(loss_deviations=8)
    assert list(skips_for(tx, np.minimum(scale * losses, 1e38))) == [20, 60]


def test_watching_the_loss_from_midway_skips_no_good_step():
    old = gradtx.skip_spikes()
    state = train(old, W, jnp.ones(20))[1]
    state = gradtx.migrate_state(old, state, W, BY_LOSS, W, report=None)
    assert not gradtx.metrics(BY_LOSS.update(W, state, value=2.0)[1])["skipped"]
