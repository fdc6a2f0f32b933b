"""Immutable objects that compare by value and print the call that built them."""

import copy
import dataclasses
import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple, ParamSpec, Self, TypeVar, dataclass_transform

import jax
import numpy as np

from gradtx._spec.arguments import check_argument, plain_type

P = ParamSpec("P")
V = TypeVar("V", bound="Value")


# The constructors that users write as operators, and how many operands those take.
_OPERATORS: dict[str, tuple[Callable[..., Any], int]] = {
    "all_of": (operator.and_, 2),
    "any_of": (operator.or_, 2),
    "none_of": (operator.invert, 1),
    "schedule_sum": (operator.add, 2),
    "schedule_product": (operator.mul, 2),
}


class Reduced:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


class Call(NamedTuple):
    """A call of a public constructor, without the arguments that were left at their defaults."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    maker: Any = None
    """The `Call` that returned the constructor, as `inject_hyperparams(adam)` does."""
    package: str = "gradtx"

    def reduce(self) -> tuple[Any, ...] | None:
        """The call as `pickle` wants it, or `None` if the public names cannot spell it."""
        if self.name in _OPERATORS and self.maker is None:
            function, count = _OPERATORS[self.name]
            operands = (*self.args, *self.kwargs.values())
            is_spelled = len(operands) == count and any(isinstance(x, Value) for x in operands)
            return (function, operands) if is_spelled else None
        if self.maker is not None:
            maker = Reduced(*self.maker.reduce())
            return operator.methodcaller("__call__", *self.args, **self.kwargs), (maker,)
        package = Reduced(importlib.import_module, (self.package,))
        names = {id(function): name for name, function in CONSTRUCTORS.items()}
        args = [
            Reduced(getattr, (package, names[id(x)])) if id(x) in names else x for x in self.args
        ]
        return operator.methodcaller(self.name, *args, **self.kwargs), (package,)

    def __repr__(self) -> str:
        named = (f"{name}={_show(value)}" for name, value in self.kwargs.items())
        return f"{self.maker or self.name}({', '.join([*map(_show, self.args), *named])})"


@dataclass_transform(frozen_default=True, eq_default=False)
class Value:
    """Subclasses declare fields as dataclasses do. They are frozen, and hash whatever those hold.

    They are not made dataclasses, because generating the methods would triple the time to import.
    """

    _field_names: ClassVar[tuple[str, ...]] = ()
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        own = [
            name
            for name, kind in inspect.get_annotations(cls).items()
            if "ClassVar" not in str(kind)
        ]
        cls._field_names = tuple(dict.fromkeys([*cls._field_names, *own]))
        # A field may be called `count` or `index`, and a tuple's method is no default for it.
        defaults = {name: getattr(cls, name) for name in cls._field_names if hasattr(cls, name)}
        cls._defaults = {k: x for k, x in defaults.items() if x is not vars(tuple).get(k, ...)}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        cls, names = type(self), self._field_names
        given = dict(zip(names, args, strict=False), **kwargs)
        fields = cls._defaults | given
        if len(given) < len(args) + len(kwargs) or fields.keys() != set(names):
            found = Call(cls.__name__, args, kwargs)
            raise TypeError(
                f"{cls.__name__} has the fields {list(names)}, but was called as {found}."
            )
        self.__dict__.update(fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to {name!r}: {self!r} is frozen.")

    @property
    def call(self) -> Call | None:
        """The constructor call that built this value, if one did."""
        return self.__dict__.get("_call")

    def built_by(self, call: Call) -> Self:
        twin = copy.copy(self)
        twin.__dict__["_call"] = call
        return twin

    def fields(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._field_names}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.fields() | changes)

    @functools.cached_property
    def _key(self) -> Hashable:
        return tuple(map(_hashable, self.fields().values()))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((type(self), self._key))

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is type(self) and self._key == other._key)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return self._hash

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__getstate__())
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the public call that built it, so that private names are free to change."""
        call = self.call if type(self).__module__.startswith("gradtx.") else None
        return (call and call.reduce()) or (type(self).__new__, (type(self),), self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        # Cached properties stay behind: a hash is only valid in the process that computed it.
        return self.fields() | {"_call": self.call}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled fields, which may have changed since. So its call is made again."""
        call, cls = state.get("_call"), type(self)
        if call and call.maker is None and call.name in CONSTRUCTORS:
            today = CONSTRUCTORS[call.name](*call.args, **call.kwargs)
            state = today.__getstate__() if type(today) is cls else state
        self.__dict__.update(cls._defaults | state)

    def __repr__(self) -> str:
        return repr(self.call or Call(type(self).__name__, (), self.fields()))


CONSTRUCTORS: dict[str, Callable[..., Value]] = {}


def constructor(build: Callable[P, V]) -> Callable[P, V]:
    """Makes `build` check its arguments by their annotations, and its result remember the call.

    Its signature is left with plain types, for `help`. `declared` has the annotations as written.
    """
    annotations = inspect.get_annotations(build)
    build.__annotations__ = {key: plain_type(x) for key, x in annotations.items()}
    name, inspected = build.__name__, functools.cache(lambda: inspect.signature(build))

    @functools.wraps(build)
    def construct(*args: P.args, **kwargs: P.kwargs) -> V:
        signature = inspected()
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        positional, named = (), {}
        for key, value in bound.arguments.items():
            parameter = signature.parameters[key]
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional = value
                continue
            value = check_argument(annotations[key], value, f"{name}: `{key}`")
            bound.arguments[key] = value
            if _hashable(value) != _hashable(parameter.default):
                named[key] = snapshot(value)
        return build(*bound.args, **bound.kwargs).built_by(Call(name, positional, named))

    vars(construct)["_declared"] = annotations  # `functools.wraps` passes it on.
    CONSTRUCTORS[name] = construct
    return construct


def declared(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations of a constructor with their kinds, by name. Other functions have none."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "_declared", {})


def snapshot(x: object) -> Any:
    """A copy of nested dicts and lists, which later edits of the original do not reach."""
    if type(x) is dict:
        return {key: snapshot(item) for key, item in x.items()}
    return list(map(snapshot, x)) if type(x) is list else x


def _hashable(x: object) -> Hashable:
    if x is None or isinstance(x, Value | str | int | float):
        return x
    if type(x) is dict and any(isinstance(key, Value) for key in x):  # JAX cannot sort these.
        return frozenset((key, _hashable(item)) for key, item in x.items())
    leaves, structure = jax.tree.flatten(x, is_leaf=lambda y: isinstance(y, Value))
    return structure, tuple(map(_hashable_leaf, leaves))


def _hashable_leaf(x: object) -> Hashable:
    if isinstance(x, jax.Array | np.ndarray) and not isinstance(x, jax.core.Tracer):
        return x.shape, x.dtype, np.asarray(x).tobytes()
    return x if isinstance(x, Hashable) and not isinstance(x, jax.core.Tracer) else id(x)


def _show(x: object) -> str:
    return x.__name__ if inspect.isfunction(x) else repr(x)
