"""Each leaf's work is one function, which is traced and compiled no more often than it must be."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain, select
from tests.cases import CASES
from tests.helpers import assert_close, random_tree
from tests.versions import listening

PARAMS = random_tree(0, {"a": (4, 8), "b": (4, 8), "c": (8,), "d": (8,)})


def constrained(fn):
    return chain(gradtx.scale(1.0), gradtx.constrain(fn))


def test_one_function_for_each_layout_and_route_holds_all_from_decoding_to_applying():
    tx = chain(
        gradtx.dynamic_loss_scale(),
        gradtx.master_weights(),
        gradtx.clip_by_global_norm(1.0),
        gradtx.adamw(1e-3, mask=~select("d")),
    )
    params = jax.tree.map(lambda x: x.astype("bfloat16"), PARAMS)
    jaxpr = jax.make_jaxpr(tx.step)(params, tx.init(params), params).jaxpr
    calls = [eqn for eqn in jaxpr.eqns if eqn.params.get("name") == "leaf_function"]
    assert len(calls) == 4
    assert len({id(call.params["jaxpr"]) for call in calls}) == 3
    # Parameters and slots go straight into the calls, and come straight out of them.
    is_array = [x for x in jaxpr.invars[4:] if x.aval.shape]
    readers = [eqn for eqn in jaxpr.eqns if any(x is y for x in eqn.invars for y in is_array)]
    assert list(map(id, readers)) == list(map(id, calls))
    made = {id(x) for call in calls for x in call.outvars}
    assert all(id(x) in made for x in jaxpr.outvars if x.aval.shape)
    branches = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "cond"]  # Only salts pass one.
    assert not any(x.aval.shape for eqn in branches for x in eqn.outvars)


@pytest.fixture
def compilations():
    found = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details)

    with listening(listen):
        yield found


@pytest.mark.parametrize(
    "build",
    [
        lambda library, x: library.adamw(x, b2=1 - x, weight_decay=x),
        lambda library, x: library.chain(library.clip_by_global_norm(x), library.lion(x, b1=x)),
        lambda library, x: library.sgd(library.linear_schedule(x, 0.0, 9), momentum=x),
    ],
)
def test_new_numbers_outside_jit_compile_nothing(build, compilations):
    def update(library, x):
        tx = build(library, x)
        return tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0]

    update(gradtx, 0.0123)
    assert compilations
    compilations.clear()
    updates = [update(gradtx, x) for x in (0.02, 0.03)]
    assert compilations == []
    assert_close(updates, [update(optax, x) for x in (0.02, 0.03)], 1e-6)


@pytest.mark.mostly_swept("muon")
@pytest.mark.parametrize("factory", [gradtx.muon, gradtx.soap])
def test_injected_numbers_outside_jit_compile_nothing(factory, compilations):
    tx, w = gradtx.inject_hyperparams(factory)(0.1, eps=1e-8), PARAMS["a"]
    state = tx.init(w)
    for i in range(4):
        compilations.clear()
        state = gradtx.set_hyperparams(state, learning_rate=0.2 + i, eps=1e-7 * (i + 1))
        _, state = tx.step(w, state, w)
    assert compilations == []


@pytest.mark.parametrize(("jit", "same_optimizer"), [(True, False), (True, True), (False, False)])
def test_a_function_that_reads_a_changed_variable_is_traced_again(jit, same_optimizer):
    def limited(w):
        return jnp.clip(w, -limit, limit)

    w, first = jnp.array([9.0]), constrained(limited)
    for limit in 1.0, 2.0:
        tx = first if same_optimizer else constrained(limited)

        def step(w, tx=tx):
            return tx.step(w, tx.init(w), w)[0]

        assert (jax.jit(step) if jit else step)(w) == limit


@pytest.mark.mostly_swept("<lambda>")
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_a_dropped_optimizer_frees_what_its_functions_closed_over(jit):
    def use():
        bound, flags = jnp.ones(8), np.ones(1, bool)

        def mask(params):
            return jax.tree.map(lambda _: bool(flags[0]), params)

        def limited(w):
            return jax.nn.relu(jnp.minimum(w, bound))

        tx = chain(gradtx.adamw(0.1, mask=mask), constrained(limited))
        w = PARAMS["c"]
        jit(lambda w: tx.step(w, tx.init(w), w))(w)
        return [weakref.ref(x) for x in (bound, flags, mask, limited)]

    references = use()
    gc.collect()
    assert [x() for x in references] == [None] * 4


def test_a_pickle_names_nothing_private():
    injected = gradtx.inject_hyperparams(gradtx.adam)(2 * gradtx.constant_schedule(0.1))
    for tx in (
        CASES["adamw"],
        CASES["partition"],
        gradtx.freeze(~select("a") | select("b")),
        injected,
    ):
        data = pickle.dumps(tx)
        assert pickle.loads(data) == tx
        assert b"gradtx._" not in data


@pytest.mark.parametrize(("count", "size"), [(23, 4), (26, 4), (24, 2**14), (24, 2**14 + 1)])
def test_many_small_leaves_share_a_dispatch_outside_jit(count, size):
    params, grads = random_tree(0, [(size,)] * count), random_tree(1, [(size,)] * count)
    tx, theirs = gradtx.sgd(0.1, 0.9), optax.sgd(0.1, 0.9)
    assert_close(tx.update(grads, tx.init(params))[0], theirs.update(grads, theirs.init(params))[0])
    assert gc.isenabled()


def test_outside_jit_a_function_may_close_over_a_value_that_is_differentiated():
    def total(limit):
        tx, w = constrained(lambda x: jnp.minimum(x, limit)), jnp.array([1.0, 5.0])
        return tx.step(w, tx.init(w), w)[0].sum()

    assert jax.value_and_grad(total)(3.0) == (5, 1)


def test_outside_jit_each_leaf_keeps_its_device_and_its_slots_dtype():
    devices, tx = jax.devices()[:2], gradtx.sgd(0.1, 0.9)
    params = [jax.device_put(jnp.ones(2), devices[i % 2]) for i in range(24)]
    state = tx.init([np.ones(2, "f")] * 24)
    state["trace"]["trace"][0] = jnp.zeros(2, "bfloat16")
    state["trace"]["trace"][2] = shared = params[2] * 3
    params[4] = params[22] = shared
    new, state = tx.step(params, state, params)
    assert [x.devices() for x in new] == [x.devices() for x in params]
    assert [x.dtype for x in state["trace"]["trace"][:2]] == ["bfloat16", "float32"]


def test_leaves_that_share_only_some_arrays_get_their_own_results():
    same, tx = jnp.ones(2), gradtx.scale(2.0)
    assert_close(
        tx.update([same, 3 * same, same], tx.init(same))[0], [2 * same, 6 * same, 2 * same]
    )


def test_outside_jit_whole_numbers_and_jaxs_settings_count():
    class Shift(gradtx.Rule):
        bits: int

        def apply(self, g, slots, scalars, leaf):
            seen.append(jax.config.jax_default_matmul_precision)
            return (g.astype(int) << self.bits).astype(float)

    seen, g = [], jnp.ones(1)
    rules = [Shift(1), Shift(2)]
    assert [tx.update(g, tx.init(g))[0] for tx in rules * 2] == [2, 4, 2, 4]
    with jax.default_matmul_precision("highest"):
        rules[0].update(g, rules[0].init(g))
    assert seen == [None, None, "highest"]


def test_without_jit_a_rule_sees_concrete_values():
    tx, w = constrained(lambda x: x / float(x.sum())), jnp.ones(2)
    with jax.disable_jit():
        assert tx.step(w, tx.init(w), w)[0].tolist() == [0.5, 0.5]


def test_a_factor_is_applied_once_when_a_norm_comes_between_two_functions():
    tx = chain(
        gradtx.static_loss_scale(4.0), gradtx.scale(2.0), gradtx.skip_spikes(), gradtx.sgd(1.0)
    )
    assert tx.step(jnp.array(8.0), tx.init(jnp.zeros(())), jnp.zeros(()))[0] == -4
