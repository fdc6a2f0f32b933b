"""`value_and_step(...).jit()`: what it donates, and what its options mean."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import gradtx
from tests.autodiff.models import assert_alike
from tests.donation import aliases, buffers

X = np.linspace(-1, 1, 8, dtype=np.float32)
CLIPPED = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adam(0.1))
SGD = gradtx.sgd(0.25, 0.9)


def weights():
    x = jnp.asarray(X)  # The results of JAX own their memory, and so can be donated.
    return {"a": x + 2, "b": x - 3, "gain": x[-1] + 1}


def loss(params, x):
    return params["gain"] * jnp.sum((params["a"] * x + params["b"]) ** 2)


def loss_and_aux(params, x):
    return loss(params, x), params["a"] * x


class Forgetful(gradtx.Rule):
    """It never reads its first slot, so `jit` would drop that argument."""

    def slots(self):
        return {"last": gradtx.Slot(), "total": gradtx.Slot()}

    def apply(self, g, slots, scalars, leaf):
        slots["last"], slots["total"] = g, slots["total"] + g
        return slots["total"]


@pytest.mark.parametrize(
    "tx",
    [
        CLIPPED,
        gradtx.chain(Forgetful(), gradtx.scale_by_learning_rate(0.1)),
        gradtx.chain(gradtx.offload_state(), CLIPPED),
    ],
    ids=["clipped", "unread_slot", "offloaded"],
)
def test_each_array_is_overwritten_by_its_own_result(tx):
    step, params = gradtx.value_and_step(loss_and_aux, tx, has_aux=True), weights()
    state, jitted = tx.init(params), step.jit()
    wanted = jax.jit(step)(weights(), tx.init(params), X)
    count = len(jax.tree.leaves((params, state)))
    assert aliases(jitted.lower(params, state, X).compile()) == {i: i for i in range(count)}

    before = buffers((params, state))
    found = jitted(params, state, X)
    assert buffers(found[1:]) == before
    assert_alike(found, wanted)


def test_a_compiled_step_returns_the_same_order():
    step, params = gradtx.value_and_step(loss, SGD).jit(), weights()
    state, wanted = SGD.init(params), loss(params, X)
    assert step.eval_shape(params, state, X)[1].keys() == params.keys()
    value, new, state = step.trace(params, state, X).lower().compile()(params, state, X)
    assert value == pytest.approx(wanted)
    assert new.keys() == params.keys() and "trace" in state


def test_static_and_further_donated_arguments_count_from_the_parameters():
    def loss(params, total, squared):
        return jnp.sum(params["a"] ** 2 if squared else params["a"]), total + params["b"]

    step = gradtx.value_and_step(loss, SGD, has_aux=True).jit(static_argnums=3, donate_argnums=2)
    params, total = weights(), jnp.asarray(X) + 1
    state = SGD.init(params)
    before = buffers((params, state, total))
    (value, total), params, state = step(params, state, total, False)
    assert value == pytest.approx(16)
    assert buffers((params, state, total)) == before


def test_keywords_reach_the_optimizer_and_may_be_static():
    def update(grads, state, params, *, mode):
        return jax.tree.map(lambda g: {"still": 0, "down": -1}[mode] * g, grads), state

    tx = gradtx.GradientTransformation(lambda _: (), update)
    step = gradtx.value_and_step(jnp.sum, tx).jit(static_argnames="mode")
    assert step(jnp.ones(1), (), mode="down")[1] == 0


@pytest.mark.parametrize("given", ["both", "one_for_all", "none"])
def test_shardings_are_in_the_order_of_the_call(given):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    whole, split = NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("x"))
    of_params = {"a": split, "b": whole, "gain": whole}
    if given == "one_for_all":
        of_params = dict.fromkeys(of_params, whole)
    params = jax.device_put(weights(), of_params)
    of_state = gradtx.state_shardings(SGD, params)
    options = {
        "both": {
            "in_shardings": (of_params, of_state, split),
            "out_shardings": ((whole, split), of_params, of_state),
        },
        "one_for_all": {"out_shardings": whole},
        "none": {},
    }[given]
    state = SGD.init(params)
    before = buffers((params, state))
    step = gradtx.value_and_step(loss_and_aux, SGD, has_aux=True).jit(**options)
    (_, aux), params, state = step(params, state, X)
    assert aux.sharding == (whole if given == "one_for_all" else split)
    assert params["a"].sharding == of_params["a"]
    if given != "none":
        assert params["b"].sharding == whole
        assert buffers((params, state)) == before


def test_compiler_options_reach_the_compiler():
    step = gradtx.value_and_step(loss, SGD).jit(compiler_options={"no_such_option": 1})
    with pytest.raises(Exception, match="no_such_option"):
        step(weights(), SGD.init(weights()), X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_unused": False}, "wrong results. Leave it out"),
        ({"static_argnums": 1}, "cannot be static.*start at 2"),
        ({"static_argnames": ["params"]}, "cannot be static"),
        ({"static_argnames": "x"}, "Write `static_argnums=2`"),
        ({"donate_argnames": ("x",)}, "Write `donate_argnums=2`"),
        ({"out_shardings": (None, None)}, r"three for \(value, params, state\), but has 2"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gradtx.value_and_step(loss, SGD).jit(**options)
