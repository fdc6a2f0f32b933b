"""Data parallelism and ZeRO on however many devices this process has, against the plain model."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain
from tests import plain
from tests.features import FEATURES, chain_of, in_float64, models_of, step_of, with_rate
from tests.helpers import (
    assert_close,
    exact_products,
    gradients,
    is_shape,
    on_host,
    random_tree,
    train,
)

pytestmark = [pytest.mark.device, pytest.mark.sweep]

SHAPES = {"a": (3, 128, 256), "b": (3, 5), "v": (3,), "s": ()}  # A TPU's kernels take "a".
GUARDED = [FEATURES[name] for name in ("skip_nonfinite", "clip_by_global_norm", "scale_by_adam")]
GUARDED = with_rate(GUARDED)
WHOLE, ZERO = gradtx.data_parallel("i"), gradtx.data_parallel("i", shard_state=True)


def on_a_mesh(tree, *spec):
    mesh = Mesh(np.array(jax.local_devices()), ("i",), axis_types=(AxisType.Auto,))
    return mesh, jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def under_pmap(tx, params, grads):
    params = jax.tree.map(lambda x: np.stack([x] * jax.local_device_count()), params)
    state, step = jax.pmap(tx.init, "i")(params), jax.pmap(tx.step, "i")
    for g in grads:
        params, state = step(g, state, params)
    assert all((x == x[0]).all() for x in jax.device_get(params).values())
    return step_of(params, -1)


def under_shard_map(tx, params, grads):
    mesh, params = on_a_mesh(params)
    specs = jax.tree.map(lambda x: x.spec, gradtx.state_shardings(tx, params))
    mapped = functools.partial(jax.shard_map, mesh=mesh)

    @jax.jit
    @mapped(in_specs=(P(), specs, P("i")), out_specs=(P(), specs))
    def step(params, state, grads):
        return tx.step(jax.tree.map(lambda g: g[0], grads), state, params)

    state = jax.jit(mapped(tx.init, in_specs=P(), out_specs=specs))(params)
    for g in grads:
        params, state = step(params, state, on_a_mesh(g, "i")[1])
    return params


def under_jit(tx, params, grads):
    mesh, params = on_a_mesh(params)
    shardings = gradtx.state_shardings(tx, params, shard_over="i")

    @functools.partial(jax.jit, out_shardings=(NamedSharding(mesh, P()), shardings))
    def step(params, state, grads):
        return tx.step(jax.tree.map(lambda g: g.mean(0), grads), state, params)

    state = jax.jit(tx.init, out_shardings=shardings)(params)
    for g in grads:
        params, state = step(params, state, on_a_mesh(g, "i")[1])
    return params


WAYS = {
    "pmap": (WHOLE, under_pmap, 1e-3),
    "shard_map": (WHOLE, under_shard_map, 1e-3),
    # A TPU's kernel takes 8-bit state, whose rounding the model here leaves out.
    "shard_map, fused, int8": (
        chain(gradtx.fused(), WHOLE, gradtx.compress_state("int8")),
        under_shard_map,
        0.2,
    ),
    "ZeRO, pmap": (ZERO, under_pmap, 1e-3),
    "ZeRO, shard_map": (ZERO, under_shard_map, 1e-3),
    "ZeRO, shard_map, fused": (chain(gradtx.fused(), ZERO), under_shard_map, 1e-3),
    "ZeRO, jit": (gradtx.identity(), under_jit, 1e-3),
}


@pytest.mark.parametrize("name", WAYS)
def test_all_devices_average_their_gradients_and_skip_one_devices_nan(name):
    front, run, tolerance = WAYS[name]
    params = jax.tree.map(lambda shape: np.zeros(shape, np.float32), SHAPES, is_leaf=is_shape)
    stacked = jax.tree.map(np.array, gradients(6, SHAPES, lead=(jax.local_device_count(),)))
    stacked["a"][2, -1, -1, -1, -1] = np.nan
    grads = [step_of(stacked, t) for t in range(6)]

    found = in_float64(run(chain(front, chain_of(GUARDED)), params, grads))
    with np.errstate(invalid="ignore"):
        models = [plain.mean_over_replicas, *models_of(GUARDED)]
        expected = plain.train(models, *in_float64((params, grads)))[-1]
    for key, x in step_of(expected, 0).items():
        assert np.linalg.norm(found[key] - x) < tolerance * np.linalg.norm(x), key


def test_matrices_that_are_shared_among_all_devices_equal_optaxs():
    shapes = {"a": (16, 32), "b": (16, 32), "c": (24, 8)}
    start = jax.device_get((random_tree(0, shapes), gradients(2, shapes)))
    with on_host():
        expected, _ = train(optax.contrib.muon(0.1), *start)
    tx, (_, (params, grads)) = chain(gradtx.shard_matrices("i"), gradtx.muon(0.1)), on_a_mesh(start)
    with exact_products():
        assert_close(train(tx, params, grads, tx.init(params))[0], expected, 3e-5)
