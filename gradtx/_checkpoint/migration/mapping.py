"""What becomes of each entry of the old state. Only scalars are read to decide that."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx._checkpoint import counts, roles, units
from gradtx._checkpoint.forms import Held
from gradtx._checkpoint.index import StateEntry, only_reports
from gradtx._checkpoint.migration.devices import on_every_host
from gradtx._checkpoint.migration.masters import remainders
from gradtx._checkpoint.migration.renaming import Rename, successors
from gradtx._checkpoint.migration.report import MigrationReport
from gradtx._checkpoint.names import of_replica
from gradtx._checkpoint.sources import MOST, Source
from gradtx._checkpoint.view import StateView
from gradtx._spec.errors import Misuse, listing
from gradtx._storage.formats import Plain


class StateMapping:
    """A `Source` whose checkpoint is the old state under its new names, and the report on it."""

    def __init__(self, old: StateView, new: StateView, rename: Rename, partial: bool) -> None:
        self.old, self.new, self.report = old, new, MigrationReport()
        self.successors = successors(old.index.tree, new.index.tree, rename)
        self.olds: dict[str, tuple[StateEntry, int]] = {}
        """The old entries that may go on, by their names with the new paths."""
        self.residuals = {x.name for view in (old, new) for x in remainders(view.index).values()}
        self.source = Source(new, self._entries(), self._old_roles(), regroup=True)
        self.doubts, self.problems = self.source.doubts, list[str]()
        misread = [f"units of {stage!r}: {why}" for stage, why in self.source.misread.items()]
        self.source.restart()
        used = set[str]()
        for site in new.index.sites:
            for i, name in enumerate(site.names):
                if name not in self.residuals:
                    used.add(self._account_for(site, i))
        self._check(self._dropped(used), misread, partial)
        # Entries that only report, as tracked norms do, would bury those that matter.
        for names, view in (self.report.started, new), (self.report.dropped, old):
            sites = [x for x in view.index.sites if only_reports(view.index.stages[x.stage].stage)]
            reports = {name for site in sites for name in site.names}
            names[:] = [name for name in names if name not in reports]

    def found(self, site: StateEntry, i: int) -> list[Any]:
        """What a new entry continues: one `Held`, an array for each replica, or nothing."""
        return self.source.entries.get(site.stage, {}).get(_field(site, i), [])

    def held(self, site: StateEntry, i: int) -> Held:
        return Held(self.old.form(site), [self.old.arrays[x] for x in site.parts], np.int32(i))

    def _entries(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for site in self.old.index.sites:
            values = None if site.layout.shape else self.old.read(site, on_every_host)
            for i, name in enumerate(site.names):
                at = self.successors.get(site.params[i]) if site.params else None
                if name in self.residuals or (site.params and at is None):
                    continue
                was = self.old.index.paths[site.params[i]] if site.params else ""
                if at is not None and name.endswith(f"/{was}"):
                    name = name.removesuffix(was) + self.new.index.paths[at]
                self.olds[name] = site, i
                if values is None:
                    arrays[name] = self.held(site, i)
                    continue
                for replica, x in enumerate(values):
                    arrays[of_replica(name, replica) if len(values) > 1 else name] = x[i, ...]
        return arrays

    def _old_roles(self) -> list[roles.Role]:
        was, now = self.old.index.paths, self.new.index.paths
        paths = {was[a]: now[b] for a, b in self.successors.items() if b is not None}
        return [
            dataclasses.replace(
                x,
                leaves=frozenset(paths[p] for p in x.leaves if p in paths),
                matrices={paths[p]: axes for p, axes in x.matrices.items() if p in paths},
            )
            for x in roles.describe(self.old.index, self.old.replicas)
        ]

    def _account_for(self, site: StateEntry, i: int) -> str:
        """Reports on one new entry, and returns the name of the old one that it continues."""
        name, field, report = site.names[i], _field(site, i), self.report
        if not self.found(site, i):
            report.started.append(name)
            return ""
        key = f"{self.source.origin(site.stage, field)}/{field}"
        if key not in self.olds:
            report.converted[name] = "from its stage's scalars"
            return ""
        (was, j), x = self.olds[key], self.found(site, i)[0]
        if was.names[j] != name:
            report.moved[name] = was.names[j]
        if field.startswith("hyperparams") and np.any(was.first(j) != site.first(i)):
            self.doubts.append(
                f"{name!r} keeps its value from the old state, although `new_tx` was built with "
                f"{site.first(i)}. To change it, call `set_hyperparams` on the result."
            )
        dtype = self.new.dtype(site)
        if x.dtype != dtype and not all(jnp.issubdtype(d, jnp.floating) for d in (x.dtype, dtype)):
            self.problems.append(f"dtype of {name!r}: expected {dtype}, but found {x.dtype}")
        changes = [f"{_format(self.old, was)} to {_format(self.new, site)}"]
        changes = changes if _format(self.old, was) != _format(self.new, site) else []
        if getattr(x, "factor", None) is not None:
            changes.append(f"times {x.factor:g}")
        if changes:
            report.converted[name] = " and ".join(changes)
        if self._has_grown(was, j, site, i):
            report.padded[name] = f"{x.shape} to {site.layout.shape}"
        elif not changes:
            report.kept.append(name)
        return was.names[j]

    def _has_grown(self, was: StateEntry, j: int, site: StateEntry, i: int) -> bool:
        old, new = was.layout.shape, site.layout.shape
        # A slot of another shape, such as a row's mean, may stay as long when its parameter grows.
        if was.params and site.params and (old or new) and not was.mirrors:
            before = np.shape(self.old.index.tree.values[was.params[j]])
            is_same = old == new and before == np.shape(self.new.index.tree.values[site.params[i]])
        else:
            is_same = old == new
        if not is_same and not (was.mirrors and site.mirrors and fits_into(old, new)):
            why = (
                "it can only grow"
                if was.mirrors and site.mirrors
                else "it is not shaped like its parameter, and cannot be padded"
            )
            found = f"expected {new}, but found {old}"
            found = found if old != new else "its parameter's has changed"
            self.problems.append(
                f"shape of {site.names[i]!r}: {found}, and {why}. To start that parameter afresh, "
                "give it `None` in `rename`"
            )
        return not is_same

    def _dropped(self, used: set[str]) -> dict[str, list[str]]:
        """Reports the old entries that nothing continues. Returns those that are losses."""
        losses: dict[str, list[str]] = {"gone": [], "unused": []}
        stepped = self._stepped()
        for site in self.old.index.sites:
            stage, saved = (
                self.old.index.stages[site.stage].stage,
                self.source.saved.get(site.stage, {}),
            )
            is_spent = stage.name == "accumulate" and not units.is_mid_window(saved)
            for i, name in enumerate(site.names):
                if name in used or name in self.residuals:
                    continue
                self.report.dropped.append(name)
                is_count = counts.copied_scalar(_field(site, i), saved)
                if is_spent or is_count or only_reports(stage) or stage.name == "zero_nans":
                    continue
                if site.params and site.params[i] not in self.successors:
                    losses["gone"].append(self.old.index.tree.paths[site.params[i]])
                elif (
                    self.successors[site.params[i]] in stepped if site.params else site.layout.shape
                ):
                    losses["unused"].append(name)
        return losses

    def _stepped(self) -> set[int]:
        """The new parameters that are not frozen."""
        index = self.new.index
        rules = {x for x in roles.holders(index) if not index.stages[x].stage.governs}
        places = [
            x
            for x in index.places
            if x[1].stage.descends or x[0] in rules or x[1].stage.name == "foreign"
        ]
        return {at for _, _, members in places for at in members}

    def _check(self, losses: dict[str, list[str]], misread: list[str], partial: bool) -> None:
        gaps = []
        if gone := list(dict.fromkeys(losses["gone"])):
            gaps.append(
                f"`new_params` lacks {listing(gone, MOST)}. Give `rename` their new paths, or "
                "`None` to drop their state"
            )
        if losses["unused"]:
            gaps.append(
                "no stage of `new_tx`, or more than one, could take "
                + listing(losses["unused"], MOST)
            )
            if any(name.startswith("foreign") for name in losses["unused"]):
                gaps[-1] += ". `from_optax` converts the state of Optax's own transforms"
        more = len(self.problems) - MOST
        lines = self.problems[:MOST] + [f"the shape or dtype of {more} more"] * (more > 0)
        if not partial and (gaps or misread):
            lines += [
                *gaps,
                *misread,
                "`partial=True` drops that state, and starts the new afresh.",
            ]
        if lines:
            raise Misuse("the state cannot be carried over." + "".join(f"\n  {x}" for x in lines))
        self.source.check_counts()
        self._note_late_starts()

    def _note_late_starts(self) -> None:
        source, started = self.source, set(self.report.started)
        knows_step = any("count" in entries for entries in source.saved.values())
        for name, node in self.new.index.stages.items():
            if node.stage.has_schedule and not knows_step:
                self.doubts.append(
                    f"The old state has no count, so the schedule of {name!r} starts from step 0."
                )
            if node.stage.name != "accumulate":
                continue
            late = [x for x in source.needed[name] if f"{name}/{x}" in started and "/" in x]
            if late and units.is_mid_window(source.entries.get(name, {})):
                self.doubts.append(
                    f"{name!r} is in the middle of a window, whose earlier gradients "
                    f"{listing(late)} lack. Migrate between windows to avoid that."
                )


def fits_into(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return len(old) == len(new) and all(a <= b for a, b in zip(old, new, strict=True))


def _field(site: StateEntry, i: int) -> str:
    return site.names[i][len(site.stage) + 1 :]


def _format(view: StateView, site: StateEntry) -> str:
    return (site.format or Plain(view.dtype(site))).name
