"""Schedules against Optax, against their formulas, and as values."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gradtx import schedules as S
from gradtx._spec.values import CONSTRUCTORS
from tests.helpers import on_host, widened
from tests.versions import enable_x64

COUNTS = np.arange(150, dtype=np.int32)
CYCLE = {"init_value": 0.1, "peak_value": 1.0, "warmup_steps": 5, "decay_steps": 30}
NAMES = vars(S) | {"CYCLE": CYCLE}

# One call of each schedule, with no argument left out.
SHARED = [
    "constant_schedule(0.3)",
    "polynomial_schedule(1.0, 0.1, 2.5, 41, 7)",
    "linear_schedule(0.0, 2.0, 49, 3)",
    "exponential_decay(1.0, 7, 0.8, 5, True, 0.05)",
    "cosine_decay_schedule(2.0, 90, 0.1, 1.5)",
    "piecewise_constant_schedule(1.0, {60: 0.1, 20: 0.5})",
    "piecewise_interpolate_schedule('cosine', 1.0, {60: 0.1, 20: 2.0})",
    "linear_onecycle_schedule(101, 2.0, 0.2, 0.7, 10.0, 100.0)",
    "cosine_onecycle_schedule(101, 2.0, 0.2, 10.0, 100.0)",
    "warmup_constant_schedule(0.1, 1.0, 20)",
    "warmup_cosine_decay_schedule(0.1, 1.0, 10, 100, 0.05, 2.0)",
    "warmup_exponential_decay_schedule(0.1, 1.0, 10, 9, 0.7, 4, False, 0.1)",
    "sgdr_schedule([CYCLE, CYCLE | {'peak_value': 0.5, 'decay_steps': 50}, CYCLE])",
    "join_schedules([linear_schedule(0, 1, 9), constant_schedule(3.0), abs], [20, 50])",
]
OURS = [
    "noam_schedule(512, 40, 2.0)",
    "warmup_stable_decay_schedule(0.1, 1.0, 10, 50, 30, 0.2, 'sqrt')",
    "(2.0 * linear_schedule(0, 1, 9) + constant_schedule(1.0) * cosine_decay_schedule(1, 99))",
]
CORNERS = [
    "polynomial_schedule(1.0, 0.1, 0.5, 41, 7)",  # In float32, Optax ends 2e-4 above 0.1.
    "polynomial_schedule(1.0, 0.1, 2, 0)",
    "polynomial_schedule(1.0, 0.1, 0, 10)",
    "linear_schedule(1.0, 0.1, -5)",
    "linear_schedule(1.0, 0.1, 20, -5)",
    "linear_schedule(1.0, 0.1, 0.1 * 1234, 2.5)",
    "linear_schedule(1.0, 0.1, 1e5)",
    "exponential_decay(1.0, 0, 0.5, end_value=2.0)",
    "exponential_decay(1.0, -3, 0.5)",
    "exponential_decay(1.0, 10, 0.0, end_value=0.5)",
    "exponential_decay(1.0, 10, 0.5, -4)",
    "exponential_decay(1.0, 10, 0.5, 20, end_value=2.0)",
    "exponential_decay(1.0, 10, 1.0, end_value=0.5)",
    "exponential_decay(1.0, 12.5, 1.2, staircase=True, end_value=3.0)",
    "cosine_decay_schedule(1.0, 10**10)",
    "cosine_decay_schedule(1.0, 0.1 * 1234)",
    "piecewise_constant_schedule(2.0)",
    "piecewise_constant_schedule(2.0, {0: 0.5, 10.5: 3.0, 1e2: 0.0})",
    "piecewise_interpolate_schedule('linear', 2.0)",
    "piecewise_interpolate_schedule('linear', 2.0, {0: 0.5, 10.5: 3.0, 1e2: 0.0})",
    "linear_onecycle_schedule(100, 1.0)",
    "linear_onecycle_schedule(100, 1.0, 0.0)",
    "linear_onecycle_schedule(100, 1.0, 0.29, 1.0)",
    "linear_onecycle_schedule(0.1 * 1234, 1.0)",
    "cosine_onecycle_schedule(100, 1.0, 0.0)",
    "cosine_onecycle_schedule(0.1 * 1234, 1.0)",
    "warmup_cosine_decay_schedule(0.0, 1.0, 0, 100)",
    "warmup_cosine_decay_schedule(1.0, 0.0, 10, 100, 0.5)",
    "warmup_cosine_decay_schedule(0.0, 1.0, 0.1 * 123, 1e2)",
    "warmup_exponential_decay_schedule(0.0, 1.0, 0, 10, 0.5)",
    "warmup_exponential_decay_schedule(0.0, 1.0, 10, 0, 0.5)",
    "sgdr_schedule(CYCLE for _ in range(2))",
    "join_schedules([jnp.sqrt], [])",
    "join_schedules([jnp.sqrt, jnp.cos], [10, 20])",
    "join_schedules([jnp.sqrt, jnp.cos, jnp.sin], [10, 10])",
    "join_schedules([jnp.sqrt, jnp.cos, jnp.sin], np.array([30, 10]))",
]


def build(call, names=NAMES):
    return eval(call, names | {"jnp": jnp, "np": np})


def build_optax(call):
    return jax.vmap(build(call, vars(optax.schedules) | {"CYCLE": CYCLE}))


def test_every_optax_schedule_is_here_with_its_signature():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    theirs = {
        name: function
        for name, function in inspect.getmembers(optax.schedules, inspect.isfunction)
        if not name.startswith("inject")
    }
    assert set(theirs) == {call.split("(")[0] for call in SHARED}
    assert set(S.__all__) == {*theirs, "noam_schedule", "warmup_stable_decay_schedule"}
    for name, function in theirs.items():
        assert parameters(getattr(S, name)) == parameters(function)


@pytest.mark.parametrize(
    "call", SHARED + [pytest.param(x, marks=pytest.mark.sweep) for x in CORNERS]
)
def test_matches_optax_in_float64(call):
    counts = COUNTS.astype(np.int64)  # Optax divides int32 counts in float32.
    with enable_x64():
        got, want = build(call)(counts), build_optax(call)(counts)
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-14)


@pytest.mark.device
@pytest.mark.parametrize("call", SHARED)
def test_matches_optax_in_float32(call):
    with on_host():
        want = jax.jit(build_optax(call))(COUNTS)
    got = jax.jit(build(call))(COUNTS)
    np.testing.assert_allclose(got, want, rtol=widened(1e-6), atol=widened(3e-7))


@pytest.mark.parametrize("call", SHARED + OURS)
def test_traced_arguments_under_strict_promotion(call):
    def rebuild(value):
        """The same schedule with a tracer, int32 or float32, for every number."""
        if isinstance(value, S.Curve):
            return CONSTRUCTORS[value.call.name](**jax.tree.map(rebuild, value.call.kwargs))
        if type(value) in (int, float):
            return jnp.zeros((), type(value)) + value
        return value

    schedule = build(call)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got, want = jax.jit(lambda c: (rebuild(schedule)(c), schedule(c)))(COUNTS)
    np.testing.assert_allclose(got, want, rtol=2e-6, atol=3e-7)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("call", SHARED + OURS)
def test_result_has_the_shape_of_the_count_and_one_dtype(call, x64):
    schedule = build(call)
    with enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        for count in (3, np.uint8(3), np.zeros((2, 3), np.int32)):
            out = jax.eval_shape(schedule, count)
            assert (out.shape, out.weak_type) == (np.shape(count), False)
            assert out.dtype == (np.float64 if x64 else np.float32)


@pytest.mark.parametrize("call", SHARED + OURS)
def test_is_a_value(call):
    schedule, twin = build(call), build(call)
    assert schedule == twin and hash(schedule) == hash(twin)
    assert sum(schedule == build(other) for other in SHARED + OURS) == 1
    assert CONSTRUCTORS[schedule.call.name](**schedule.call.kwargs) == schedule
    restored = pickle.loads(pickle.dumps(schedule))
    assert restored == schedule and repr(restored) == repr(schedule)
    if "abs" not in call:
        assert build(repr(schedule)) == schedule


def test_later_edits_of_an_argument_do_not_reach_the_schedule():
    scales = {5: 0.5}
    schedule = S.piecewise_constant_schedule(1.0, scales)
    scales[5] = 0.1
    assert schedule(5) == 0.5 and "{5: 0.5}" in repr(schedule)


@pytest.mark.device
def test_noam():
    t = COUNTS + 1.0
    want = 2 * 512**-0.5 * np.minimum(t**-0.5, t * 40**-1.5)
    np.testing.assert_allclose(S.noam_schedule(512, 40, 2)(COUNTS), want, rtol=widened(1e-6))


@pytest.mark.parametrize(
    ("shape", "remaining"),
    [
        ("linear", lambda p: 1 - p),
        ("cosine", lambda p: np.cos(np.pi * p / 2) ** 2),
        ("sqrt", lambda p: 1 - p**0.5),
    ],
)
def test_warmup_stable_decay(shape, remaining):
    decay = 0.2 + 0.8 * remaining(np.arange(30) / 30)
    want = np.r_[np.linspace(0.1, 1, 10, endpoint=False), np.ones(50), decay, np.full(60, 0.2)]
    got = S.warmup_stable_decay_schedule(0.1, 1.0, 10, 50, 30, 0.2, shape)(COUNTS)
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "want"),
    [
        ("cosine_decay_schedule(4, 0, 0.25)", [1, 1, 1, 1]),
        ("warmup_constant_schedule(0, 4, 0)", [4, 4, 4, 4]),
        ("warmup_cosine_decay_schedule(0, 4, 2, 2, 1)", [0, 2, 1, 1]),
        ("warmup_stable_decay_schedule(0, 4, 0, 1, 2)", [4, 4, 2, 0]),
        ("warmup_stable_decay_schedule(0, 4, 1, 0, 2)", [0, 4, 2, 0]),
        ("warmup_stable_decay_schedule(0, 4, 1, 2, 0, 1)", [0, 4, 4, 1]),
        ("warmup_stable_decay_schedule(0, 4, 0, 0, 0, 1)", [1, 1, 1, 1]),
        ("noam_schedule(1, 0)", [1, 2**-0.5, 3**-0.5, 0.5]),
        ("linear_onecycle_schedule(4, 8, 0.5, 0.5, 2, 2)", [4, 6, 4, 3]),
        ("cosine_onecycle_schedule(2, 8, 1, 2, 2)", [4, 6, 2, 2]),
        ("cosine_onecycle_schedule(0, 8, 0.3, 2, 2)", [2, 2, 2, 2]),
        ("sgdr_schedule([CYCLE | dict(warmup_steps=0, decay_steps=n) for n in (0, 2)])",
         [1, 0.5, 0, 0]),
    ],
)  # fmt: skip
def test_a_phase_of_length_zero_is_skipped(call, want):
    np.testing.assert_allclose(build(call)(COUNTS)[:4], want, atol=1e-6)


def test_boundaries_are_exact_where_float32_is_not():
    far = 2**30 + 1
    counts = np.array([far - 1, far], np.int32)
    for schedule in (
        S.piecewise_constant_schedule(1, {far: 0.5}),
        S.join_schedules([1, 0.5], [far]),
        S.linear_schedule(1, 0.5, 1, far - 1),
        S.exponential_decay(1, far, 0.5, staircase=True),
    ):
        assert jax.jit(schedule)(counts).tolist() == [1, 0.5]
    assert S.linear_schedule(0, 1, 2**34)(2**33) == 0.5


def test_a_transition_starts_and_ends_exactly_on_its_values():
    got = jax.jit(S.polynomial_schedule(1e-9, 0.3, 0.5, 41))(np.array([0, 41, 42]))
    np.testing.assert_array_equal(got, np.float32([1e-9, 0.3, 0.3]))


def test_joined_functions_count_in_integers_from_zero():
    table = jnp.array([5.0, 6.0])
    assert S.join_schedules([0, lambda i: table[i]], [10])(11) == 6

    def before_the_boundary(x):
        return S.join_schedules([x, lambda i: x * jnp.sqrt(i)], [10])(3)

    assert jax.grad(before_the_boundary)(2.0) == 1


@pytest.mark.parametrize(
    "other", [2, np.float32(2), jnp.array(2.0), lambda count: 2, S.constant_schedule(2)]
)
def test_sums_and_products(other):
    ramp = S.linear_schedule(0, 6, 2)
    assert [(ramp + other)(1), (other + ramp)(1)] == [5, 5]
    assert [(ramp * other)(1), (other * ramp)(1)] == [6, 6]
    assert ramp + other != ramp * other
    assert pickle.loads(pickle.dumps(ramp * 2)) == ramp * np.float32(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("constant_schedule('1e-3')", TypeError, "`value`.*is a string"),
        ("constant_schedule(1) * '2'", TypeError, "is a string"),
        ("linear_schedule(float('nan'), 0, 5)", ValueError, "linear_schedule: `init_value`"),
        ("linear_schedule(jnp.cos, 0, 5)", TypeError, "`init_value` must be a number"),
        ("cosine_decay_schedule(1, -1)", ValueError, r"`decay_steps`.*\[0, inf\)"),
        ("exponential_decay(1, 5, 0.5, staircase='no')", TypeError, "`staircase`"),
        ("warmup_cosine_decay_schedule(0, 1, 10, 5)", ValueError, "at least `warmup_steps`, 10"),
        ("linear_onecycle_schedule(10, 1, 0.9)", ValueError, "at least `pct_start`"),
        ("piecewise_constant_schedule(1, {5: -1})", ValueError, r"scales`\[5\]"),
        ("piecewise_constant_schedule(1, [5])", TypeError, "a dict from steps"),
        ("piecewise_interpolate_schedule('cubic', 1)", ValueError, "'linear', 'cosine'"),
        ("join_schedules([1, 2, 3], [5])", ValueError, "3 schedules need 2"),
        ("join_schedules([1, 2], 5)", TypeError, "`boundaries` must be a list"),
        ("join_schedules([], [])", ValueError, "empty"),
        ("sgdr_schedule([])", ValueError, "empty"),
        ("sgdr_schedule([5])", TypeError, "a dict of keyword"),
        ("sgdr_schedule([CYCLE | {'peak': 1}])", TypeError, "'peak'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        build(call)
