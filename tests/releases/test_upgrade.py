"""`upgrade_state` changes a state's containers, and refuses every other difference."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from tests.helpers import assert_same_bits, types

ADAM, PARAMS = gradtx.adam(0.1), {"value": jnp.ones(8), "layers": [jnp.ones((2, 4))]}


def stored(tx, params=PARAMS):
    return flax.serialization.msgpack_restore(flax.serialization.to_bytes(tx.init(params)))


def test_a_foreign_stage_gets_its_classes_back():
    tx = gradtx.chain(optax.scale_by_adam(), gradtx.sgd(0.1))
    state = tx.update(PARAMS, tx.init(PARAMS))[1]
    raw = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    upgraded = gradtx.upgrade_state(tx, raw, jax.eval_shape(lambda: PARAMS))
    assert_same_bits(upgraded, state)
    assert types(upgraded) == types(state)


def test_the_state_lands_on_the_parameters_devices():
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("x",)), P("x"))
    state = gradtx.upgrade_state(ADAM, stored(ADAM), jax.device_put(PARAMS, sharding))
    assert state["adam"]["mu"]["value"].sharding.is_equivalent_to(sharding, 1)


@pytest.mark.parametrize(
    ("tx", "params", "message"),
    [
        (ADAM, {"layers": PARAMS["layers"]}, "missing: 'adam/mu/value', 'adam/nu/value'"),
        (ADAM, PARAMS | {"b": jnp.ones(2)}, "unexpected: 'adam/mu/b', 'adam/nu/b'"),
        (ADAM, PARAMS | {"value": jnp.ones(3)}, r"'adam/mu/value'.*float32\[8\].*float32\[3\]"),
        (gradtx.adam(0.1, mu_dtype=jnp.bfloat16), PARAMS, r"float32\[8\].*bfloat16\[8\]"),
        (gradtx.lion(0.1), PARAMS, "missing: 'adam/count'"),
    ],
)
def test_any_other_difference_is_an_error(tx, params, message):
    with pytest.raises(ValueError, match=f"(?s)^upgrade_state: .*{message}"):
        gradtx.upgrade_state(ADAM, stored(tx, params), PARAMS)


def test_only_the_new_entry_of_accumulate_may_be_missing():
    tx, params = gradtx.chain(gradtx.accumulate(2), gradtx.polyak_sgd()), {"value": np.ones(2, "f")}
    raw = stored(tx, params)
    del raw["accumulate"]["sum"]["value"], raw["accumulate"]["weight"]
    with pytest.raises(ValueError, match="missing: 'accumulate/sum/value', 'accumulate/weight'"):
        gradtx.upgrade_state(tx, raw, params)


def test_bytes_are_refused_with_the_call_that_reads_them():
    with pytest.raises(TypeError, match="msgpack_restore"):
        gradtx.upgrade_state(ADAM, flax.serialization.to_bytes(ADAM.init(PARAMS)), PARAMS)


def test_a_norm_that_0_1_0_named_for_the_update_is_renamed():
    tx = gradtx.chain(gradtx.scale(2.0), gradtx.clip_by_global_norm(1.0), ADAM)
    raw = stored(tx)
    raw["clip_by_global_norm"] = {"count": np.int32(3), "update_norm": np.float32(7)}
    assert gradtx.metrics(gradtx.upgrade_state(tx, raw, PARAMS))["grad_norm"] == 7


def test_master_weights_in_a_foreign_stage_start_without_a_remainder():
    old = gradtx.chain(optax.masked(gradtx.chain(gradtx.master_weights(), ADAM), True))
    new = gradtx.chain(gradtx.master_weights(), optax.masked(ADAM, True))
    half = {"w": jnp.ones(2, "bfloat16")}
    wide = {"w": jnp.ones(2)}  # What 0.1.0 showed the inner chain.
    assert_same_bits(gradtx.upgrade_state(new, stored(old, wide), half), new.init(half))
    arrays = gradtx.export_state(old, old.init(wide), wide)
    assert_same_bits(gradtx.import_state(new, arrays, half), new.init(half))
