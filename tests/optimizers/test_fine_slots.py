"""Rules that magnify or collect rounding errors still take float32's steps under compression."""

import functools

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain, compress_state
from gradtx import optax as drop_in
from tests.helpers import assert_same_bits, gradients, random_tree, train

NOISE = np.random.default_rng(0).normal(size=(2000, 4, 32)).astype(np.float32)
RULES = {
    "rmsprop": gradtx.rmsprop(1.0, centered=True),
    "adadelta": gradtx.adadelta(1.0),
    "adabelief": gradtx.adabelief(1.0),
    "amsgrad": gradtx.amsgrad(1.0),
    "rprop": gradtx.rprop(0.01),
}


def steps(tx, grads):
    def run(grads):
        def step(state, g):
            return tx.update(g, state, g)[::-1]

        return jax.lax.scan(step, tx.init(grads[0]), grads)[1]

    return np.asarray(jax.jit(run)(grads), np.float64)


@pytest.mark.parametrize("storage", ["int8", "bfloat16"])
def test_centered_rmsprop_never_divides_by_a_rounding_error(storage):
    grads = 1 + NOISE * np.float32([1, 0.1, 0.01, 0])[:, None]
    assert abs(steps(chain(compress_state(storage), RULES["rmsprop"]), grads)).max() < 30


def test_nor_does_it_in_the_bfloat16_slots_of_the_drop_in():
    tx = drop_in.rmsprop(1.0, centered=True, bias_correction=True)
    grads = (1 + 0.1 * NOISE).astype(jnp.bfloat16)
    assert jax.eval_shape(tx.init, grads[0])[0].nu.dtype == jnp.bfloat16
    assert abs(steps(tx, grads)).max() < 30


@pytest.mark.parametrize(
    ("name", "spread"), [("rmsprop", 1), ("adadelta", 0.1), ("adabelief", 0.01), ("amsgrad", 0.1)]
)
def test_int8_keeps_the_size_of_the_steps(name, spread):
    exact, rough = (
        np.linalg.norm(steps(tx, 1 + spread * NOISE)[-500:])
        for tx in (RULES[name], chain(compress_state("int8"), RULES[name]))
    )
    assert rough == pytest.approx(exact, rel=0.05)


def test_rprop_moves_an_element_whose_neighbours_take_far_larger_steps():
    grads = np.ones((120, 1, 32), np.float32)
    grads[:60:2, 0, 0] = -1  # Its step shrinks to the least, while theirs grow to the largest.
    assert steps(chain(compress_state("int8"), RULES["rprop"]), grads)[-1, 0, 0] < -0.01


def assert_opens(tx, old, params, folder, monkeypatch, like=lambda: None):
    """Stores `old()` as release 0.2.0 did, with all its slots in bytes, and opens it today."""
    with monkeypatch.context() as release:
        release.setattr("gradtx._optimizers.fine_slots.FineSlot.store", gradtx.Slot.store)
        state = old()
        gradtx.save_state(folder / "state", tx, state, params)
        values = gradtx.export_state(tx, state, params)
    raw = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    loaded = gradtx.load_state(folder / "state", tx, params, like())
    assert len(jax.tree.leaves(loaded)) < len(jax.tree.leaves(state))
    assert_same_bits(gradtx.export_state(tx, loaded, params), values)
    for stored in raw, state:
        assert_same_bits(gradtx.upgrade_state(tx, stored, params, like()), loaded)


@pytest.mark.mostly_swept("rmsprop")
@pytest.mark.parametrize("name", RULES)
def test_a_state_with_all_slots_in_bytes_opens(name, tmp_path, monkeypatch):
    tx, shapes = chain(compress_state("int8"), RULES[name]), {"w": (3, 40), "v": (2, 8), "b": (4,)}
    params, grads = (
        x | {"v": nn.Partitioned(x["v"], ("i", None))}
        for x in (random_tree(0, shapes), gradients(3, shapes))
    )
    assert_opens(tx, lambda: train(tx, params, grads)[1], params, tmp_path, monkeypatch)


@pytest.mark.sweep
def test_shards_in_bytes_open(tmp_path, monkeypatch):
    tx = chain(gradtx.data_parallel("i", True), compress_state("int8"), RULES["adadelta"])
    mesh = Mesh(jax.devices()[:2], ("i",))
    params = jax.device_put(random_tree(0, {"w": (2, 31)}), NamedSharding(mesh, P()))

    def state(steps):
        def run(params):
            state = tx.init(params)
            return tx.step(params, state, params)[1] if steps else state

        specs = jax.tree.map(lambda x: x.spec, gradtx.state_shardings(tx, params))
        mapped = jax.shard_map(run, mesh=mesh, in_specs=P(), out_specs=specs, check_vma=False)
        return jax.jit(mapped)(params)

    old, fresh = (functools.partial(state, n) for n in (1, 0))
    assert_opens(tx, old, params, tmp_path, monkeypatch, fresh)
