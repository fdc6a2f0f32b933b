import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.autodiff import models
from tests.helpers import assert_close, assert_same_bits, gradients


def clipped(tx, grads):
    """Each step's result, and the running norm after it."""

    def step(state, g):
        updates, state = tx.update(g, state)
        return state, (updates, state["clip_by_running_norm"]["norm"])

    return jax.lax.scan(step, tx.init(grads[0]), grads)[1]


def by_the_paper(grads, max_norm, factor, decay, warmup):
    results, gamma = [], np.inf
    for t, g in enumerate(np.asarray(grads, np.complex128)):
        if t < warmup:
            g = g * min(1, max_norm / np.linalg.norm(g))
            gamma = min(gamma, np.linalg.norm(g))
        else:
            g = g * min(1, factor * gamma / np.linalg.norm(g))
            gamma = decay * gamma + (1 - decay) * np.linalg.norm(g)
        results.append(g)
    return np.array(results)


@pytest.mark.device
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
@pytest.mark.parametrize("arguments", [(), (0.3, 1.5, 0.7, 5)], ids=["defaults", "others"])
def test_follows_the_paper(arguments, dtype):
    sizes = np.exp(np.random.default_rng(0).normal(size=(300, 1, 1)) / 2, dtype=np.float32) / 5
    grads = np.asarray(gradients(300, (3, 4), dtype)) * sizes
    expected = by_the_paper(grads, *(arguments or (1.0, 1.05, 0.98, 100)))
    assert_close(clipped(gradtx.clip_by_running_norm(*arguments), grads)[0], expected, 1e-6)


@pytest.mark.device
@pytest.mark.parametrize("warmup", [0, 2, 100])
def test_a_gradient_that_is_zero_or_not_finite_leaves_the_norm_alone(warmup):
    grads = jnp.array([0, np.nan, 0, 0.5, 0, np.inf, np.nan, 1e30, 0.5])[:, None] * jnp.full(4, 0.5)
    updates, norms = clipped(gradtx.clip_by_running_norm(warmup=warmup), grads)
    assert_close(norms, np.array([0, 0, 0, *[0.5] * 6]))
    assert updates[np.array([0, 3, 4, 8]), 0].tolist() == [0, 0.25, 0, 0.25]
    assert np.isnan(updates[np.array([1, 5, 6])]).all()  # So that a later guard sees them.


def test_a_gradient_that_grows_from_zero_is_not_held_at_its_first_size():
    """As LoRA's first factor does, while the rate warms up."""
    grads = 1e-6 * jnp.arange(101.0)[:, None] ** 2
    assert clipped(gradtx.clip_by_running_norm(), grads)[0][-1, 0] > grads[-1, 0] / 4


@pytest.mark.parametrize(("spikes", "norm"), [(9, 0.01), (10, 1.0)])
def test_only_ten_large_norms_in_a_row_raise_the_least_one(spikes, norm):
    grads = jnp.array([0.01, *[5.0] * 9, 0.02, *[5.0] * spikes])[:, None]
    assert clipped(gradtx.clip_by_running_norm(), grads)[1][-1] == pytest.approx(norm)


def test_its_history_starts_again_where_layers_are_added():
    def chain(*first):
        return gradtx.chain(*first, gradtx.clip_by_running_norm(), gradtx.adam(0.1))

    old, new, w = chain(), chain(gradtx.per_layer(True)), jnp.ones((2, 3))
    state = gradtx.migrate_state(old, old.step(w, old.init(w), w)[1], w, new, jnp.ones((3, 3)))
    assert state["clip_by_running_norm"]["norm"].tolist() == [0, 0, 0]
    assert state["adam"]["mu"][:2].all()


def test_a_leaf_that_starts_after_the_warm_up_is_clipped_to_max_norm():
    tx, params = gradtx.clip_by_running_norm(2.0, warmup=1), {"early": 1.0, "late": 1.0}
    _, state = tx.update({"early": 0.5, "late": None}, tx.init(params), params)
    updates, _ = tx.update({"early": 9.0, "late": 9.0}, state, params)
    assert_close(updates, {"early": np.float32(0.525), "late": np.float32(2)})


def test_rows_are_clipped_as_their_dense_gradient():
    tx, table = gradtx.chain(gradtx.clip_by_running_norm(), gradtx.sgd(1.0)), jnp.ones((5, 2))
    rows = gradtx.Rows(jnp.array([1, 1, 3]), jnp.array([[1.0, 1], [2, -1], [0, 4]]))
    found, expected = (tx.step(g, tx.init(table), table) for g in (rows, rows.to_dense(5)))
    assert_same_bits(found, expected)


def test_value_and_step_takes_one_backward_pass():
    def loops(*clip):
        tx = gradtx.chain(gradtx.per_layer(gradtx.select("blocks/*")), *clip, gradtx.adam(0.1))
        params, step = models.weights(width=64), gradtx.value_and_step(models.rematerialised, tx)
        return (
            jax.jit(step).lower(params, tx.init(params), models.batch(0)).as_text().count("while(")
        )

    assert (
        loops(gradtx.clip_by_running_norm()) == loops() == loops(gradtx.clip_by_global_norm(1)) - 1
    )


@pytest.mark.parametrize("wrong", [{"factor": 0.9}, {"max_norm": 0}, {"decay": 1}, {"warmup": -1}])
def test_arguments_are_checked(wrong):
    with pytest.raises(ValueError, match=f"clip_by_running_norm: `{next(iter(wrong))}`"):
        gradtx.clip_by_running_norm(**wrong)
