"""Data parallelism and ZeRO, on however many devices this process has."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from benchmarks.harness import through_step, through_update
from device_check import compare, models
from device_check.compare import Checks, Finding, draw
from device_check.models import ADAM, SHAPES
from tests import features, plain
from tests.features import FEATURES, Feature

ABOUT = """On all local devices, each with its own gradients, of which one has a NaN. Against a
plain NumPy model in float64, or Optax's Muon in float64. Errors are relative norms of the
changes."""

GUARDED = [FEATURES["skip_nonfinite"], FEATURES["clip_by_global_norm"], ADAM]


def checks(small: bool) -> Checks:
    whole, zero = (gradtx.data_parallel("i", shard_state=x) for x in (False, True))
    lean = gradtx.chain(gradtx.fused(), whole, gradtx.compress_state("int8"))
    return {
        "data_parallel, pmap": partial(replicated, whole, under_pmap),
        "data_parallel, shard_map": partial(replicated, whole, under_shard_map),
        # A TPU's kernel takes 8-bit state, whose rounding the model here leaves out.
        "data_parallel, shard_map, fused, int8": partial(replicated, lean, under_shard_map, 0.2),
        "ZeRO, pmap": partial(replicated, zero, under_pmap),
        "ZeRO, shard_map": partial(replicated, zero, under_shard_map),
        "ZeRO, shard_map, fused": partial(
            replicated, gradtx.chain(gradtx.fused(), zero), under_shard_map
        ),
        "ZeRO, jit on a mesh": partial(replicated, gradtx.identity(), under_jit),
        "shard_matrices": shared_matrices,
    }


def replicated(front: Any, train: Any, tolerance: float = compare.TOLERANCE) -> Finding:
    chain = [Feature(front, plain.mean_over_replicas), *GUARDED]
    count, params = jax.local_device_count(), draw(SHAPES, scale=0.1)
    grads = models.gradients(shapes={key: (count, *shape) for key, shape in SHAPES.items()})
    grads[2]["a"][-1, -1, -1, -1] = np.nan
    found = train(features.chain_of(chain), params, grads)
    with np.errstate(invalid="ignore"):
        expected = plain.train(features.models_of(chain), *compare.in_float64((params, grads)))
    return compare.error_of_changes(
        params, found, models.first_replica(expected, params), tolerance
    )


def under_pmap(tx: Any, params: Any, grads: list[Any]) -> list[Any]:
    count, history = jax.local_device_count(), []
    params = jax.tree.map(lambda x: np.stack([x] * count), params)
    state, step = jax.pmap(tx.init, "i")(params), jax.pmap(tx.step, "i")
    for g in grads:
        params, state = step(g, state, params)
        copies = compare.copied(params)
        if any((x != x[0]).any() for x in copies.values()):
            raise AssertionError("the replicas' parameters are not equal.")
        history.append({key: x[-1] for key, x in copies.items()})
    return history


def under_shard_map(tx: Any, params: Any, grads: list[Any]) -> list[Any]:
    mesh, params = _on_a_mesh(params)
    specs = jax.tree.map(lambda x: x.spec, gradtx.state_shardings(tx, params))
    state = jax.jit(jax.shard_map(tx.init, mesh=mesh, in_specs=P(), out_specs=specs))(params)

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(P(), specs, P("i")), out_specs=(P(), specs))
    def step(params: Any, state: Any, grads: Any) -> Any:
        return tx.step(jax.tree.map(lambda g: g[0], grads), state, params)

    return _history(step, params, state, jax.device_put(grads, NamedSharding(mesh, P("i"))))


def under_jit(tx: Any, params: Any, grads: list[Any]) -> list[Any]:
    mesh, params = _on_a_mesh(params)
    shardings = gradtx.state_shardings(tx, params, shard_over="i")
    state = jax.jit(tx.init, out_shardings=shardings)(params)

    @partial(jax.jit, out_shardings=(NamedSharding(mesh, P()), shardings))
    def step(params: Any, state: Any, grads: Any) -> Any:
        return tx.step(jax.tree.map(lambda g: g.mean(0), grads), state, params)

    return _history(step, params, state, jax.device_put(grads, NamedSharding(mesh, P("i"))))


def shared_matrices() -> Finding:
    ours = gradtx.chain(gradtx.shard_matrices("i"), gradtx.muon(0.1))
    theirs = optax.contrib.muon(0.1)
    start, *grads = (draw({"a": (16, 32), "b": (16, 32), "c": (24, 8)}, seed) for seed in range(3))
    _, (params, placed) = _on_a_mesh((start, grads))
    with jax.default_matmul_precision("highest"):
        found = _history(jax.jit(through_step(ours)), params, ours.init(params), placed)
    step = through_update(theirs, optax.apply_updates)
    expected = compare.train_on_host(step, theirs.init, start, grads).params
    return compare.error_of_changes(start, found, expected)


def _on_a_mesh(tree: Any) -> tuple[Mesh, Any]:
    mesh = Mesh(np.array(jax.local_devices()), ("i",), axis_types=(AxisType.Auto,))
    return mesh, jax.device_put(tree, NamedSharding(mesh, P()))


def _history(step: Any, params: Any, state: Any, grads: list[Any]) -> list[Any]:
    history = []
    for g in grads:
        params, state = step(params, state, g)
        history.append(compare.copied(params))
    return history
