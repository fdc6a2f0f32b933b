import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain, data_parallel, export_state, import_state
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, train

SHAPES, ADAM = {"embed": (8, 64), "b": (5,), "c": (5,), "gain": ()}, gradtx.adam(0.01)
PARAMS = random_tree(shapes=SHAPES)
GROWN = PARAMS | {"embed": jnp.ones((12, 64))}
ZERO = chain(data_parallel("x", shard_state=True), ADAM)
sweep = pytest.mark.sweep


def mesh_of(shape, kind=AxisType.Auto):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, ("x", "y"), axis_types=(kind,) * 2)


def on(mesh, params, spec):
    return {
        k: jax.device_put(x, NamedSharding(mesh, spec if x.ndim == 2 else P()))
        for k, x in params.items()
    }


def migrate(*args, **kwargs):
    return gradtx.migrate_state(*args, **kwargs, report=None)


@pytest.fixture(scope="module")
def saved():
    return export_state(ADAM, train(ADAM, PARAMS, gradients(3, SHAPES))[1], PARAMS)


def grown(saved):
    return {k: np.pad(x, [(0, 4), (0, 0)]) if x.ndim == 2 else x for k, x in saved.items()}


def assert_same_state(actual, expected):
    assert_same_bits(actual, expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim) and jax.typeof(a) == jax.typeof(b)


@pytest.mark.parametrize(
    ("kind", "shape", "is_set"),
    [
        (AxisType.Explicit, (2, 2), True),
        pytest.param(AxisType.Auto, (2, 2), False, marks=sweep),
        pytest.param(AxisType.Explicit, (4, 2), False, marks=sweep),
        pytest.param(AxisType.Auto, (4, 1), True, marks=sweep),
    ],
)
def test_meshes(saved, kind, shape, is_set, monkeypatch):
    old, mesh = on(mesh_of((2, 2), kind), PARAMS, P("x", "y")), mesh_of(shape, kind)
    state, half = (
        import_state(ADAM, saved, old),
        jax.tree.map(jnp.bfloat16, GROWN | {"embed": jnp.pad(PARAMS["embed"], [(0, 4), (0, 0)])}),
    )
    new = on(mesh, half, P("x", "y"))
    lean = chain(gradtx.offload_state(), gradtx.compress_state("int8"), gradtx.packed(), ADAM)
    tx, fetched, read = chain(gradtx.master_weights(), lean), [], np.array
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        with monkeypatch.context() as patch:
            for name in "array", "asarray":
                patch.setattr(np, name, lambda x, *a, **k: fetched.append(x) or read(x, *a, **k))
            moved = migrate(ADAM, state, old, tx, new)
        assert max(x.size for x in fetched if isinstance(x, jax.Array)) == 1
        assert_same_state(moved["adam"], import_state(lean, grown(saved), new)["adam"])
        master = np.asarray(gradtx.master_params(tx, moved, new)["embed"])
        np.testing.assert_array_equal(master[:8], PARAMS["embed"])
        back = migrate(tx, moved, new, ADAM, on(mesh, gradtx.master_params(tx, moved, new), P("y")))
        assert back["adam"]["mu"]["embed"].sharding.spec == P("y")


def test_a_state_that_is_split_further_stays_so(saved):
    old, new = (on(mesh_of((2, 2)), x, P(None, "y")) for x in (PARAMS, GROWN))
    state = jax.device_put(import_state(ADAM, saved, old), gradtx.state_shardings(ADAM, old, "x"))
    expected = import_state(ADAM, grown(saved), new)
    expected = jax.device_put(expected, gradtx.state_shardings(ADAM, new, "x"))
    assert_same_state(migrate(ADAM, state, old, ADAM, new), expected)


@sweep
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_zero_under_shard_map(saved, kind):
    old, new = on(mesh_of((4, 1), kind), PARAMS, P()), on(mesh_of((3, 1), kind), GROWN, P())
    state = import_state(ZERO, saved, old)
    tx = chain(data_parallel("x", shard_state=True), gradtx.packed(), ADAM)
    moved = migrate(ZERO, state, old, tx, new)
    assert_same_state(moved, import_state(tx, grown(saved), new))
    assert_same_state(migrate(tx, moved, new, ADAM, GROWN), import_state(ADAM, grown(saved), GROWN))
    assert_same_state(migrate(ZERO, state, PARAMS, ZERO, PARAMS), state)


@sweep
def test_pmap_replicas_with_an_open_window():
    def tx(shard):
        return chain(gradtx.accumulate(2), data_parallel("x", shard_state=shard), ADAM)

    grads = gradients(4, SHAPES, lead=(4,))
    start = jax.tree.map(lambda x: jnp.stack([x] * 4), PARAMS)
    steps, results = {x: jax.pmap(tx(x).step, "x") for x in (False, True)}, []
    for shards in [False] * 4, [False, True, True, False]:
        params, state, last = start, jax.pmap(tx(False).init, "x")(start), False
        for i, shard in enumerate(shards):
            if shard != last:
                state = migrate(tx(last), state, PARAMS, tx(shard), PARAMS)
            params, state = steps[shard](jax.tree.map(lambda x, i=i: x[i], grads), state, params)
            last = shard
        results.append(params)
    assert_close(*results, 1e-6)
    # Where the window moves behind the average, it holds the replicas' mean.
    _, state = steps[False](jax.tree.map(lambda x: x[0], grads), state, params)
    after = chain(data_parallel("x"), gradtx.accumulate(2), ADAM)
    sums = migrate(tx(False), state, PARAMS, after, PARAMS)["accumulate"]["sum"]
    assert_close(sums, jax.tree.map(lambda x: jnp.stack([x[0].mean(0)] * 4), grads), 1e-6)


def test_a_state_that_pmap_has_returned():
    tx, params = ZERO, {"w": jnp.ones((8, 4))}
    copies = {"w": jnp.ones((4, 8, 4))}
    step = jax.pmap(tx.step, "x")
    _, state = step(copies, jax.pmap(tx.init, "x")(copies), copies)
    new = gradtx.migrate_state(tx, state, params, tx, params, report=None)
    assert_same_bits(step(copies, new, copies), step(copies, state, copies))


def test_flat_shards_of_parameters_whose_spec_names_every_axis():
    mesh = mesh_of((4, 1), AxisType.Explicit)
    params = jax.device_put({"w": jnp.ones((8, 4))}, NamedSharding(mesh, P(None, None)))
    assert gradtx.state_shardings(ZERO, params)["adam"]["mu"]["w"].spec == P("x")


def test_a_foreign_stages_key_is_carried_over():
    keeping = gradtx.GradientTransformation(
        lambda _: jax.random.split(jax.random.key(0), 3), lambda g, state, _=None: (g, state)
    )
    keys = jax.random.split(jax.random.key(7), 3)
    state = jax.tree.map(lambda _: keys, chain(keeping).init(PARAMS))
    new = gradtx.migrate_state(chain(keeping), state, PARAMS, chain(keeping), PARAMS, report=None)
    assert (jax.tree.leaves(new)[0] == keys).all()
