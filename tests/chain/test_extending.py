"""A new format or wrapper needs no change anywhere else."""

import jax
import jax.numpy as jnp
import pytest

import gradtx
from gradtx import Rows, chain
from gradtx._chain.stage import Wrapper
from gradtx._storage.formats import FORMATS, Format, register_format
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, train

SHAPES = {"a": (6, 5), "b": (6, 5), "c": (3,)}
PARAMS, GRADS = random_tree(0, SHAPES), gradients(5, SHAPES)
ADAM = gradtx.adam(0.01)


@pytest.fixture
def three_bytes():
    @register_format("three_bytes")
    class ThreeBytes(Format):
        """The upper three bytes of a float32."""

        def encode(self, x, noise=None):
            bits = x.astype("float32").view("uint32") + (128 if noise is None else noise >> 24)
            return (bits >> 16).astype("uint16"), (bits >> 8).astype("uint8")

        def decode(self, stored):
            high, low = (x.astype("uint32") for x in stored)
            return (high << 16 | low << 8).view("float32")

    yield gradtx.compress_state("three_bytes")
    del FORMATS["three_bytes"]


@pytest.mark.mostly_swept("front0")
@pytest.mark.parametrize("front", [gradtx.identity(), gradtx.packed(), gradtx.skip_nonfinite()])
def test_a_format_is_one_class_and_one_registration(three_bytes, front, tmp_path):
    tx = chain(front, three_bytes, ADAM)
    params, state = train(tx, PARAMS, GRADS)
    assert_close(params, train(ADAM, PARAMS, GRADS)[0], 1e-5)
    (leaf, *_) = gradtx.summary(tx, PARAMS).leaves
    assert (leaf.formats, leaf.state_bytes) == (["three_bytes"] * 2, 2 * 3 * 30)
    gradtx.save_state(tmp_path / "state", tx, state, PARAMS)
    assert_same_bits(gradtx.load_state(tmp_path / "state", tx, PARAMS), state)
    assert gradtx.from_config(gradtx.to_config(tx)) == tx


@pytest.mark.sweep
def test_a_new_format_serves_rows_and_shards(three_bytes):
    tx, table, rows = chain(three_bytes, ADAM), PARAMS["a"], Rows([4, 1], jnp.ones((2, 5)))
    expected = ADAM.step(rows, ADAM.init(table), table)[0]
    assert_close(gradtx.apply_updates(table, tx.update(rows, tx.init(table))[0]), expected)
    zero = chain(gradtx.data_parallel("i", shard_state=True), tx)
    run = jax.vmap(lambda _: train(zero, PARAMS, GRADS)[0]["a"], axis_name="i")
    assert_close(run(jnp.arange(4))[0], train(ADAM, PARAMS, GRADS)[0]["a"])


class Halve(Wrapper):
    deferred: bool

    stateless = True

    def wrap(self, flow, state, inner):
        if self.deferred:
            return [leaf.map(jnp.multiply, 0.5) for leaf in inner(flow)], state
        return [x.with_value(x.value / 2) if x.active else x for x in inner(flow)], state


@pytest.mark.mostly_swept("*-True-*")
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("use_step", [False, True])
@pytest.mark.parametrize(
    "inner",
    [
        gradtx.master_weights(),
        gradtx.stochastic_rounding(),
        gradtx.accumulate(2),
        chain(gradtx.packed(), gradtx.accumulate(2), gradtx.master_weights()),
    ],
    ids=repr,
)
def test_a_wrapper_that_changes_updates_need_not_know_of_step(inner, use_step, deferred):
    calls = 2 if "accumulate" in repr(inner) else 1
    params, grads = [jnp.ones((), "bfloat16")] * 2, [jnp.ones(calls)] * 2
    tx = chain(Halve(deferred), inner, gradtx.sgd(0.5))
    assert train(tx, params, grads, use_step=use_step)[0] == [0.75, 0.75]


def test_slots_advance_when_a_later_stage_drops_the_update():
    tx = chain(ADAM, gradtx.freeze(gradtx.select("a")))
    params, state = train(tx, PARAMS, GRADS)
    assert_same_bits(params["a"], PARAMS["a"])
    assert_close(state["adam"], train(ADAM, PARAMS, GRADS)[1]["adam"])
