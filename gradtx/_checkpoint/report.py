"""What a migration did."""

import dataclasses

import numpy as np

from gradtx._chain.program import Node
from gradtx._checkpoint.checkpoint import Checkpoint
from gradtx._checkpoint.forms import Form, Saved
from gradtx._checkpoint.records import Values, scalars_in
from gradtx._checkpoint.table import StateTable
from gradtx._checkpoint.transfer import Transfer
from gradtx._spec.errors import quoted
from gradtx._storage.formats import Plain
from gradtx._wrappers.injection import Injection


@dataclasses.dataclass(frozen=True)
class MigrationReport:
    """What `migrate_state` did with each entry, by the names that `export_state` gives them.

    `str` gives a few lines for a log.

    Attributes:
        kept: New entries that have an old one's values.
        converted: Those whose values went into another format or unit, each with a description.
        padded: Those that have grown, each with both shapes. One may be converted as well.
        started: Those that start afresh.
        dropped: Old entries that nothing continues.
        moved: The old name of each new entry that had another.
        rounded: The parameters whose float32 weights do not come through in full, because the new
            parameters and the new state do not add up to them.
        rates_before: By stage, the learning rate that the old chain would have used next.
        rates_after: The same for the new chain.
    """

    kept: list[str] = dataclasses.field(default_factory=list)
    converted: dict[str, str] = dataclasses.field(default_factory=dict)
    padded: dict[str, str] = dataclasses.field(default_factory=dict)
    started: list[str] = dataclasses.field(default_factory=list)
    dropped: list[str] = dataclasses.field(default_factory=list)
    moved: dict[str, str] = dataclasses.field(default_factory=dict)
    rounded: list[str] = dataclasses.field(default_factory=list)
    rates_before: dict[str, float] = dataclasses.field(default_factory=dict)
    rates_after: dict[str, float] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"migrate_state kept {len(self.kept)} entries."]
        for verb, changes in ("converted", self.converted), ("padded", self.padded):
            for change in dict.fromkeys(changes.values()):
                names = [name for name, x in changes.items() if x == change]
                lines.append(f"{verb} {len(names)}, {change}: {quoted(names, 4)}")
        for verb in "started", "dropped", "moved", "rounded":
            if names := getattr(self, verb):
                lines.append(f"{verb} {len(names)}: {quoted(names, 4)}")
        if self.rates_before or self.rates_after:
            lines.append(
                f"rate: {_rates(self.rates_before)} before, {_rates(self.rates_after)} after"
            )
        return "\n  ".join(lines)


def _rates(rates: dict[str, float]) -> str:
    if len(rates) == 1:
        return f"{next(iter(rates.values())):g}"
    return " and ".join(f"{x:g} in {name!r}" for name, x in rates.items()) or "unknown"


def account(report: MigrationReport, saved: Checkpoint, transfers: list[Transfer]) -> None:
    """Adds what each stage was given. Slots that only report would bury those that matter."""
    used = set()
    for transfer in transfers:
        for field, (entry, _) in transfer.members.items():
            name = f"{transfer.name}/{field}"
            if was := transfer.origins.get(field):
                used.add(old := f"{was.name}/{field}")
                if (old := saved.old_names.get(old, old)) != name:
                    report.moved[name] = old
                _account_for(report, name, transfer.values[field], entry.form)
            elif field in transfer.paths and field in transfer.values:
                report.converted[name] = "from its stage's scalars"
            elif field not in transfer.paths or transfer.has_slots:
                report.started.append(name)
    for record in saved.records:
        fields = [
            x for x in saved.values.get(record.name, ()) if not (record.is_disposable and "/" in x)
        ]
        names = [f"{record.name}/{field}" for field in fields]
        report.dropped.extend(saved.old_names.get(x, x) for x in names if x not in used)


def _account_for(report: MigrationReport, name: str, value: Saved, form: Form) -> None:
    before, after = ((x.format or Plain(x.layout.dtype)).name for x in (value.form, form))
    changes = [f"{before} to {after}"] if before != after else []
    if value.factor is not None:
        changes.append(f"times {value.factor:g}")
    if changes:
        report.converted[name] = " and ".join(changes)
    if value.shape != form.layout.shape:
        report.padded[name] = f"{value.shape} to {form.layout.shape}"
    elif not changes:
        report.kept.append(name)


def next_rates(table: StateTable, values: Values) -> dict[str, float]:
    """By stage, the learning rate of the next step. Of several, as in a sweep, the largest."""
    rates, injected = {}, set[Node]()
    for stage in table.in_order:
        own, saved = stage.node.stage, scalars_in(values.get(stage.name, {}))
        count = np.int32(saved["count"].max() if "count" in saved else 0)
        settings = {k: x for k, x in own.settings(stage.flow).items() if k[-1] == "learning_rate"}
        if settings:
            keys, rate = next(iter(settings.items()))
            if rate is not None:
                entry = next(x for x in stage.entries if x.keys == stage.keys + keys)
                rate = saved.get(entry.fields[0], rate)
            elif isinstance(own, Injection) and "learning_rate" in own.schedules:
                rate = own.schedules["learning_rate"](count)
            injected.update(stage.node.inner.everything())
        elif stage.node not in injected and (own.descends or (own.has_schedule and own._negates)):
            fields = own.at(count).fields()
            rate = fields.get("learning_rate", fields.get("step_size"))
        else:
            continue
        if rate is not None:
            rates[stage.name] = float(np.max(np.abs(rate)))
    return rates
