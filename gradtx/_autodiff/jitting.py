"""Compiling a train step so that each parameter and slot is overwritten by its own new value.

`jit` pairs donated arguments with results of the same shape and dtype, in order. One wrong pair
shifts all the later ones, and each array that lands in another's buffer costs a copy.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from gradtx._spec.arguments import PyTree

_TITLE = "value_and_step(...).jit"


class Results(NamedTuple):
    """A step's results. JAX sees the value last, where it can take no donated buffer."""

    value: Any
    params: PyTree
    state: Any


_JAX_ORDER = ("params", "state", "value")
jax.tree_util.register_pytree_with_keys(
    Results,
    lambda results: ([(jax.tree_util.GetAttrKey(x), getattr(results, x)) for x in _JAX_ORDER], ()),
    lambda _, parts: Results(**dict(zip(_JAX_ORDER, parts, strict=True))),
)


class JittedStep:
    """What `value_and_step(...).jit()` returns. Its methods are those of a jitted function."""

    def __init__(
        self, step: Callable[..., Any], loss_fn: Callable[..., Any], options: dict[str, Any]
    ) -> None:
        def train_step(params: PyTree, state: Any, *args: Any, **extra: Any) -> Results:
            return Results(*step(params, state, *args, **extra))

        _check_options(options, loss_fn)
        donated = sorted({0, 1, *_listed(options.get("donate_argnums"))})
        # An argument that is never read, such as the last step's norm, would be dropped, and its
        # result would take the next one's buffer.
        options = options | {"donate_argnums": tuple(donated), "keep_unused": True}
        if isinstance(options.get("out_shardings"), tuple | list):
            options["out_shardings"] = Results(*options["out_shardings"])
        self._jitted: Any = jax.jit(train_step, **options)

    def __call__(
        self, params: PyTree, state: Any, *args: Any, **extra: Any
    ) -> tuple[Any, PyTree, Any]:
        value, params, state = self._jitted(params, state, *args, **extra)
        return value, params, state

    def lower(self, params: PyTree, state: Any, *args: Any, **extra: Any) -> jax.stages.Lowered:
        return self._jitted.lower(params, state, *args, **extra)

    def trace(self, params: PyTree, state: Any, *args: Any, **extra: Any) -> jax.stages.Traced:
        return self._jitted.trace(params, state, *args, **extra)

    def eval_shape(self, params: PyTree, state: Any, *args: Any, **extra: Any) -> tuple[Any, ...]:
        return tuple(self._jitted.eval_shape(params, state, *args, **extra))

    def clear_cache(self) -> None:
        self._jitted.clear_cache()


def _check_options(options: dict[str, Any], loss_fn: Callable[..., Any]) -> None:
    if not options.get("keep_unused", True):
        raise ValueError(
            f"{_TITLE}: with `keep_unused=False`, donated arrays would be paired with the wrong "
            "results. Leave it out."
        )
    static = {*_listed(options.get("static_argnums")), *_listed(options.get("static_argnames"))}
    if static & {0, 1, "params", "state"}:
        raise ValueError(
            f"{_TITLE}: arguments 0 and 1 are the parameters and the state, and cannot be static. "
            "Count as in `step(params, state, *args)`, where the loss's further arguments start "
            "at 2."
        )
    shardings = options.get("out_shardings")
    if isinstance(shardings, tuple | list) and len(shardings) != 3:
        raise ValueError(
            f"{_TITLE}: `out_shardings` should be one sharding, or three for (value, params, "
            f"state), but has {len(shardings)}. `None` leaves one to the compiler."
        )
    positions = _positions_in_step(loss_fn)
    for kind in "static", "donate":
        for name in _listed(options.get(f"{kind}_argnames")):
            if name in positions:
                raise ValueError(
                    f"{_TITLE}: `{kind}_argnames` is for the optimizer's keywords, but {name!r} "
                    "is an argument of the loss, which goes by position. Write "
                    f"`{kind}_argnums={positions[name]}`."
                )


def _positions_in_step(loss_fn: Callable[..., Any]) -> dict[str, int]:
    """Where the step takes each argument that the loss takes after the parameters."""
    try:
        parameters = inspect.signature(loss_fn).parameters.values()
    except ValueError:  # Some built-in callables have none.
        return {}
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {name: position for position, name in enumerate(names[1:], 2)}


def _listed(option: int | str | Iterable[Any] | None) -> list[Any]:
    """`jit` takes one position or name, or several."""
    if option is None:
        return []
    return (
        list(option) if isinstance(option, Iterable) and not isinstance(option, str) else [option]
    )
