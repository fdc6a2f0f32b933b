"""`data_parallel` under `pmap` and `shard_map`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain, data_parallel, select
from gradtx._spec.compat import mark_varying
from tests.helpers import (
    abstract,
    assert_close,
    assert_same_bits,
    at,
    collectives,
    gpt_shapes,
    gradients,
    nbytes,
    random_tree,
    train,
)

SHAPES = {"w": (5, 7), "b": (3,), "c": (3,), "gain": ()}  # Some replicas hold only padding.
PARAMS = random_tree(0, SHAPES)
ADAMW = gradtx.adamw(0.01, eps=0.0, weight_decay=0.1, mask=select(min_ndim=2))
MAIN = chain(
    gradtx.skip_nonfinite(), gradtx.clip_by_global_norm(1.0), ADAMW, gradtx.clip_by_norm(0.02)
)
ZERO = data_parallel("i", shard_state=True)


def under_pmap(tx, params, grads, use_step=False, **extra):
    """Trains on gradients of shape (steps, replicas, ...). Results have a replica axis."""
    run = jax.pmap(lambda g, kw: train(tx, params, g, None, use_step, **kw), "i", in_axes=1)
    return jax.device_get(run(grads, extra))


def under_shard_map(tx, params, grads, use_step=False, check_vma=True):
    mesh = Mesh(np.array(jax.devices()[: grads["w"].shape[1]]), ("i",))
    params = jax.device_put(params, NamedSharding(mesh, P()))
    specs = jax.tree.map(lambda s: s.spec, gradtx.state_shardings(tx, params))
    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=check_vma)
    state = jax.jit(mapped(tx.init, in_specs=P(), out_specs=specs))(params)

    @jax.jit
    @mapped(in_specs=(P(), specs, P(None, "i")), out_specs=(P(), specs))
    def run(params, state, grads):
        return train(tx, params, at(grads, np.s_[:, 0]), state, use_step)

    params, state = run(params, state, grads)
    return jax.tree.map(lambda x: np.stack([s.data for s in x.addressable_shards]), params), state


def mean(grads):
    return jax.tree.map(lambda g: np.mean(g, 1), grads)


def assert_replicas_equal(params, expected, tol=1e-5):
    assert_same_bits(params, jax.tree.map(lambda x: np.broadcast_to(x[:1], x.shape), params))
    assert_close(at(params, 0), expected, tol)


@pytest.mark.mostly_swept("under_pmap-False-2", "under_shard_map-True-3")
@pytest.mark.parametrize("replicas", [2, 3, 8])
@pytest.mark.parametrize("shard_state", [False, True])
@pytest.mark.parametrize(
    "run", [under_pmap, under_shard_map, functools.partial(under_shard_map, check_vma=False)]
)
def test_equals_one_device(run, shard_state, replicas):
    grads = gradients(50, SHAPES, lead=(replicas,))
    grads["b"] = grads["b"].at[7, 1, 2].set(jnp.nan)
    params, state = run(chain(data_parallel("i", shard_state), MAIN), PARAMS, grads)
    assert_replicas_equal(params, train(MAIN, PARAMS, mean(grads))[0])
    assert (gradtx.metrics(state)["step"] == 49).all()


GROUPS = gradtx.partition({0: ADAMW, 1: gradtx.sgd(0.1, 0.9)}, {1: select("c")}, default=0)


@pytest.mark.mostly_swept("before0-*-under_pmap", "before2-*-under_shard_map")
@pytest.mark.parametrize("run", [under_pmap, under_shard_map])
@pytest.mark.parametrize(
    ("before", "after", "dtype", "tol"),
    [
        ([gradtx.dynamic_loss_scale(2.0), gradtx.accumulate(2)], [GROUPS], "float32", 1e-5),
        ([], [gradtx.accumulate(2), gradtx.clip_by_global_norm(0.5, ord=np.inf), ADAMW], "f", 1e-5),
        (
            [gradtx.freeze(select("w"))],
            [gradtx.packed(), gradtx.master_weights(), ADAMW],
            "bfloat16",
            2**-7,
        ),
        ([gradtx.packed()], [gradtx.stochastic_rounding(), gradtx.sgd(0.01)], "bfloat16", 2**-7),
        ([], [gradtx.compress_state("int8"), ADAMW, gradtx.average_params(0.5, 3)], "f", 5e-3),
    ],
)
def test_zero_with_other_stages(before, after, dtype, tol, run):
    shapes = SHAPES | {"gain": (1,)}
    start, grads = random_tree(0, shapes, dtype), gradients(12, shapes, lead=(3,))
    params, _ = run(chain(*before, ZERO, *after), start, grads, use_step=run is under_shard_map)
    assert_replicas_equal(params, train(chain(*before, *after), start, mean(grads))[0], tol)


@pytest.mark.mostly_swept("True")
@pytest.mark.parametrize("shard_state", [False, True])
def test_large_leaves_and_tall_stacks_under_shard_map(shard_state):
    shapes = {"w": (512, 256), "biases": [(4,)] * 16}
    start, grads = random_tree(0, shapes, "bfloat16"), gradients(2, shapes, lead=(2,))
    lean = chain(gradtx.packed(), gradtx.master_weights(24), gradtx.compress_state("int8"), ADAMW)
    params, _ = under_shard_map(chain(data_parallel("i", shard_state), lean), start, grads)
    assert_replicas_equal(params, train(lean, start, mean(grads))[0], 2**-7)


@pytest.mark.sweep
@pytest.mark.parametrize("use_step", [False, True], ids=["update", "step"])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_compressed_shards_of_stacked_leaves_under_shard_map(format, use_step):
    shapes = {"w": (2, 256, 256), "biases": [(4,)] * 16}
    start, grads = random_tree(0, shapes, "bfloat16"), gradients(2, shapes, lead=(2,))
    layers = gradtx.per_layer(select("w"))
    rules = chain(gradtx.master_weights(24), gradtx.clip_by_running_norm(), ADAMW)
    lean = chain(layers, ZERO, gradtx.packed(), gradtx.compress_state(format), rules)
    params, _ = under_shard_map(lean, start, grads, use_step)
    # The second step, of about 0.01, is the first that reads rounded moments.
    exact = train(chain(layers, rules), start, mean(grads))[0]
    assert np.abs(params["w"].astype(np.float32) - np.float32(exact["w"])).mean() < 0.001


@pytest.mark.mostly_swept("guard0-*")
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("guard", [gradtx.skip_nonfinite(), gradtx.skip_spikes(None, 1e6)])
def test_wherever_the_guard_stands_all_replicas_skip(guard, position):
    stages = [data_parallel("i"), gradtx.sgd(0.1)]
    stages.insert(position, guard)
    params, state = under_pmap(chain(*stages), jnp.ones(()), jnp.array([[1.0, jnp.nan, 1.0]]))
    assert params.tolist() == [1, 1, 1]
    assert gradtx.metrics(state)["skipped"].all()


@pytest.mark.parametrize("order", [1, -1])
def test_weights_count_across_replicas_and_micro_batches(order):
    tx = chain(*[ZERO, gradtx.accumulate(2)][::order], gradtx.sgd(1.0))
    grads, weights = jnp.array([[1.0, 2.0], [jnp.nan, 8.0]]), jnp.array([[1, 3], [0, 4]])
    params, _ = under_pmap(tx, jnp.zeros(()), grads, weight=weights)
    assert_close(params, np.full(2, -(1 + 6 + 32) / 8))


def test_float16_gradients_are_averaged_in_float32():
    grads = jnp.full((1, 2), 60_000, jnp.float16)
    assert (
        under_pmap(chain(data_parallel("i"), gradtx.scale(0.5)), grads[0, 0] * 0, grads)[0][0]
        == 30_000
    )


def test_master_and_averaged_weights_are_read_inside_the_map():
    inner = chain(gradtx.master_weights(), gradtx.sgd(0.01), gradtx.average_params(0.5))
    halves, grads = jax.tree.map(lambda x: x.astype("bfloat16"), PARAMS), gradients(4, SHAPES)

    def run(tx):
        params, state = gradtx.with_master_params(tx, tx.init(halves), PARAMS)
        params, state = train(tx, params, grads, state)
        return gradtx.master_params(tx, state, params), gradtx.averaged_params(tx, state, params)

    sharded = jax.pmap(lambda _: run(chain(ZERO, inner)), "i")(np.arange(4))
    assert_replicas_equal(jax.device_get(sharded), jax.jit(lambda: run(inner))())
    with pytest.raises(ValueError, match="inside the map"):
        gradtx.master_params(chain(ZERO, inner), {}, halves)


def test_zero_on_eight_devices_holds_an_eighth():
    params, adamw = abstract(gpt_shapes(6, 512, 20000, 1024)), gradtx.adamw(0.1)
    init = jax.vmap(chain(ZERO, adamw).init, None, axis_name="i", axis_size=8)
    assert nbytes(jax.eval_shape(init, params)) <= 1.02 * nbytes(jax.eval_shape(adamw.init, params))


def traffic(tx, shapes):
    mesh = Mesh(np.array(jax.devices()), ("i",))

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    def step(params, grads):
        return tx.step(grads, tx.init(params), params)[0]

    return step.lower(abstract(shapes), abstract(shapes))


def test_zero_moves_each_element_out_and_back_once_and_one_scalar():
    found = collectives(
        traffic(
            chain(ZERO, gradtx.dynamic_loss_scale(), gradtx.clip_by_global_norm(1.0), ADAMW),
            {"w": (64, 8)},
        ).compile()
    )
    assert sorted(found) == [("all-gather", 512), ("all-reduce", 1), ("reduce-scatter", 64)]


def test_accumulated_gradients_are_exchanged_only_when_the_window_ends():
    text = traffic(chain(gradtx.accumulate(4), ZERO, ADAMW), {"w": (64, 8)}).as_text()
    assert "reduce_scatter" in text
    assert not re.search("reduce_scatter|all_gather|all_reduce", text.split("stablehlo.case")[0])


@pytest.mark.parametrize("order", [1, -1])
def test_packed_leaves_travel_together(order):
    tx = chain(*[data_parallel("i"), gradtx.packed()][::order], gradtx.adam(0.1))
    assert traffic(tx, [(8,)] * 40).as_text().count('"stablehlo.all_reduce"') == 1


def test_a_gradient_that_is_already_summed_is_refused():
    mesh, tx = Mesh(np.array(jax.devices()[:2]), ("i",)), chain(data_parallel("i"), gradtx.sgd(1.0))

    def step(fix, w, x):
        at = mark_varying(w, ("i",)) if fix else w
        return tx.step(jax.grad(lambda w: jnp.sum(w * x))(at), tx.init(w), w)[0]

    def run(fix):
        mapped = jax.shard_map(
            functools.partial(step, fix), mesh=mesh, in_specs=(P(), P("i")), out_specs=P()
        )
        return jax.jit(mapped)(jnp.zeros(()), jnp.array([1.0, 3.0]))

    assert run(True) == -2
    with pytest.raises(ValueError, match="data_parallel.*does not vary.*jax.lax.(pcast|pvary)"):
        run(False)


def test_clips_and_guards_cover_sharded_parameters():
    mesh, specs = Mesh(np.array(jax.devices()[:2]), ("m",)), {"cut": P("m"), "whole": P()}

    def updates(tx, cut, whole=0.0):
        def update(grads):
            return tx.update(grads, tx.init(grads), grads)[0]

        mapped = jax.jit(jax.shard_map(update, mesh=mesh, in_specs=(specs,), out_specs=specs))
        return mapped({"cut": jnp.array(cut), "whole": jnp.array(whole)})["cut"]

    assert_close(updates(gradtx.clip_by_global_norm(1.0), [3.0, 4.0]), np.array([0.6, 0.8]))
    assert_close(updates(gradtx.clip_by_global_norm(1.0), [3.0, 4.0], 12.0), np.array([3, 4]) / 13)
    assert_close(updates(gradtx.clip_by_norm(1.0), [3.0, 4.0], 12.0), np.array([0.6, 0.8]))
    assert updates(gradtx.skip_nonfinite(), [jnp.nan, 4.0]).tolist() == [0, 0]
    with pytest.raises(ValueError, match="constrain.*whole arrays.*'cut'"):
        updates(gradtx.constrain(jnp.tanh), [3.0, 4.0])


def test_misuse_is_named():
    with pytest.raises(ValueError, match="shard_state.*scale_by_adam.*whole arrays"):
        chain(ZERO, optax.scale_by_adam())
    with pytest.raises(ValueError, match="data_parallel.*`init` must run inside the map"):
        ZERO.init(PARAMS)
    with pytest.raises(ValueError, match="data_parallel must run inside.*'i'"):
        data_parallel("i").update(PARAMS, {})
