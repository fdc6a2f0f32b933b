"""`gradtx.optax` beside Optax: the same state and the same trajectory, on our engine."""

import jax
import jax.numpy as jnp
import numpy as np
import optax as theirs
import pytest
from flax import linen as nn

import gradtx
from gradtx import optax as ours
from gradtx._optax.adapter import DropIn
from tests.helpers import (
    assert_close,
    assert_same_bits,
    at,
    exact_products,
    gradients,
    on_host,
    random_tree,
    train,
    types,
)

# A call that the engine declines is warned of, and would compare Optax with itself.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHAPES = {"dense": {"w": (5, 8), "b": (8,)}, "head": (8, 3)}
RATE = theirs.linear_schedule(0.05, 0.01, 6)
DECAY = theirs.linear_schedule(0.3, 0.0, 9)
PREFIX = {"dense": False, "head": True}


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def labels(params):
    return jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "rest", params)


def clipped(o, rate):
    return o.chain(o.clip_by_global_norm(1.0), o.adamw(rate, weight_decay=0.1, mask=matrices))


class Countdown:
    """A stateful schedule that starts as a whole number, and reads a keyword."""

    def init(self):
        return jnp.ones(())

    def update(self, state, **extra):
        return 0.5 * state

    def __call__(self, state, value=0.0, **extra):
        return 0.1 * state + 0.01 * value


USUAL = {
    "clip, adamw": lambda o: clipped(o, RATE),
    "adamw with two schedules": lambda o: o.adamw(RATE, weight_decay=DECAY, mask=PREFIX),
    "adamw with scheduled decay": lambda o: o.adamw(0.01, weight_decay=DECAY),
    "sgd": lambda o: o.sgd(RATE, 0.9, nesterov=True),
    "adafactor": lambda o: o.adafactor(RATE, 4, momentum=0.9, weight_decay_rate=0.01),
    "sm3": lambda o: o.sm3(0.01),
    "adan": lambda o: o.adan(0.01),
    "muon": lambda o: o.contrib.muon(RATE, weight_decay=0.1, adam_learning_rate=0.01),
    "ademamix": lambda o: o.contrib.ademamix(0.01, alpha=RATE),
    "schedule_free": lambda o: o.contrib.schedule_free(o.rmsprop(RATE), RATE),
    "plateau": lambda o: o.chain(
        o.sgd(0.1), o.contrib.reduce_on_plateau(0.5, patience=1, accumulation_size=2)
    ),
    "guarded": lambda o: o.apply_if_finite(clipped(o, RATE), 3),
    "MultiSteps": lambda o: o.MultiSteps(clipped(o, RATE), 3),
    "MultiSteps of sums": lambda o: o.MultiSteps(o.sgd(RATE), lambda n: 2 * n + 3, False),
    "masked": lambda o: o.chain(o.masked(o.adam(RATE), PREFIX), o.zero_nans()),
    "freeze": lambda o: o.named_chain(("main", o.lion(RATE)), ("frozen", o.freeze(PREFIX))),
    "partition": lambda o: o.partition(
        {"matrix": o.adam(RATE), "rest": o.sgd(0.1, 0.9), "unused": o.lamb(0.1)}, labels
    ),
    "injected": lambda o: o.inject_hyperparams(o.adamw, "mask")(RATE, mask=matrices),
    "injected chain": lambda o: o.inject_hyperparams(lambda rate: clipped(o, rate))(Countdown()),
    "foreign part": lambda o: o.chain(o.clip(0.5), o.scale_by_optimistic_gradient(), o.adam(RATE)),
}
OTHERS = {
    **{
        name: lambda o, name=name: getattr(o, name)(RATE)
        for name in [
            *("adabelief", "adadelta", "adagrad", "adam", "adamax", "adamaxw", "amsgrad"),
            *("fromage", "lamb", "lars", "nadam", "nadamw", "novograd", "radam", "rmsprop"),
            *("sign_sgd", "signum", "yogi"),
        ]
    },
    "rprop": lambda o: o.rprop(0.01),
    "polyak_sgd": lambda o: o.polyak_sgd(scaling=RATE),
    "centered": lambda o: o.rmsprop(RATE, eps=0.1, centered=True, bias_correction=True),
    "prodigy": lambda o: o.contrib.prodigy(RATE, estim_lr0=0.01, weight_decay=0.1),
    "schedule_free_adamw": lambda o: o.contrib.schedule_free_adamw(0.01, 3, weight_decay=0.1),
    "schedule_free_sgd": lambda o: o.contrib.schedule_free_sgd(0.1, 3, weight_decay=0.1),
    "by parts": lambda o: o.chain(
        *(o.centralize(), o.adaptive_grad_clip(0.5), o.clip_by_block_rms(0.5), o.ema(0.5)),
        *(o.scale_by_param_block_rms(), o.scale_by_trust_ratio(), o.identity()),
        *(o.scale_by_schedule(RATE), o.scale(-1.0), o.keep_params_nonnegative()),
    ),
}
CASES = USUAL | OTHERS


