"""Every optimizer and every part of one, step by step beside the installed Optax."""

import inspect
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.helpers import gradients, on_host, random_tree, widened

STEPS = 24
SHAPES = {"b": (3,), "w": (5, 4)}
RANKS = {"gain": (), "b": (3,), "column": (3, 1), "stack": (4, 2, 5), "conv": (2, 3, 4, 2)}
MASK = {"b": False, "w": True}
RATE = optax.linear_schedule(0.1, 0.02, 16)
RISING = optax.linear_schedule(0.5, 0.95, 16)
MOMENTS = {"b1": 0.8, "b2": 0.9, "eps": 1e-2}
ROOTED = MOMENTS | {"eps_root": 1e-2}
DECAY = {"weight_decay": 0.3, "mask": MASK}
NAMED_DECAY = {"weight_decay": 0.3, "weight_decay_mask": MASK}


def case(name, *args, shapes=SHAPES, dtype=jnp.float32, marks=pytest.mark.device, **kwargs):
    return pytest.param(name, args, kwargs, shapes, dtype, id=name, marks=marks)


def swept(case):
    return pytest.param(*case.values, id=case.id, marks=[*case.marks, pytest.mark.sweep])


def theirs(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


OPTIMIZERS = [
    case("adabelief", RATE, **ROOTED, **NAMED_DECAY, nesterov=True),
    case("adadelta", RATE, 0.8, 1e-2, **NAMED_DECAY),
    case("adafactor", RATE, 4, 0.7, -3, False, 0.5, 0.8, jnp.float32, 0.03, 1e-2, True, MASK),
    case("adafactor", 0.1, 3, clipping_threshold=None, shapes=RANKS),
    case("adafactor", multiply_by_parameter_scale=False),
    case("adagrad", RATE, 0.5, 1e-2),
    case("adam", RATE, **ROOTED, nesterov=True),
    case("adamax", 0.1),
    case("adamaxw", RATE, **MOMENTS, **DECAY),
    case("adamw", RATE, **ROOTED, **DECAY),
    case("adan", RATE, 0.8, 0.7, 0.9, 1e-2, 1e-2, **DECAY),
    case("ademamix", RATE, **ROOTED, b3=RISING, alpha=RISING, **DECAY),
    case("amsgrad", RATE, **ROOTED, bias_correction_mu=False),
    case("fromage", RATE, 2.0),
    case("fromage", 0.1),
    case("lamb", RATE, **ROOTED, **DECAY),
    case("lars", RATE, 0.3, {"b": True, "w": False}, 0.5, 0.1, MASK, 0.7, True),
    case("lion", RATE, 0.7, 0.9, **DECAY),
    case("lion", 0.1, 0.9, 0.0),
    case("nadam", RATE, **ROOTED),
    case("nadamw", RATE, **ROOTED, **DECAY),
    case("noisy_sgd", RATE, 0.0, key=1),
    case("novograd", RATE, **ROOTED, weight_decay=0.3),
    case("polyak_sgd", 0.05, 0.7, 0.5, 0.1),
    case("polyak_sgd", scaling=RISING, f_min=1.0, variant="sps+"),
    case("prodigy", estim_lr0=1e-3),
    case("prodigy", RISING, (0.8, 0.9), 0.7, 1e-2, 1e-2, 0.5, 0.3, True, MASK),
    case("radam", 0.1, marks=()),  # At this `b2` the formula cancels, so devices may differ.
    case("radam", RATE, **ROOTED, threshold=7.0, nesterov=True),
    case("rmsprop", RATE, 0.8, 1e-2, 0.5, False, True, 0.7, True),
    case("rmsprop", RATE, bias_correction=True),
    case("rprop", 0.1, 0.4, 1.5, 0.03, 0.2),
    case("schedule_free_adamw", 0.1, 5, **MOMENTS, weight_decay=0.3, weight_lr_power=1.0),
    case("schedule_free_sgd", RATE, None, 0.8, 0.3),
    case("sgd", RATE, 0.8, True),
    case("sign_sgd", RATE),
    case("signum", RATE, 0.7),
    case("sm3", 0.1, 0.7, 1e-2, shapes={k: s for k, s in RANKS.items() if s}),
    case("yogi", RATE, **MOMENTS),
]

PARTS = [
    case("adaptive_grad_clip", 0.8, 0.5, shapes=RANKS),
    case("adaptive_grad_clip", 0.8, axis=-1),
    case("centralize", shapes={k: s for k, s in RANKS.items() if k != "column"}),
    case("clip_by_block_rms", 0.8),
    case("ema", 0.8),
    case("scale_by_adadelta"),
    case("scale_by_adam"),
    case("scale_by_adamax", **MOMENTS),
    case("scale_by_adan"),
    case("scale_by_ademamix"),
    case("scale_by_amsgrad"),
    case("scale_by_belief"),
    case("scale_by_factored_rms", False, 0.5, decay_rate_fn=lambda i, r: r + 0.01 * i),
    case("scale_by_learning_rate", RATE),
    case("scale_by_lion", mode="smooth", smooth_beta=2.0),
    case("scale_by_lion", 0.3, mode="refined"),
    case("scale_by_novograd", weight_decay=0.01),
    case("scale_by_param_block_norm", 2.0),
    case("scale_by_param_block_rms", 0.9),
    case("scale_by_polyak", 0.5, 0.03),
    case("scale_by_radam", b2=0.9),
    case("scale_by_rms"),
    case("scale_by_rprop", 0.1),
    case("scale_by_rss"),
    case("scale_by_sign"),
    case("scale_by_sm3", 0.7, 0.9),
    case("scale_by_stddev"),
    case("scale_by_trust_ratio", 2.0, 0.1, 0.5),
    case("scale_by_yogi", **ROOTED, initial_accumulator_value=0.5),
    case("stateless", lambda g, p: {"b": g["b"] * p["w"].sum(), "w": -g["w"]}),
    case("stateless_with_tree_map", jnp.multiply),
    case("trace", 0.8, True),
]

# Optax's other optimizers square a complex gradient instead of its magnitude, or refuse it.
COMPLEX = [
    case(name, 0.1, dtype=jnp.complex64, shapes={"w": (5, 4)}, marks=())
    for name in (
        "adabelief",
        "adafactor",
        "adagrad",
        "adamax",
        "ademamix",
        "fromage",
        "lamb",
        "lars",
        "lion",
        "muon",
        "novograd",
        "radam",
        "rmsprop",
        "schedule_free_adamw",
        "yogi",
    )
] + [case("adam", 0.1, dtype=jnp.complex64, shapes={"w": (5, 4)})]


# An optimizer's case runs its `scale_by_*` part too, so the part's own can wait for the sweep.
@pytest.mark.parametrize(
    ("name", "args", "kwargs", "shapes", "dtype"),
    OPTIMIZERS
    + [swept(x) if x.id.startswith("scale_by") else x for x in PARTS]
    + list(map(swept, COMPLEX)),
)
def test_every_update_equals_optax(name, args, kwargs, shapes, dtype):
    ours = getattr(gradtx, name)(*args, **kwargs)
    reference = optax.with_extra_args_support(theirs(name)(*args, **kwargs))
    start, noise = random_tree(0, shapes, dtype), gradients(STEPS, shapes, dtype)
    # A part has no rate and no sign of its own.
    rate = -0.05 if name in {part.values[0] for part in PARTS} else 1.0

    def their_step(carry, inputs):
        (params, state), (noise, value) = carry, inputs
        g = jax.tree.map(lambda p, n: p / 2 + n, params, noise)
        updates, state = reference.update(g, state, params, value=value)
        new = jax.tree.map(lambda p, u: p + rate * u, params, updates)
        return (new, state), ((g, params, value), updates)

    def our_step(state, inputs):
        g, params, value = inputs
        updates, state = ours.update(g, state, params, value=value)
        return state, updates

    @jax.jit
    def their_run(start, *inputs):
        return jax.lax.scan(their_step, (start, reference.init(start)), inputs)[1]

    @jax.jit
    def our_run(start, inputs):
        return jax.lax.scan(our_step, ours.init(start), inputs)[1]

    with on_host():
        values = np.linspace(2, 0, STEPS, dtype=np.float32)
        inputs, expected = jax.device_get(their_run(start, noise, values))
    actual = our_run(start, inputs)
    for key in shapes:
        size = np.abs(expected[key]).max()
        assert 0 < size < np.inf
        # Optax's own bias correction is off by 1e-5 in float32.
        np.testing.assert_allclose(actual[key], expected[key], rtol=0, atol=widened(3e-5) * size)


def shared_names():
    homes = ((gradtx, optax), (gradtx, optax.contrib), (gradtx.schedules, optax.schedules))
    return [
        pytest.param(getattr(ours, name), getattr(home, name), id=f"{home.__name__}.{name}")
        for ours, home in homes
        for name in ours.__all__
        if callable(found := getattr(home, name, None)) and not typing.get_origin(found)
    ]


@pytest.mark.parametrize(("ours", "reference"), shared_names())
def test_signature_extends_optax(ours, reference):
    mine, expected = (inspect.signature(f).parameters for f in (ours, reference))

    def positional(parameters):
        return [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]

    assert positional(mine) == positional(expected)
    for name, parameter in expected.items():
        assert mine[name].kind == parameter.kind
        if inspect.isfunction(parameter.default):
            assert callable(mine[name].default)
        else:
            assert mine[name].default == parameter.default, name
    assert all(p.default is not p.empty for name, p in mine.items() if name not in expected)


def test_every_shared_optimizer_and_part_is_compared():
    compared = {case.values[0] for case in OPTIMIZERS + PARTS}
    elsewhere = {"muon", "scale_by_muon", "schedule_free"}
    shared = {
        name
        for name in gradtx.__all__
        if (hasattr(optax, name) or hasattr(optax.contrib, name))
        and getattr(getattr(gradtx, name), "__module__", "").startswith("gradtx._optimizers")
        and name.islower()
    }
    assert shared - compared == elsewhere
