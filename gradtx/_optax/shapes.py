"""The shapes that Optax's states have, and where each of our stages finds its own in them.

A `Shape` belongs to a run of links. It reads Optax's state into one value for each link, and writes
such values back. Both only rearrange containers, so under `jit` they cost nothing.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradtx._chain.entry import check_stage_states
from gradtx._chain.program import Node, Program, States
from gradtx._chain.rule import Rule
from gradtx._chain.transform import Transform
from gradtx._inspect.optax_table import (
    COUNTERS,
    DECAY_COUNTER,
    INNER,
    PARTITIONS,
    RATE_COUNTER,
    TABLE,
    kind_of,
)
from gradtx._optax.fields import read_fields, write_fields
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, quoted

Labels = tuple[Any, ...]


class Pending(NamedTuple):
    """Stands in a template for a state that the engine makes on its own."""


class Shape:
    def read(self, state: Any) -> list[Any]:
        """For each link, as much of its state as Optax keeps."""
        raise NotImplementedError

    def write(self, old: Any, new: Iterator[Any], params: PyTree) -> Any:
        """A state like `old`, with the next values of `new`: one for each link."""
        raise NotImplementedError

    def for_steps(self) -> "Shape":
        """The shape that leaves an array in Optax's form, where its stage can work on that."""
        return self


def by_name(program: Program, values: Sequence[Any]) -> States:
    """One value for each link, as a dict by stage name."""
    pairs = zip(program.walk(), values, strict=True)
    return {node.name: value for node, value in pairs if not node.stage.stateless}


def by_link(program: Program, states: States) -> Iterator[Any]:
    return (states.get(node.name) for node in program.walk())


class Unchanged(Shape):
    """A foreign stage has its state as it is."""

    def read(self, state: Any) -> list[Any]:
        return [state]

    def write(self, old: Any, new: Iterator[Any], params: PyTree) -> Any:
        return next(new)


@dataclasses.dataclass(frozen=True)
class Native(Shape):
    """One of gradtx's own transforms keeps its dict."""

    tx: Transform

    def read(self, state: Any) -> list[Any]:
        program = self.tx._program
        if isinstance(state, Pending):
            return [None] * len(self.tx._links())
        names = program.state_names
        if names and not (hasattr(state, "keys") and set(state) == set(names)):
            raise Misuse(
                f"the state of {self.tx!r} should be a dict with {quoted(names)}, but is a "
                f"{type(state).__name__}."
            )
        check_stage_states(program, state or {})
        return list(by_link(program, state or {}))

    def write(self, old: Any, new: Iterator[Any], params: PyTree) -> Any:
        return by_name(self.tx._program, list(itertools.islice(new, len(self.tx._links()))))


@dataclasses.dataclass(frozen=True)
class Series(Shape):
    """`chain` has a tuple, and `named_chain` a dict. A part without a key has no entry there."""

    parts: tuple[Shape, ...]
    keys: tuple[int | str | None, ...]
    named: bool

    def read(self, state: Any) -> list[Any]:
        count = sum(key is not None for key in self.keys)
        if not hasattr(state, "__len__") or len(state) != count:
            found = f"has {len(state)}" if hasattr(state, "__len__") else f"is {state!r}"
            raise Misuse(
                f"the chain's state should have {count} entries, but {found}. There is one for "
                "each transform, except for those of gradtx's that keep nothing, such as `fused`."
            )
        pairs = zip(self.parts, self.keys, strict=True)
        return [x for part, key in pairs for x in part.read(None if key is None else state[key])]

    def write(self, old: Any, new: Iterator[Any], params: PyTree) -> Any:
        states = collections.OrderedDict[Any, Any]()
        for part, key in zip(self.parts, self.keys, strict=True):
            state = part.write(None if key is None else old[key], new, params)
            if key is not None:
                states[key] = state
        return states if self.named else tuple(states.values())

    def for_steps(self) -> Shape:
        return dataclasses.replace(self, parts=tuple(part.for_steps() for part in self.parts))


@dataclasses.dataclass(frozen=True)
class Wrapping(Shape):
    """A named tuple with another state in `field`. Its other fields belong to `stage`."""

    stage: Any
    inner: Shape
    field: str
    comes_last: bool = False
    is_for_steps: bool = False

    def read(self, state: Any) -> list[Any]:
        if not hasattr(state, self.field):
            raise Misuse(f"a {type(state).__name__} is not the state of {self.stage.name}.")
        own, inner = self._read_own(state), self.inner.read(getattr(state, self.field))
        return [*inner, own] if self.comes_last else [own, *inner]

    def write(self, old: Any, new: Iterator[Any], params: PyTree) -> Any:
        own = None if self.comes_last else next(new)
        inner = self.inner.write(getattr(old, self.field), new, params)
        own = next(new) if self.comes_last else own
        return self._write_own(old, own, params)._replace(**{self.field: inner})

    def for_steps(self) -> Shape:
        return dataclasses.replace(self, inner=self.inner.for_steps(), is_for_steps=True)

    def _read_own(self, state: Any) -> Any:
        return None if self.stage.stateless else read_fields(state, self.stage, self.is_for_steps)

    def _write_own(self, old: Any, own: Any, params: PyTree) -> Any:
        if self.stage.stateless:
            return old
        return write_fields(old, self.stage, own, params, self.is_for_steps)


