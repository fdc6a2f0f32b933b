"""What every transform promises, checked for each line of `cases.py`."""

import copy
import functools
import pickle
import re

import chex
import flax.serialization
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.cases import CASES, EXTRA, OPTIMIZERS, SHAPES
from tests.helpers import assert_close, assert_same_bits, at, gradients, random_tree, types
from tests.versions import enable_x64

STEPS = 4
PARAMS, GRADS = random_tree(0, SHAPES), gradients(STEPS, SHAPES)

pytestmark = pytest.mark.parametrize("name", CASES)

# What the engine does alike for all stages, `make test` checks on one of each kind: a rule, a
# foreign stage, groups, a wrapper with a branch and one with slots.
OF_THE_ENGINE = pytest.mark.mostly_swept(
    "adamw", "foreign", "partition", "accumulate", "master_weights_24"
)


def one_step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params, **EXTRA)
    return gradtx.apply_updates(params, updates), state


def loop(step, params, state, grads):
    for i in range(STEPS):
        params, state = step(params, state, jax.tree.map(lambda g, i=i: np.asarray(g)[i], grads))
    return params, state


def scan(tx, params, grads):
    def body(carry, g):
        return tx.step(g, carry[1], carry[0], **EXTRA), None

    return jax.lax.scan(body, (params, tx.init(params)), grads)[0]


@functools.cache
def trained(name):
    """The first state's types, and the parameters and the state after a loop as users write it."""
    tx, params = CASES[name], jax.tree.map(jnp.array, PARAMS)
    chex.clear_trace_counter()
    step = jax.jit(
        chex.assert_max_traces(lambda *args: one_step(tx, *args), 1), donate_argnums=(0, 1)
    )
    state = tx.init(params)
    first, buffers = types(state), jax.tree.leaves((params, state))
    assert len({x.unsafe_buffer_pointer() for x in buffers}) == len(buffers)
    return first, *loop(step, params, state, GRADS)


def reference(name):
    return trained(name)[1]


def tolerance(name):
    """Two compilations may differ in a last bit, which a rounded slot turns into a grid step."""
    state = jax.eval_shape(CASES[name].init, PARAMS)
    return 2e-3 if any(x.ndim and x.dtype.itemsize < 4 for x in jax.tree.leaves(state)) else 2e-5


def test_jit_traces_once_donates_and_keeps_its_types(name):
    first, params, state = trained(name)
    assert types(state) == first
    chex.assert_tree_all_finite(params)
    assert not np.array_equal(params["dense"]["w"], PARAMS["dense"]["w"])
    assert "step" in gradtx.metrics(state)
    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    assert_same_bits(restored, state)


@OF_THE_ENGINE
def test_donation_changes_no_bit(name):
    tx = CASES[name]
    params, _ = loop(jax.jit(functools.partial(one_step, tx)), PARAMS, tx.init(PARAMS), GRADS)
    assert_same_bits(params, reference(name))


@OF_THE_ENGINE
def test_eager_agrees(name):
    tx = CASES[name]
    with jax.numpy_rank_promotion("raise"):
        params, _ = loop(functools.partial(one_step, tx), PARAMS, tx.init(PARAMS), GRADS)
    assert_close(params, reference(name), tolerance(name))


@OF_THE_ENGINE
def test_step_under_scan_vmap_and_pmap_agrees(name):
    tx = gradtx.chain(gradtx.data_parallel("replicas"), CASES[name])
    # The replicas' gradients differ, and their mean is the reference's. Model 1 has other weights.
    grads = jax.tree.map(lambda g: np.stack([2 * g, 0 * g]), GRADS)
    models = jax.tree.map(lambda p: np.stack([p, 2 * p]), PARAMS)
    run = jax.vmap(lambda params, grads: scan(tx, params, grads)[0], (0, None))
    params = jax.pmap(run, "replicas", in_axes=(None, 0))(models, grads)
    params = jax.device_get(params)
    assert_same_bits(at(params, 0), at(params, 1))
    assert_close(at(params, (0, 0)), reference(name), tolerance(name))


@OF_THE_ENGINE
def test_half_precision_steps_to_a_neighbour_of_the_float32_result(name):
    tx = CASES[name]

    def updates_for(dtype, params, grads):
        params, grads = jax.tree.map(lambda x: x.astype(dtype), (params, grads))
        state = tx.init(params)
        updates, new = tx.update(grads, state, params, **EXTRA)
        assert types(new) == types(state)
        assert types(updates) == types(params)
        return updates

    # Values that all three dtypes hold exactly. A zero and a tiny gradient upset float16 elsewhere.
    params, grads = jax.tree.map(lambda x: jnp.round(x * 16) / 16, (PARAMS, at(GRADS, 0)))
    grads["shift"] = grads["shift"].at[:2].set(jnp.array([0, 2.0**-10]))
    dtypes = jnp.float32, jnp.float16, jnp.bfloat16
    wide, *halves = jax.jit(lambda p, g: [updates_for(d, p, g) for d in dtypes])(params, grads)
    for half in halves:
        for w, exact, update in zip(*map(jax.tree.leaves, (params, wide, half)), strict=True):
            w, exact, eps = np.asarray(w), np.asarray(exact), float(jnp.finfo(update.dtype).eps)
            # The sum is rounded, and a difference of more than half the parameter may be too.
            allowed = eps * (abs(w + exact) + abs(exact)) + 2.0**-24
            assert (abs(np.asarray(update, np.float32) - exact) <= allowed).all()


