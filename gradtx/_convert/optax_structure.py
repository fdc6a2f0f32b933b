"""The structure of an Optax state, and the structure that one of our chains has under Optax.

A constant rate has an empty state, as a clip has. So only the structure shows that a slot stood
after the same transforms as ours does.
"""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import optax

from gradtx._chain.chain import as_transform
from gradtx._chain.plans import over_arrays
from gradtx._chain.transform import Transform
from gradtx._inspect.optax_table import INNER, PARTITIONS, kind_of
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse
from gradtx._wrappers.injection import InjectHyperparams


class Position(NamedTuple):
    """Where a transform's state stands in an Optax state."""

    before: tuple[str, ...] = ()
    """The classes of the states that come before it."""
    inside: int = 0
    """How many of those are in its own chain."""
    after: int = 0
    """How many come after it."""
    labels: tuple[Any, ...] = ()
    windows: int = 0
    """How many `MultiSteps` wrap it."""


def walk(
    state: PyTree, is_whole: Callable[[PyTree], bool], at: Position | None = None
) -> Iterator[tuple[Any, Position]]:
    """The named tuples in a state, outside in. It enters none for which `is_whole` holds."""
    at = at or Position()
    kind = kind_of(state)
    if isinstance(state, optax.GradientTransformation):
        raise Misuse(
            "found a transform in place of a state. The order is (tx, optax_state, params)."
        )
    if is_whole(state):
        yield state, at
    elif kind in PARTITIONS:
        for label, inner in state.inner_states.items():
            yield from walk(inner, is_whole, at._replace(labels=(*at.labels, label)))
    elif kind:
        yield state, at
        inside = at._replace(windows=at.windows + (kind == "MultiStepsState"))
        for inner in wrapped_by(state):
            yield from walk(inner, is_whole, inside)
    elif isinstance(state, tuple | list | OrderedDict):
        parts = list(state.values() if isinstance(state, OrderedDict) else state)
        for i, part in enumerate(parts):
            before, after = _classes_in(parts[:i]), at.after + len(_classes_in(parts[i + 1 :]))
            position = at._replace(before=at.before + before, inside=len(before), after=after)
            yield from walk(part, is_whole, position)
    elif jax.tree.leaves(state):
        raise Misuse(
            "expected an Optax state, which is made of named tuples, but found a bare "
            f"{type(state).__name__} in it. Restore a saved one into its optimizer's "
            "`init(params)` first. The order of the arguments is (tx, optax_state, params)."
        )


def wrapped_by(state: Any) -> list[PyTree]:
    return [getattr(state, name) for name in INNER if name in state._fields]


def _classes_in(state: PyTree) -> tuple[str, ...]:
    """Those of the transforms in a state, without the wrappers round them."""
    if kind_of(state):
        return _classes_in(wrapped_by(state)) if wrapped_by(state) else (kind_of(state),)
    if _is_bare(state):
        return (type(state).__name__,)
    parts = state.values() if isinstance(state, OrderedDict) else state
    return tuple(kind for part in parts for kind in _classes_in(part))


def positions_under_optax(tx: Transform, params: PyTree) -> list[tuple[str, Position]]:
    """The class and the place of each state that the same chain has under Optax."""
    # Optax freezes with a transform of that name, or with `set_to_zero` in a group.
    twins = [_twin(tx, params, freeze) for freeze in (optax.EmptyState(), ())]
    return [(kind_of(x), at) for twin in twins for x, at in walk(twin, _is_bare)]


def _is_bare(state: PyTree) -> bool:
    return not isinstance(state, tuple | list | OrderedDict)


def _twin(tx: Transform, params: PyTree, freeze: PyTree) -> PyTree:
    """An abstract state of Optax's, without its wrappers' own. What Optax lacks has none."""

    def twin(x: object) -> PyTree:
        return _twin(as_transform(x, "from_optax"), params, freeze)

    call = tx.call
    if not tx._shows_stages:
        return jax.eval_shape(*over_arrays(tx.init, params))
    if call is None or "lr_in_momentum" in call.kwargs:
        return ()
    if call.maker and isinstance(stage := tx._links()[0].stage, InjectHyperparams):
        return twin(stage.first_transform())
    match call.name:
        case "chain":
            return tuple(map(twin, call.args))
        case "named_chain":
            return tuple(twin(x) for _, x in call.args)
        case "partition" | "multi_transform":
            groups = call.kwargs["transforms"].items()
            return optax.PartitionState({label: twin(x) for label, x in groups})
        case "masked" | "apply_if_finite" | "MultiSteps" | "schedule_free":
            return twin(next(iter(call.kwargs.values())))
        case "freeze":
            return freeze
    return _state_of_namesake(call.name, call.kwargs, params)


def _state_of_namesake(name: str, arguments: Mapping[str, Any], params: PyTree) -> PyTree:
    theirs = getattr(optax, name, None) or getattr(optax.contrib, name, None)
    if theirs is None:
        return ()
    # Masks change no position, and may be of a kind that Optax does not take.
    known = [
        x for x in inspect.signature(theirs).parameters if "mask" not in x and "dimension" not in x
    ]
    with contextlib.suppress(TypeError, ValueError):  # Optax may lack one of our options.
        optimizer = theirs(**{key: x for key, x in arguments.items() if key in known})
        return jax.eval_shape(*over_arrays(optimizer.init, params))
    return ()
