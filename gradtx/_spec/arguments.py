"""Kinds of argument. A constructor's annotations say what it accepts, and are enforced."""

import dataclasses
import functools
import math
import numbers
import operator
import types
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradtx._spec.plain import Scalar, ScalarOrSchedule

PyTree: TypeAlias = Any
# A stage's field is a schedule where the user sets it, and a scalar where the stage reads it.
Hyper: TypeAlias = Any


class Kind:
    """What one argument accepts."""

    def check(self, value: object, where: str) -> Any:
        """Returns `value` in its normal form, or raises an error that starts with `where`."""
        raise NotImplementedError


def wrong_type(where: str, expected: str, value: object) -> TypeError:
    found = "a string" if isinstance(value, str) else f"of type {type(value).__name__}"
    return TypeError(f"{where} must be {expected}, but {value!r} is {found}.")


@dataclasses.dataclass(frozen=True)
class Number(Kind):
    """A real number in an interval, whose ends are written as in mathematics: "[)" and so on."""

    low: float = -math.inf
    high: float = math.inf
    ends: str = "()"
    whole: bool = False
    schedulable: bool = True
    traceable: bool = True

    def check(self, value: Any, where: str) -> Any:
        interval = f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"
        expected = f"a {'whole ' if self.whole else ''}number in {interval}"
        if self.schedulable and callable(value):
            if (
                hasattr(value, "__wrapped__")
                and value.__module__ == "gradtx._schedules.constructors"
            ):
                raise TypeError(f"{where}: `{value.__name__}` has not been called.")
            return value
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            if value.shape != ():
                raise ValueError(f"{where} must be {expected}, but has shape {value.shape}.")
            if isinstance(value, jax.core.Tracer):
                if self.traceable:
                    return value
                raise TypeError(f"{where} shapes the computation, so it cannot be a traced value.")
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            allowed = f"{expected} or a schedule" if self.schedulable else expected
            raise wrong_type(where, allowed, value)
        value = float(value)
        above = value >= self.low if self.ends[0] == "[" else value > self.low
        below = value <= self.high if self.ends[1] == "]" else value < self.high
        if not (above and below) or (self.whole and not value.is_integer()):
            raise ValueError(f"{where} must be {expected}, but is {value:g}.")
        check_not_flushed(value, jax.dtypes.canonicalize_dtype(float), where)
        return int(value) if self.whole else value


def check_not_flushed(value: float, dtype: DTypeLike, where: str) -> None:
    """Refuses a number that arithmetic in `dtype` takes for zero."""
    least = float(np.finfo(dtype).tiny)
    if 0 < abs(value) < least:
        raise ValueError(
            f"{where} is {value:g}, which {np.dtype(dtype)} flushes to zero. Use a number of at "
            f"least {1.01 * least:.2g}, or 0."
        )


class Numbers(Number):
    """A `Number`, or an array of them. Its normal form is a NumPy array, unless it is traced."""

    def check(self, value: object, where: str) -> Any:
        is_array = isinstance(value, jax.Array | np.ndarray) and value.shape != ()
        if not (is_array or isinstance(value, list)):
            return super().check(value, where)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
            return jnp.asarray(value)
        array = np.asarray(value)
        if not array.size or not jnp.issubdtype(array.dtype, jnp.number) or array.dtype.kind == "c":
            raise wrong_type(where, "a real number, an array of them or a schedule", value)
        array = array.astype(float)
        for extreme in array.min(), array.max():
            super().check(extreme, f"{where}: each element")
        array.flags.writeable = False
        return array


class Boolean(Kind):
    def check(self, value: object, where: str) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise wrong_type(where, "True or False", value)
        return bool(value)


class OneOf(Kind):
    def __init__(self, *options: Any) -> None:
        self.options = options

    def check(self, value: object, where: str) -> Any:
        if not isinstance(value, typing.Hashable) or value not in self.options:
            options = ", ".join(map(repr, self.options))
            raise ValueError(f"{where} must be one of {options}, but is {value!r}.")
        return self.options[self.options.index(value)]


_FLOATS = ("bfloat16", "float16", "float32", "float64")


