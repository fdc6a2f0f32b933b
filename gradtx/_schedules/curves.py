"""The mathematics of schedules, as functions of a step count and numbers that may be traced.

Counts and boundaries stay integers for as long as they can, because float32 cannot tell one step
from the next beyond 2**24. Nothing here branches on a number, so any of them may be a tracer.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradtx._spec.arguments import Hyper
from gradtx._spec.numerics import cast, ratio, sqrt
from gradtx._spec.plain import Scalar

Points = Sequence[tuple[Scalar, Scalar]]


def as_float(x: object) -> jax.Array:
    return cast(x, jnp.result_type(float))


def as_steps(x: object) -> jax.Array:
    """`x` in the default integer dtype if it is of an integer type and fits, else as a float."""
    if isinstance(x, int) and abs(x) >= 2**31:
        return as_float(float(x))
    x = jnp.asarray(x)
    return cast(x, jnp.result_type(int)) if jnp.issubdtype(x.dtype, jnp.integer) else as_float(x)


def read(schedule: Hyper, count: jax.Array) -> jax.Array:
    """The value at `count` of a schedule, a plain function or a number."""
    return as_float(schedule(count) if callable(schedule) else schedule)


def _alike(a: Scalar, b: Scalar) -> tuple[jax.Array, jax.Array]:
    """Two numbers of steps in one dtype, which is an integer if both are."""
    a, b = as_steps(a), as_steps(b)
    return (a, b) if a.dtype == b.dtype else (as_float(a), as_float(b))


def _since(count: Scalar, start: Scalar) -> jax.Array:
    return jnp.subtract(*_alike(count, start))


def _progress(elapsed: jax.Array, steps: Scalar) -> jax.Array:
    """The part of a phase that is over: exactly 0 before it, and exactly 1 from its end on."""
    part = jnp.clip(ratio(as_float(elapsed), as_float(steps)), 0, 1)
    return jnp.where(_since(elapsed, steps) >= 0, 1, part)


def _remaining(shape: str, progress: jax.Array) -> jax.Array:
    """Falls from 1 to 0 as `progress` rises from 0 to 1."""
    if shape == "cosine":
        return 0.5 * (1 + jnp.cos(jnp.pi * progress))
    return 1 - (sqrt(progress) if shape == "sqrt" else progress)


def _blend(start: Scalar, end: Scalar, remaining: jax.Array) -> jax.Array:
    return jnp.where(remaining == 1, start, (start - end) * remaining + end)


def constant(count: jax.Array, value: Scalar) -> jax.Array:
    return as_float(value)


def total(count: jax.Array, left: Hyper, right: Hyper) -> jax.Array:
    return read(left, count) + read(right, count)


def product(count: jax.Array, left: Hyper, right: Hyper) -> jax.Array:
    return read(left, count) * read(right, count)


def join(count: jax.Array, schedules: Sequence[Hyper], boundaries: Sequence[Scalar]) -> jax.Array:
    value = read(schedules[0], count)
    for schedule, boundary in zip(schedules[1:], boundaries, strict=False):
        elapsed = _since(count, boundary)
        # A schedule is never read before its start, where a NaN would poison derivatives.
        value = jnp.where(elapsed < 0, value, read(schedule, jnp.maximum(elapsed, 0)))
    return value


def polynomial(
    count: jax.Array, start: Scalar, end: Scalar, power: Scalar, steps: Scalar, begin: Scalar
) -> jax.Array:
    progress = _progress(_since(count, jnp.maximum(begin, 0)), steps)
    return jnp.where(steps > 0, _blend(start, end, (1 - progress) ** power), start)


def cosine(
    count: jax.Array, start: Scalar, steps: Scalar, alpha: Scalar, exponent: Scalar
) -> jax.Array:
    return _blend(start, start * alpha, _remaining("cosine", _progress(count, steps)) ** exponent)


def exponential(
    count: jax.Array,
    start: Scalar,
    steps: Scalar,
    rate: Scalar,
    begin: Scalar,
    staircase: bool,
    bound: Scalar | None,
) -> jax.Array:
    active = jnp.logical_and(steps > 0, rate != 0)
    elapsed = jnp.maximum(_since(count, jnp.maximum(begin, 0)), 0)
    elapsed, period = _alike(elapsed, jnp.where(active, steps, 1))
    periods = as_float(elapsed // period) if staircase else as_float(elapsed) / as_float(period)
    value = start * jnp.where(active, rate, 1.0) ** periods
    if bound is not None:
        value = jnp.where(rate < 1, jnp.maximum(value, bound), jnp.minimum(value, bound))
    return jnp.where(active, value, start)


def piecewise_constant(count: jax.Array, start: Scalar, scales: Points) -> jax.Array:
    value = as_float(start)
    for boundary, scale in scales:
        value = jnp.where(_since(count, boundary) < 0, value, value * scale)
    return value


def _through(count: jax.Array, shape: str, points: Points) -> jax.Array:
    """Interpolates between `(step, value)` points. Of two at one step, the later one holds."""
    value = as_float(points[0][1])
    for (first, start), (last, end) in itertools.pairwise(points):
        elapsed = _since(count, first)
        remaining = _remaining(shape, _progress(elapsed, _since(last, first)))
        value = jnp.where(elapsed < 0, value, _blend(start, end, remaining))
    return value


def piecewise_interpolate(count: jax.Array, shape: str, start: Scalar, scales: Points) -> jax.Array:
    points: list[tuple[Scalar, Scalar]] = [(0, start)]
    for boundary, scale in scales:
        points.append((boundary, points[-1][1] * scale))
    return _through(count, shape, points)


def _whole_part(fraction: Scalar, steps: Scalar) -> Scalar:
    """Rounds `fraction * steps` down, in Python's double precision when both are known."""
    if isinstance(fraction, jax.Array) or isinstance(steps, jax.Array):
        return jnp.floor(fraction * as_float(steps))
    return int(fraction * steps)