@pytest.mark.mostly_swept(
    "clip, adamw", "sgd", "guarded", "MultiSteps", "masked", "partition", "injected", "foreign part"
)
@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(x, marks=pytest.mark.device) for x in USUAL),
        *(pytest.param(x, marks=pytest.mark.sweep) for x in OTHERS),
    ],
)
def test_the_same_state_and_trajectory(name):
    tx, reference = CASES[name](ours), CASES[name](theirs)
    assert isinstance(tx, DropIn | ours.MultiSteps)
    params, grads = random_tree(0, SHAPES), gradients(8, SHAPES)
    first, expected = tx.init(params), reference.init(params)
    assert jax.tree.structure(first) == jax.tree.structure(expected)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(x)) for x in (first, expected)))
    dtypes = [[x.dtype for x in jax.tree.leaves(state)] for state in (first, expected)]
    assert dtypes[0] == dtypes[1]
    assert len({x.unsafe_buffer_pointer() for x in jax.tree.leaves(first)}) == len(dtypes[0])

    value = jnp.linspace(1.0, 2.0, 8)
    with on_host():
        expected = train(reference, params, grads, value=value)
    with exact_products():
        found = train(tx, params, grads, first, use_step=len(name) % 2, value=value)
    assert_close(found, expected, 2e-4)


@pytest.mark.mostly_swept("MultiSteps")
@pytest.mark.parametrize("name", ["clip, adamw", "MultiSteps", "partition", "injected"])
def test_a_run_changes_libraries_twice_through_orbax(name, tmp_path):
    import orbax.checkpoint as ocp

    params, grads = random_tree(0, SHAPES), gradients(12, SHAPES)
    expected = train(CASES[name](theirs), params, grads)
    state, checkpointer = None, ocp.StandardCheckpointer()
    for leg, library in enumerate([theirs, ours, theirs]):
        tx = CASES[name](library)
        if leg:
            state = checkpointer.restore(tmp_path / str(leg - 1), tx.init(params))
        params, state = train(tx, params, at(grads, slice(4 * leg, 4 * leg + 4)), state)
        checkpointer.save(tmp_path / str(leg), state)
        checkpointer.wait_until_finished()
    assert_close((params, state), expected)


@pytest.mark.sweep
def test_optaxs_tools_read_and_edit_the_state():
    params = random_tree(0, SHAPES)

    def edited(o):
        tx = o.chain(o.clip(1.0), o.inject_hyperparams(o.adam)(0.1), o.scale_by_schedule(RATE))
        _, state = tx.update(params, tx.init(params))
        state[1].hyperparams["b1"] = 0.5
        state = o.tree.set(state, learning_rate=0.25)
        state = o.tree.set(state, lambda path, _: "Schedule" in path[-1].tuple_name, count=4)
        state = o.tree.map_params(tx, lambda x: 2 * x, state)
        assert o.tree.get(state, "nu")["head"] is state[1].inner_state[0].nu["head"]
        return jax.jit(tx.update)(params, state), tx.update(params, state)

    assert_close(edited(ours), edited(theirs))


