import copy
import functools

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

import gradtx
from gradtx import inject_hyperparams, select, set_hyperparams
from gradtx import optax as drop_in
from tests.helpers import assert_close, at, gradients, random_tree, train
from tests.versions import enable_x64

PARAMS, GRADS = random_tree(), gradients(10)


def test_bfloat16_trains_as_without_injection():
    params = random_tree(dtype=jnp.bfloat16)
    rate = gradtx.linear_schedule(0.1, 0.01, 10)
    injected = train(inject_hyperparams(gradtx.adam)(rate), params, GRADS)[0]
    assert_close(injected, train(gradtx.adam(rate), params, GRADS)[0], 2.0**-7)


@pytest.mark.device
def test_a_change_needs_no_new_compilation():
    tx = inject_hyperparams(gradtx.sgd)(0.1, weight_decay=0, mask=select("gain"))
    chex.clear_trace_counter()
    step, g = jax.jit(chex.assert_max_traces(tx.step, 1)), at(GRADS, 0)
    params, state = step(g, tx.init(PARAMS), PARAMS)
    changed = set_hyperparams(state, learning_rate=1, weight_decay=0.5)
    assert gradtx.metrics(changed)["learning_rate"] == pytest.approx(0.1)
    new, state = step(g, changed, params)
    assert_close(new["gain"], 0.5 * params["gain"] - g["gain"])
    assert gradtx.metrics(state)["learning_rate"] == 1


def test_a_users_factory_may_compute_with_its_arguments():
    def build(rate, k=2):
        return gradtx.chain(gradtx.accumulate(k), gradtx.sgd(rate / 2))

    params, state = train(inject_hyperparams(build)(0.2), PARAMS, GRADS)
    assert list(state["inject_hyperparams"]["hyperparams"]) == ["rate"]
    assert_close(params, train(build(0.2), PARAMS, GRADS)[0])


def test_one_group_or_all():
    sgd = inject_hyperparams(gradtx.sgd)
    tx = gradtx.partition({"a": sgd(0.5), "b": sgd(0.5)}, {"dense": "a", "gain": "b"})

    def rates(state):
        found = gradtx.metrics(tx.update(PARAMS, state)[1])
        return found["a/learning_rate"], found["b/learning_rate"]

    state = tx.init(PARAMS)
    assert rates(set_hyperparams(state, "b", learning_rate=2.0)) == (0.5, 2)
    assert rates(set_hyperparams(state, learning_rate=2.0)) == (2, 2)
    with pytest.raises(ValueError, match="no group 'c'"):
        set_hyperparams(state, "c", learning_rate=2.0)


@pytest.mark.parametrize(
    ("tx", "values", "message"),
    [
        (
            inject_hyperparams(gradtx.adam)(0.1),
            {"learning_rte": 1.0},
            "nearest are 'learning_rate'",
        ),
        (inject_hyperparams(gradtx.adam, "b1")(0.1), {"b1": 0.5}, "no hyperparameter 'b1'"),
        (inject_hyperparams(gradtx.adam)(0.1), {"b1": jnp.nan}, "`b1`.*nan"),
        (inject_hyperparams(gradtx.adam)(lambda t: 0.1), {"learning_rate": 1.0}, "schedule"),
        (gradtx.adam(0.1), {"learning_rate": 1.0}, "inject_hyperparams"),
    ],
)
def test_a_setting_that_would_do_nothing_is_an_error(tx, values, message):
    with pytest.raises(ValueError, match=message):
        set_hyperparams(tx.init(PARAMS), **values)


def clipped(optimizer):
    def build(learning_rate, b1=0.9, limit=1.0):
        return gradtx.chain(gradtx.clip(limit), optimizer(learning_rate, b1))

    return inject_hyperparams(build)(0.1)


