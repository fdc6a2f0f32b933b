"""Each schedule, at traced counts."""

from functools import partial

import jax
import numpy as np

from device_check.compare import Checks, Finding, on_host, relative_error
from tests.schedules.test_schedules import COUNTS, OURS, SHARED, build, build_optax

ABOUT = """Values at 150 counts, against Optax's in float64 on the host, or gradtx's own there where
Optax has no such schedule. Errors are relative norms."""


def checks(small: bool) -> Checks:
    return {call.partition("(")[0] or "arithmetic": partial(values, call) for call in SHARED + OURS}


def values(call: str) -> Finding:
    with on_host():
        reference = build_optax(call) if call in SHARED else build(call)
        # Not under `jit`, where Optax's polynomial takes a root of a tiny negative number.
        expected = np.array(reference(COUNTS.astype(np.int64)))
    return relative_error(jax.jit(build(call))(COUNTS), expected, 1e-4)