def test_a_hyperparameter_that_starts_as_a_whole_number_takes_fractions():
    tx, w = ours.inject_hyperparams(ours.sgd)(lambda n: 0 if n == 0 else 0.5), jnp.ones(())
    _, state = tx.update(w, tx.init(w))
    updates, state = tx.update(w, state)
    assert updates == -0.5 == -state.hyperparams["learning_rate"]


@pytest.mark.mostly_swept("guarded")
@pytest.mark.parametrize("name", ["guarded", "MultiSteps"])
def test_a_skipped_call_changes_no_bit(name):
    tx, params = ours.apply_if_finite(CASES[name](ours), 1), random_tree(0, SHAPES)
    params, state = train(tx, params, gradients(5, SHAPES))
    bad = jax.tree.map(lambda x: jnp.full((3, *x.shape), jnp.nan), params)
    after, skipped = train(tx, params, bad, state)
    assert_same_bits((after, skipped.inner_state), (params, state.inner_state))
    assert (skipped.notfinite_count, skipped.last_finite) == (3, False)


def test_a_skipped_call_keeps_a_mean_that_division_would_round():
    tx, w = ours.apply_if_finite(ours.MultiSteps(ours.sgd(1.0), 9), 1), random_tree(0, (500,))
    state = theirs.tree.set(tx.init(w), acc_grads=w, mini_step=jnp.int32(7))
    assert_same_bits(tx.update(w * jnp.nan, state)[1].inner_state.acc_grads, w)


@pytest.mark.mostly_swept("clip, adamw", "masked")
@pytest.mark.parametrize("name", ["clip, adamw", "adafactor", "MultiSteps", "masked"])
def test_integer_leaves_have_optaxs_state_and_stay(name):
    params = random_tree(0, SHAPES)
    params["dense"]["b"] = jnp.arange(8)
    tx, grads = CASES[name](ours), gradients(3, SHAPES)
    assert types(tx.init(params)) == types(CASES[name](theirs).init(params))
    grads["dense"]["b"] = jnp.zeros((3, 8), int)
    assert_same_bits(train(tx, params, grads)[0]["dense"]["b"], params["dense"]["b"])


def test_complex_parameters():
    params, grads = random_tree(0, SHAPES, jnp.complex64), gradients(4, SHAPES, jnp.complex64)
    found, expected = (train(o.adam(0.1), params, grads) for o in (ours, theirs))
    assert types(found) == types(expected)
    assert_close(found, expected)


def test_bfloat16_keeps_optaxs_dtypes_and_its_second_moment_does_not_stick():
    w = jnp.ones(256, jnp.bfloat16)
    assert types(ours.adam(1e-3).init(w)) == types(theirs.adam(1e-3).init(w))
    grads = jnp.ones((3000, 256), w.dtype)
    stuck = train(theirs.adam(1e-3), w, grads)[1][0].nu
    nu = train(ours.adam(1e-3), w, grads)[1][0].nu
    assert nu.dtype == w.dtype
    assert stuck.max() <= 0.5
    np.testing.assert_allclose(nu.astype(float), 0.950, atol=0.02)


def test_without_a_count_slots_are_wide_or_else_rounded_to_the_nearest():
    w = random_tree(0, (256,), jnp.bfloat16)
    tx = ours.trace(0.5)
    new = tx.update(w * 3, theirs.TraceState(w))[1].trace
    assert_same_bits(
        new, ((w * 3).astype(jnp.float32) + 0.5 * w.astype(jnp.float32)).astype(w.dtype)
    )
    nu = train(ours.rmsprop(1e-3, 0.999), w, jnp.ones((3000, 256), w.dtype))[1][0].nu
    np.testing.assert_allclose(nu, 0.950, atol=1e-3)


def test_float16_gets_float32_slots():
    w, tx = jnp.ones(2, jnp.float16), ours.adam(0.5)
    updates, state = tx.update(jnp.array([0, 1e-3], w.dtype), tx.init(w), w)
    assert (updates.dtype, state[0].nu.dtype) == (w.dtype, jnp.float32)
    np.testing.assert_allclose(updates, [0, -0.5], rtol=1e-3)


