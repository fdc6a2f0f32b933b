import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import accumulate, chain
from tests.helpers import assert_close, assert_same_bits, at, gradients, nbytes, random_tree, train

PARAMS, GRADS = random_tree(), gradients(12)
INNER = chain(gradtx.clip_by_global_norm(5.0), gradtx.adamw(lambda t: 0.1 / (1 + t), eps=0.1))
BOTH_PATHS = pytest.mark.parametrize("use_step", [False, True])


def windows(grads, k, weights=None):
    def mean(g):
        g = np.asarray(g).reshape(-1, k, *g.shape[1:])
        w = np.ones(g.shape[:2]) if weights is None else weights.reshape(-1, k)
        return np.stack([np.average(x, 0, y) for x, y in zip(g, w, strict=True)]).astype("f")

    return jax.tree.map(mean, grads)


@pytest.mark.mostly_swept("1-False", "3-True")
@BOTH_PATHS
@pytest.mark.parametrize("k", [1, 3])
def test_equals_one_large_batch(k, use_step):
    params, state = train(chain(accumulate(k), INNER), PARAMS, GRADS, use_step=use_step)
    assert_close(params, train(INNER, PARAMS, windows(GRADS, k))[0])
    assert gradtx.metrics(state)["step"] == 12 // k
    assert nbytes(state["accumulate"]) // nbytes(PARAMS) == (k > 1)


@pytest.mark.mostly_swept("True")
@BOTH_PATHS
def test_weights_and_a_window_without_any(use_step):
    weights = np.array([1, 5, 2, 0, 0, 0, 3, 0, 1, 4, 4, 9])
    grads = GRADS | {"gain": jnp.where(weights == 0, jnp.nan, GRADS["gain"])}
    params, _ = train(chain(accumulate(3), INNER), PARAMS, grads, None, use_step, weight=weights)
    kept = np.arange(12) // 3 != 1
    assert_close(params, train(INNER, PARAMS, windows(at(GRADS, kept), 3, weights[kept]))[0])


def test_the_inner_stages_run_once_a_window():
    calls = []

    def spy(grads, state, params=None):
        jax.debug.callback(lambda: calls.append(None))
        return grads, state

    jax.block_until_ready(train(chain(accumulate(4), (lambda p: (), spy)), PARAMS, GRADS))
    jax.effects_barrier()
    assert len(calls) == 3


@pytest.mark.mostly_swept("True-False", "False-True")
@BOTH_PATHS
@pytest.mark.parametrize("guard_first", [True, False])
def test_a_nan_drops_its_micro_batch_or_its_window(guard_first, use_step):
    stages = [gradtx.skip_nonfinite(), accumulate(3)][:: 1 if guard_first else -1]
    grads = GRADS | {"gain": GRADS["gain"].at[4].set(jnp.nan)}
    params, state = train(chain(*stages, INNER), PARAMS, grads, use_step=use_step)
    kept = np.array([0, 1, 2, 3, 5, 6, 7, 8, 9] if guard_first else [0, 1, 2, 6, 7, 8, 9, 10, 11])
    assert_close(params, train(INNER, PARAMS, windows(at(GRADS, kept), 3))[0])
    assert gradtx.metrics(state)["total_skips"] == 1


@pytest.mark.parametrize("scale_first", [True, False])
def test_a_changing_loss_scale_on_either_side(scale_first):
    stages = [gradtx.dynamic_loss_scale(2.0, growth_interval=2), accumulate(3)]
    tx = chain(*stages[:: 1 if scale_first else -1], INNER)

    def body(carry, g):
        params, state = carry
        return tx.step(jax.tree.map(lambda x: gradtx.scale_loss(x, state), g), state, params), None

    params, state = jax.lax.scan(body, (PARAMS, tx.init(PARAMS)), GRADS)[0]
    assert gradtx.metrics(state)["loss_scale"] == (128 if scale_first else 8)
    assert_close(params, train(INNER, PARAMS, windows(GRADS, 3))[0])


def test_metrics_are_those_of_the_last_call():
    w = jnp.ones(())
    after = chain(accumulate(2), gradtx.skip_nonfinite(), gradtx.sgd(1.0))
    assert not gradtx.metrics(train(after, w, jnp.array([1, jnp.nan, 1]))[1])["skipped"]
    before = chain(gradtx.skip_nonfinite(), accumulate(2), gradtx.clip_by_global_norm(1.0))
    before = chain(before, gradtx.sgd(1.0))
    assert gradtx.metrics(train(before, w, jnp.array([1, 1, jnp.inf]))[1])["grad_norm"] == jnp.inf


@pytest.mark.parametrize("wrapper", [gradtx.identity(), gradtx.packed()])
def test_a_leaf_rests_only_if_it_has_no_gradient_in_the_whole_window(wrapper):
    tx = chain(wrapper, accumulate(2), gradtx.sgd(1.0, weight_decay=0.5))
    params = dict.fromkeys("abc", jnp.ones(2))
    state, step, two = tx.init(params), jax.jit(tx.step), jnp.full(2, 2.0)
    params, state = step({"a": two, "b": None, "c": two}, state, params)
    params, state = step({"a": None, "b": None, "c": two}, state, params)
    assert {k: x[0] for k, x in params.items()} == {"a": -0.5, "b": 1, "c": -1.5}
    tx = chain(accumulate(2), gradtx.sgd(1.0))
    with pytest.raises(ValueError, match="`params`"):
        tx.update(params | {"a": None}, tx.init(params))


@pytest.mark.parametrize(
    "settings",
    [
        {"every_k_schedule": 3, "use_grad_mean": False},
        {"every_k_schedule": lambda windows: 1 + windows},
        {"every_k_schedule": 2, "should_skip_update_fn": lambda g, t, p: (g["gain"] > 0.5, ())},
    ],
)
def test_multi_steps_matches_optax(settings):
    ours, theirs = (x.MultiSteps(x.adam(0.1, eps=1.0), **settings) for x in (gradtx, optax))
    params, state = train(ours.gradient_transformation(), PARAMS, GRADS)
    expected, their_state = train(theirs, PARAMS, GRADS)
    assert_close(params, expected)
    assert ours.has_updated(state) == theirs.has_updated(their_state)


def test_half_precision_gradients_are_summed_in_float32():
    grads = jnp.array([256] + [1] * 256, jnp.bfloat16)
    tx = gradtx.MultiSteps(gradtx.sgd(1.0), 257, use_grad_mean=False)
    assert_same_bits(train(tx, jnp.zeros((), "bfloat16"), grads)[0], jnp.array(-512, "bfloat16"))
