import chex
import jax
import jax.numpy as jnp
import pytest

import gradtx
from gradtx import inject_hyperparams, select, set_hyperparams
from tests.helpers import assert_close, at, gradients, random_tree, train

PARAMS, GRADS = random_tree(), gradients(10)


def test_bfloat16_trains_as_without_injection():
    params = random_tree(dtype=jnp.bfloat16)
    rate = gradtx.linear_schedule(0.1, 0.01, 10)
    injected = train(inject_hyperparams(gradtx.adam)(rate), params, GRADS)[0]
    assert_close(injected, train(gradtx.adam(rate), params, GRADS)[0], 2.0**-7)


def test_a_change_needs_no_new_compilation():
    tx = inject_hyperparams(gradtx.sgd)(0.1, weight_decay=0, mask=select("gain"))
    chex.clear_trace_counter()
    step, g = jax.jit(chex.assert_max_traces(tx.step, 1)), at(GRADS, 0)
    params, state = step(g, tx.init(PARAMS), PARAMS)
    changed = set_hyperparams(state, learning_rate=1, weight_decay=0.5)
    assert gradtx.metrics(changed)["learning_rate"] == pytest.approx(0.1)
    new, state = step(g, changed, params)
    assert_close(new["gain"], 0.5 * params["gain"] - g["gain"])
    assert gradtx.metrics(state)["learning_rate"] == 1


def test_a_users_factory_may_compute_with_its_arguments():
    def build(rate, k=2):
        return gradtx.chain(gradtx.accumulate(k), gradtx.sgd(rate / 2))

    params, state = train(inject_hyperparams(build)(0.2), PARAMS, GRADS)
    assert list(state["inject_hyperparams"]["hyperparams"]) == ["rate"]
    assert_close(params, train(build(0.2), PARAMS, GRADS)[0])


def test_one_group_or_all():
    sgd = inject_hyperparams(gradtx.sgd)
    tx = gradtx.partition({"a": sgd(0.5), "b": sgd(0.5)}, {"dense": "a", "gain": "b"})

    def rates(state):
        found = gradtx.metrics(tx.update(PARAMS, state)[1])
        return found["a/learning_rate"], found["b/learning_rate"]

    state = tx.init(PARAMS)
    assert rates(set_hyperparams(state, "b", learning_rate=2.0)) == (0.5, 2)
    assert rates(set_hyperparams(state, learning_rate=2.0)) == (2, 2)
    with pytest.raises(ValueError, match="no group 'c'"):
        set_hyperparams(state, "c", learning_rate=2.0)


@pytest.mark.parametrize(
    ("tx", "values", "message"),
    [
        (
            inject_hyperparams(gradtx.adam)(0.1),
            {"learning_rte": 1.0},
            "nearest are 'learning_rate'",
        ),
        (inject_hyperparams(gradtx.adam, "b1")(0.1), {"b1": 0.5}, "no hyperparameter 'b1'"),
        (inject_hyperparams(gradtx.adam)(0.1), {"b1": jnp.nan}, "`b1`.*nan"),
        (inject_hyperparams(gradtx.adam)(lambda t: 0.1), {"learning_rate": 1.0}, "schedule"),
        (gradtx.adam(0.1), {"learning_rate": 1.0}, "inject_hyperparams"),
    ],
)
def test_a_setting_that_would_do_nothing_is_an_error(tx, values, message):
    with pytest.raises(ValueError, match=message):
        set_hyperparams(tx.init(PARAMS), **values)
