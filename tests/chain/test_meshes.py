"""Plain `jit` on a mesh, with Auto or Explicit axes."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain
from gradtx._flax.optimizer import arrays_of
from tests.cases import CASES, EXTRA
from tests.helpers import assert_close, at, collectives, gradients, random_tree, train
from tests.versions import JAX, listening

SHAPES = {"dense": {"w": (24, 96), "b": (24,)}, "shift": (24,), "gain": ()}
SPECS = {"dense": {"w": P("x", "y"), "b": P("y")}, "shift": P("y"), "gain": P()}
PARAMS, GRADS = random_tree(0, SHAPES), gradients(50, SHAPES)
MAIN = chain(gradtx.dynamic_loss_scale(1.0), gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.01))
AXIS_TYPES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def make_mesh(kind, shape=(4, 2)):
    return jax.make_mesh(shape, ("x", "y"), (kind, kind), devices=jax.devices()[: np.prod(shape)])


def placed(tree, mesh, specs=SPECS):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def shard_shapes(tree):
    return jax.tree.map(lambda x: x.sharding.shard_shape(x.shape), tree)


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, *args, **kwargs):
        events.extend([event] * event.endswith("backend_compile_duration"))

    with listening(listen):
        yield events


def run(tx, params, state, mesh, steps, specs=SPECS, **jit_options):
    step = jax.jit(lambda *args: tx.step(*args, **EXTRA), **jit_options)
    first, grads = shard_shapes((params, state)), jax.device_get(GRADS)
    with compilations() as compiled:
        for i in range(steps):
            params, state = step(placed(at(grads, i), mesh, specs), state, params)
            jax.block_until_ready(params)
    assert shard_shapes((params, state)) == first
    assert len(compiled) == 1
    return params, state


@pytest.mark.mostly_swept("True-shape2-*Auto", "False-shape1-*Explicit")
@AXIS_TYPES
@pytest.mark.parametrize("shape", [(2, 1), (1, 3), (4, 2)])
@pytest.mark.parametrize("jit_init", [False, True])
def test_state_is_born_sharded_and_equals_one_device(jit_init, shape, kind):
    mesh = make_mesh(kind, shape)
    params = placed(PARAMS, mesh)
    with jax.set_mesh(mesh) if shape == (4, 2) else contextlib.nullcontext():
        state = (jax.jit(MAIN.init) if jit_init else MAIN.init)(params)
        assert shard_shapes(state["adam"]["nu"]) == shard_shapes(params)
        params, _ = run(MAIN, params, state, mesh, 50)
    assert_close(params, train(MAIN, PARAMS, GRADS)[0])


@pytest.mark.mostly_swept("adafactor", "packed")
@pytest.mark.parametrize("name", CASES)
def test_every_transform_on_explicit_axes(name):
    tx, mesh = CASES[name], make_mesh(AxisType.Explicit)
    params = placed(PARAMS, mesh)
    params, _ = run(tx, params, tx.init(params), mesh, 3)
    expected, _ = train(tx, PARAMS, at(GRADS, slice(3)), value=jnp.ones(3))
    assert_close(params, expected, 1e-3)


@pytest.mark.mostly_swept("accumulate", "average_params")
@pytest.mark.parametrize(
    "name", ["compress_int8", "accumulate", "packed", "foreign", "average_params"]
)
def test_other_layouts_on_auto_axes(name):
    tx, mesh = CASES[name], make_mesh(AxisType.Auto, (2, 3))
    params = placed(PARAMS, mesh)
    state = jax.jit(tx.init)(params)
    assert (24, 96) not in jax.tree.leaves(shard_shapes(state), is_leaf=lambda x: x == (24, 96))
    assert_close(
        run(tx, params, state, mesh, 3)[0], train(tx, PARAMS, at(GRADS, slice(3)))[0], 1e-3
    )


@pytest.mark.mostly_swept("*Auto")
@AXIS_TYPES
def test_zero_under_jit(kind):
    mesh, specs = make_mesh(kind), SPECS | {"dense": {"w": P(None, "y"), "b": P()}}
    params = placed(PARAMS, mesh, specs)
    shardings = gradtx.state_shardings(MAIN, params, "x")
    state = jax.jit(MAIN.init, out_shardings=shardings)(params)
    assert shard_shapes(state["adam"]["mu"]) == {
        "dense": {"w": (6, 48), "b": (6,)},
        "shift": (3,),
        "gain": (),
    }
    outputs = jax.tree.map(lambda x: x.sharding, params), shardings
    params, _ = run(MAIN, params, state, mesh, 50, specs, out_shardings=outputs)
    assert_close(params, train(MAIN, PARAMS, GRADS)[0])


@pytest.mark.mostly_swept("*Auto")
@AXIS_TYPES
def test_collectives(kind):
    mesh = make_mesh(kind, (1, 3))
    params = placed(PARAMS, mesh)

    def of(tx):
        return collectives(jax.jit(tx.step).lower(params, tx.init(params), params).compile())

    assert of(chain(gradtx.compress_state("int8"), gradtx.adamw(0.1))) == []
    ((name, size),) = of(MAIN)
    assert name == "all-reduce"
    assert size <= 3


@pytest.mark.sweep
@AXIS_TYPES
def test_rows_of_a_sharded_table_eagerly_too(kind):
    table = placed(jnp.zeros((8, 4)), make_mesh(kind), P("x", "y"))
    tx, rows = gradtx.sgd(1.0, 0.9), gradtx.Rows(jnp.array([5, 5]), jnp.ones((2, 4)))

    def step(table, state):
        return gradtx.apply_updates(table, tx.update(rows, state, table)[0])

    for new in step(table, tx.init(table)), jax.jit(step)(table, tx.init(table)):
        assert np.asarray(new)[:, 0].tolist() == [0, 0, 0, 0, 0, -2, 0, 0]
        assert shard_shapes(new) == (2, 2)


@pytest.mark.sweep
@AXIS_TYPES
def test_nnx_annotations(kind):
    if kind == AxisType.Explicit and JAX < (0, 8):
        pytest.skip("The Flax of this JAX cannot build an annotated layer on Explicit axes.")
    init = nnx.with_partitioning(nnx.initializers.ones, ("x", "y"))
    with jax.set_mesh(make_mesh(kind)):
        model = nnx.Linear(8, 128, kernel_init=init, rngs=nnx.Rngs(0))
        tx = chain(gradtx.accumulate(2), gradtx.compress_state("int8"), gradtx.adam(0.5))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))
        step(model, optimizer)
        step(model, optimizer)
    state = shard_shapes(arrays_of(optimizer.opt_state))
    assert state["accumulate"]["sum"]["kernel"] == state["adam"]["mu"]["kernel"][0] == (2, 64)
    assert_close(model.kernel[...], np.full((8, 128), 0.5), 0.05)


def test_linen_annotations():
    model = nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.ones, ("x", "y")))
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.ones(8))
    specs = nn.get_partition_spec(jax.eval_shape(MAIN.init, params))
    assert specs["adam"]["mu"]["params"] == {"kernel": P("x", "y"), "bias": P()}


def test_a_shard_map_over_some_axes_of_an_explicit_mesh():
    mesh = jax.make_mesh((2, 2), ("d", "m"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    tx = gradtx.chain(gradtx.data_parallel("d"), gradtx.sgd(1.0, momentum=0.9))
    grads = np.arange(64.0, dtype=np.float32).reshape(2, 4, 8)
    with jax.set_mesh(mesh):
        w = jax.device_put(jnp.ones((4, 8)), P(None, "m"))
        step = jax.shard_map(
            lambda g, state, w: tx.step(g[0], state, w)[0],
            in_specs=(P("d"), P(), P()),
            out_specs=P(),
            axis_names={"d"},
        )
        found = jax.jit(step)(jax.device_put(grads, P("d", None, "m")), tx.init(w), w)
    np.testing.assert_array_equal(found, 1 - grads.mean(0))


def test_calls_outside_jit_on_a_mesh_with_both_kinds_of_axis():
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(AxisType.Explicit, AxisType.Auto))
    w, tx = jax.device_put(jnp.ones((4, 4)), NamedSharding(mesh, P("x", "y"))), gradtx.adam(0.5)
    new, state = tx.step(w, tx.init(w), w)
    assert_close(new, np.full((4, 4), 0.5))
    assert shard_shapes(new) == shard_shapes(state["adam"]["mu"]) == (2, 2)
