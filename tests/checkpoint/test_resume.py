"""Stopping and resuming: for every stage, and on another number of devices."""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain, export_state, import_state, load_state, save_state
from tests.cases import CASES, EXTRA, SHAPES
from tests.helpers import assert_close, assert_same_bits, random_tree, types

ADAM, ZERO = gradtx.adam(1e-2), gradtx.data_parallel("batch", shard_state=True)


def mixed_tree(seed):
    tree = random_tree(seed, SHAPES)
    tree["dense"]["w"] = np.asarray(tree["dense"]["w"]).astype(jnp.bfloat16)
    return jax.device_put(tree)


@pytest.mark.mostly_swept(
    "accumulate", "compress_int8", "foreign", "master_weights_24", "partition"
)
@pytest.mark.device
@pytest.mark.parametrize("name", CASES)
def test_resuming_after_every_step_changes_no_bit(name, tmp_path):
    tx, path, traces = CASES[name], tmp_path / "state.safetensors", []

    @jax.jit
    def step(grads, state, params):
        traces.append(None)
        return tx.step(grads, state, params, **EXTRA)

    unbroken = resumed = mixed_tree(0), jax.jit(tx.init)(mixed_tree(0))
    for t in range(1, 6):
        save_state(path, tx, resumed[1], resumed[0])
        unbroken = step(mixed_tree(t), unbroken[1], unbroken[0])
        resumed = step(mixed_tree(t), load_state(path, tx, resumed[0]), resumed[0])
        assert_same_bits(resumed, unbroken)
    assert len(traces) == 1


class Job:
    """Data-parallel training on `n` devices. Each step's batch is the same for every `n`."""

    params = random_tree(0, {"w": (5, 36), "a": (7,), "b": (7,), "one": (1,)})

    def __init__(self, tx, n, mapper):
        self.tx, self.n, devices = tx, n, jax.devices()[:n]

        def step(grads, state, params):
            return tx.step(jax.tree.map(lambda g: g.mean(0), grads), state, params)

        if mapper == "pmap":
            pmap = functools.partial(jax.pmap, axis_name="batch", devices=devices)
            self.fresh = pmap(lambda _: tx.init(self.params))(np.zeros(n))
            mapped = pmap(step, in_axes=(0, 0, None), out_axes=(None, 0))

            def split(grads):
                return jax.tree.map(lambda g: g.reshape(n, -1, *g.shape[1:]), grads)

            self.step = lambda grads, state, params: mapped(split(grads), state, params)
        else:
            mesh = Mesh(devices, ("batch",))
            self.params = jax.device_put(self.params, NamedSharding(mesh, P()))
            specs = jax.tree.map(lambda x: x.spec, gradtx.state_shardings(tx, self.params))
            on_mesh = functools.partial(jax.shard_map, mesh=mesh)
            self.fresh = jax.jit(on_mesh(tx.init, in_specs=P(), out_specs=specs))(self.params)
            mapped = on_mesh(step, in_specs=(P("batch"), specs, P()), out_specs=(P(), specs))
            self.step = jax.jit(mapped)

    def run(self, steps, params, state):
        shapes = jax.tree.map(np.shape, self.params)
        for t in steps:
            grads = jax.device_get(random_tree(t + 1, shapes, lead=(24,)))
            params, state = self.step(grads, state, jax.device_get(params))
        return jax.device_get(params), state


CHAINS = {
    "wide": chain(gradtx.accumulate(2), ZERO, gradtx.packed(), gradtx.clip_by_global_norm(1), ADAM),
    "int8": chain(gradtx.packed(), ZERO, gradtx.accumulate(2), gradtx.compress_state("int8"), ADAM),
    "int4": chain(ZERO, gradtx.compress_state("int4"), gradtx.adam(1e-3)),
    "layers": chain(gradtx.per_layer(gradtx.select("w")), ZERO, gradtx.novograd(1e-2)),
}
job = functools.cache(lambda name, n, mapper: Job(CHAINS[name], n, mapper))


@pytest.mark.mostly_swept("*(8, 'pmap')-(3, 'shard_map')")
@pytest.mark.parametrize(
    "name, first, second",
    [
        ("wide", (8, "pmap"), (8, "pmap")),
        ("wide", (8, "pmap"), (3, "shard_map")),
        ("wide", (3, "shard_map"), (3, "shard_map")),
        ("wide", (3, "shard_map"), (1, "pmap")),
        ("int8", (8, "shard_map"), (8, "shard_map")),
        ("int8", (8, "shard_map"), (3, "pmap")),
        ("int8", (3, "pmap"), (3, "pmap")),
        ("int4", (8, "shard_map"), (8, "shard_map")),
        ("int4", (8, "shard_map"), (3, "pmap")),
        ("layers", (3, "shard_map"), (3, "shard_map")),
        ("layers", (8, "shard_map"), (3, "pmap")),
    ],
    ids=str,
)
def test_resuming_mid_window_on_any_number_of_replicas(name, first, second, tmp_path):
    old, new, path = job(name, *first), job(name, *second), tmp_path / "state"
    params, state = old.run(range(3), old.params, old.fresh)
    save_state(path, old.tx, state, params)
    loaded = load_state(path, new.tx, params, like=new.fresh)
    assert types(loaded) == types(new.fresh)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, loaded, new.fresh))
    resumed, unbroken = new.run(range(3, 8), params, loaded), old.run(range(3, 8), params, state)
    if first == second:
        assert_same_bits(resumed, unbroken)
    assert_close(resumed[0], unbroken[0], 2e-3 if "int" in name else 1e-6)