def linear_onecycle(
    count: jax.Array,
    steps: Scalar,
    peak: Scalar,
    pct_start: Scalar,
    pct_final: Scalar,
    div: Scalar,
    final_div: Scalar,
) -> jax.Array:
    top, foot, low = _whole_part(pct_start, steps), _whole_part(pct_final, steps), peak / div
    # Without a third phase, Optax's second one falls from the peak by `final_div`.
    has_tail = _since(steps, foot) > 0
    final = jnp.where(has_tail, low, peak) / final_div
    points = [(0, low), (top, peak), (foot, jnp.where(has_tail, low, final)), (steps, final)]
    return _through(count, "linear", points)


def cosine_onecycle(
    count: jax.Array, steps: Scalar, peak: Scalar, pct_start: Scalar, div: Scalar, final_div: Scalar
) -> jax.Array:
    top, end, low = _whole_part(pct_start, steps), _whole_part(1, steps), peak / div
    return _through(count, "cosine", [(0, low), (top, peak), (end, low / final_div)])


def warmup(
    count: jax.Array, start: Scalar, peak: Scalar, steps: Scalar, then: Hyper = None
) -> jax.Array:
    """A straight line from `start` to `peak`. After it, `then` counts from zero if it is given."""
    line = _blend(start, peak, 1 - _progress(count, steps))
    return line if then is None else join(count, [line, then], [steps])


def warmup_cosine(
    count: jax.Array,
    start: Scalar,
    peak: Scalar,
    warmup_steps: Scalar,
    all_steps: Scalar,
    end: Scalar,
    exponent: Scalar,
) -> jax.Array:
    steps, alpha = _since(all_steps, warmup_steps), ratio(end, as_float(peak))
    return warmup(
        count, start, peak, warmup_steps, lambda t: cosine(t, peak, steps, alpha, exponent)
    )


def warmup_stable_decay(
    count: jax.Array,
    start: Scalar,
    peak: Scalar,
    warmup_steps: Scalar,
    stable_steps: Scalar,
    decay_steps: Scalar,
    end: Scalar,
    shape: str,
) -> jax.Array:
    def decay(elapsed: jax.Array) -> jax.Array:
        progress = _progress(_since(elapsed, stable_steps), decay_steps)
        return _blend(peak, end, _remaining(shape, progress))

    return warmup(count, start, peak, warmup_steps, decay)


def cycles(count: jax.Array, schedules: Sequence[Hyper], lengths: Sequence[Scalar]) -> jax.Array:
    ends = itertools.accumulate(lengths, lambda a, b: jnp.add(*_alike(a, b)))
    return join(count, schedules, list(ends))


def noam(count: jax.Array, size: Scalar, warmup_steps: Scalar, factor: Scalar) -> jax.Array:
    t = as_float(count) + 1
    return factor * jax.lax.rsqrt(size * t) * _progress(t, warmup_steps) ** 1.5
