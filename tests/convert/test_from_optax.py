"""Carrying on from a running Optax optimizer."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import from_optax
from tests.helpers import assert_close, assert_same_bits, random_tree
from tests.helpers import types as types_of

OPTAX = types.SimpleNamespace(**vars(optax.contrib) | vars(optax))
SHAPES = {"w": (3, 4), "b": (1,)}
PARAMS, RATE = random_tree(0, SHAPES), optax.linear_schedule(0.05, 0.01, 10)

PLAIN = """adabelief adadelta adagrad adamax adan ademamix amsgrad lamb lars lion novograd
    radam schedule_free_adamw signum yogi"""
BUILDERS = {name: lambda x, name=name: getattr(x, name)(0.05) for name in PLAIN.split()} | {
    "adafactor": lambda x: x.adafactor(RATE, 2, momentum=0.9),
    "muon": lambda x: x.muon(RATE),
    "rmsprop": lambda x: x.rmsprop(RATE, centered=True, momentum=0.5, bias_correction=True),
    "prodigy": lambda x: x.prodigy(estim_lr0=0.05),
    "rprop": lambda x: x.rprop(0.05),
    "sm3": lambda x: x.sm3(0.05),
    "noisy_sgd": lambda x: x.noisy_sgd(RATE, eta=0.0, key=0),
    "injected": lambda x: x.inject_hyperparams(x.adamw)(RATE, mask={"w": True, "b": False}),
    "wrapped": lambda x: x.apply_if_finite(
        x.chain(x.zero_nans(), x.MultiSteps(x.nadamw(RATE), 3).gradient_transformation()), 2
    ),
    "summed": lambda x: x.MultiSteps(x.sgd(RATE, 0.9), 4, use_grad_mean=False),
    "groups": lambda x: x.partition(
        {"z": x.adam(RATE), "a": x.chain(x.adam(0.05, b1=0.5), x.ema(0.5))}, {"w": "z", "b": "a"}
    ),
    "plateau": lambda x: x.named_chain(
        ("z", x.masked(x.trace(0.5), {"w": True, "b": False})),
        ("main", x.sgd(0.05, 0.9)),
        ("a", x.reduce_on_plateau(0.5, patience=1, accumulation_size=2)),
    ),
    "rate first": lambda x: x.chain(x.scale(-0.01), x.chain(x.trace(0.9), x.clip(1.0))),
    "frozen": lambda x: x.chain(x.clip(1.0), x.masked(x.adam(RATE), True), x.freeze(False)),
    "own and foreign": lambda x: x.chain(x.trace(0.5), optax.trace(0.9), x.sgd(0.05)),
    "foreign": lambda x: x.chain(optax.scale_by_optimistic_gradient(), x.adam(RATE)),
}


def stepper(tx):
    extra = {"value": 1.0} if isinstance(tx, gradtx.Transform | tuple) else {}
    tx = optax.with_extra_args_support(tx) if isinstance(tx, tuple) else tx

    @jax.jit
    def step(grads, params, state):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    def run(steps, params, state):
        for t in steps:
            params, state = step(random_tree(t + 1, SHAPES), params, state)
        return params, state

    return run


@pytest.mark.mostly_swept(
    "adafactor",
    "injected",
    "wrapped",
    "summed",
    "groups",
    "plateau",
    "own and foreign",
    "rate first",
)
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", BUILDERS)
def test_training_continues_as_in_optax(name):
    theirs, ours = BUILDERS[name](OPTAX), BUILDERS[name](gradtx)
    run = stepper(theirs)
    params, state = run(range(5), PARAMS, theirs.init(PARAMS))
    converted = from_optax(ours, state, params)
    assert types_of(converted) == types_of(jax.eval_shape(ours.init, params))
    expected, actual = (
        run(range(5, 13), params, state),
        stepper(ours)(range(5, 13), params, converted),
    )

    def moves(after):  # In units of Optax's largest, so that small steps count too.
        return jax.tree.map(
            lambda x, y, p: (x - p) / np.abs(y - p).max(), after, expected[0], params
        )

    assert_close(moves(actual[0]), moves(expected[0]), 2e-4)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_slots_that_optax_keeps_for_frozen_leaves_are_left_out():
    theirs, ours = (
        x.chain(x.freeze({"w": False, "b": True}), x.adam(RATE)) for x in (OPTAX, gradtx)
    )
    params, state = stepper(theirs)(range(3), PARAMS, theirs.init(PARAMS))
    expected, _ = stepper(theirs)(range(3, 6), params, state)
    actual, _ = stepper(ours)(range(3, 6), params, from_optax(ours, state, params))
    assert_close(actual, expected)


@pytest.fixture(scope="module")
def adam_state():
    return stepper(optax.adam(0.1))(range(3), PARAMS, optax.adam(0.1).init(PARAMS))[1]


@pytest.mark.device
def test_into_a_production_chain(adam_state):
    stages = gradtx.dynamic_loss_scale(), gradtx.data_parallel("i", True), gradtx.clip(RATE)
    tx = gradtx.chain(*stages, gradtx.compress_state("bfloat16"), gradtx.adamw(RATE))
    like = jax.eval_shape(jax.vmap(lambda _: tx.init(PARAMS), axis_name="i"), jnp.zeros(2))
    state = from_optax(tx, adam_state, PARAMS, like)
    assert_same_bits(
        state["adam"]["mu"]["w"], adam_state[0].mu["w"].astype("bfloat16").reshape(2, 6)
    )
    assert state["clip"]["count"].tolist() == [3, 3]
    assert_close(gradtx.metrics(state)["learning_rate"], np.full(2, RATE(2)))


def test_from_an_nnx_optimizer():
    from flax import nnx

    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, params))
    state = from_optax(gradtx.adam(0.1), optimizer.opt_state, params)
    assert state["adam"]["count"] == 1
    assert_close(state["adam"]["mu"]["kernel"][...], np.full((2, 3), 0.1))


def test_a_schedule_needs_the_step_where_optax_keeps_none():
    tx, state = gradtx.sgd(RATE, 0.9), optax.sgd(0.1, 0.9).init(PARAMS)
    with pytest.raises(ValueError, match="Pass `step=`"):
        from_optax(tx, state, PARAMS)
    assert gradtx.metrics(from_optax(tx, state, PARAMS, step=4))["step"] == 4


def test_refusals(adam_state):
    adam = gradtx.adam(0.1)
    for tx, state, message in [
        (gradtx.amsgrad(0.1), adam_state, "no stage for Optax's ScaleByAdamState"),
        (adam, optax.lbfgs().init(PARAMS), "no stage for Optax's ScaleByLBFGSState"),
        (adam, optax.sgd(0.1).init(PARAMS), "expected the slots of 'adam'"),
        (gradtx.rmsprop(0.1), optax.rmsprop(0.1, centered=True).init(PARAMS), "'rmsprop/mu/b'"),
        (adam, jax.tree.map(lambda x: x[None], adam_state), "one replica's copy"),
        (adam, PARAMS, "expected an Optax state"),
    ]:
        with pytest.raises(ValueError, match=f"(?s)^from_optax: .*{message}"):
            from_optax(tx, state, PARAMS)


def test_partial(adam_state):
    tx = gradtx.chain(gradtx.freeze(gradtx.select("b")), gradtx.adam(0.1))
    with pytest.warns(UserWarning) as seen:
        state = from_optax(tx, (adam_state, optax.trace(0.9).init(PARAMS)), PARAMS, partial=True)
    messages = [str(x.message) for x in seen]
    assert messages == ["Dropped: Optax's TraceState."]
    assert_same_bits(state["adam"]["nu"]["w"], adam_state[0].nu["w"])


W, B = {"w": True, "b": False}, {"w": False, "b": True}
FLAT = optax.chain(optax.scale(-0.01), optax.trace(0.9), optax.clip(1.0))
ONES = jax.tree.map(jnp.ones_like, PARAMS)


@pytest.mark.filterwarnings("error::UserWarning")
def test_repeated_stages_are_matched_by_what_they_hold():
    def parts(x):
        inject = x.inject_hyperparams
        return x.masked(inject(x.adam)(0.1), W), x.masked(inject(x.adam)(0.1, b1=0.5), B)

    theirs = optax.chain(*parts(optax))
    state = theirs.init(PARAMS)
    state[0].inner_state.hyperparams["learning_rate"] = jnp.float32(0.001)
    state = theirs.update(PARAMS, state)[1]
    ours = gradtx.chain(gradtx.skip_nonfinite(), *parts(gradtx)[::-1])
    updates, _ = ours.update(ONES, from_optax(ours, state, PARAMS), PARAMS)
    assert_close(updates, theirs.update(ONES, state)[0])


def test_a_rate_that_was_lowered_by_hand_is_not_dropped():
    state = optax.inject_hyperparams(optax.adam)(0.1).init(PARAMS)
    assert from_optax(gradtx.adam(0.1), state, PARAMS)["adam"]["count"] == 0
    state.hyperparams["learning_rate"] = jnp.float32(0.001)
    with pytest.raises(ValueError, match="injected `learning_rate` of 0.001.*partial=True"):
        from_optax(gradtx.adam(0.1), state, PARAMS)
    from_optax(gradtx.adam(0.001), state, PARAMS)
    state = optax.inject_hyperparams(optax.adam)(RATE).init(PARAMS)
    state = from_optax(gradtx.inject_hyperparams(gradtx.adam)(0.5), state, PARAMS)
    assert state["inject_hyperparams"]["hyperparams"]["learning_rate"] == 0.5


@pytest.mark.parametrize("clip", [[], ["clip_by_global_norm"]])
def test_a_group_of_zeros_becomes_freeze(clip):
    groups = {True: optax.adam(0.1), False: optax.set_to_zero()}
    theirs = optax.chain(*(optax.clip(9.0) for _ in clip), optax.multi_transform(groups, W))
    state = theirs.update(PARAMS, theirs.init(PARAMS))[1]
    ours = gradtx.chain(gradtx.freeze(B), *(gradtx.clip(9.0) for _ in clip), gradtx.adam(0.1))
    updates, _ = ours.update(ONES, from_optax(ours, state, PARAMS), PARAMS)
    assert_close(updates, theirs.update(ONES, state)[0])


def test_a_window_that_is_not_open_comes_and_goes():
    theirs = optax.MultiSteps(optax.adam(0.1), 2)
    state = stepper(theirs)(range(4), PARAMS, theirs.init(PARAMS))[1]
    assert from_optax(gradtx.adam(0.1), state, PARAMS)["adam"]["count"] == 2
    ours = gradtx.chain(gradtx.accumulate(3), gradtx.adam(0.1))
    assert from_optax(ours, state.inner_opt_state, PARAMS)["accumulate"]["windows"] == 2
    with pytest.raises(ValueError, match="no stage for Optax's MultiStepsState"):
        from_optax(gradtx.adam(0.1), theirs.update(ONES, state)[1], PARAMS)


def test_a_schedules_count_stays_on_its_side_of_an_accumulator():
    theirs = optax.MultiSteps(optax.sgd(RATE), 2)
    state = stepper(theirs)(range(6), PARAMS, theirs.init(PARAMS))[1]
    state = optax.ScaleByScheduleState(jnp.int32(6)), state
    ours = gradtx.chain(gradtx.accumulate(2), gradtx.sgd(RATE))
    assert from_optax(ours, state, PARAMS)["learning_rate"]["count"] == 3


def two_orders(x, order):
    stages = [x.scale(-0.1), x.trace(0.9)][::order]
    return x.partition({"w": x.chain(*stages), "b": x.chain(*stages[::-1])}, {"w": "w", "b": "b"})


def test_a_lowered_rate_is_compared_with_its_own_groups():
    def build(x, adam):
        return x.partition({"w": adam(0.1), "b": adam(0.01)}, {"w": "w", "b": "b"})

    state = build(optax, optax.inject_hyperparams(optax.adam)).init(PARAMS)
    from_optax(build(gradtx, gradtx.adam), state, PARAMS)
    state.inner_states["w"].inner_state.hyperparams["learning_rate"] = jnp.float32(0.01)
    with pytest.raises(ValueError, match="injected `learning_rate` of 0.01 in 'w'"):
        from_optax(build(gradtx, gradtx.adam), state, PARAMS)


@pytest.mark.parametrize(
    "theirs, ours",
    [
        (optax.sgd(0.01, 0.9), gradtx.sgd(0.01, 0.9, lr_in_momentum=True)),
        (FLAT, gradtx.chain(gradtx.sgd(0.01, 0.9), gradtx.clip(1.0))),
        (FLAT, gradtx.chain(gradtx.clip(1.0), gradtx.sgd(0.01, 0.9))),
        (FLAT, gradtx.chain(gradtx.scale(-0.01), gradtx.trace(0.9))),
        (
            optax.chain(optax.scale_by_schedule(RATE), optax.trace(0.9), optax.clip(1.0)),
            gradtx.chain(gradtx.clip(1.0), gradtx.trace(0.9), gradtx.scale_by_schedule(RATE)),
        ),
        (two_orders(optax, 1), two_orders(gradtx, -1)),
        (
            optax.chain(optax.clip(1.0), optax.sgd(RATE, 0.9)),
            gradtx.sgd(0.01, 0.9, lr_in_momentum=True),
        ),
        (
            optax.rmsprop(0.01, momentum=0.9),
            gradtx.rmsprop(0.01, momentum=0.9, lr_in_momentum=False),
        ),
        (optax.adam(0.1), gradtx.chain(gradtx.scale(-0.1), gradtx.scale_by_adam())),
        (
            optax.chain(optax.trace(0.9), optax.adam(0.1)),
            gradtx.chain(gradtx.scale_by_adam(), gradtx.sgd(0.1, 0.9)),
        ),
    ],
)
def test_slots_in_other_units_are_refused(theirs, ours):
    with pytest.raises(ValueError, match="in other units"):
        from_optax(ours, theirs.init(PARAMS), PARAMS)


def test_an_open_window_is_scaled_for_a_loss_scale_after_it():
    theirs = optax.MultiSteps(optax.sgd(0.1), 2)
    state = theirs.update(ONES, theirs.init(PARAMS))[1]
    ours = gradtx.chain(gradtx.accumulate(2), gradtx.static_loss_scale(1024), gradtx.sgd(0.1))
    scaled = jax.tree.map(lambda x: 1024 * x, ONES)
    updates, _ = ours.update(scaled, from_optax(ours, state, PARAMS), PARAMS)
    assert_close(updates, jax.tree.map(lambda x: -0.1 * x, ONES))


def test_fresh_moments_start_their_own_count():
    state = optax.sgd(RATE).init(PARAMS)
    state = optax.tree_utils.tree_set(state, count=jnp.int32(10_000))
    with pytest.warns(UserWarning, match="Started afresh"):
        state = from_optax(gradtx.adam(0.1), state, PARAMS, partial=True)
    assert gradtx.metrics(state)["step"] == 10_000
    assert_close(gradtx.adam(0.1).update(ONES, state)[0], jax.tree.map(lambda x: -0.1 * x, ONES))