def test_sums_are_stored_for_each_replica_and_load_without_data_parallel():
    old = job("wide", 8, "pmap")
    params, state = old.run(range(3), old.params, old.fresh)
    arrays = export_state(old.tx, state, params)
    assert_same_bits(arrays["accumulate/sum/w@5"], np.asarray(state["accumulate"]["sum"]["w"])[5])
    assert arrays["adam/mu/w"].shape == (5, 36) and arrays["adam/mu/b"].shape == (7,)
    tx = chain(gradtx.accumulate(2), gradtx.clip_by_global_norm(1), ADAM)
    grads = jax.tree.map(
        lambda g: g.mean(0), random_tree(4, jax.tree.map(np.shape, params), lead=(24,))
    )
    alone, _ = jax.jit(tx.step)(grads, import_state(tx, arrays, params), params)
    assert_close(alone, old.run([3], params, state)[0], 1e-6)


def test_shards_follow_the_parameters_mesh_without_like():
    old = job("wide", 3, "shard_map")
    params, state = old.run(range(3), old.params, old.fresh)
    arrays = export_state(old.tx, state, params)
    loaded = import_state(old.tx, arrays, old.params)
    assert_same_bits(loaded, state)
    assert loaded["adam"]["mu"]["w"].sharding.spec == P("batch")
    assert import_state(old.tx, arrays, params)["adam"]["mu"]["w"].shape == (180,)
    with pytest.raises(ValueError, match="must still be on their mesh"):
        export_state(old.tx, jax.device_get(state), params)


def test_two_replica_axes_and_foreign_state_that_differs():
    tx = chain(optax.trace(0.9), gradtx.data_parallel("host"), ZERO, ADAM)
    params, grads = Job.params, random_tree(1, jax.tree.map(np.shape, Job.params), lead=(2, 2))

    def run(outer, inner):
        step = jax.vmap(lambda g: tx.update(g, tx.init(params))[1], axis_name=inner)
        return jax.jit(jax.vmap(step, axis_name=outer))(grads)

    state = run("host", "batch")
    arrays = export_state(tx, state, params)
    assert_same_bits(arrays["foreign/trace/w@2"], grads["w"][1, 0])
    assert_close(arrays["adam/mu/w"], 0.1 * grads["w"].mean((0, 1)))
    assert_same_bits(import_state(tx, arrays, params, like=state), state)
    with pytest.raises(ValueError, match="must lie along the last of the state's replica axes"):
        export_state(tx, run("batch", "host"), params)


@pytest.mark.mostly_swept("*Explicit")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_state_lands_on_the_shardings_of_params_or_like(kind, tmp_path):
    tx, params = (
        chain(gradtx.compress_state("int8"), ADAM),
        random_tree(0, {"w": (8, 64), "b": (8,)}),
    )
    state = jax.jit(tx.update)(params, tx.init(params))[1]
    save_state(tmp_path / "state", tx, state, params)
    mesh = jax.make_mesh((2, 4), ("x", "y"), (kind, kind))
    specs = {"w": NamedSharding(mesh, P(None, "x")), "b": NamedSharding(mesh, P())}
    sharded = jax.device_put(params, specs)
    zero = gradtx.state_shardings(tx, sharded, shard_over="y")
    like = jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), state, zero
    )
    elsewhere = jax.device_put(params, jax.devices()[3])
    for given, model in (sharded, None), (params, like), (elsewhere, None):
        loaded = load_state(tmp_path / "state", tx, given, model)
        expected = model or tx.init(given)
        assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, loaded, expected))
        assert_same_bits(export_state(tx, loaded, given), export_state(tx, state, params))
        jax.jit(lambda x: jax.tree.map(jnp.negative, x), donate_argnums=0)(loaded)
        assert all(x.is_deleted() for x in jax.tree.leaves(loaded))


@pytest.fixture(scope="module")
def production():
    stages = gradtx.dynamic_loss_scale(), gradtx.accumulate(2), gradtx.master_weights()
    tx = chain(*stages, gradtx.packed(), gradtx.compress_state("int8"), CASES["partition"])
    params = mixed_tree(0)
    return tx, params, jax.jit(tx.step)(mixed_tree(1), tx.init(params), params)[1]


def test_flax_serialization(production):
    tx, params, state = production
    data = flax.serialization.to_bytes(state)
    assert_same_bits(flax.serialization.from_bytes(tx.init(params), data), state)


def test_orbax(production, tmp_path):
    tx, params, state = production
    old = job("wide", 3, "shard_map")
    shards = old.run(range(3), old.params, old.fresh)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"one": state, "zero": shards})
        like = {"one": tx.init(params), "zero": old.fresh}
        loaded = checkpointer.restore(tmp_path / "step", like)
    assert_same_bits(loaded, {"one": state, "zero": shards})
    assert loaded["zero"]["adam"]["mu"]["w"].sharding.spec == P("batch")
