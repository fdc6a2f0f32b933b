"""Step counts: where a new stage joins a run, and the count by which a rule corrects its slots."""

from collections.abc import Collection, Mapping

import numpy as np

from gradtx._chain.foreign import Foreign
from gradtx._chain.leaf_counts import COUNT
from gradtx._chain.rule import Rule, has_measure
from gradtx._chain.stage import Stage
from gradtx._checkpoint.forms import Saved
from gradtx._checkpoint.names import group_of
from gradtx._checkpoint.records import Values
from gradtx._checkpoint.transfer import Problems, Transfer
from gradtx._spec.errors import quoted

_CLOCKS = ("count", "windows")
"""The entries at which a stage may read its schedules."""

_PER_LEAF = "leaf_"  # `count_per_leaf` puts it before the name of each scalar that it copies.


def fit_counts(transfer: Transfer, saved: Values, restart: bool, problems: Problems) -> None:
    """A count belongs to its stage's slots. A stage without any joins at the run's step.

    With `restart`, schedules start from 0 instead.
    """
    stage, values, kept = transfer.stage, transfer.values, transfer.kept
    if stage.is_opaque:
        _join_injection(transfer)
    elif transfer.has_slots and not kept:
        transfer.restart(*transfer.members)
    elif not (kept and stage.node.stage.depends_on_count):
        _join_run(transfer, saved, restart, problems)
    for field, path in transfer.paths.items():
        scalar = copied_scalar(field, transfer.members)
        if scalar and field not in values and path in kept and scalar in saved[kept[path].name]:
            values[field] = saved[kept[path].name][scalar]
    if restart:
        _restart_schedules(transfer, problems)
    if problem := _wrong_ages(transfer, saved):
        problems.wrong_counts.append(problem)


def schedule_counts(transfer: Transfer) -> list[str]:
    """The counts in foreign state that have no slot beside them, as Optax's schedules have."""
    counts = [field for field in transfer.members if field.rpartition("/")[2] == "count"]
    return [x for x in counts if not any(slot.startswith(group_of(x)) for slot in transfer.paths)]


def _join_run(transfer: Transfer, saved: Values, restart: bool, problems: Problems) -> None:
    name = transfer.name
    for field in (x for x in _CLOCKS if x in transfer.members and x not in transfer.values):
        steps = _steps_taken(saved, name)
        if steps is None and transfer.stage.node.stage.has_schedule and not restart:
            problems.losses.append(
                f"{name!r} has a schedule, but the state does not say how many steps have been "
                f"taken. Add that as '{name}/count' to `export_state`'s dict, as an int32"
            )
        transfer.values[field] = Saved.of(np.array([steps or 0], np.int32))


def _join_injection(transfer: Transfer) -> None:
    """Optax's `inject_hyperparams` counts the steps, and again for each of its schedules."""
    for field in schedule_counts(transfer):
        owner, is_injected, _ = field.partition("hyperparams_states/")
        if is_injected and f"{owner}count" in transfer.values:
            transfer.values.setdefault(field, transfer.values[f"{owner}count"])


def _restart_schedules(transfer: Transfer, problems: Problems) -> None:
    own = transfer.stage.node.stage
    if transfer.stage.is_opaque:
        clocks = schedule_counts(transfer)
    elif own.has_schedule or own._schedules():
        clocks = [x for x in _CLOCKS if x in transfer.values]
        if clocks and transfer.has_slots:
            problems.wrong_counts.append(
                f"the schedule of {transfer.name!r} cannot restart, because its slots go by the "
                "same count. Shift the schedule by the steps taken instead."
            )
    else:
        clocks = []
    transfer.restart(*clocks)
    transfer.values |= dict.fromkeys(clocks, Saved.of(np.zeros(1, np.int32)))


def _steps_taken(saved: Values, stage: str) -> int | None:
    """The step that the run has reached in the group of `stage`, as `metrics` counts it."""
    counts = {
        name: x["count"] for name, x in saved.items() if "count" in x and is_count(x["count"])
    }
    near = [name for name in counts if group_of(name) == group_of(stage)] or list(counts)
    rates = [name for name in near if "learning_rate" in saved[name]]
    return min((_whole(counts[name]) for name in rates or near), default=None)


def _whole(count: Saved) -> int:
    return int(count.read().max())


def copied_scalar(field: str, scalars: Collection[str]) -> str | None:
    """Which of a stage's `scalars` this entry is one leaf's copy of, if any."""
    slot = field.partition("/")[0]
    scalar = slot.removeprefix(_PER_LEAF)
    return scalar if slot not in (scalar, field) and scalar in scalars else None


def _wrong_ages(transfer: Transfer, saved: Values) -> str | None:
    """The error if a leaf would stand under a count that is not its own age."""
    name, rule, values = transfer.name, transfer.stage.node.stage, transfer.values
    origins = {path: saved[record.name] for path, record in transfer.kept.items()}
    fresh = {field: path for field, path in transfer.paths.items() if field not in values}
    if isinstance(rule, Foreign):
        return _late_in_foreign(name, rule, values, fresh)
    if not (rule.depends_on_count and "count" in values):
        return None
    shared = _whole(values["count"])
    if shared and (added := [f"{name}/{x}" for x, path in fresh.items() if path in origins]):
        return (
            f"{quoted(added)} would start from nothing, but their leaves keep their step counts "
            f"in {name!r}, so their bias correction would be wrong. Undo the edit, or start the "
            "stage afresh: delete its entries from `export_state`'s dict, and pass that to "
            "`import_state` with `partial=True`."
        )
    if any(field.startswith(f"{COUNT}/") for field in (*values, *fresh)):
        return None
    ages = dict.fromkeys(fresh.values(), 0)
    for path, origin in origins.items():
        ages[path] = _whole(origin.get(f"{COUNT}/{path}") or origin.get("count") or values["count"])
    others = {path: age for path, age in ages.items() if age != shared}
    return _other_ages(name, rule, shared, others) if others else None


def is_count(value: Saved) -> bool:
    return not value.shape and np.issubdtype(value.dtype, np.signedinteger)


def _late_in_foreign(
    name: str, stage: Foreign, values: Mapping[str, Saved], fresh: Mapping[str, str]
) -> str | None:
    """Its code cannot be read, so any count beside or above a slot may correct that slot."""
    for field, value in values.items():
        if is_count(value) and (count := _whole(value)):
            late = {path: 0 for slot, path in fresh.items() if slot.startswith(group_of(field))}
            if late:
                return _other_ages(name, stage, count, late)
    return None


def _other_ages(name: str, stage: Stage, shared: int, ages: Mapping[str, int]) -> str:
    """The error for leaves that have taken `ages` steps, under the count `shared`."""
    fix = "Put `count_per_leaf()` before it in a `gradtx.chain`, so that each leaf keeps its own."
    if isinstance(stage, Foreign) or (isinstance(stage, Rule) and has_measure(stage)):
        fix = (
            "`count_per_leaf()` cannot serve this stage, so give those leaves one of their own, as "
            "in `gradtx.chain(gradtx.masked(tx, ~late), gradtx.masked(tx, late))` with a selector "
            "`late`."
        )
    return (
        f"{quoted(ages)} have taken {quoted(sorted(set(ages.values())))} steps, but {name!r} has "
        f"one count for all its leaves, which is {shared}, so their steps would have the wrong "
        f"size. {fix}"
    )