@OF_THE_ENGINE
def test_float64_stays_float64(name):
    with enable_x64():
        params, grads = jax.tree.map(lambda x: np.asarray(x, np.float64), (PARAMS, GRADS))
        params, state = jax.jit(functools.partial(scan, CASES[name]))(params, grads)
        assert {x.dtype for x in jax.tree.leaves(params)} == {np.dtype("float64")}
        assert not any(x.ndim and x.dtype == np.float32 for x in jax.tree.leaves(state))
        assert_close(params, reference(name), 10 * tolerance(name))


@pytest.mark.mostly_swept(*OPTIMIZERS)
def test_the_update_has_finite_derivatives_at_a_zero_gradient(name):
    tx = CASES[name]

    def after(params, grads):
        params, _ = one_step(tx, params, tx.init(params), grads)
        return sum(jnp.sum(x * x) for x in jax.tree.leaves(params))

    zeros = jax.tree.map(jnp.zeros_like, PARAMS)
    differentiate = jax.jit(jax.grad(after, (0, 1)))
    if name in ("accumulate_int8", "compress_int8", "compress_int4"):
        with pytest.raises(TypeError, match="cannot be differentiated"):
            differentiate(PARAMS, zeros)
    else:
        chex.assert_tree_all_finite(differentiate(PARAMS, zeros))


@OF_THE_ENGINE
def test_lowers_for_gpu_and_tpu_with_every_array_updated_in_place(name):
    tx = CASES[name]
    held = PARAMS, jax.eval_shape(tx.init, PARAMS)
    step = jax.jit(functools.partial(one_step, tx), donate_argnums=(0, 1), keep_unused=True)
    module = jax.export.export(step, platforms=["cuda", "tpu"])(*held, PARAMS).mlir_module()
    (signature,) = re.findall(r"func\.func public @main.*", module)
    assert signature.count("tf.aliasing_output") == len(jax.tree.leaves(held))


@OF_THE_ENGINE
def test_odd_leaves_are_left_alone(name):
    tx = CASES[name]
    odd = {
        "count": jnp.array([5, 100]),
        "flag": jnp.array([True, False]),
        "raw_key": jax.random.PRNGKey(3),
        "empty": jnp.zeros((0, 3)),
        "nothing": None,
    }
    odd_grads = odd | {"count": jnp.ones(2), "flag": np.zeros(2, jax.dtypes.float0)}
    params, grads = PARAMS | {"odd": odd}, at(GRADS, 0) | {"odd": odd_grads}
    state = tx.init(params)
    assert all(x.size for x in jax.tree.leaves(state))
    try:
        new, _ = jax.jit(lambda: one_step(tx, params, state, grads | {"shift": None}))()
        assert_same_bits(new["shift"], PARAMS["shift"])
    except ValueError as error:
        assert "'shift' is `None`" in str(error) and "one step count" in str(error)
        new, _ = jax.jit(lambda: one_step(tx, params, state, grads))()
    assert_same_bits(new["odd"], odd)
    assert tx.step({}, tx.init({}), {}, **EXTRA)[0] == {}


@OF_THE_ENGINE
@pytest.mark.device
def test_a_skipped_step_changes_no_bit(name):
    tx = CASES[name]
    if "loss_scale" not in name:
        tx = gradtx.chain(gradtx.skip_nonfinite(), tx)
    step = jax.jit(functools.partial(one_step, tx))
    params, state = step(PARAMS, tx.init(PARAMS), at(GRADS, 0))
    new_params, new_state = step(params, state, at(GRADS, 1) | {"gain": jnp.array(jnp.nan, "f")})
    assert gradtx.metrics(new_state)["skipped"]

    def governed(state):
        apart = next(key for key in tx.init({})), "track_norms"
        reports = ("grad_norm", "checked_norm", "update_norm", "skipped")
        flat = jax.tree.leaves_with_path({k: x for k, x in state.items() if k not in apart})
        return [x for path, x in flat if getattr(path[-1], "key", None) not in reports]

    assert_same_bits((new_params, governed(new_state)), (params, governed(state)))


def test_is_a_value(name):
    tx = CASES[name]
    is_plain_data = "<" not in repr(tx)
    twin = pickle.loads(pickle.dumps(tx)) if is_plain_data else copy.deepcopy(tx)
    assert twin == tx
    assert hash(twin) == hash(tx)
    assert sum(tx == other for other in CASES.values()) == 1
    if is_plain_data and "constrain" not in name:
        assert eval(repr(tx), vars(gradtx) | {"inf": np.inf, "array": np.array}) == tx
