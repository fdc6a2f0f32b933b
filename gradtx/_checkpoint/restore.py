"""Placing a checkpoint in a state: each value goes exactly where it belongs, or is refused."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from gradtx._checkpoint import counts, old_layouts
from gradtx._checkpoint.checkpoint import Checkpoint
from gradtx._checkpoint.forms import Form, Saved
from gradtx._checkpoint.matching import follow_parameters, match_stages
from gradtx._checkpoint.names import paths_in
from gradtx._checkpoint.placing import has_equal_copies
from gradtx._checkpoint.records import UNKNOWN, Record, describe, scalars_in
from gradtx._checkpoint.table import StateTable
from gradtx._checkpoint.transfer import Problems, Transfer
from gradtx._checkpoint.units import change_of_units
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, quoted, warn
from gradtx._storage.formats import Shape

MOST = 20  # Entries named for each kind of problem. The rest are counted.
_MIGRATE = "To convert it, load it as it was stored and call `migrate_state`"


class Options(NamedTuple):
    partial: bool
    """Whether state may be lost."""
    is_migration: bool = False
    """Whether parameters and stages are expected to start, grow, be frozen or change dtype."""
    restart_schedules: bool = False
    made: Mapping[str, Callable[[], Saved | None]] = {}
    """By name, values that the caller works out itself when they are needed."""


def restore(
    saved: Checkpoint, table: StateTable, options: Options
) -> tuple[PyTree, list[Transfer]]:
    """A state like the table's, and what each stage was given. It may keep the values' memory."""
    fit = _Fit(saved, table, options)
    missing, lost = fit.missing(), fit.lost()
    fit.check(missing, lost)
    notes = {"Started afresh": missing, "Dropped": lost}
    if any(notes.values()) and not options.is_migration:
        warn(" ".join(f"{key}: {quoted(x, MOST)}." for key, x in notes.items() if x))

    def value_of(stage: str, field: str) -> Saved | None:
        make = options.made.get(f"{stage}/{field}")
        return make() if make else fit.transfers[stage].values.get(field)

    return table.write(value_of), list(fit.transfers.values())


class _Fit:
    """Decides what each stage of the table gets, and lists what does not fit."""

    def __init__(self, saved: Checkpoint, table: StateTable, options: Options) -> None:
        self.saved, self.table, self.options, self.problems = saved, table, options, Problems()
        self.was, chain = {record.name: record for record in saved.records}, describe(table)
        self.sources = match_stages(saved.values, saved.records, table, chain)
        origins = follow_parameters(saved.values, saved.records, table, self.sources)
        self.transfers = {
            x.name: self._transfer(x, origins[x.name]) for x in chain if x.name in origins
        }
        self.superseded = set[tuple[str, str]]()
        """The saved values, by stage and field, that have no place because another has it."""
        self.misread = set[str]()
        """The stages, on both sides, whose units differ."""

        for transfer in self.transfers.values():
            self._fit_scalars(transfer)
            self._fit_settings(transfer)
            self._fit_copies(transfer)
            self._fit_shapes(transfer)
        loss_scale = self._loss_scale()
        for transfer in self.transfers.values():
            if change := change_of_units(transfer, saved, chain, table, loss_scale):
                self.problems.losses.append(f"units of {transfer.name!r}: {change}")
                self.misread |= {transfer.name, *(x.name for x in transfer.origins.values())}
                transfer.restart(*transfer.members)
            counts.fit_counts(transfer, saved.values, options.restart_schedules, self.problems)

    def _transfer(self, record: Record, origins: Mapping[str, str]) -> Transfer:
        stage, made = self.table.stages[record.name], self.options.made
        members = {k: x for k, x in stage.members().items() if f"{stage.name}/{k}" not in made}
        paths = {k: self.table.paths[x.params[i]] for k, (x, i) in members.items() if x.params}
        values = {field: self.saved.values[old][field] for field, old in origins.items()}
        return Transfer(
            stage, record, members, paths, values, {k: self.was[x] for k, x in origins.items()}
        )

    def _fit_scalars(self, transfer: Transfer) -> None:
        """Works out the scalars that the saved stage had no need to keep."""
        old = self.sources.get(transfer.name)
        if old is None or transfer.members.keys() <= transfer.values.keys():
            return
        found = {tuple(k.split("/")): x for k, x in scalars_in(self.saved.values[old]).items()}
        wanted = [
            tuple(field.split("/")) for field in transfer.members if field not in transfer.paths
        ]
        today = old_layouts.with_todays_scalars(found, wanted)
        self.superseded |= {(old, "/".join(path)) for path in found.keys() - today.keys()}
        for path in today.keys() - found.keys():
            dtype = transfer.members["/".join(path)][0].form.layout.dtype
            transfer.values["/".join(path)] = Saved.of(np.asarray(today[path], dtype).reshape(-1))

    def _fit_settings(self, transfer: Transfer) -> None:
        """An argument that the user has changed wins. Otherwise the saved value does."""
        for field, first in transfer.record.settings.items():
            if field not in transfer.origins or _equals(value := transfer.values[field], first):
                continue
            was = transfer.origins[field]
            before = was.settings.get(field, first)
            if before == UNKNOWN and first is not None:
                self.problems.losses.append(
                    f"'{transfer.name}/{field}' is built as {first}, but was saved as "
                    f"{value.read()[0]}, which may have been set during the run"
                )
            if not _is_same_setting(before, first, value.dtype):
                self.superseded.add((was.name, field))
                transfer.restart(field)

    def _fit_copies(self, transfer: Transfer) -> None:
        """Replicas may be averaged. The runs of a sweep have to stay apart."""
        for field, was in transfer.origins.items():
            value, form = transfer.values[field], transfer.members[field][0].form
            pieces = value.form.pieces
            if value.form.copies == 1 or value.is_replicated:
                continue
            if was.per_replica and pieces <= (was.replicas or pieces):
                stay_apart = form.per_replica and form.copies == value.form.copies
                transfer.values[field] = value.replace(is_averaged=not stay_apart)
                continue
            are_same_runs = pieces == form.pieces and was.replicas == transfer.record.replicas
            if not (are_same_runs or has_equal_copies(value)):
                self.problems.misfits.append(
                    f"'{transfer.name}/{field}' differs between {value.form.copies} runs, as in a "
                    "sweep under `vmap`. Pass a state with the same leading axes as `like`"
                )

    def _fit_shapes(self, transfer: Transfer) -> None:
        for field, was in list(transfer.origins.items()):
            name, form = f"{transfer.name}/{field}", transfer.members[field][0].form
            problem = self._misfit(name, transfer.values[field], form, transfer.paths.get(field))
            if problem and was.is_disposable:
                transfer.restart(field)
            elif problem:
                self.problems.misfits.append(problem)

    def _misfit(self, name: str, value: Saved, form: Form, path: str | None) -> str | None:
        shape, dtype, may_change = form.layout.shape, form.layout.dtype, self.options.is_migration
        # A slot of another shape, such as a row's mean, may stay as long when its parameter grows.
        if value.shape != shape or (shape and path in self.saved.resized):
            found = f"shape of {name!r}: expected {shape}, but found {value.shape}"
            fix = "To start that parameter afresh, give it `None` in `rename`"
            if not may_change:
                return f"{found}. {_MIGRATE}"
            if not (value.form.mirrors and form.mirrors):
                return f"{name!r} is not shaped like its parameter, and cannot be padded. {fix}"
            if not fits_into(value.shape, shape):
                return f"{found}, and it can only grow. {fix}"
        if value.dtype == dtype:
            return None
        are_real = all(jnp.issubdtype(x, jnp.floating) for x in (value.dtype, dtype))
        is_compression = path is not None and min(value.dtype.itemsize, dtype.itemsize) < 4
        if are_real and (is_compression or may_change):
            return None
        found = f"dtype of {name!r}: expected {dtype}, but found {value.dtype}"
        return found if may_change or path is None else f"{found}. {_MIGRATE}"

    def _loss_scale(self) -> float:
        for transfer in self.transfers.values():
            if transfer.record.unscales:
                entry, _ = transfer.members["loss_scale"]
                kept = transfer.values.get("loss_scale")
                scale = kept.read()[0] if kept else entry.first_value(0, self.table.params)
                return float(np.asarray(scale))
        return 1.0

    def missing(self) -> list[str]:
        """The entries that matter, and that would start afresh unasked."""
        names = []
        for transfer in (x for x in self.transfers.values() if x.has_slots):
            needed = [field for field in transfer.members if field not in transfer.record.settings]
            if self.options.is_migration and transfer.stage.is_opaque:
                needed = counts.schedule_counts(transfer)
            elif self.options.is_migration:  # Slots may start, but not a scalar beside old ones.
                needed = [x for x in needed if x not in transfer.paths] if transfer.kept else []
            names += [f"{transfer.name}/{x}" for x in needed if x not in transfer.values]
        return names

    def lost(self) -> list[str]:
        """The saved values that matter, and that nothing continues."""
        used = {(was.name, x) for own in self.transfers.values() for x, was in own.origins.items()}
        frozen = frozen_paths(self.table) if self.options.is_migration else frozenset()
        return [
            f"{name}/{field}"
            for name, values in self.saved.values.items()
            for field in values
            if (name, field) not in used
            and (name, field) not in self.superseded
            and _matters(self.was[name], values, field)
            and frozen.isdisjoint(_owners(self.was[name], field))
        ]

    def check(self, missing: list[str], lost: list[str]) -> None:
        losses = [] if self.options.partial else self._losses(missing, lost)
        lines = losses + self.problems.misfits[:MOST]
        if (more := len(self.problems.misfits) - MOST) > 0:
            lines.append(f"the shape or dtype of {more} more")
        if lost and self._is_another_model():
            lines.append(
                f"none of its parameters is among {quoted(sorted(self.table.trained))}. Pass "
                "`params` with the same nesting as before, or rename them with `migrate_state`"
            )
        if lines:
            advice = [self.saved.advice.strip()] if self.saved.advice else []
            if losses and not self._is_another_model():
                advice.append("`partial=True` drops that state, and starts the new afresh.")
            raise Misuse(
                "the state does not fit this optimizer and these parameters."
                + "".join(f"\n  {line}" for line in lines)
                + "".join(f"\n{line}" for line in advice)
            )
        if self.problems.wrong_counts:
            raise Misuse("\n".join(self.problems.wrong_counts))

    def _losses(self, missing: list[str], lost: list[str]) -> list[str]:
        lines, told = list(self.problems.losses), tuple(f"{x}/" for x in self.misread)
        missing, lost = ([x for x in names if not x.startswith(told)] for names in (missing, lost))
        changed = [f"{x.name}/{field}" for x in self.saved.records for field in x.settings]
        if changed := [name for name in changed if name in lost]:
            lines.append(
                f"{quoted(changed)} may have changed during the run, and no one stage takes it. If "
                "the new chain has the value that you want, it can be dropped"
            )
            lost = [name for name in lost if name not in changed]
        gone = [x for x in self.was if x not in self.sources.values() and _is_named_in(lost, x)]
        new = [name for name, x in self.transfers.items() if not x.kept]
        kinds = {self.was[x].kind for x in gone}
        if rivals := [
            x for x in new if x not in self.sources and self.transfers[x].record.kind in kinds
        ]:
            lines.append(
                f"it is not certain which of the saved {quoted(gone)} goes to which of "
                f"{quoted(rivals)}. With `named_chain`, give each stage the name that it continues"
            )
        elif (new := [x for x in new if _is_named_in(missing, x)]) or gone:
            lines.append(
                f"algorithm: expected the slots of {quoted(new) or 'no other stage'}, but found "
                f"those of {quoted(gone) or 'no other stage'}"
            )
        if missing:
            lines.append(f"missing: {quoted(missing, MOST)}")
        if lost:
            lines.append(f"unexpected: {quoted(lost, MOST)}")
            lines += old_layouts.advice(tuple(name.split("/")) for name in lost)
        if "foreign" in kinds:
            lines.append("`from_optax` converts the state of Optax's own transforms")
        return lines

    def _is_another_model(self) -> bool:
        owners = {
            path
            for name, values in self.saved.values.items()
            for field in values
            for path in _owners(self.was[name], field)
            if path in self.was[name].leaves or self.was[name].kind != "foreign"
        }
        has_slots = any(x.paths for x in self.transfers.values())
        return has_slots and bool(owners) and self.table.trained.isdisjoint(owners)


def _matters(record: Record, values: Mapping[str, Saved], field: str) -> bool:
    """Whether it is a slot, or a setting that has changed during the run."""
    value = values[field]
    if field in record.settings:
        return record.settings[field] is not None and not _equals(value, record.settings[field])
    if record.is_disposable or counts.is_count(value) or counts.copied_scalar(field, values):
        return False
    return "/" in field or (record.kind == "foreign" and value.dtype != bool)


def _owners(record: Record, field: str) -> list[str]:
    """The paths of the parameters that a saved field may belong to."""
    if record.kind == "foreign":
        return paths_in(field)
    return paths_in(field)[1:2] if field not in record.settings else []


def frozen_paths(table: StateTable) -> frozenset[str]:
    """The parameters that meet no stage with slots, and no learning rate."""
    stages = [
        x
        for x in table.in_order
        if x.node.stage._negates is not False
        or (not x.node.wrapper and any(y.params for y in x.entries))
    ]
    return table.trained - {table.paths[at] for stage in stages for at in stage.positions}


def _is_named_in(names: list[str], stage: str) -> bool:
    return any(name.startswith(f"{stage}/") for name in names)


def _is_same_setting(a: object, b: object, dtype: np.dtype) -> bool:
    if a in (None, UNKNOWN) or b is None:
        return a == b
    return np.array_equal(np.asarray(a).astype(dtype), np.asarray(b).astype(dtype))


def _equals(value: Saved, setting: object) -> bool:
    """Whether all its copies have this setting."""
    return all(_is_same_setting(setting, x, value.dtype) for x in np.asarray(value.read()).tolist())


def fits_into(old: Shape, new: Shape) -> bool:
    return len(old) == len(new) and all(a <= b for a, b in zip(old, new, strict=True))
