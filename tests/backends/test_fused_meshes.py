"""Kernels on several devices: each does its own shard, with the whole leaf's noise."""

import functools

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import gradtx
from gradtx._backends.cpu import calls as cpu
from gradtx._backends.tpu import calls as tpu
from tests.helpers import abstract, assert_same_bits, at, collectives, random_tree

# The rule's products are exact, so no choice of a compiler's can change a bit.
STAGES = (
    gradtx.stochastic_rounding(),
    gradtx.compress_state("int8"),
    gradtx.sgd(2.0**-7, momentum=0.5),
)
UNFUSED, FUSED = gradtx.chain(*STAGES), gradtx.chain(gradtx.fused(strict=True), *STAGES)


@pytest.fixture(params=["cpu", "tpu"])
def platform(request, monkeypatch):
    if request.param == "tpu":
        monkeypatch.setattr(cpu, "runner", functools.partial(tpu.runner, interpret=True))
    return request.param


def make_mesh(*types):
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices()[:4])


def problem(shapes):
    return [random_tree(seed, shapes, jnp.bfloat16) for seed in (0, 1)]


def two_steps(tx, params, state, grads):
    def step(_, both):
        return tx.step(grads, both[1], both[0])

    return jax.lax.fori_loop(0, 2, step, (params, state))


def on_one_device(params, grads):
    return jax.jit(functools.partial(two_steps, UNFUSED))(params, UNFUSED.init(params), grads)


def on_mesh(tx, mesh, specs, params, grads, shard_over=None):
    """The compiled steps, and their results."""
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    params, grads = jax.device_put((params, grads), (shardings, shardings))
    of_state = gradtx.state_shardings(tx, params, shard_over)
    state = jax.device_put(tx.init(params), of_state)
    steps = jax.jit(functools.partial(two_steps, tx), out_shardings=(shardings, of_state))
    compiled = steps.lower(params, state, grads).compile()
    return compiled, compiled(params, state, grads)


def test_auto_axes_leave_the_work_to_xla_and_say_why():
    mesh, spec = make_mesh(AxisType.Auto, AxisType.Auto), jax.P("data", "model")
    params, grads = problem((16, 256))
    compiled, results = on_mesh(gradtx.chain(gradtx.fused(), *STAGES), mesh, spec, params, grads)
    assert_same_bits(results, on_one_device(params, grads))
    assert collectives(compiled) == []
    with pytest.raises(ValueError, match="needs `shard_map`, or Explicit axes"):
        on_mesh(FUSED, mesh, spec, params, grads)


def data_parallel_steps(check_vma, zero, *first):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices()[:2])
    tx = gradtx.chain(*first, gradtx.data_parallel("data", shard_state=zero), *STAGES)

    def replica(params, grads):
        return two_steps(tx, params, tx.init(params), grads[0])[0]

    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    return jax.jit(jax.shard_map(replica, mesh=mesh, check_vma=check_vma, **specs))


@pytest.mark.mostly_swept("cpu-True-True")
@pytest.mark.parametrize(
    ("platform", "check_vma", "zero"),
    # Pallas's interpreter cannot run on arrays that are known to vary.
    [("cpu", True, True), ("cpu", True, False), ("cpu", False, True), ("tpu", False, True)],
    indirect=["platform"],
)
def test_under_shard_map(platform, check_vma, zero):
    params, grads = problem((16, 128))
    grads = jnp.stack([grads, 3 * grads])
    actual = data_parallel_steps(check_vma, zero, gradtx.fused(strict=True))(params, grads)
    assert_same_bits(actual, data_parallel_steps(check_vma, zero)(params, grads))


def test_arrays_that_are_known_to_vary_get_a_kernel_on_a_tpu():
    steps = data_parallel_steps(True, True, gradtx.fused(strict=True))
    shapes = abstract([(512, 512), (2, 512, 512)], jnp.bfloat16)
    assert "tpu_custom_call" in jax.export.export(steps, platforms=["tpu"])(*shapes).mlir_module()


@pytest.mark.sweep
def test_under_pmap(platform):
    params, grads = problem((2, 8, 128))
    results = jax.pmap(lambda w, g: two_steps(FUSED, w, FUSED.init(w), g))(params, grads)
    assert_same_bits(at(jax.tree.map(np.asarray, results), 1), on_one_device(params[1], grads[1]))


@pytest.mark.mostly_swept("cpu")
def test_on_explicit_axes_each_device_runs_its_own_shard(platform):
    specs = {
        "columns": jax.P(None, None, "model"),
        "rows": jax.P(None, ("model", "data")),
        "both": jax.P("data", None, "model"),
        "whole": jax.P(),
    }
    params, grads = problem(dict.fromkeys(specs, (2, 32, 256)))
    mesh = make_mesh(AxisType.Explicit, AxisType.Explicit)
    compiled, results = on_mesh(FUSED, mesh, specs, params, grads)
    assert_same_bits(results, on_one_device(params, grads))
    assert collectives(compiled) == []


@pytest.mark.sweep
def test_state_that_is_sharded_further_adds_no_collective(platform):
    mesh, spec = make_mesh(AxisType.Explicit, AxisType.Explicit), jax.P(None, "model")
    params, grads = problem((16, 256))
    compiled, results = on_mesh(FUSED, mesh, spec, params, grads, shard_over="data")
    assert_same_bits(results, on_one_device(params, grads))
    unfused, _ = on_mesh(UNFUSED, mesh, spec, params, grads, shard_over="data")
    assert collectives(compiled) == collectives(unfused)


def test_a_sharded_vector_keeps_its_noise():
    mesh, spec = make_mesh(AxisType.Explicit, AxisType.Explicit), jax.P(("data", "model"))
    params, grads = problem((100,))
    assert_same_bits(on_mesh(FUSED, mesh, spec, params, grads)[1], on_one_device(params, grads))


def test_shards_that_cut_blocks_go_to_xla():
    mesh, spec = make_mesh(AxisType.Explicit, AxisType.Explicit), jax.P(None, "model")
    params, grads = problem((8, 48))
    results = on_mesh(gradtx.chain(gradtx.fused(), *STAGES), mesh, spec, params, grads)[1]
    assert_same_bits(results, on_one_device(params, grads))
    with pytest.raises(ValueError, match="blocks of 32 are cut"):
        on_mesh(FUSED, mesh, spec, params, grads)


@pytest.mark.sweep
def test_shardings_are_known_inside_the_branch_of_accumulate():
    mesh, spec = make_mesh(AxisType.Explicit, AxisType.Explicit), jax.P(None, "model")
    stages = gradtx.accumulate(2), *STAGES
    chains = gradtx.chain(gradtx.fused(strict=True), *stages), gradtx.chain(*stages)
    assert_same_bits(*(on_mesh(tx, mesh, spec, *problem((8, 128)))[1] for tx in chains))
