"""The plain types that users see in signatures."""

from typing import Any, Protocol, TypeAlias

import jax
import numpy as np


class Schedule(Protocol):
    """A function from the step count to a number."""

    def __call__(self, count: Any, /) -> Any: ...


Schedule.__module__ = "gradtx"  # Signatures then print the public name for such a function.

Scalar: TypeAlias = float | jax.Array
ScalarOrSchedule: TypeAlias = Scalar | np.ndarray | Schedule
