import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from gradtx import chain, packed, select
from tests.helpers import assert_close, gradients, random_tree, train

# Enough biases for a stack to be split at run-time offsets.
SHAPES = {"w": [(3, 8)] * 4, "b": [(8,)] * 17, "s": [(), ()], "big": [(40, 8)] * 2}
GROUPS = gradtx.partition(
    {"first": gradtx.sgd(0.1, 0.9), "rest": gradtx.adam(0.1)},
    {"first": select("*/0")},
    default="rest",
)


@pytest.mark.mostly_swept("tx0-*", "tx4-*")
@pytest.mark.parametrize(
    ("tx", "dtype", "use_step"),
    [
        (gradtx.adamw(0.1, weight_decay=0.5, mask=select("w/[01]", "b/3")), "float32", False),
        (chain(gradtx.freeze(select("b/1")), gradtx.clip_by_norm(1.0), GROUPS), "float32", True),
        (chain(gradtx.skip_spikes(1.01, warmup_steps=1), gradtx.accumulate(2), GROUPS), "f", True),
        (
            chain(gradtx.master_weights(24), gradtx.compress_state("int8"), GROUPS),
            "bfloat16",
            False,
        ),
        (chain(gradtx.stochastic_rounding(), gradtx.sgd(1e-3)), "bfloat16", True),
    ],
)
def test_results_equal_the_unpacked_ones(tx, dtype, use_step):
    params, grads = random_tree(0, SHAPES, dtype), gradients(6, SHAPES)
    grads["b"][5] = None
    tx = chain(gradtx.count_per_leaf(), tx)
    expected, state = train(tx, params, grads, use_step=use_step)
    actual, stacked = train(chain(packed(100), tx), params, grads, use_step=use_step)
    assert_close(actual, expected, 1e-6)
    assert_close(gradtx.metrics(stacked), gradtx.metrics(state))


def test_the_state_follows_the_number_of_shapes():
    mu = chain(packed(100), gradtx.adam(0.1)).init(random_tree(0, SHAPES))["adam"]["mu"]
    assert [x.shape for x in jax.tree.leaves(mu)] == [(17, 8), (40, 8), (40, 8), (2,), (4, 3, 8)]


def test_a_stack_holds_at_most_128():
    state = jax.eval_shape(chain(packed(), gradtx.trace(0.9)).init, [jnp.ones(2)] * 257)
    assert [x.shape for x in jax.tree.leaves(state["trace"]["trace"])] == [(128, 2), (128, 2), (2,)]


def test_what_needs_ordinary_leaves_is_refused():
    with pytest.raises(ValueError, match="packed.*scale_by_adam.*foreign"):
        chain(packed(), optax.scale_by_adam())
    tx, tables = chain(packed(), gradtx.sgd(1.0)), [jnp.ones((4, 2))] * 2
    with pytest.raises(ValueError, match="packed.*`Rows`.*below 8"):
        tx.update([gradtx.Rows([0], jnp.ones((1, 2))), None], tx.init(tables), tables)
