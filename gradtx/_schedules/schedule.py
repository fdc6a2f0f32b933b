"""The type of every schedule, its sums and products, and the arguments that schedules take."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import jax
import jax.numpy as jnp

from gradtx._schedules import curves
from gradtx._spec.arguments import Hyper, Kind, Number, wrong_type
from gradtx._spec.plain import Scalar, ScalarOrSchedule
from gradtx._spec.values import Value, constructor


@dataclasses.dataclass(frozen=True)
class Fixed(Number):
    """A number that is not itself scheduled. Traced ones take the dtype of the result."""

    schedulable: bool = False

    def check(self, value: object, where: str) -> Any:
        value = super().check(value, where)
        return curves.as_float(value) if isinstance(value, jax.Array) else value


@dataclasses.dataclass(frozen=True)
class Steps(Number):
    """A number of steps. It need not be whole, and becomes an integer if it is and fits one."""

    schedulable: bool = False

    def check(self, value: object, where: str) -> Any:
        value = super().check(value, where)
        if isinstance(value, jax.Array):
            return curves.as_steps(value)
        return int(value) if value.is_integer() and abs(value) < 2**31 else value


@dataclasses.dataclass(frozen=True)
class Each(Kind):
    """Any iterable of one kind. Its normal form is a tuple."""

    kind: Kind

    def check(self, value: object, where: str) -> tuple[Any, ...]:
        if not isinstance(value, Iterable) or isinstance(value, str | Mapping):
            raise wrong_type(where, "a list", value)
        return tuple(self.kind.check(x, f"{where}[{i}]") for i, x in enumerate(value))


class Keywords(Kind):
    def check(self, value: object, where: str) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise wrong_type(where, "a dict of keyword arguments", value)
        return dict(value)


class ScalesByStep(Kind):
    """A dict from steps to factors. Its normal form is sorted."""

    def check(self, value: object, where: str) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise wrong_type(where, "a dict from steps to factors", value)
        step, factor = Steps(0, math.inf, "[]"), Fixed(0, math.inf, "[)")
        scales = {
            step.check(key, f"{where}: each key"): factor.check(scale, f"{where}[{key}]")
            for key, scale in value.items()
        }
        return dict(sorted(scales.items()))


if TYPE_CHECKING:  # For an editor's hover, as in `arguments.py`.
    from gradtx._spec.plain import Scalar as Bound
    from gradtx._spec.plain import Scalar as Divisor
    from gradtx._spec.plain import Scalar as Factor
    from gradtx._spec.plain import Scalar as Length
    from gradtx._spec.plain import Scalar as Level
    from gradtx._spec.plain import Scalar as Part
    from gradtx._spec.plain import Scalar as SignedLength
else:
    Level = Annotated[Scalar, Fixed()]
    Bound = Annotated[Scalar, Fixed(ends="[]")]
    Factor = Annotated[Scalar, Fixed(0, math.inf, "[)")]
    Divisor = Annotated[Scalar, Fixed(0, math.inf, "()")]
    Part = Annotated[Scalar, Fixed(0, 1, "[]")]
    Length = Annotated[Scalar, Steps(0, math.inf, "[)")]
    SignedLength = Annotated[Scalar, Steps()]

Operand = Annotated[ScalarOrSchedule, Fixed(schedulable=True)]
Operands = Annotated[Iterable[ScalarOrSchedule], Each(Fixed(schedulable=True))]
Boundaries = Annotated[Iterable[Scalar], Each(Steps(ends="(]"))]
Scales = Annotated[Mapping[Any, Scalar], ScalesByStep()]
Cycles = Annotated[Iterable[Mapping[str, Any]], Each(Keywords())]


def check_order(name: str, **pair: Scalar) -> None:
    """Raises unless the first of two arguments is at most the second, where both are known."""
    (first, low), (second, high) = pair.items()
    if not isinstance(low, jax.Array) and not isinstance(high, jax.Array) and low > high:
        raise ValueError(f"{name}: `{second}` must be at least `{first}`, {low}, but is {high}.")


class Curve(Value):
    """A schedule: one of the formulas in `curves`, with all its arguments but the count."""

    formula: Callable[..., jax.Array]
    arguments: tuple[Any, ...]

    __array_ufunc__ = None  # Makes NumPy leave `scalar * schedule` to `__rmul__`.

    def __call__(self, count: jax.typing.ArrayLike) -> jax.Array:
        count = curves.as_steps(count)
        value = curves.as_float(self.formula(count, *self.arguments))
        return jnp.broadcast_to(value, count.shape)

    def __add__(self, other: Hyper) -> "Curve":
        return schedule_sum(self, other)

    def __radd__(self, other: Hyper) -> "Curve":
        return schedule_sum(other, self)

    def __mul__(self, other: Hyper) -> "Curve":
        return schedule_product(self, other)

    def __rmul__(self, other: Hyper) -> "Curve":
        return schedule_product(other, self)


class Combination(Curve):
    def __repr__(self) -> str:
        left, right = (getattr(x, "__name__", None) or repr(x) for x in self.arguments)
        return f"({left} {'+' if self.formula is curves.total else '*'} {right})"


# The names of `+` and `*` in a config.
@constructor
def schedule_sum(left: Operand, right: Operand) -> Curve:
    return Combination(curves.total, (left, right))


@constructor
def schedule_product(left: Operand, right: Operand) -> Curve:
    return Combination(curves.product, (left, right))
