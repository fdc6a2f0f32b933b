"""Every narrow format is right on average, over one step and over many.

A case is a first value and a step, and is run on a row of identical elements. The row's mean must
be the exact sum, within a few standard errors.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.plain import neighbours, spacing

pytestmark = pytest.mark.optimized

ROWS, WIDTH, MANY = 512, 256, 64
SIZES = [2.0**-20, 2.0**-14, 2.0**-9, 3 * 2.0**-9, 2.0**-4, 0.3125, 1, 1.5, 4]  # In spacings.
# Of the tens of thousands of means in this file, chance puts none this many standard errors out.
STANDARD_ERRORS = 5.5


class Format(NamedTuple):
    add: Callable
    """From `(first, step, count)` to the value that is held after `count` steps."""
    bits: int
    """Of the mantissa. Steps are measured in its spacings."""
    min_exponent: int
    extra_bits: int = 0
    """How many more bits the master weights keep."""
    signed: bool = True
    through_update: bool = False


def grid(dtype):
    return {"bits": jnp.finfo(dtype).nmant, "min_exponent": jnp.finfo(dtype).minexp}


def repeated(step, carry, first, later, count):
    """Takes `step(carry, gradient)` once with `first`, and `count` times with `later`."""
    return jax.lax.fori_loop(0, count + 1, lambda i, x: step(x, jnp.where(i, later, first)), carry)


def parameter(wrapper, dtype, use_step, extra_bits=0):
    tx = gradtx.chain(wrapper, gradtx.scale(1.0))

    def step(carry, g):
        params, state = carry
        if use_step:
            return tx.step(g, state, params)
        updates, state = tx.update(g, state, params)
        return gradtx.apply_updates(params, updates), state

    @jax.jit
    def run(params, remainder, later, count):
        return repeated(step, (params, tx.init(params)), remainder, later, count)

    def add(first, later, count):
        params = first.astype(dtype)
        params, state = run(params, first - params.astype(np.float32), later, count)
        return gradtx.master_params(tx, state, params) if extra_bits else params

    return Format(add, **grid(dtype), extra_bits=extra_bits, through_update=not use_step)


class Sum(gradtx.Rule):
    dtype: Any = None
    nonnegative: bool = False

    elementwise = True

    def slots(self):
        return {"total": gradtx.Slot(dtype=self.dtype, nonnegative=self.nonnegative)}

    def apply(self, g, slots, scalars, leaf):
        stored = slots["total"]
        slots["total"] = stored + g
        return stored


def last_update(tx, first, later, count):
    def step(carry, g):
        return tx.update(g, carry[1])

    return repeated(step, (first, tx.init(first)), first, later, count)[0]


def slot(*stages):
    """One more step reads what the last one has stored."""
    tx = gradtx.chain(*stages)
    return jax.jit(lambda first, later, count: last_update(tx, first, later, count + 1))


def accumulator(dtype):
    @jax.jit
    def add(first, later, count):
        tx = gradtx.MultiSteps(gradtx.scale(1.0), count + 1, False, accumulator_dtype=dtype)
        return last_update(tx, first, later, count)

    return Format(add, **grid(dtype))


HALVES, EIGHT_BITS = ["bfloat16", "float16"], ["float8_e4m3fn", "float8_e5m2"]
INT8 = gradtx.compress_state("int8")
FORMATS = {
    "compressed-bfloat16": Format(
        slot(gradtx.compress_state("bfloat16"), Sum()), **grid("bfloat16")
    ),
    "compressed-int8": Format(slot(INT8, Sum()), 3, -126),
    "compressed-int8-nonnegative": Format(slot(INT8, Sum(nonnegative=True)), 3, -126, signed=False),
}
PATHS = {"update": False, "step": True}
for dtype in HALVES + EIGHT_BITS:
    FORMATS[f"slot-{dtype}"] = Format(slot(Sum(dtype)), **grid(dtype))
    for path, use_step in PATHS.items():
        rounder = gradtx.stochastic_rounding()
        FORMATS[f"stochastic-{dtype}-{path}"] = parameter(rounder, dtype, use_step)
for dtype in HALVES:
    FORMATS[f"accumulator-{dtype}"] = accumulator(dtype)
    for path, use_step in PATHS.items():
        FORMATS |= {
            f"master24-{dtype}-{path}": parameter(gradtx.master_weights(24), dtype, use_step, 8),
            f"master32-{dtype}-{path}": parameter(gradtx.master_weights(), dtype, use_step, 23),
        }


def first_values(kind):
    """On and beside a power of two, within a binade, and where the format ends."""
    unit = 2.0**-kind.bits
    values = [1, 1 + unit, 2 - unit, 1.25, 1.5 * 2.0**-5]
    if kind.min_exponent == -126:  # XLA flushes these subnormals to zero, as it does float32's.
        values += [2.0**-90, 1.25 * 2.0**90]
    else:
        tiny = 2.0**kind.min_exponent
        values += [tiny, tiny * (1 - unit), tiny * unit, 0]
    if kind.extra_bits:  # Where the remainder is at its largest, and has to carry.
        values += [1.25 + unit * 127 / 256, 1.25 + unit / 2, 2 - unit / 2, 1 - unit * 63 / 256]
    return values


def cases(kind, values, sizes, count):
    """The first value and the step of each case, as float32 holds them."""
    combinations = itertools.product(values, sizes, [1, -1], [1, -1])
    value, size, sign, direction = np.array(list(combinations)).T
    first, step = sign * value, direction * size * spacing(value, kind.bits, kind.min_exponent)
    possible = kind.signed | ((first > 0) & (first + count * step > 0))
    return first[possible], step[possible]


def run(kind, first, step, count):
    """Each case's results, as a row. All runs have one shape, and so share one compilation."""
    rows_each = ROWS // len(first)

    def spread(x):
        rows = np.pad(np.repeat(x, rows_each), (0, ROWS - rows_each * len(x)))
        return np.repeat(rows[:, None], WIDTH, axis=1).astype(np.float32)

    found = np.asarray(kind.add(spread(first), spread(step), count), float)
    return found[: rows_each * len(first)].reshape(len(first), -1)


