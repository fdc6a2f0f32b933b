"""What every source of state is read into, and the reader of arrays by name."""

import collections
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint import old_chains, old_layouts
from gradtx._checkpoint.forms import Saved, stacked
from gradtx._checkpoint.names import group_of, split_replica
from gradtx._checkpoint.records import Record, Values, decode
from gradtx._checkpoint.table import StateTable
from gradtx._spec.errors import Misuse, quoted


class Checkpoint(NamedTuple):
    values: Values
    records: list[Record]
    """The chain that they come from. Each stage of `values` has one."""
    advice: str = ""
    """What to add to an error."""
    old_names: Mapping[str, str] = {}
    """For a value whose parameter has been renamed, the name that it had."""
    resized: frozenset[str] = frozenset()
    """The paths of the parameters that are known to have had another shape."""


def read_arrays(
    arrays: Mapping[str, np.ndarray],
    table: StateTable,
    description: str | bytes | None,
    saved_from: Transform | None,
) -> Checkpoint:
    """The checkpoint in a file or a dict of any release, which is to go into `table`."""
    values = _in_todays_places(_by_replica(arrays), table)
    old = None
    if saved_from is not None:
        old = StateTable(as_transform(saved_from, "`saved_from`"), table.params.source)
    try:
        data = None if description is None else json.loads(description)
        names = [stage["name"] for stage in data["stages"]] if data else []
        found = by_stage(values, [*names, *(old or table).stages])
        is_current = data is not None and "paths" in data
        records = decode(data) if data and is_current else old_chains.records_of(data, found, table)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Misuse(f"its description of the stages is not valid ({error!r}).") from None
    if old:
        # What a description knows of the run still holds.
        known = {x.name: x for x in records} if is_current else {}
        records = old_chains.records_from(old, found, table)
        for i, record in enumerate(records):
            if was := known.get(record.name):
                records[i] = record.replace(
                    settings=was.settings, replicas=was.replicas, per_replica=was.per_replica
                )
    return Checkpoint(
        found, completed(records, found, table), "" if is_current or old else old_chains.ADVICE
    )


def by_stage(values: Mapping[str, Saved], stages: Iterable[str]) -> Values:
    """The values by stage and field. `stages` are some names that show which groups there are."""
    groups = sorted({"", *map(group_of, stages)}, key=len, reverse=True)
    found: Values = {}
    for name, value in values.items():
        group = next(x for x in groups if name.startswith(x))
        stage, _, field = name[len(group) :].partition("/")
        found.setdefault(group + stage, {})[field] = value
    return found


def completed(records: list[Record], values: Values, table: StateTable) -> list[Record]:
    """The records, and one for each stage that has been added to the values by hand."""
    known = {record.name for record in records}
    added = [old_chains.from_name(name, values, table) for name in values if name not in known]
    return added + records


def _by_replica(arrays: Mapping[str, np.ndarray]) -> dict[str, Saved]:
    found: dict[str, dict[int | None, np.ndarray]] = collections.defaultdict(dict)
    for name, x in arrays.items():
        entry, replica = split_replica(name)
        found[entry][replica] = x
    values = {}
    for name, copies in found.items():
        is_numbered = set(copies) in ({None}, set(range(len(copies))))
        if not is_numbered or len({(x.shape, x.dtype) for x in copies.values()}) > 1:
            raise Misuse(
                f"the replicas of {quoted([name])} are not numbered @0, @1 and so on, with one "
                "shape and dtype."
            )
        values[name] = Saved.of(
            stacked([copies[i] for i in sorted(copies, key=lambda i: i or 0)], 0)
        )
    return values


def _in_todays_places(values: dict[str, Saved], table: StateTable) -> dict[str, Saved]:
    layouts = {
        tuple(f"{name}/{field}".split("/")): entry.form.layout
        for name, stage in table.stages.items()
        for entry in stage.entries
        for field in entry.fields
    }

    def zeros(path: old_layouts.Path) -> Saved:
        return Saved.of(np.zeros((1, *layouts[path].shape), layouts[path].dtype))

    found = {tuple(name.split("/")): x for name, x in values.items()}
    found = old_layouts.with_todays_slots(found, layouts, zeros)
    return {"/".join(path): x for path, x in found.items()}
