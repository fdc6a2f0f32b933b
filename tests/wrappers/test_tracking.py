"""`track_norms` against NumPy's norms of the gradients, and of what the untracked chain does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain, select
from gradtx import optax as drop_in
from tests.helpers import assert_close, at, exact_products, random_tree, widened
from tests.kernels import kernel_calls, stepper

SHAPES = {"layers": (3, 4, 8), "twin": (3, 4, 8), "odd": (3, 5), "head": (8,), "gain": ()}
STACKED = "layers", "odd"
PARAMS, GRADS = random_tree(0, SHAPES), random_tree(1, SHAPES)
TRACK = gradtx.track_norms(select(*STACKED))
SCALE, CLIP = gradtx.static_loss_scale(8), gradtx.clip_by_global_norm(1.0)
ADAM, FUSED = gradtx.adamw(0.1, eps=0.1, weight_decay=0.1), gradtx.fused(strict=True)


def norms(tree):
    def norm(path, x):
        x = np.asarray(x).astype(float)
        return (
            np.linalg.norm(x.reshape(len(x), -1), axis=1) if path in STACKED else np.linalg.norm(x)
        )

    return {path: norm(path, x) for path, x in tree.items()}


def times(factor, tree):
    return jax.tree.map(lambda x: factor * x, tree)


def moves(new, old):
    return {path: np.asarray(new[path], float) - np.asarray(old[path], float) for path in old}


def assert_recorded(state, tol=2e-5, **trees):
    found = gradtx.leaf_metrics(state)
    for kind, tree in trees.items():
        assert set(found) == set(tree)
        for path, expected in norms(tree).items():
            actual = found[path][f"{kind}_norm"]
            assert actual.shape == expected.shape
            np.testing.assert_allclose(actual, expected, widened(tol), err_msg=f"{kind} of {path}")


def placed(stages, position):
    return chain(*stages[:position], TRACK, *stages[position:])


@pytest.mark.mostly_swept("0", "3")
@pytest.mark.parametrize("position", range(5))
def test_anywhere_it_sees_the_unscaled_window_and_the_skipped_call(position):
    tx = placed([SCALE, gradtx.accumulate(2), CLIP, ADAM], position)
    step = jax.jit(tx.step)
    _, state = step(times(8, GRADS), tx.init(PARAMS), PARAMS)
    new, state = step(times(24, GRADS), state, PARAMS)
    assert_recorded(state, grad=times(2, GRADS), update=moves(new, PARAMS), param=PARAMS)
    bad = GRADS | {"layers": GRADS["layers"].at[1, 0, 0].set(jnp.inf)}
    _, state = step(times(8, bad), state, new)
    assert_recorded(state, grad=bad, update=times(0, GRADS))
    lines = gradtx.worst_leaves(state, 2).splitlines()
    assert lines[0].startswith("The last step was skipped. 1 of 9 gradients is not finite")
    assert lines[1].startswith("  layers, layer 1: the gradient is infinite")
    assert lines[2].startswith("  twin: the gradient's norm is")


@pytest.mark.mostly_swept("2")
@pytest.mark.parametrize("position", range(4))
def test_a_clip_does_not_spread_the_nan(position):
    tx, bad = placed([SCALE, CLIP, ADAM], position), GRADS | {"gain": jnp.float32(np.nan)}
    _, state = jax.jit(tx.update)(times(8, bad), tx.init(PARAMS), PARAMS)
    assert_recorded(state, grad=bad, update=times(0, GRADS), param=PARAMS)


GROUPS = {"a": select("layers", "gain")}
CHAINS = {
    "packed": [gradtx.packed(), CLIP, ADAM],
    "packed, no clip": [gradtx.packed(), ADAM],
    "groups": [gradtx.partition({"a": chain(CLIP, ADAM), "b": ADAM}, GROUPS, default="b")],
    "masked": [gradtx.masked(ADAM, select("layers")), gradtx.masked(ADAM, ~select("layers"))],
    "injected": [gradtx.inject_hyperparams(gradtx.adamw)(0.1)],
    "offloaded": [gradtx.offload_state(), CLIP, ADAM],
    "muon": [gradtx.muon(0.1, muon_mask=~gradtx.select(min_ndim=3))],
    "prodigy": [gradtx.prodigy(estim_lr0=0.1)],
    "foreign": [optax.adam(0.1)],
    "lazy": [gradtx.lazy_rows(select("odd")), ADAM],
    "fused": [FUSED, CLIP, ADAM],
    "fused, packed int8": [FUSED, gradtx.packed(), gradtx.compress_state("int8"), ADAM],
    "fused, zeros": [FUSED, gradtx.set_to_zero()],
}


@pytest.mark.device
@pytest.mark.mostly_swept("packed", "groups")
@pytest.mark.parametrize("name", CHAINS)
def test_it_records_and_changes_nothing(name):
    tx, plain = chain(TRACK, *CHAINS[name]), chain(*CHAINS[name])
    with exact_products():
        expected, _ = jax.jit(plain.step)(GRADS, plain.init(PARAMS), PARAMS)
        new, state = jax.jit(tx.step)(GRADS, tx.init(PARAMS), PARAMS)
    assert_close(new, expected, 1e-6)
    assert_recorded(state, grad=GRADS, update=moves(new, PARAMS), param=PARAMS)


def test_frozen_leaves_are_left_out_and_absent_ones_have_only_a_parameter():
    tx = chain(TRACK, gradtx.freeze(select("twin")), gradtx.sgd(2.0))
    _, state = tx.update(GRADS | {"odd": None}, tx.init(PARAMS), PARAMS)
    grads = {k: 0 * g if k == "odd" else g for k, g in GRADS.items() if k != "twin"}
    assert_recorded(state, grad=grads, update=times(2, grads), param={k: PARAMS[k] for k in grads})


@pytest.mark.sweep
def test_with_master_weights_it_sees_the_wide_update():
    tx, params = chain(TRACK, gradtx.master_weights(), gradtx.sgd(1e-4)), times(1, PARAMS)
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    _, state = jax.jit(tx.step)(GRADS, tx.init(params), params)
    assert_recorded(state, grad=GRADS, update=times(1e-4, GRADS), param=params)


def test_rows():
    table, rows = {"t": PARAMS["odd"]}, {"t": gradtx.Rows(jnp.array([1, 1]), jnp.ones((2, 5)))}
    tx, dense = chain(gradtx.track_norms(), gradtx.sgd(0.5)), {"t": np.full(5, 2.0)}
    _, state = jax.jit(tx.step)(rows, tx.init(table), table)
    assert_recorded(state, grad=dense, update=times(0.5, dense), param=table)
    tx = chain(gradtx.track_norms(select("t")), gradtx.sgd(0.5))
    with pytest.raises(ValueError, match="track_norms.*`stacked` selects 't'.*`Rows`"):
        tx.update(rows, tx.init(table), table)


def all_reduces(compiled):
    return len(re.findall(r" all-reduce(?:-start)?\(", compiled.as_text()))


ZERO = gradtx.data_parallel("i", shard_state=True)
REPLICATED = {
    "ZeRO": ([SCALE, ZERO, CLIP, ADAM], 0),
    "ZeRO, packed": ([ZERO, gradtx.packed(), SCALE, ADAM], 1),
    "ZeRO, fused": ([FUSED, ZERO, SCALE, CLIP, ADAM], 5),
    "before": ([SCALE, gradtx.data_parallel("i"), CLIP, ADAM], 0),
    "clip first": ([SCALE, CLIP, gradtx.data_parallel("i"), ADAM], 4),
}


@pytest.mark.mostly_swept("ZeRO")
@pytest.mark.parametrize("name", REPLICATED)
def test_replicas_record_the_whole_leaves_with_one_more_all_reduce(name):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    stages, position = REPLICATED[name]
    shares = np.array([2.0, -1, 3, 0])
    grads = jax.tree.map(lambda g: 8 * np.multiply.outer(shares, g).astype("f"), GRADS)

    def compiled(tx):
        def step(grads):
            new, state = tx.step(at(grads, 0), tx.init(PARAMS), PARAMS)
            return new, {k: x for k, x in state.items() if k == "track_norms"}

        run = jax.shard_map(step, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
        return jax.jit(run).lower(grads).compile()

    tracked = compiled(placed(stages, position))
    new, state = tracked(grads)
    factor = np.sqrt(np.mean(shares**2)) if name == "clip first" else np.mean(shares)
    assert_recorded(state, grad=times(factor, GRADS), update=moves(new, PARAMS), param=PARAMS)
    assert all_reduces(tracked) <= all_reduces(compiled(chain(*stages))) + 1


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Explicit, fused"])
def test_on_a_mesh(kind):
    axis_type = getattr(jax.sharding.AxisType, kind.split(",")[0])
    mesh = jax.make_mesh((3, 2), ("x", "y"), (axis_type,) * 2)
    specs = {"layers": jax.P("x", None, "y"), "twin": jax.P("x", "y"), "head": jax.P("y")}
    shardings = {k: jax.NamedSharding(mesh, specs.get(k, jax.P())) for k in SHAPES}
    params, grads = (jax.device_put(x, shardings) for x in (PARAMS, GRADS))
    stages = [gradtx.fused()] * ("fused" in kind) + [CLIP, ADAM]
    tx = chain(TRACK, *stages)
    step = jax.jit(tx.step).lower(grads, tx.init(params), params).compile()
    new, state = step(grads, tx.init(params), params)
    assert_recorded(state, grad=GRADS, update=moves(new, PARAMS), param=PARAMS)
    assert bool(kernel_calls(step)) == ("fused" in kind)


# Layers that are longer and shorter than the pieces that a kernel's threads take.
LARGE = {"layers": (3, 70, 1000), "odd": (40, 3, 1024), "head": (200_001,)}
LEAN = [gradtx.stochastic_rounding(), gradtx.compress_state("int8")]


@pytest.mark.mostly_swept("clip")
@pytest.mark.parametrize("name", ["clip", "no clip", "lean", "update"])
def test_kernels_sum_in_the_passes_that_they_make_anyway(name):
    params, grads = random_tree(0, LARGE), random_tree(1, LARGE)
    sgd = gradtx.sgd(0.5, momentum=0.5)
    stages = {"no clip": [sgd], "lean": [*LEAN, sgd]}.get(name, [gradtx.skip_nonfinite(), sgd])

    def compiled(tx):
        step = jax.jit(stepper(tx, name != "update"), donate_argnums=(0, 1))
        return step.lower(params, tx.init(params), grads).compile()

    tx = chain(TRACK, FUSED, *stages)
    tracked, plain = compiled(tx), compiled(chain(FUSED, *stages))
    _, state = tracked(times(1, params), tx.init(params), grads)
    tol = 1e-2 if name == "lean" else 2e-6
    assert_recorded(state, 2e-6, grad=grads, param=params)
    assert_recorded(state, tol, update=times(0.5, grads))
    assert len(kernel_calls(tracked)) == len(kernel_calls(plain)) > 0
    before, after = (x.memory_analysis().temp_size_in_bytes for x in (plain, tracked))
    assert after < before + 10_000


@pytest.mark.mostly_swept("adam")
@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_without_kernels_large_leaves_are_read_before_they_are_overwritten(name):
    params, grads = random_tree(0, LARGE), random_tree(1, LARGE)
    tx = chain(TRACK, ADAM if name == "adam" else gradtx.sgd(0.5))
    step = jax.jit(stepper(tx), donate_argnums=(0, 1))
    new, state = step(times(1, params), tx.init(params), grads)
    assert_recorded(state, grad=grads, update=moves(new, params), param=params)


def loss(params, x):
    def layer(x, weights):
        return x + jnp.tanh(x @ weights[0].T) @ weights[1], None

    x = jax.lax.scan(layer, x, (params["layers"], params["twin"]))[0]
    return params["gain"] * jnp.sum(x * params["head"]) + jnp.sum(params["odd"] ** 2)


BACKWARD = {"plain": [ADAM], "guarded": [SCALE, CLIP, ADAM], "fused": [FUSED, CLIP, ADAM]}


@pytest.mark.mostly_swept("plain")
@pytest.mark.parametrize("name", BACKWARD)
def test_value_and_step_still_releases_each_layer(name):
    tx, x = chain(TRACK, *BACKWARD[name]), jnp.ones(8)
    step = gradtx.value_and_step(loss, tx)
    _, new, state = jax.jit(step)(PARAMS, tx.init(PARAMS), x)
    grads = jax.jit(jax.grad(loss))(PARAMS, x)
    assert_recorded(state, 1e-4, grad=grads, update=moves(new, PARAMS), param=PARAMS)
    notes = step.explain(PARAMS, state, x)
    assert all(note.startswith("released") for note in notes.values()), notes
    assert all("layer by layer" in notes[path] for path in ("layers", "twin"))


@pytest.mark.sweep
def test_offloaded_stacks_still_travel_by_layer(monkeypatch):
    monkeypatch.setattr("gradtx._backends.streaming._LARGE", 1)
    tx = chain(TRACK, gradtx.offload_state(), ADAM)
    traced = jax.jit(tx.step).trace(GRADS, tx.init(PARAMS), PARAMS)
    new, state = traced.lower().compile()(GRADS, tx.init(PARAMS), PARAMS)
    assert_recorded(state, grad=GRADS, update=moves(new, PARAMS), param=PARAMS)
    assert str(traced.jaxpr).count("scan[") == 2


def test_in_a_group_under_a_guard():
    groups = {"a": chain(gradtx.accumulate(2), TRACK, gradtx.sgd(1.0)), "b": gradtx.sgd(1.0)}
    tx = chain(SCALE, gradtx.partition(groups, GROUPS, default="b"))
    bad = times(8, GRADS) | {"head": jnp.full(8, jnp.nan)}
    _, state = jax.jit(tx.step)(bad, tx.init(PARAMS), PARAMS)
    assert_recorded(state, grad={path: GRADS[path] for path in ("layers", "gain")})


@pytest.mark.mostly_swept("1")
@pytest.mark.parametrize("position", range(3))
def test_in_a_chain_of_gradtx_optax(position):
    stages = [drop_in.clip_by_global_norm(1.0), drop_in.adam(0.1)]
    tx = drop_in.chain(*stages[:position], TRACK, *stages[position:])
    updates, state = jax.jit(tx.update)(GRADS, tx.init(PARAMS), PARAMS)
    assert_recorded(state, grad=GRADS, update=updates, param=PARAMS)


def test_flat_metrics_under_jit_and_after_a_checkpoint(tmp_path):
    tx = chain(gradtx.packed(), TRACK, gradtx.sgd(1.0))
    assert gradtx.from_config(gradtx.to_config(tx)) == tx
    _, state = jax.jit(tx.step)(GRADS, tx.init(PARAMS), PARAMS)
    gradtx.save_state(tmp_path / "state", tx, state, PARAMS)
    state = gradtx.load_state(tmp_path / "state", tx, PARAMS)
    flat = jax.jit(lambda state: gradtx.leaf_metrics(state, flat=True))(state)
    assert len(flat) == 27
    assert_close(flat["grad_norm/layers/2"], norms(GRADS)["layers"][2])
    assert_close(flat["param_norm/head"], norms(PARAMS)["head"])


@pytest.mark.sweep
def test_an_nnx_optimizer_can_be_read():
    from flax import nnx

    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, chain(gradtx.track_norms(), ADAM), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    assert_recorded(optimizer, grad={"kernel": np.ones(6), "bias": np.ones(3)})
    assert gradtx.worst_leaves(optimizer).splitlines()[1].startswith("  kernel")


def test_what_it_cannot_do_is_said():
    with pytest.raises(ValueError, match="'gain', but it is a scalar"):
        gradtx.track_norms(select("gain")).init(PARAMS)
    with pytest.raises(ValueError, match="Add `gradtx.track_norms"):
        gradtx.leaf_metrics(ADAM.init(PARAMS))
    with pytest.raises(ValueError, match="another `stacked`"):
        chain(TRACK, ADAM).update(GRADS, chain(gradtx.track_norms(), ADAM).init(PARAMS), PARAMS)


def test_inside_one_groups_window_it_leaves_the_other_group_alone():
    params = {"a": jnp.ones(3), "b": jnp.ones(3)}
    window = gradtx.MultiSteps(gradtx.chain(gradtx.track_norms(), gradtx.sgd(1.0)), 2)
    tx = gradtx.partition({"a": window, "b": gradtx.sgd(0.5)}, {"a": "a", "b": "b"})
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    np.testing.assert_array_equal(updates["b"], -0.5)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_loss_scale_inside_another_stage_is_taken_out(is_inside):
    inner, track = [gradtx.static_loss_scale(4.0), gradtx.sgd(1.0)], [gradtx.track_norms()]
    scoped = gradtx.MultiSteps(gradtx.chain(*track * is_inside, *inner), 1)
    tx, w = gradtx.chain(scoped, gradtx.average_params(0.5), *track * (not is_inside)), jnp.ones(1)
    assert gradtx.leaf_metrics(tx.step(4 * w, tx.init(w), w)[1])[""]["grad_norm"] == 1
