"""gradtx's stages and tools on chains of `gradtx.optax`."""

import jax
import jax.numpy as jnp
import optax as theirs
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import optax as ours
from tests.helpers import (
    abstract,
    assert_close,
    assert_same_bits,
    compile_step,
    gpt_shapes,
    gradients,
    random_tree,
    train,
    types,
)
from tests.optax.test_equivalence import SHAPES as OTHER_SHAPES
from tests.optax.test_equivalence import USUAL
from tests.versions import NORM_IN_PLACE

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHAPES = {"w": (8, 32), "a": (32,), "b": (32,)}
RATE = theirs.linear_schedule(0.05, 0.01, 6)


def clipped(o, *front):
    return o.chain(*front, o.clip_by_global_norm(1.0), o.adamw(RATE))


@pytest.mark.parametrize("stage", [gradtx.fused(strict=True), gradtx.offload_state()])
def test_a_stage_that_keeps_nothing_leaves_optaxs_state_as_it_is(stage):
    params, grads = random_tree(0, SHAPES), gradients(4, SHAPES)
    found = train(clipped(ours, stage), params, grads, use_step=True)
    assert_close(found, train(clipped(theirs), params, grads))


@pytest.mark.mostly_swept("front0", "front3")
@pytest.mark.parametrize(
    "front",
    [
        [gradtx.dynamic_loss_scale(4.0), gradtx.master_weights()],
        [gradtx.stochastic_rounding(), gradtx.compress_state("int8")],
        [gradtx.packed(), gradtx.accumulate(2), gradtx.master_weights(24)],
        [gradtx.freeze(gradtx.select("a")), gradtx.master_weights()],
    ],
)
def test_the_result_is_the_native_chains(front):
    params, grads = random_tree(0, SHAPES, jnp.bfloat16), gradients(4, SHAPES, jnp.bfloat16)
    found, state = train(clipped(ours, *front), params, grads, use_step=True)
    expected, native = train(clipped(gradtx, *front), params, grads, use_step=True)
    assert_same_bits((found, state[-1][0].mu), (expected, native["adam"]["mu"]))
    reported = gradtx.metrics(state)
    assert "step" in reported
    assert_same_bits(reported, {name: gradtx.metrics(native)[name] for name in reported})


def test_fused_reaches_into_nested_and_injected_chains():
    inner = ours.chain(ours.clip(1.0), ours.inject_hyperparams(ours.adamw)(0.1))
    tx = ours.chain(gradtx.fused(), ours.apply_if_finite(inner, 3))
    leaves = gradtx.summary(tx, random_tree(0, SHAPES, jnp.bfloat16)).leaves
    assert [leaf.not_fused_because for leaf in leaves] == [""] * 3


def test_a_wrapper_governs_a_foreign_part():
    inner = ours.chain(ours.scale_by_optimistic_gradient(), ours.sgd(0.1))
    tx, w = ours.chain(gradtx.dynamic_loss_scale(), inner), jnp.ones(2)
    first = tx.init(w)
    after, state = tx.step(w * jnp.inf, first, w)
    assert_same_bits((after, state[1]), (w, first[1]))
    assert gradtx.scale_loss(1.0, state) == 2**15


def test_an_old_state_takes_a_new_stage_in_front():
    w = jnp.ones(2, jnp.bfloat16)
    _, old = clipped(theirs).update(w, clipped(theirs).init(w), w)
    tx = clipped(ours, gradtx.master_weights())
    _, state = tx.step(w, (tx.init(w)[0], *old), w)
    assert state[2][0].count == 2
    with pytest.raises(ValueError, match="should have 3 entries, but has 2"):
        tx.step(w, old, w)


def test_master_and_averaged_weights():
    tx = ours.chain(gradtx.master_weights(), ours.sgd(1e-3), gradtx.average_params(0.5))
    wide = jnp.full(2, 1.001)
    w, state = gradtx.with_master_params(tx, tx.init(wide.astype(jnp.bfloat16)), wide)
    w, state = tx.step(jnp.ones_like(w), state, w)
    assert_close(gradtx.master_params(tx, state, w), wide - 1e-3, 1e-6)
    assert_close(gradtx.averaged_params(tx, state, w), w)


def test_zero_under_pmap():
    params, grads = random_tree(0, SHAPES), gradients(3, SHAPES, lead=(4,))
    tx = clipped(ours, gradtx.data_parallel("i", shard_state=True))
    found, state = jax.pmap(lambda g: train(tx, params, g), "i", in_axes=1)(grads)
    expected, _ = train(clipped(theirs), params, jax.tree.map(lambda g: g.mean(1), grads))
    assert_close(found, jax.tree.map(lambda x: jnp.stack([x] * 4), expected))
    assert state[1][0].nu["w"].shape == (4, 64)