ADAMS = {
    "plain": inject_hyperparams(gradtx.adam)(0.1),
    "few injected": inject_hyperparams(gradtx.adam, ("b2", "eps", "eps_root"))(0.1),
    "named": gradtx.named_chain(("main", inject_hyperparams(gradtx.adam)(0.1))),
    "in a group": gradtx.partition({"all": inject_hyperparams(gradtx.adamw)(0.1)}, "all"),
    "a user's": clipped(gradtx.adam),
}


@pytest.mark.parametrize("name", ADAMS)
def test_a_value_that_the_constructor_refuses_cannot_be_set(name):
    state = ADAMS[name].init(PARAMS)
    for key, value, message in [
        ("learning_rate", -0.1, r"must be a number in \[0, inf\), but is -0.1"),
        ("learning_rate", jnp.inf, "must be .* but is inf"),
        ("learning_rate", 1e-40, "is 1e-40, which float32 flushes to zero"),
        ("b1", 1, r"must be a number in \[0, 1\), but is 1"),
        ("b1", jnp.ones(()), "must be .* but is 1"),
        ("b1", 1 - 1e-9, "must be .* but is 1"),
    ]:
        with pytest.raises(ValueError, match=f"set_hyperparams: `{key}` {message}"):
            set_hyperparams(state, **{key: value})
    set_hyperparams(state, learning_rate=0, b1=0)


def test_a_value_that_the_constructor_takes_can_be_set():
    for tx in inject_hyperparams(gradtx.lion)(0.1), clipped(gradtx.lion):
        state = set_hyperparams(tx.init(PARAMS), b1=1)
        assert state["inject_hyperparams"]["hyperparams"]["b1"] == 1
    tx, w = drop_in.inject_hyperparams(drop_in.sgd)(0.1), jnp.ones(())
    assert jax.jit(tx.update)(w, set_hyperparams(tx.init(w), learning_rate=-2.0), w)[0] == 2


def test_a_value_that_leaves_its_range_in_the_state_is_refused():
    with pytest.raises(ValueError, match="inject_hyperparams: .*float32.*`b2`.*is 1.*static_args"):
        inject_hyperparams(gradtx.adam)(0.1, b2=1 - 1e-9).init(PARAMS)
    inject_hyperparams(gradtx.adam, "b2")(0.1, b2=1 - 1e-9).init(PARAMS)


@pytest.mark.parametrize("name", ["adam", "adagrad", "rmsprop", "muon", "clip_by_global_norm"])
def test_an_eps_that_float32_takes_for_zero_is_refused(name):
    with pytest.raises(ValueError, match=f"{name}: `eps` is 1e-40, which float32 flushes to zero"):
        getattr(gradtx, name)(0.1, eps=1e-40)
    getattr(gradtx, name)(0.1, eps=1.2e-38)


def test_such_an_eps_suits_only_float64_leaves():
    with enable_x64():
        tx, zero = gradtx.adam(0.1, eps=1e-40), jnp.zeros((), "float64")
        assert tx.update(zero, tx.init(zero))[0] == 0
        with pytest.raises(ValueError, match="adam: for 'w', `eps` is 1e-40, which float32"):
            tx.init({"v": zero, "w": zero.astype("float32")})


def test_each_member_of_a_vmapped_state_gets_its_own_value():
    tx, w = inject_hyperparams(gradtx.sgd)(0.1), jnp.zeros(2)
    state = jax.vmap(tx.init)(w)

    def steps(rate):
        changed = set_hyperparams(state, learning_rate=rate)
        return jax.vmap(tx.step)(jnp.ones(2), changed, w)[0].tolist()

    assert steps(jnp.array([1.0, 2.0])) == steps([1, 2]) == [-1, -2]
    assert steps(3.0) == [-3, -3]
    traced = jax.jit(lambda x: set_hyperparams(state, learning_rate=x))(jnp.array([1.0, 2.0]))
    assert traced["inject_hyperparams"]["hyperparams"]["learning_rate"].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"shape \(3,\), but the state's has shape \(2,\)"):
        steps(jnp.ones(3))
    with pytest.raises(ValueError, match="`learning_rate`.*nan"):
        steps(jnp.array([1.0, jnp.nan]))