@dataclasses.dataclass(frozen=True)
class Groups(Shape):
    """`partition` has a `MaskedState` for each label."""

    groups: dict[Any, tuple[Transform, Shape]]

    def read(self, state: Any) -> list[Any]:
        if set(getattr(state, "inner_states", ())) != set(self.groups):
            raise Misuse(f"the state is not that of a partition into {quoted(self.groups)}.")
        states = {
            label: by_name(tx._program, shape.read(state.inner_states[label].inner_state))
            for label, (tx, shape) in self.groups.items()
        }
        return [states]

    def write(self, old: Any, new: Iterator[Any], params: PyTree) -> Any:
        states, groups = next(new), {}
        for label, (tx, shape) in self.groups.items():
            masked = old.inner_states[label]
            inner = shape.write(masked.inner_state, by_link(tx._program, states[label]), params)
            groups[label] = masked._replace(inner_state=inner)
        return old._replace(inner_states=groups)

    def for_steps(self) -> Shape:
        return Groups({label: (tx, x.for_steps()) for label, (tx, x) in self.groups.items()})


@dataclasses.dataclass(frozen=True)
class ByClass(Shape):
    """One optimizer, such as `adamw`. In each of its groups, a class occurs at most once.

    So the classes alone tell which stage each named tuple belongs to, in whatever order the two
    libraries have them.
    """

    tx: Transform

    def read(self, state: Any) -> list[Any]:
        program = self.tx._program
        found = _named_tuples(state) if program.remembers else {}
        owners = self._owners(found)

        def read_stage(node: Node, labels: Labels) -> Any:
            if groups := node.groups:
                return {k: by_name(x, read_all(x, (*labels, k))) for k, x in groups.items()}
            kind = _source(node, labels, found)
            if kind is None:
                return {}
            piece = found[labels, kind]
            if kind in COUNTERS:
                return {"count": jnp.asarray(piece.count)}
            return read_fields(piece, node.stage)

        def read_all(program: Program, labels: Labels) -> list[Any]:
            return [read_stage(node, labels) for node in program.walk()]

        if strays := [kind for labels, kind in found if (labels, kind) not in owners]:
            raise Misuse(f"{self.tx!r} has no use for the {strays[0]} in its state.")
        return read_all(program, ())

    def write(self, old: Any, new: Iterator[Any], params: PyTree) -> Any:
        program = self.tx._program
        states = by_name(program, list(itertools.islice(new, len(self.tx._links()))))
        if not program.remembers:
            return old
        owners = self._owners(_named_tuples(old))

        def write_piece(piece: Any, labels: Labels) -> Any:
            node, keys = owners[labels, kind_of(piece)]
            entries = states
            for key in keys:
                entries = entries[key]
            if kind_of(piece) in COUNTERS:
                return piece._replace(count=jnp.copy(entries["count"]))
            return write_fields(piece, node.stage, entries, params)

        return _map_named_tuples(write_piece, old)

    def _owners(self, found: dict[tuple[Labels, str], Any]) -> dict[Any, tuple[Node, Labels]]:
        """For each named tuple, the stage that writes it, and the keys of that stage's state."""
        owners: dict[Any, tuple[Node, Labels]] = {}
        for node, labels, keys in _stages(self.tx._program):
            kind = _source(node, labels, found)
            if kind in COUNTERS:
                # Optax's `fromage` counts its one schedule twice.
                for counter in COUNTERS:
                    owners.setdefault((labels, counter), (node, keys))
            if kind and (kind != RATE_COUNTER or node.stage.name != "weight_decay"):
                owners[labels, kind] = node, keys
        return owners


def _stages(
    program: Program, labels: Labels = (), keys: Labels = ()
) -> Iterator[tuple[Node, Labels, Labels]]:
    for node in program.walk():
        groups = node.groups
        for label, group in groups.items():
            yield from _stages(group, (*labels, label), (*keys, node.name, label))
        if not groups:
            yield node, labels, (*keys, node.name)


def _source(node: Node, labels: Labels, found: dict[tuple[Labels, str], Any]) -> str | None:
    """The class from which a stage takes its state, if it needs any."""
    stage = node.stage
    for own_labels, kind in found:
        if own_labels == labels and stage.name in TABLE[kind].stages:
            return kind
    if isinstance(stage, Rule) and stage.slots():
        raise Misuse(f"the state has nothing for {node.title}.")
    if not stage.has_schedule:
        return None
    is_decay = set(stage._schedules()) == {"weight_decay"}
    counter = DECAY_COUNTER if is_decay else RATE_COUNTER
    if (labels, counter) not in found:
        raise Misuse(f"the state has no count for the schedule of {node.title}.")
    return counter


def _named_tuples(state: Any) -> dict[tuple[Labels, str], Any]:
    """Those in the table, by their group's labels and their class."""
    found: dict[tuple[Labels, str], Any] = {}
    _map_named_tuples(lambda x, labels: found.setdefault((labels, kind_of(x)), x), state)
    return found


def _map_named_tuples(f: Callable[[Any, Labels], Any], state: Any, labels: Labels = ()) -> Any:
    kind = kind_of(state)
    if kind in PARTITIONS:
        groups = state.inner_states.items()
        inner = {label: _map_named_tuples(f, x, (*labels, label)) for label, x in groups}
        return state._replace(inner_states=inner)
    if kind:
        wrapped = [name for name in INNER if name in state._fields]
        inner = {name: _map_named_tuples(f, getattr(state, name), labels) for name in wrapped}
        state = state._replace(**inner)
        return f(state, labels) if kind in TABLE else state
    if isinstance(state, tuple | list):
        return tuple(_map_named_tuples(f, x, labels) for x in state)
    return state
