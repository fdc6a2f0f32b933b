"""The constructors of schedules."""

from typing import Annotated

from gradtx._schedules import curves
from gradtx._schedules.schedule import (
    Bound,
    Boundaries,
    Curve,
    Cycles,
    Divisor,
    Factor,
    Length,
    Level,
    Operands,
    Part,
    Scales,
    SignedLength,
    check_order,
)
from gradtx._spec.arguments import Flag, OneOf
from gradtx._spec.values import constructor


@constructor
def constant_schedule(value: Bound) -> Curve:
    """`value` at every step."""
    return Curve(curves.constant, (value,))


@constructor
def polynomial_schedule(
    init_value: Level,
    end_value: Level,
    power: Factor,
    transition_steps: SignedLength,
    transition_begin: SignedLength = 0,
) -> Curve:
    """`end_value + (init_value − end_value) · (1 − p)^power`, as p goes from 0 to 1.

    The transition starts at step `transition_begin`, or at 0 if that is negative, and lasts
    `transition_steps`. If that is not positive, the value stays at `init_value`.
    """
    arguments = init_value, end_value, power, transition_steps, transition_begin
    return Curve(curves.polynomial, arguments)


@constructor
def linear_schedule(
    init_value: Level,
    end_value: Level,
    transition_steps: SignedLength,
    transition_begin: SignedLength = 0,
) -> Curve:
    """A straight line from `init_value` to `end_value`: `polynomial_schedule` with power 1.

    As in Optax, it stays at `init_value` if `transition_steps` is not positive. For a warmup that
    may be empty, use `warmup_constant_schedule`.

    Examples:
        >>> print(gradtx.linear_schedule(1.0, 0.0, 4)(jnp.arange(6)))
        [1.   0.75 0.5  0.25 0.   0.  ]
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@constructor
def exponential_decay(
    init_value: Level,
    transition_steps: SignedLength,
    decay_rate: Factor,
    transition_begin: SignedLength = 0,
    staircase: Flag = False,
    end_value: Bound | None = None,
) -> Curve:
    """`init_value · decay_rate^((count − transition_begin) / transition_steps)`.

    Args:
        init_value: The value up to `transition_begin`.
        transition_steps: If not positive, the value stays at `init_value`.
        decay_rate: If 0, the value stays at `init_value`.
        transition_begin: The step at which the decay starts. A negative one counts as 0.
        staircase: Whether the exponent is rounded down.
        end_value: A floor if `decay_rate` is below 1, otherwise a ceiling.
    """
    arguments = init_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    return Curve(curves.exponential, arguments)


@constructor
def cosine_decay_schedule(
    init_value: Level, decay_steps: Length, alpha: Level = 0.0, exponent: Factor = 1.0
) -> Curve:
    """`init_value · (alpha + (1 − alpha) · ((1 + cos πp) / 2)^exponent)`, as p goes from 0 to 1.

    From step `decay_steps` on, the value is `alpha · init_value`.
    Loshchilov and Hutter, 2017: https://arxiv.org/abs/1608.03983.
    """
    return Curve(curves.cosine, (init_value, decay_steps, alpha, exponent))


@constructor
def piecewise_constant_schedule(
    init_value: Level, boundaries_and_scales: Scales | None = None
) -> Curve:
    """`init_value` times the factor of every boundary that has been reached.

    Examples:
        >>> print(gradtx.piecewise_constant_schedule(8.0, {1: 0.5, 3: 0.25})(jnp.arange(4)))
        [8. 4. 4. 1.]
    """
    scales = tuple((boundaries_and_scales or {}).items())
    return Curve(curves.piecewise_constant, (init_value, scales))


@constructor
def piecewise_interpolate_schedule(
    interpolate_type: Annotated[str, OneOf("linear", "cosine")],
    init_value: Level,
    boundaries_and_scales: Scales | None = None,
) -> Curve:
    """Meets `piecewise_constant_schedule` at each boundary, along lines or half cosines."""
    scales = tuple((boundaries_and_scales or {}).items())
    return Curve(curves.piecewise_interpolate, (interpolate_type, init_value, scales))


@constructor
def linear_onecycle_schedule(
    transition_steps: Length,
    peak_value: Level,
    pct_start: Part = 0.3,
    pct_final: Part = 0.85,
    div_factor: Divisor = 25.0,
    final_div_factor: Divisor = 1e4,
) -> Curve:
    """Three lines: up from `peak_value / div_factor`, back, and down by `final_div_factor`.

    The first two end at the fractions `pct_start` and `pct_final` of `transition_steps`. With
    `pct_final=1` the second one ends at `peak_value / final_div_factor`.
    Smith and Topin, 2017: https://arxiv.org/abs/1708.07120.
    """
    check_order("linear_onecycle_schedule", pct_start=pct_start, pct_final=pct_final)
    arguments = transition_steps, peak_value, pct_start, pct_final, div_factor, final_div_factor
    return Curve(curves.linear_onecycle, arguments)


@constructor
def cosine_onecycle_schedule(
    transition_steps: Length,
    peak_value: Level,
    pct_start: Part = 0.3,
    div_factor: Divisor = 25.0,
    final_div_factor: Divisor = 1e4,
) -> Curve:
    """Two half cosines: up from `peak_value / div_factor`, down to that over `final_div_factor`.

    The peak is at the fraction `pct_start` of `transition_steps`.
    Smith and Topin, 2017: https://arxiv.org/abs/1708.07120.
    """
    arguments = transition_steps, peak_value, pct_start, div_factor, final_div_factor
    return Curve(curves.cosine_onecycle, arguments)


@constructor
def warmup_constant_schedule(init_value: Level, peak_value: Level, warmup_steps: Length) -> Curve:
    """A straight line to `peak_value`, which then holds: from the start, if there is no warmup."""
    return Curve(curves.warmup, (init_value, peak_value, warmup_steps))


@constructor
def warmup_cosine_decay_schedule(
    init_value: Level,
    peak_value: Level,
    warmup_steps: Length,
    decay_steps: Length,
    end_value: Level = 0.0,
    exponent: Factor = 1.0,
) -> Curve:
    """A straight line to `peak_value`, then `cosine_decay_schedule` down to `end_value`.

    `decay_steps` is the length of the whole schedule, the warmup included.

    Examples:
        >>> print(gradtx.warmup_cosine_decay_schedule(0.0, 4.0, 2, 4)(jnp.arange(6)).round(3))
        [0. 2. 4. 2. 0. 0.]
    """
    check_order("warmup_cosine_decay_schedule", warmup_steps=warmup_steps, decay_steps=decay_steps)
    arguments = init_value, peak_value, warmup_steps, decay_steps, end_value, exponent
    return Curve(curves.warmup_cosine, arguments)


@constructor
def warmup_exponential_decay_schedule(
    init_value: Level,
    peak_value: Level,
    warmup_steps: Length,
    transition_steps: SignedLength,
    decay_rate: Factor,
    transition_begin: SignedLength = 0,
    staircase: Flag = False,
    end_value: Bound | None = None,
) -> Curve:
    """A straight line to `peak_value`, then `exponential_decay`, which counts from there."""
    decay = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return Curve(curves.warmup, (init_value, peak_value, warmup_steps, decay))


@constructor
def warmup_stable_decay_schedule(
    init_value: Level,
    peak_value: Level,
    warmup_steps: Length,
    stable_steps: Length,
    decay_steps: Length,
    end_value: Level = 0.0,
    decay_type: Annotated[str, OneOf("linear", "cosine", "sqrt")] = "linear",
) -> Curve:
    """A straight line to `peak_value`, a plateau, and a decay to `end_value`.

    Each of the three lengths is that of its own phase. As p goes from 0 to 1, the decay follows
    1 − p (`"linear"`), (1 + cos πp) / 2 (`"cosine"`) or 1 − √p (`"sqrt"`).

    Examples:
        >>> print(gradtx.warmup_stable_decay_schedule(0.0, 4.0, 2, 2, 4)(jnp.arange(10)))
        [0. 2. 4. 4. 4. 3. 2. 1. 0. 0.]
    """
    lengths = warmup_steps, stable_steps, decay_steps
    arguments = init_value, peak_value, *lengths, end_value, decay_type
    return Curve(curves.warmup_stable_decay, arguments)


@constructor
def noam_schedule(model_size: Divisor, warmup_steps: Length = 4000, factor: Level = 1.0) -> Curve:
    """`factor · model_size^−½ · min(t^−½, t · warmup_steps^−³ᐟ²)`, where t is `count + 1`.

    Vaswani et al., 2017: https://arxiv.org/abs/1706.03762.
    """
    return Curve(curves.noam, (model_size, warmup_steps, factor))


@constructor
def sgdr_schedule(cosine_kwargs: Cycles) -> Curve:
    """Warm restarts: one `warmup_cosine_decay_schedule` after another, each from its keywords.

    Loshchilov and Hutter, 2017: https://arxiv.org/abs/1608.03983.
    """
    cycles = tuple(warmup_cosine_decay_schedule(**kwargs) for kwargs in cosine_kwargs)
    if not cycles:
        raise ValueError("sgdr_schedule: `cosine_kwargs` must hold a cycle, but is empty.")
    lengths = tuple(kwargs["decay_steps"] for kwargs in cosine_kwargs)
    return Curve(curves.cycles, (cycles, lengths))


@constructor
def join_schedules(schedules: Operands, boundaries: Boundaries) -> Curve:
    """One schedule after another. Each counts from zero, from the boundary where it takes over.

    Args:
        schedules: Schedules, plain functions or numbers.
        boundaries: The step at which each schedule but the first starts. Further ones are unused.

    Examples:
        >>> ramp = gradtx.linear_schedule(0.0, 2.0, 2)
        >>> print(gradtx.join_schedules([ramp, 5.0, ramp], [2, 4])(jnp.arange(7)))
        [0. 1. 5. 5. 0. 1. 2.]
    """
    schedules, boundaries = tuple(schedules), tuple(boundaries)
    if not schedules:
        raise ValueError("join_schedules: `schedules` must hold a schedule, but is empty.")
    if len(boundaries) < len(schedules) - 1:
        raise ValueError(
            f"join_schedules: {len(schedules)} schedules need {len(schedules) - 1} `boundaries`, "
            f"but there are {len(boundaries)}."
        )
    return Curve(curves.join, (schedules, boundaries))
