"""Up to 0.2.0, `packed` stacked Flax's float8 statistics with parameters of their shape."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.plans import blank_flow, layout_of
from gradtx._chain.program import Node
from gradtx._chain.statistics import statistics_in
from gradtx._checkpoint.entries import StageEntries, stages_of
from gradtx._checkpoint.old_layouts import Path, without_box_keys
from gradtx._checkpoint.table import StateTable
from gradtx._storage.leaf import Leaf

_Member = tuple[str, str, int]
"""A stage's name, a field, and which of the format's arrays."""


def without_stacked_statistics(stored: dict[Path, Any], table: StateTable) -> dict[Path, Any]:
    """The arrays in today's stacks. Unchanged, unless they have the stacks of those releases."""
    if not statistics_in(table.params):
        return stored
    old, new = _stacks(_stages_with_statistics(table)), _stacks(table.in_order)
    found, axis = without_box_keys(stored, old), len(table.lead)
    if all(len(members) == 1 for members in old.values()) or not old.keys() <= found.keys():
        return stored

    values: dict[_Member, np.ndarray] = {}
    for path, members in old.items():
        x = np.asarray(found.pop(path))
        if len(members) == 1:
            values[members[0]] = x
        elif x.shape[axis : axis + 1] == (len(members),):
            values.update(zip(members, np.moveaxis(x, axis, 0), strict=True))
        else:
            return stored
    for path, members in new.items():
        arrays = [values[member] for member in members]
        found[path] = np.stack(arrays, axis) if len(arrays) > 1 else arrays[0]
    return found


def _stages_with_statistics(table: StateTable) -> Iterable[StageEntries]:
    """The stages as they would be if the statistics were parameters."""
    flow, tree = blank_flow(table.program, table.params, replicas=1), table.params
    layouts = {at: layout_of(tree.values[at], ()) for at in statistics_in(tree)}
    leaves = [*flow.leaves, *(Leaf((at,), layout) for at, layout in layouts.items() if layout)]
    leaves.sort(key=lambda leaf: leaf.members)
    flows: dict[Node, Flow] = {}
    plan = table.program.plan(flow.replace(leaves=tuple(leaves)), flows.__setitem__)
    return stages_of(table.program, plan, flows, table.paths)


def _stacks(stages: Iterable[StageEntries]) -> dict[Path, list[_Member]]:
    """By its position in the state, what each array of a slot holds."""
    return {
        tuple(map(str, keys)): [(stage.name, field, part) for field in entry.fields]
        for stage in stages
        for entry in stage.entries
        for part, keys in enumerate(entry.parts)
        if entry.params and not stage.is_opaque
    }