def arithmetic_error(kind, first, step, count):
    """The most that float32 itself loses. It cannot see a step below 2**-24 of the value."""
    largest = np.maximum(np.abs(first), np.abs(first + count * step))
    return count * np.minimum(np.abs(step), spacing(largest, 23, kind.min_exponent) / 2)


def missed_by_update(kind, first, step, count):
    """Near zero an update is coarser than its parameter, which a byte cannot make up for."""
    if not (kind.through_update and kind.extra_bits == 8):
        return 0
    passes_zero = first * (first + (count + 1) * step) < 0
    return np.where(passes_zero, spacing(step, kind.bits, kind.min_exponent), 0)


def assert_unbiased(kind, first, step, count, found):
    # Where few elements moved or none, the sample says too little about the variance.
    unit = spacing(first, kind.bits + kind.extra_bits, kind.min_exponent)
    chance = np.abs(step) / unit % 1
    variance = np.maximum(found.var(axis=1), count * chance * (1 - chance) * unit**2)
    allowed = STANDARD_ERRORS * np.sqrt(variance / found.shape[1])
    allowed += arithmetic_error(kind, first, step, count)
    allowed += missed_by_update(kind, first, step, count)
    error = found.mean(axis=1) - (first + count * step)
    wrong = [
        f"from {first[i]:.9g}, {count} steps of {step[i]:.3g} are off by {error[i]:.3g} on "
        f"average, where {allowed[i]:.3g} is allowed"
        for i in np.flatnonzero(~(np.abs(error) <= allowed))
    ]
    assert not wrong, f"{len(wrong)} of {len(first)} cases:\n" + "\n".join(wrong[:12])


# Older accelerators have no float8.
ON_DEVICES = [pytest.param(x, marks=() if "float8" in x else pytest.mark.device) for x in FORMATS]


@pytest.mark.mostly_swept("compressed-*", "*-bfloat16*", "*e4m3fn*")
@pytest.mark.parametrize("name", ON_DEVICES)
def test_one_step_ends_on_a_neighbour_and_is_right_on_average(name):
    kind = FORMATS[name]
    first, step = cases(kind, first_values(kind), SIZES, 1)
    found = run(kind, first, step, 1)
    assert_unbiased(kind, first, step, 1, found)
    # Master weights take their grid from the parameter, which may be in the next binade.
    bits = kind.bits + max(kind.extra_bits - 1, 0)
    below, above = neighbours(first + step, min(bits, 23), kind.min_exponent)
    outside = (found.min(axis=1) < below) | (found.max(axis=1) > above)
    assert not outside.any(), f"from {first[outside]} by {step[outside]}"


@pytest.mark.mostly_swept("compressed-int8", "*bfloat16-step")
@pytest.mark.parametrize("name", ON_DEVICES)
def test_many_steps_are_right_on_average(name):
    kind = FORMATS[name]
    first, step = cases(kind, first_values(kind), SIZES, MANY)
    assert_unbiased(kind, first, step, MANY, run(kind, first, step, MANY))


@pytest.mark.mostly_swept("compressed-*")
@pytest.mark.parametrize("name", [name for name in FORMATS if "master32" not in name])
def test_a_slight_bias_would_show_in_a_large_sample(name):
    kind = FORMATS[name]
    first, step = cases(kind, [1], [2.0**-12, 2.0**-6], MANY)
    assert_unbiased(kind, first, step, MANY, run(kind, first, step, MANY))


@pytest.mark.parametrize("dtype", EIGHT_BITS)
def test_an_accumulator_of_eight_bits_is_refused(dtype):
    with pytest.raises(ValueError, match=f"accumulator_dtype.*{dtype}"):
        gradtx.MultiSteps(gradtx.identity(), 2, accumulator_dtype=dtype)