@pytest.mark.parametrize("outer", [gradtx.chain, optax.chain])
def test_a_value_is_set_inside_an_optax_wrapper(outer):
    tx, w = outer(optax.apply_if_finite(inject_hyperparams(gradtx.sgd)(0.1), 1)), jnp.ones(())
    assert tx.update(w, set_hyperparams(tx.init(w), learning_rate=2.0), w)[0] == -2


INJECTED = inject_hyperparams(gradtx.adam)(0.1)


@pytest.mark.mostly_swept("adam-*", "empty slots-*")
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "tx",
    [
        INJECTED,
        inject_hyperparams(gradtx.muon)(0.1),
        inject_hyperparams(gradtx.adam)(0.1, b1=gradtx.constant_schedule(0.9)),
        gradtx.chain(gradtx.freeze(select("bias")), gradtx.master_weights(), INJECTED),
        gradtx.chain(optax.trace(0.9), gradtx.compress_state("int8"), INJECTED),
    ],
    ids=["adam", "muon", "schedule", "empty slots", "tuples"],
)
def test_the_result_goes_back_into_an_nnx_optimizer(tx, assign):
    from flax import nnx

    model = nnx.Linear(2, 4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))
    for rate in 0.5, 0.25:
        changed = set_hyperparams(optimizer.opt_state, learning_rate=rate)
        assert jax.tree.structure(copy.copy(changed)) == jax.tree.structure(optimizer.opt_state)
        if assign:
            optimizer.opt_state = changed
        else:
            nnx.update(optimizer.opt_state, changed)
        step(model, optimizer)
        found = gradtx.metrics(optimizer)
        assert found.get("learning_rate", found.get("muon/learning_rate")) == rate
    assert found["step"] == 2


def test_what_holds_a_state_is_read_through_or_refused_with_the_fix():
    from flax import nnx

    tx, model = (
        gradtx.chain(gradtx.static_loss_scale(8.0), INJECTED),
        nnx.Linear(2, 2, rngs=nnx.Rngs(0)),
    )
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for holder in (
        optimizer,
        nnx.state(optimizer),
        TrainState.create(apply_fn=None, params=PARAMS, tx=tx),
        {"params": PARAMS, "opt_state": tx.init(PARAMS)},
    ):
        assert gradtx.metrics(holder)["loss_scale"] == 8
        assert gradtx.scale_loss(2.0, holder) == 16
        with pytest.raises(ValueError, match="pass the `opt_state`"):
            set_hyperparams(holder, learning_rate=1.0)


def test_metrics_of_what_is_no_state_are_refused():
    for wrong in PARAMS, {"norm": {"scale": jnp.ones(2)}}, INJECTED, None:
        with pytest.raises(ValueError, match="metrics: .*no gradtx stage"):
            gradtx.metrics(wrong)
    named = gradtx.named_chain(("opt_state", gradtx.sgd(0.5)))
    assert gradtx.metrics(named.init(PARAMS))["learning_rate"] == 0.5


def test_metrics_take_a_state_with_little_or_nothing_to_report():
    for tx in gradtx.identity(), optax.sgd(0.1, 0.9), gradtx.chain(optax.sgd(0.1, 0.9)):
        assert gradtx.metrics(tx.init(PARAMS)) == {}
    one_array = gradtx.GradientTransformation(lambda _: jnp.zeros(()), lambda g, s, _: (g, s))
    assert gradtx.metrics(gradtx.chain(one_array, gradtx.sgd(0.5)).init(PARAMS))["step"] == 0


def test_a_partial_constructor_injects_a_rate_that_is_written_as_an_integer():
    tx = gradtx.inject_hyperparams(functools.partial(gradtx.sgd, momentum=0.5))(learning_rate=1)
    w = jnp.array(0.0)
    state = gradtx.set_hyperparams(tx.init(w), learning_rate=0.25)
    assert tx.step(jnp.array(1.0), state, w)[0] == -0.25
