"""What a checkpoint records of each stage, so that a load can tell how the chain was edited."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtx._chain.traits import Trait
from gradtx._checkpoint.entries import StageEntries
from gradtx._checkpoint.forms import Saved
from gradtx._checkpoint.table import StateTable
from gradtx._spec.arguments import wrong_type
from gradtx._spec.values import Value

Values = dict[str, dict[str, Saved]]
"""By stage and field."""

UNKNOWN = "unknown"
"""The first value of a setting, where a checkpoint does not tell it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """One stage's part in its chain. A chain is a list of them, in the order that they run."""

    name: str
    """What the names of its entries start with. Empty if it has none."""
    kind: str
    leaves: frozenset[str]
    """The paths of the parameters that it sees."""
    digest: str = ""
    """Of its hyperparameters. It shows that a stage has moved."""
    output_units: str = ""
    negates: bool = False
    unscales: bool = False
    slot_units: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """By path, where the stage declares any."""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """By field, as `Stage.settings` has them."""
    is_disposable: bool = False
    replicas: int | None = 1
    """How many replicas its chain averaged over, if the state showed that."""
    per_replica: bool = False
    """Whether it stood before they were averaged."""

    def replace(self, **changes: Any) -> "Record":
        return dataclasses.replace(self, **changes)


def describe(table: StateTable, values: Values | None = None) -> list[Record]:
    """The chain of a table, whose state has these values or else is fresh."""
    records = []
    for stage in table.in_order:
        own, paths = stage.node.stage, [table.paths[at] for at in stage.positions]
        # Without state, most foreign stages are clips. A load can only see that one has moved.
        is_unknown = stage.node.has(Trait.FOREIGN) and not stage.name
        units = _words(stage, "output_units", own.output_units)
        if not (stage.name or units or is_unknown):
            continue
        record = Record(
            stage.name,
            own.name,
            frozenset(paths),
            digest=f"{zlib.crc32(repr(_comparable(own.fields())).encode()):08x}",
            output_units="" if is_unknown and units == own.name else units,
            negates=bool(own.descends),
            unscales=stage.node.has(Trait.UNSCALES),
            slot_units={k: x for k, x in slot_units(stage, table).items() if x},
            settings=_settings(stage),
            is_disposable=bool(stage.entries) and own.is_disposable(_scalars(stage, table, values)),
            replicas=table.replicas,
            per_replica=bool(stage.node.scope.unreduced_axes) and not table.has_runs,
        )
        records.append(record)
    return records


def slot_units(stage: StageEntries, table: StateTable) -> dict[str, str]:
    """By path, the units of the stage's slots, where those are made of gradients."""
    if not stage.entries:
        return {}
    own, routes = stage.node.stage, stage.node.routes(table.params)
    units = {table.paths[at]: own.slot_units(routes and routes[at]) for at in stage.positions}
    return {path: _words(stage, "slot_units", x) for path, x in units.items() if x is not None}


def _words(stage: StageEntries, member: str, units: object) -> str:
    if not isinstance(units, str):
        raise wrong_type(f"{stage.node.title}: `{member}`", "a string", units)
    return units


def scalars_in(values: Mapping[str, Saved]) -> dict[str, np.ndarray]:
    """The copies of each value that has no axes."""
    return {field: x.read() for field, x in values.items() if not x.shape and x.is_numpy}


def _scalars(
    stage: StageEntries, table: StateTable, values: Values | None
) -> dict[str, np.ndarray]:
    if stage.is_opaque:
        return {}
    entries = [x for x in stage.entries if not x.params and len(x.keys) == len(stage.keys) + 1]
    fresh = {x.fields[0]: np.asarray(x.first_value(0, table.params)) for x in entries}
    return fresh | scalars_in((values or {}).get(stage.name, {}))


def _settings(stage: StageEntries) -> dict[str, Any]:
    settings = stage.node.stage.settings(stage.flow) if stage.entries else {}
    entries = {x.keys[len(stage.keys) :]: x for x in stage.entries} if settings else {}
    return {
        entries[keys].fields[0]: None if x is None else np.asarray(x).tolist()
        for keys, x in settings.items()
        if keys in entries
    }


def encode(records: list[Record]) -> str:
    """JSON, in which a set of paths is its position in one list of such sets."""
    sets: dict[frozenset[str], int] = {}

    def number(paths: frozenset[str]) -> int:
        return sets.setdefault(paths, len(sets))

    def plain(record: Record) -> dict[str, Any]:
        units = record.slot_units
        by_text = {
            text: number(frozenset(path for path, x in units.items() if x == text))
            for text in sorted(set(units.values()))
        }
        return vars(record) | {"leaves": number(record.leaves), "slot_units": by_text}

    stages = list(map(plain, records))
    return json.dumps({"paths": list(map(sorted, sets)), "stages": stages}, separators=(",", ":"))


def decode(data: Mapping[str, Any]) -> list[Record]:
    """The inverse of `encode`, once the JSON is parsed. Fields of later releases are left out."""
    sets, records = list(map(frozenset, data["paths"])), []
    for stage in data["stages"]:
        fields = {x.name: stage[x.name] for x in dataclasses.fields(Record)}
        units = {path: text for text, i in stage["slot_units"].items() for path in sets[i]}
        fields |= {"name": str(stage["name"]), "settings": dict(stage["settings"])}
        fields |= {"leaves": sets[stage["leaves"]], "slot_units": units}
        records.append(Record(**fields))
    return records


def _comparable(x: object) -> Any:
    """A hyperparameter as data that are the same in every process."""
    if isinstance(x, Value):
        return type(x).__name__, _comparable(x.fields())
    if isinstance(x, Mapping):
        return [(key, _comparable(value)) for key, value in x.items() if isinstance(key, str)]
    if isinstance(x, list | tuple):
        return [_comparable(value) for value in x]
    if isinstance(x, np.generic):
        return x.item()
    if x is None or isinstance(x, int | float | str):
        return x
    return getattr(x, "__qualname__", type(x).__name__)
