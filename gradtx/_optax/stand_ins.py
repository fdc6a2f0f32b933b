"""Functions that pass for Optax's of the same name."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from gradtx._optax.adapter import DropIn
from gradtx._spec.values import Call, snapshot

F = TypeVar("F", bound=Callable[..., Any])

_ONLY_OPTAX = contextvars.ContextVar("only_optax", default=False)


def documented_as(theirs: Any) -> Callable[[F], F]:
    """Gives a function Optax's docstring and signature, and the module where `pickle` finds it."""

    def document(ours: F) -> F:
        functools.update_wrapper(ours, theirs, assigned=["__doc__"], updated=[])
        is_contrib = theirs.__module__.startswith("optax.contrib")
        ours.__module__ = "gradtx.optax.contrib" if is_contrib else "gradtx.optax"
        return ours

    return document


class Constructor:
    """It equals Optax's function, since libraries choose settings by `optimizer == optax.adam`.

    What it builds is pickled as the call that built it.
    """

    def __init__(self, theirs: Callable[..., Any], build: Callable[..., Any], name: str) -> None:
        self._theirs, self._build = theirs, build
        self.__name__ = self.__qualname__ = name
        self.__signature__ = inspect.signature(theirs)
        documented_as(theirs)(self)

    def __getattr__(self, name: str) -> Any:
        """Config libraries read these of a function."""
        if name in ("__annotations__", "__code__", "__defaults__", "__globals__", "__kwdefaults__"):
            return getattr(self._theirs, name)
        raise AttributeError(f"{self!r} has no attribute {name!r}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _ONLY_OPTAX.get():
            return self._theirs(*args, **kwargs)
        built = self._build(*args, **kwargs)
        if isinstance(built, DropIn):
            args, kwargs = tuple(map(snapshot, args)), snapshot(kwargs)
            built.pickle_as(Call(self.__name__, args, kwargs, package=self.__module__).reduce)
        return built

    def __eq__(self, other: object) -> bool:
        return self._theirs is (other._theirs if isinstance(other, Constructor) else other)

    def __hash__(self) -> int:
        return hash(self._theirs)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"{self.__module__}.{self.__name__}"


def in_place_of(theirs: Callable[..., Any]) -> Callable[[Callable[..., Any]], Constructor]:
    return lambda build: Constructor(theirs, build, build.__name__)


def building_optaxs(factory: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function, in which our constructors build Optax's own transforms."""

    @functools.wraps(factory)
    def build(*args: Any, **kwargs: Any) -> Any:
        context = contextvars.copy_context()
        context.run(_ONLY_OPTAX.set, True)
        return context.run(factory, *args, **kwargs)

    return build
