"""The chain of a checkpoint from release 0.1.0 or 0.2.0, which say less about it than today's."""

import re
from collections.abc import Mapping
from typing import Any

from gradtx._chain.transform import Transform
from gradtx._checkpoint.names import kind_of, paths_in
from gradtx._checkpoint.records import UNKNOWN, Record, Values, describe
from gradtx._checkpoint.table import StateTable
from gradtx._spec.errors import Misuse

ADVICE = (
    "This checkpoint does not describe its chain in full. Pass the optimizer that stored it as "
    "`saved_from=`."
)


def check_unedited(saved: str, tx: Transform) -> None:
    """A file of 0.1.0 has only the optimizer's `repr`, so it cannot show what an edit means."""
    if re.sub(r" at 0x\w+", "", saved) != re.sub(r" at 0x\w+", "", repr(tx)):
        raise Misuse(f"release 0.1.0 saved it from {saved[:500]}, which is not `tx`. {ADVICE}")


def records_from(old: StateTable, values: Values, table: StateTable) -> list[Record]:
    """Those of the chain that is said to have stored `values`."""
    return [_with_replicas(record, values, table) for record in describe(old, values)]


def records_of(data: Mapping[str, Any] | None, values: Values, table: StateTable) -> list[Record]:
    """From what 0.2.0 recorded. It recorded nothing where all slots held plain gradients."""
    now = {record.name: record for record in describe(table)}
    stages: list[Any] = data["stages"] if data else [{"name": name} for name in values]
    everything, records = _paths_with_slots(values, table), []
    for stage in stages:
        record = from_name(str(stage["name"]), values, table)
        leaves = now[record.name].leaves if record.name in now else table.trained
        if data:
            mask = stage["leaves"]
            leaves = everything if mask is None else frozenset(data["masks"][mask])
            convention = dict.fromkeys(leaves, stage["convention"]) if stage["convention"] else {}
            record = record.replace(
                kind=stage["kind"],
                digest=stage["settings"],
                output_units=stage["effect"],
                negates=stage["negates"],
                slot_units=convention | dict(stage.get("matrices", {})),
                replicas=stage["replicas"],
            )
        else:
            leaves = _paths_with_slots({"": values[record.name]}, table, otherwise=leaves)
        record = record.replace(leaves=leaves)
        record = record.replace(settings=_settings(record, values.get(record.name, {}), now))
        is_averaged_later = record.name in now and now[record.name].per_replica
        per_replica = is_averaged_later or (record.replicas or 1) > 1
        records.append(_with_replicas(record.replace(per_replica=per_replica), values, table))
    return records


def from_name(name: str, values: Values, table: StateTable) -> Record:
    """What a stage's name alone tells of it."""
    kind, own = kind_of(name), values.get(name, {})
    is_idle = kind == "accumulate" and "mini_step" in own and not own["mini_step"].read().any()
    return Record(
        name,
        kind,
        table.trained,
        unscales=kind in ("dynamic_loss_scale", "static_loss_scale"),
        is_disposable=is_idle or kind in ("track_norms", "zero_nans"),
        replicas=None,
    )


def _settings(
    record: Record, values: Mapping[str, Any], now: Mapping[str, Record]
) -> dict[str, Any]:
    if record.kind == "static_loss_scale" and "loss_scale" in values:
        return {"loss_scale": values["loss_scale"].read()[0].item()}
    if record.kind == "reduce_on_plateau":
        return {"plateau_scale": 1.0}
    if record.kind != "inject_hyperparams":
        return {}
    for same in now.values():
        if same.digest == record.digest or (not record.digest and same.name == record.name):
            return dict(same.settings)
    return {field: UNKNOWN for field in values if field.startswith("hyperparams.")}


def _with_replicas(record: Record, values: Values, table: StateTable) -> Record:
    """Unless its own values show another number of replicas, it had as many as `table`."""
    if record.replicas is not None:
        return record
    copies = max((x.form.copies for x in values.get(record.name, {}).values()), default=1)
    return record.replace(replicas=copies if record.per_replica and copies > 1 else table.replicas)


def _paths_with_slots(
    values: Values, table: StateTable, otherwise: frozenset[str] | None = None
) -> frozenset[str]:
    ends = {
        end
        for own in values.values()
        for field in own
        if "/" in field
        for end in paths_in(field)[1:]
    }
    return table.trained & ends or otherwise or table.trained
