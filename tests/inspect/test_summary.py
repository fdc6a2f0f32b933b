import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from gradtx import chain, select
from tests.cases import CASES, SHAPES
from tests.helpers import abstract, gpt_shapes, nbytes


@pytest.mark.parametrize("name", CASES)
def test_the_total_is_the_states_size(name):
    params = abstract(SHAPES, jnp.bfloat16)
    state = jax.eval_shape(CASES[name].init, params)
    assert gradtx.summary(CASES[name], params).state_bytes == nbytes(state)


def test_each_leafs_treatment():
    groups = {"vectors": optax.sgd(0.1, 0.9), "rest": gradtx.adamw(0.1, mask=select("dense/*"))}
    tx = chain(
        gradtx.freeze(select("shift")),
        gradtx.compress_state("int8"),
        gradtx.partition(groups, {"vectors": select("*b")}, default="rest"),
    )
    report = gradtx.summary(tx, abstract(SHAPES) | {"n<": jnp.arange(3)})
    rows = {x.path: (x.group, x.decayed, x.frozen, x.state_bytes, x.formats) for x in report.leaves}
    assert rows == {
        "dense/b": ("vectors", False, False, 144, ["float32"]),
        "dense/w": ("rest", True, False, 380, ["int8", "int8"]),
        "gain": ("rest", False, False, 4, ["bfloat16", "bfloat16"]),
        "n<": ("", False, True, 0, []),
        "shift": ("", False, True, 0, []),
    }
    assert "rest/adam" in str(report)
    assert "<td>n&lt;</td>" in report._repr_html_()


def test_a_model_too_large_to_allocate_over_replicas():
    params = abstract(gpt_shapes(96, 12288, 50257, 2048))
    tx = chain(gradtx.data_parallel("i", shard_state=True), gradtx.adam(0.1))
    report = gradtx.summary(tx, params, replicas=64)
    assert report.state_bytes == pytest.approx(2 * nbytes(params) / 64, 1e-6)
    assert "(21.8 GB)" in str(report)