@pytest.mark.mostly_swept("*Auto")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_state_is_born_sharded_and_stays_so(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    params = jax.device_put(random_tree(0, SHAPES), NamedSharding(mesh, P("x")))
    tx = ours.apply_if_finite(ours.MultiSteps(clipped(ours, gradtx.compress_state("int8")), 2), 3)
    state, shardings = tx.init(params), gradtx.state_shardings(tx, params)
    assert shardings.inner_state.acc_grads["w"].spec[0] == "x"
    for found in state, jax.jit(tx.step)(params, state, params)[1]:
        pairs = zip(jax.tree.leaves(found), jax.tree.leaves(shardings), strict=True)
        assert jax.tree.structure(found) == jax.tree.structure(shardings)
        assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x, sharding in pairs)


def test_value_and_step_releases_gradients():
    tx, params = ours.adamw(RATE), random_tree(0, SHAPES)

    def loss(params):
        return jnp.sum(jnp.tanh(params["w"] @ params["a"]) ** 2) + jnp.sum(params["b"] ** 2)

    step, state = gradtx.value_and_step(loss, tx), tx.init(params)
    assert_close(jax.jit(step)(params, state)[1:], tx.step(jax.grad(loss)(params), state, params))
    assert all(x.startswith("released") for x in step.explain(params, state).values())


def test_our_checkpoints_hold_it(tmp_path):
    tx, params = clipped(ours, gradtx.skip_nonfinite()), random_tree(0, SHAPES)
    params, state = train(tx, params, gradients(2, SHAPES))
    gradtx.save_state(tmp_path / "state", tx, state, params)
    assert_same_bits(gradtx.load_state(tmp_path / "state", tx, params), state)


def test_our_checkpoints_load_after_an_edit(tmp_path):
    old, params = ours.chain(ours.adamw(RATE)), random_tree(0, SHAPES)
    params, saved = train(old, params, gradients(2, SHAPES))
    gradtx.save_state(tmp_path / "state", old, saved, params)
    new = clipped(ours, gradtx.track_norms(), gradtx.compress_state("bfloat16"))
    state = gradtx.load_state(tmp_path / "state", new, params)
    assert types(state) == types(new.init(params))
    assert_close(state[2], saved[0], 0.01)


@pytest.mark.sweep
@pytest.mark.parametrize("name", USUAL)
def test_our_checkpoints_hold_any_chain(name):
    tx, params = USUAL[name](ours), random_tree(0, OTHER_SHAPES)
    params, state = train(tx, params, gradients(4, OTHER_SHAPES), value=jnp.ones(4))
    loaded = gradtx.import_state(tx, gradtx.export_state(tx, state, params), params)
    assert_same_bits(loaded, state)


def test_metrics_and_set_hyperparams():
    groups = {"fast": ours.inject_hyperparams(ours.adam)(0.5), "slow": ours.sgd(RATE)}
    inner = ours.partition(groups, {"w": "fast", "a": "slow", "b": "slow"})
    tx = ours.named_chain(
        ("scale", gradtx.static_loss_scale(2.0)), ("main", ours.MultiSteps(inner, 2))
    )
    params = random_tree(0, SHAPES)
    first = gradtx.set_hyperparams(tx.init(params), "fast", learning_rate=0.25)
    assert types(first) == types(tx.init(params))
    found = gradtx.metrics(train(tx, params, gradients(5, SHAPES), first)[1])
    expected = {"step": 2, "slow/step": 2, "mini_step": 1, "fast/learning_rate": 0.25}
    assert {name: found[name] for name in expected} == expected
    assert found["loss_scale"] == 2


def test_what_optaxs_state_has_no_room_for_is_refused():
    w = jnp.ones((2, 32))
    with pytest.raises(ValueError, match="compress_state needs a step count.*trace"):
        ours.chain(gradtx.compress_state("int8"), ours.sgd(0.1, 0.9)).init(w)
    tx = ours.chain(gradtx.skip_nonfinite(), ours.MultiSteps(ours.sgd(0.1), 2))
    with pytest.raises(ValueError, match="no room for `weight=`"):
        tx.update(w, tx.init(w), weight=2)


@pytest.mark.sweep
@pytest.mark.parametrize("guarded", [False, True])
@NORM_IN_PLACE
def test_the_step_has_the_native_ones_temporaries(guarded):
    params = abstract(gpt_shapes(1, 256, 2000, 64))

    def temporaries(o):
        tx = o.apply_if_finite(clipped(o), 5) if guarded else clipped(o)
        return compile_step(tx, params).memory_analysis().temp_size_in_bytes

    assert temporaries(ours) <= 1.05 * temporaries(gradtx) < 0.1 * temporaries(theirs)