@pytest.mark.mostly_swept("<lambda>0-bfloat16")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "make", [lambda o: o.adam(0.01, eps=1e-3), lambda o: o.adagrad(0.01, eps=1e-3)]
)
def test_an_optax_checkpoint_in_half_precision_loads(make, dtype, tmp_path):
    import orbax.checkpoint as ocp

    params, grads = random_tree(0, SHAPES, dtype), gradients(3, SHAPES, dtype)
    params, saved = train(make(theirs), params, grads)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", make(ours).init(params))
    expected = train(make(theirs), params, grads, saved)
    for state in saved, restored:  # Not every loader casts.
        found = train(make(ours), params, grads, state)
        assert types(found[1]) == types(state)
        assert_close(found, expected, 0.03)


def test_injected_values_stay_wide_for_bfloat16():
    w = jnp.ones(3, jnp.bfloat16)
    plain, injected = ours.adam(0.1), ours.inject_hyperparams(ours.adam)(0.1)
    assert_close(*(tx.update(w, tx.init(w), w)[0] for tx in (injected, plain)), 0.01)


@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "float32"), ("float32", "float16"), ("bfloat16",) * 2]
)
def test_a_parts_updates_are_as_wide_as_optaxs(dtypes):
    w, g = (jnp.ones(2, dtype) for dtype in dtypes)
    found, expected = (
        tx.update(g, tx.init(w), w)[0]
        for tx in (x.chain(x.scale_by_adam(), x.scale(1e-9)) for x in (ours, theirs))
    )
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found.astype(float), 1e-9, rtol=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("tx", [ours.sgd(0.1, 0.9), ours.adam(0.1, mu_dtype="float32")])
def test_without_params_an_update_has_the_gradients_dtype(tx, dtype):
    w = jnp.ones(2, dtype)
    assert jax.eval_shape(lambda: tx.update(w, tx.init(w))[0]).dtype == dtype


def test_seeds_under_shard_map_stay_apart():
    mesh, spec = jax.make_mesh((2,), ("x",)), jax.sharding.PartitionSpec("x")
    grads = jax.device_put(jnp.array([[3.0, 4], [30, jnp.nan]]), jax.NamedSharding(mesh, spec))

    def run(tx):
        update = jax.vmap(lambda g: tx.update(g, tx.init(g))[0])
        return jax.jit(jax.shard_map(update, mesh=mesh, in_specs=spec, out_specs=spec))(grads)

    assert_close(np.asarray(run(ours.clip_by_global_norm(1.0)))[0], np.array([0.6, 0.8]))
    with pytest.raises(ValueError, match="span the devices"):
        run(ours.chain(gradtx.packed(), ours.clip_by_global_norm(1.0)))


@pytest.mark.mostly_swept("partition", "adafactor")
@pytest.mark.parametrize("name", ["partition", "muon", "adafactor", "novograd"])
def test_boxes_are_where_optax_has_them(name):
    def boxed(x):
        return nn.Partitioned(x, (None,) * x.ndim)

    params = jax.tree.map(boxed, random_tree(0, SHAPES))
    tx, reference = CASES[name](ours), CASES[name](theirs)
    first = reference.init(params)
    assert jax.tree.structure(tx.init(params)) == jax.tree.structure(first)
    assert_close(*(jax.jit(x.update)(params, first, params) for x in (tx, reference)), 1e-4)


@pytest.mark.mostly_swept("adamw")
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_schedules_of_rate_and_decay_have_their_own_counts(name):
    def update(o):
        tx, w = (
            getattr(o if name == "adamw" else o.contrib, name)(RATE, weight_decay=DECAY),
            jnp.eye(2),
        )
        state = o.tree.set(tx.init(w), lambda path, _: "ScaleBySch" in path[-1].tuple_name, count=5)
        return tx.update(w, state, w)

    assert_close(update(ours), update(theirs))


def test_an_integer_leaf_with_a_float_gradient_and_no_parameters():
    def update(o):
        tx, grads = o.adam(0.1), {"w": 1.0, "n": 1.0}
        return tx.update(grads, tx.update(grads, tx.init({"w": 1.0, "n": 0}))[1])[0]

    assert_close(update(ours), update(theirs), 1e-4)
