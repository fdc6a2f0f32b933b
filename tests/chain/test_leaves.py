"""Whatever holds a parameter, and wherever it lies, it is trained or something is said."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain, select
from tests.helpers import assert_close, train
from tests.versions import JAX

ONES = jnp.ones(2)
INT8 = chain(gradtx.compress_state("int8"), gradtx.adamw(1e-3))


class Described(eqx.Module):
    w: jax.Array
    b: jax.Array

    def get_metadata(self):
        return {}


@pytest.mark.mostly_swept("True-*")
@pytest.mark.parametrize(
    "params",
    [
        {"p": nnx.Param({"a": ONES, "b": 2 * ONES})},
        {"p": nn.Partitioned(nn.Partitioned(ONES, ("x",)), ("y",))},
        Described(ONES, 2 * ONES),
    ],
    ids=["tree in a box", "box in a box", "module that looks like a box"],
)
@pytest.mark.parametrize("use_step", [False, True])
def test_trains_as_in_optax(params, use_step):
    grads = jax.tree.map(lambda x: jnp.stack([x, -3 * x]), params)
    actual = train(gradtx.adamw(0.1), params, grads, use_step=use_step)[0]
    assert jax.tree.structure(actual) == jax.tree.structure(params)
    expected = train(optax.adamw(0.1), params, grads)[0]
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected))


def test_a_tree_in_a_box_has_the_same_paths_in_init_and_update():
    model = nnx.Dict(p=nnx.Param({"a": ONES, "b": ONES}))
    tx = chain(gradtx.freeze(select("p/a")), gradtx.adam(0.5))
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.state(model))
    assert_close(jax.tree.leaves(model.p), [ONES, ONES / 2])


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_a_ref_is_read_and_assigned(jit):
    tx, params = gradtx.sgd(0.25, 0.9, weight_decay=1.0), {"w": jax.new_ref(ONES + 0)}
    state = tx.init(params)
    assert_close(tx.update({"w": ONES}, state, params)[0]["w"], -ONES / 2)
    jit(lambda params: tx.step({"w": ONES}, state, params)[1])(params)
    assert gradtx.apply_updates(params, {"w": ONES})["w"] is params["w"]
    assert_close(params["w"][...], 1.5 * ONES)


def test_a_gradient_is_never_dropped_unsaid():
    tx, grads = gradtx.sgd(1.0), {"w": ONES}
    with pytest.raises(ValueError, match="'w' should be an array, but is a object"):
        tx.update(grads, tx.init(grads), {"w": object()})
    with pytest.raises(ValueError, match="apply_updates.*'w' should be an array"):
        gradtx.apply_updates({"w": object()}, grads)
    for param in None, 1:
        with pytest.raises(ValueError, match=f"'w' should be an array, but is {param}"):
            tx.update(grads, tx.init(grads), {"w": param})


@pytest.mark.mostly_swept("jit-*")
@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_parameters_in_host_memory(on_mesh, jit):
    mesh = Mesh(np.array(jax.devices()[:2]), ("x",))
    device = NamedSharding(mesh, P("x")) if on_mesh else SingleDeviceSharding(jax.devices()[0])
    w, g = (
        jax.device_put(ONES, device.with_memory_kind("pinned_host")),
        jax.device_put(ONES, device),
    )
    tx = chain(optax.trace(0.9), gradtx.adamw(0.25), gradtx.average_params(0.5))
    new, _ = jit(tx.step)(g, jit(tx.init)(w), w)
    assert_close(np.asarray(new), tx.step(ONES, tx.init(ONES), ONES)[0])


def test_linen_finds_the_sharding_of_8_bit_slots():
    params = {"w": nn.LogicallyPartitioned(jnp.ones((8, 64)), ("rows", "columns"))}
    state = INT8.init(params)
    assert nn.get_partition_spec(state)["adam"]["nu"]["w"] == (
        P("rows", "columns"),
        P("rows", None),
    )
    assert jax.tree.structure(INT8.update(params, state, params)[1]) == jax.tree.structure(state)
    arrays = gradtx.export_state(INT8, state, params)
    assert jax.tree.structure(gradtx.import_state(INT8, arrays, params)) == jax.tree.structure(
        state
    )


def test_nnx_finds_the_sharding_of_8_bit_slots():
    with jax.set_mesh(Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))):
        keyword = "sharding_names" if JAX < (0, 10) else "out_sharding"  # Flax renamed it.
        model = nnx.Dict(w=nnx.Param(jnp.ones((8, 64)), **{keyword: ("x", "y")}))
        optimizer = nnx.Optimizer(model, INT8, wrt=nnx.Param)
        specs = nnx.get_partition_spec(nnx.state(optimizer))["opt_state"]["adam"]["mu"]["w"]
        assert jax.tree.leaves(specs) == [P("x", "y"), P("x", None)]
        optimizer.update(model, nnx.state(model))
    assert_close(model.w[...], np.full((8, 64), 0.999), 3e-4)


def test_8_bit_init_leaves_the_compiler_nothing_large_to_fold():
    text = jax.jit(INT8.init).lower(jax.ShapeDtypeStruct((4096, 4096), "float32")).as_text()
    large = [line for line in text.splitlines() if "4096x" in line and " = " in line]
    assert large
    assert all("broadcast_in_dim" in line for line in large if "func" not in line)


def test_global_norm_counts_integers():
    assert gradtx.global_norm({"a": jnp.array([3], "uint8"), "b": 4}) == 5
