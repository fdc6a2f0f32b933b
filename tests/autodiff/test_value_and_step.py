"""`value_and_step` gives what the plain step gives, and keeps no whole gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain, select
from tests.autodiff import models
from tests.autodiff.models import (
    assert_alike,
    assert_steps_alike,
    batch,
    explained,
    plain_step,
    rematerialised,
    scanned,
    weights,
)
from tests.helpers import exact_products, nbytes, on_host

BY_LAYER = "released layer by layer"
ADAMW = gradtx.adamw(gradtx.linear_schedule(1e-2, 1e-3, 3), eps=1e-4, weight_decay=0.1)
CLIP = gradtx.clip_by_global_norm(0.05)
MUON = gradtx.muon(
    1e-2,
    muon_mask=select("blocks/up", "blocks/down"),
    muon_weight_dimension_numbers=gradtx.MuonDimensionNumbers(-2, -1),
)
GROUPS = {"a": ADAMW, "b": chain(CLIP, gradtx.sgd(0.1, 0.9))}


def by_name(params):
    return jax.tree.map_with_path(lambda path, _: "ab"["up" in str(path)], params)


FLOAT32 = {
    "adamw": ADAMW,
    "clip": chain(CLIP, gradtx.sgd(0.1, 0.9)),
    "elementwise stage, then clip": chain(gradtx.clip(0.01), CLIP, gradtx.sgd(0.1)),
    "accumulate": chain(gradtx.accumulate(2), CLIP, ADAMW),
    "fused": chain(gradtx.fused(), CLIP, ADAMW),
    "noise": gradtx.noisy_sgd(0.1, key=1),
    "groups": gradtx.partition(GROUPS, by_name),
    "muon": MUON,
}
HALF = {
    "master": chain(gradtx.master_weights(24), ADAMW),
    "stochastic, int8": chain(gradtx.stochastic_rounding(), gradtx.compress_state("int8"), ADAMW),
}


@pytest.mark.mostly_swept("clip")
@pytest.mark.parametrize("name", FLOAT32)
def test_scanned_layers_are_stepped_one_at_a_time_to_the_same_result(name):
    tx, params = FLOAT32[name], weights()
    assert explained(rematerialised, tx, params)["blocks/up"].startswith(BY_LAYER)
    assert_steps_alike(rematerialised, tx, params)


def adamw(library):
    # With a small ε, Adam would magnify the rounding error of a gradient near zero.
    return library.adamw(1e-3, eps=1e-2, weight_decay=0.1)


# Each is a recipe for either library, the stages that gradtx puts in front, and their tolerance.
BESIDE_OPTAX = {
    "adamw": (adamw, [], 1e-3),
    "clip": (lambda x: x.chain(x.clip_by_global_norm(0.05), adamw(x)), [], 1e-3),
    "accumulate": (lambda x: x.MultiSteps(adamw(x), 2), [], 1e-3),
    "offload_state": (adamw, [gradtx.offload_state()], 1e-3),
    "fused, int8": (adamw, [gradtx.fused(), gradtx.compress_state("int8")], 0.1),
    "fused, master": (adamw, [gradtx.fused(), gradtx.master_weights()], 0.1),
}


@pytest.mark.device
@pytest.mark.sweep
@pytest.mark.parametrize("name", BESIDE_OPTAX)
def test_it_trains_as_optax_does_on_jax_grad(name):
    recipe, front, tolerance = BESIDE_OPTAX[name]
    ours, theirs = chain(*front, recipe(gradtx)), recipe(optax)
    params = weights(jnp.bfloat16 if "master" in name else jnp.float32, width=256)
    start = jax.tree.map(lambda x: np.asarray(x, np.float32), params)
    assert explained(rematerialised, ours, params)["blocks/up"].startswith(BY_LAYER)

    @jax.jit
    def their_step(params, state, tokens):
        updates, state = theirs.update(jax.grad(rematerialised)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    with on_host():
        expected, state = start, theirs.init(start)
        for t in range(4):
            expected, state = their_step(expected, state, batch(t))
    step = jax.jit(gradtx.value_and_step(rematerialised, ours), donate_argnums=(0, 1))
    state = ours.init(params)
    with exact_products():
        for t in range(4):
            _, params, state = step(params, state, batch(t))
    found = gradtx.master_params(ours, state, params) if "master" in name else params
    leaves = (jax.tree.leaves(jax.device_get(x)) for x in (found, expected, start))
    for x, y, first in zip(*leaves, strict=True):
        assert np.linalg.norm(x - y) < tolerance * np.linalg.norm(y - first)


def linear(params, tokens):
    """Its gradients are exact, so that half-precision results differ only if the noise does."""

    def layer(total, w):
        return total + jnp.sum(w.astype(jnp.float32) * (tokens - 5.0)), None

    return jax.lax.scan(layer, 0.0, params["w"])[0]


@pytest.mark.mostly_swept("master")
@pytest.mark.parametrize("name", HALF)
def test_each_layer_is_rounded_as_in_the_plain_step(name):
    params = {"w": weights(jnp.bfloat16)["blocks"]["up"][..., :8]}
    assert explained(linear, HALF[name], params)["w"].startswith(BY_LAYER)
    assert_steps_alike(linear, HALF[name], params)


@pytest.mark.mostly_swept("options1")
@pytest.mark.parametrize("options", [{}, {"reverse": True, "unroll": 2}])
def test_a_scan_without_remat(options):
    assert_steps_alike(functools.partial(scanned, **options), gradtx.sgd(0.1, 0.9), weights())


@pytest.mark.sweep
def test_unrolled_layers_and_shared_weights():
    tx, params = chain(CLIP, gradtx.sgd(0.1, 0.9)), models.unstacked(weights(layers=2, width=256))
    notes = explained(models.unrolled, tx, params)
    assert notes["blocks/0/up"] == "released as soon as it is computed"
    assert notes["embed"].startswith("released once all the uses")
    assert_steps_alike(models.unrolled, tx, params, steps=2)


class BySize(gradtx.Rule):
    def apply(self, g, slots, scalars, leaf):
        return -g / g.size


class ByDepth(gradtx.Rule):
    def apply(self, g, slots, scalars, leaf):
        return -g * jax.lax.broadcasted_iota(g.dtype, g.shape, 0)


@pytest.mark.mostly_swept("tx1-*")
@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (gradtx.lamb(1e-2, eps=1e-4), "needs the whole leaf"),
        (BySize(), "reads the leaf's size"),
        (ByDepth(), "needs the whole leaf"),
        (chain(gradtx.adam(1.0, eps=1e-4), CLIP), "a later stage needs the whole update"),
        (chain(optax.sgd(0.1, 0.9)), "needs the whole gradient"),
    ],
)
def test_a_stage_that_needs_the_whole_leaf_gets_it_and_says_so(tx, reason):
    note = explained(scanned, tx, weights())["blocks/up"]
    assert note.startswith("kept")
    assert reason in note
    assert_steps_alike(scanned, tx, weights(), steps=2)


def test_a_frozen_leaf_is_never_differentiated():
    tx = chain(gradtx.freeze(select("blocks/up")), ADAMW)
    assert explained(scanned, tx, weights())["blocks/up"].startswith("unused")


def test_the_loss_scale_is_applied_and_an_overflow_skips_every_layer():
    tx = chain(gradtx.dynamic_loss_scale(2.0**17), gradtx.master_weights(), gradtx.sgd(1e-3))
    params = {"w": weights(jnp.float16)["blocks"]["up"][..., :8]}
    step, state = jax.jit(gradtx.value_and_step(linear, tx)), tx.init(params)
    loss, same, _ = step(params, state, batch(0))
    np.testing.assert_array_equal(same["w"], params["w"])
    np.testing.assert_allclose(loss, linear(params, batch(0)), rtol=1e-5)
    assert_steps_alike(linear, tx, params, steps=8, scaled=True)


@pytest.mark.sweep
def test_the_loss_and_keywords_reach_the_chain():
    tx = chain(gradtx.accumulate(2), gradtx.polyak_sgd())
    assert_steps_alike(scanned, tx, weights(), weight=jnp.float32(3))


@pytest.mark.sweep
def test_aux_is_returned_and_an_eager_call_gives_the_same():
    def loss(params, tokens):
        return scanned(params, tokens), {"count": tokens.sum()}

    tx, params = gradtx.sgd(0.1), weights()
    step = gradtx.value_and_step(loss, tx, has_aux=True)
    found = jax.jit(step)(params, tx.init(params), batch(0))
    assert found[0][1] == {"count": batch(0).sum()}
    assert_alike(step(params, tx.init(params), batch(0)), found)


def test_a_side_effect_of_the_backward_pass_happens_once():
    seen = []

    @jax.custom_vjp
    def watched(x):
        return x

    watched.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, g), g)[1:])
    tx, w = chain(CLIP, gradtx.sgd(0.1)), jnp.array(3.0)
    step = gradtx.value_and_step(lambda w: watched(w) ** 2, tx)
    jax.jit(step)(w, tx.init(w))
    jax.effects_barrier()
    assert seen == [6.0]
    assert "side effects" in step.explain(w, tx.init(w))[""]


@pytest.mark.sweep
@pytest.mark.parametrize("shard_state", [False, True])
def test_pmap(shard_state):
    tx = chain(gradtx.data_parallel("i", shard_state), CLIP, gradtx.sgd(0.1, 0.9))
    params = jax.tree.map(lambda x: jnp.stack([x, x]), weights())
    arguments = params, jax.pmap(tx.init, "i")(params), batch(0, (2, 8))
    step, notes = gradtx.value_and_step(scanned, tx), {}

    def explaining(*arguments):
        notes.update(step.explain(*arguments))
        return step(*arguments)

    found = jax.pmap(explaining, "i")(*arguments)
    assert_alike(found, jax.pmap(plain_step(scanned, tx), "i")(*arguments))
    assert notes["blocks/up"].startswith("kept" if shard_state else BY_LAYER)


def temporary_bytes(step, params, tx):
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), batch(0))
    return lowered.compile().memory_analysis().temp_size_in_bytes


def sharded(params, kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))

    def place(x):
        return jax.device_put(x, NamedSharding(mesh, P(None, None, "data") if x.ndim > 2 else P()))

    return jax.tree.map(place, params)


@pytest.mark.sweep
def test_fsdp():
    tx = chain(CLIP, gradtx.sgd(0.1, 0.9))
    params = sharded(weights(layers=32, width=64), AxisType.Auto)
    assert_steps_alike(rematerialised, tx, params, steps=2)
    step = gradtx.value_and_step(rematerialised, tx)
    assert temporary_bytes(step, params, tx) < 0.5 * nbytes(params) / 4


@pytest.mark.mostly_swept("clip")
@pytest.mark.parametrize("name", ["adamw", "clip", "accumulate", "fused", "muon"])
def test_the_temporaries_are_a_fraction_of_the_gradient(name):
    tx, params = FLOAT32[name], weights(layers=32, width=64)
    assert temporary_bytes(plain_step(rematerialised, tx), params, tx) > nbytes(params)
    step = gradtx.value_and_step(rematerialised, tx)
    assert temporary_bytes(step, params, tx) < 0.35 * nbytes(params)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["adamw", "clip"])
def test_unrolled_gradients_are_released_as_they_arrive(name):
    tx, params = FLOAT32[name], models.unstacked(weights(layers=8, width=256))
    step = gradtx.value_and_step(models.unrolled, tx)
    assert temporary_bytes(step, params, tx) < 0.35 * nbytes(params)


@pytest.mark.parametrize(
    ("loss", "has_aux", "message"),
    [
        (lambda w: w * jnp.ones(2), False, r"scalar, but is float32\[2\]"),
        (lambda w: (w, 1), False, "pass `has_aux=True`"),
        (lambda w: w, True, r"expected \(loss, aux\)"),
    ],
)
def test_a_loss_of_the_wrong_form_is_refused(loss, has_aux, message):
    tx, w = gradtx.sgd(0.1), jnp.array(1.0)
    with pytest.raises(TypeError, match=message):
        gradtx.value_and_step(loss, tx, has_aux)(w, tx.init(w))


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match=r"\(loss_fn, tx\)"):
        gradtx.value_and_step(ADAMW, scanned)


def test_groups_with_different_back_ends_share_one_backward_pass():
    def loops(first):
        tx, params = gradtx.partition({"a": first, "b": ADAMW}, by_name), weights()
        step = jax.make_jaxpr(gradtx.value_and_step(scanned, tx))
        return str(step(params, tx.init(params), batch(0))).count(" scan[")

    assert loops(chain(gradtx.fused(), ADAMW)) == loops(ADAMW)