class DTypeName(Kind):
    """A dtype in which a slot can be stored. Its normal form is its name."""

    def __init__(self, names: tuple[str, ...] = _FLOATS) -> None:
        self._names = OneOf(*names)

    def check(self, value: Any, where: str) -> str:
        try:
            name = jnp.dtype(value.dtype if isinstance(value, jax.Array) else value).name
        except TypeError:
            name = value
        return str(self._names.check(name, where))


class Names(Kind):
    """The name of a mesh's axis, or several."""

    def check(self, value: object, where: str) -> Any:
        value = tuple(value) if isinstance(value, list) else value
        names = value if isinstance(value, tuple) else (value,)
        if not (names and all(isinstance(x, str) for x in names) and len(set(names)) == len(names)):
            raise wrong_type(where, "the name of an axis, or a tuple of different ones", value)
        return value


class Callback(Kind):
    def check(self, value: object, where: str) -> Any:
        if not callable(value):
            raise wrong_type(where, "a function", value)
        return value


# An editor's hover shows an alias by its own name, but an imported type by its original one.
if TYPE_CHECKING:
    from builtins import bool as Flag
    from builtins import int as Count
    from builtins import int as CountOrZero
    from builtins import int as Size

    from gradtx._spec.plain import Scalar as Start
    from gradtx._spec.plain import ScalarOrSchedule as Beta
    from gradtx._spec.plain import ScalarOrSchedule as Fraction
    from gradtx._spec.plain import ScalarOrSchedule as Limit
    from gradtx._spec.plain import ScalarOrSchedule as NonNegative
    from gradtx._spec.plain import ScalarOrSchedule as Positive
    from gradtx._spec.plain import ScalarOrSchedule as Rate
    from gradtx._spec.plain import ScalarOrSchedule as Real
    from gradtx._spec.plain import ScalarOrSchedule as Reals
else:
    Real = Annotated[ScalarOrSchedule, Number()]
    NonNegative = Annotated[ScalarOrSchedule, Number(0, math.inf, "[)")]
    Reals = Annotated[ScalarOrSchedule, Numbers()]
    Rate = Annotated[ScalarOrSchedule, Numbers(0, math.inf, "[)")]
    Positive = Annotated[ScalarOrSchedule, Number(0, math.inf, "()")]
    Limit = Annotated[ScalarOrSchedule, Number(0, math.inf, "[]")]
    Beta = Annotated[ScalarOrSchedule, Number(0, 1, "[)")]
    Fraction = Annotated[ScalarOrSchedule, Number(0, 1, "[]")]
    Start = Annotated[Scalar, Number(0, math.inf, "[)", schedulable=False)]
    Count = Annotated[int, Number(1, math.inf, "[)", whole=True, schedulable=False)]
    CountOrZero = Annotated[int, Number(0, math.inf, "[)", whole=True, schedulable=False)]
    Size = Annotated[int, Number(1, math.inf, "[)", whole=True, schedulable=False, traceable=False)]
    Flag = Annotated[bool, Boolean()]

DType = Annotated[Any, DTypeName()]
AxisNames = Annotated[str | Sequence[str], Names()]
Function = Annotated[Callable[..., Any], Callback()]


def kind_of(annotation: Any) -> Kind | None:
    """The kind in an annotation such as `Beta` or `Beta | None`."""
    for option in (annotation, *typing.get_args(annotation)):
        for mark in getattr(option, "__metadata__", ()):
            if isinstance(mark, Kind):
                return mark
    return None


def plain_type(annotation: Any) -> Any:
    """An annotation such as `Beta | None` for people: without its kind, and `float` for arrays."""
    if typing.get_origin(annotation) is Annotated:
        return plain_type(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return float if annotation in (jax.Array, np.ndarray) else annotation
    return functools.reduce(operator.or_, map(plain_type, typing.get_args(annotation)))


def check_argument(annotation: Any, value: object, where: str) -> Any:
    kind = kind_of(annotation)
    if kind is None or (value is None and type(None) in typing.get_args(annotation)):
        return value
    return kind.check(value, where)


def is_zero(value: Hyper) -> bool:
    """Whether a hyperparameter is known to be zero while tracing."""
    return isinstance(value, int | float) and value == 0
