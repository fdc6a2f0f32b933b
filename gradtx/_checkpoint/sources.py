"""A checkpoint's entries, fitted to the state of a chain that may have been edited since."""

import collections
import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.rule import Rule
from gradtx._checkpoint import counts, units
from gradtx._checkpoint.float8 import without_slots_of_statistics
from gradtx._checkpoint.index import StateEntry, only_reports
from gradtx._checkpoint.matching import Entries, Matching
from gradtx._checkpoint.names import kind_of, split_replica
from gradtx._checkpoint.nested_residuals import advice, with_residuals_moved_out
from gradtx._checkpoint.regrouping import follow_parameters
from gradtx._checkpoint.roles import (
    LOSS_SCALES,
    Role,
    around,
    describe,
    from_name,
    holders,
    loss_scale_after,
)
from gradtx._checkpoint.upgrade import added_since_release, with_norms_renamed
from gradtx._checkpoint.view import StateView
from gradtx._spec import numerics
from gradtx._spec.errors import Misuse, listing

MOST = 20  # Entries named for each kind of problem. The rest are counted.


class Source:
    """Gives each site of `view` its value, and lists what does not fit."""

    def __init__(
        self,
        view: StateView,
        arrays: dict[str, Any],
        roles: list[Role] | None,
        regroup: bool = False,
    ) -> None:
        """With `regroup`, a parameter's slots follow it into another stage of their kind."""
        self.view, self.index = view, view.index
        self.roles = describe(self.index, view.replicas)
        scopes = {role.name[: role.name.rfind("/") + 1] for role in roles or ()}
        self.scopes = sorted({*self.index.scopes, *scopes}, key=len, reverse=True)
        self.saved: dict[str, Entries] = {}
        for name, values in self._in_todays_places(_by_replica(arrays)).items():
            stage = self._stage(name)
            self.saved.setdefault(stage, {})[name[len(stage) + 1 :]] = values
        self.needed: dict[str, dict[str, tuple[StateEntry, int]]] = {}
        for site in self.index.sites:
            for i, name in enumerate(site.names):
                self.needed.setdefault(site.stage, {})[name[len(site.stage) + 1 :]] = site, i

        fields = {stage: x.keys() for stage, x in self.needed.items()}
        matching = Matching(self.saved, fields, roles, self.roles)
        self.source, self.doubts = matching.source, matching.doubts
        self.entries = {stage: dict(self.saved[old]) for stage, old in self.source.items()}
        self._bring_up_to_date()
        self.moved: dict[tuple[str, str], str] = {}
        """By stage and field, the saved stage that an entry comes from, if it may be another."""
        if regroup:
            self.moved = follow_parameters(self.saved, self.needed, self.source, self.entries)
        self._wrong_counts: dict[str, list[str]] = {}
        for stage in self.entries:
            self._fit_counts_and_reports(stage)
        # A stage that has only scalars, on both sides, may come, go or change its fields.
        self.ours = {site.stage for site in self.index.sites if not site.is_scalar}
        self.theirs = {stage for stage, entries in self.saved.items() if _has_slots(entries)}
        # So may one whose slots are only reports.
        reports = {name for name, node in self.index.stages.items() if only_reports(node.stage)}
        self.ours -= reports
        self.theirs -= {self.source.get(stage) for stage in reports}
        self.theirs -= {stage for stage in self.theirs if kind_of(stage) == "track_norms"}
        self.strict = self.ours | {x for x, old in self.source.items() if old in self.theirs}
        self.unexpected = self._unexpected()

        self.misread: dict[str, str] = {}
        """The stages whose slots would mean something else now, and why."""
        if roles is None:
            self._check_units(self._guessed_roles(list(arrays)), guessed=True)
        else:
            self._check_units(roles, guessed=False)

    @property
    def missing(self) -> list[str]:
        return [
            f"{stage}/{field}"
            for stage, fields in self.needed.items()
            for field in fields
            if stage in self.strict and field not in self.entries.get(stage, ())
        ]

    def origin(self, stage: str, field: str) -> str:
        """The saved stage that one of `entries` comes from."""
        return self.moved.get((stage, field), self.source[stage])

    def gaps(self) -> list[str]:
        """The problems that `partial=True` solves."""
        kept = {self.source.get(stage) for stage in self.ours}
        gone = sorted(self.theirs - kept)
        new = sorted(x for x in self.ours if self.source.get(x) not in self.theirs)
        missing, lines = self.missing, []
        if (gone or new) and (missing or self.unexpected):
            lines.append(
                f"algorithm: expected the slots of {listing(new) or 'no other stage'}, but found "
                f"those of {listing(gone) or 'no other stage'}"
            )
        if missing:
            lines.append(f"missing: {listing(missing, MOST)}")
        if self.unexpected:
            lines.append(f"unexpected: {listing(self.unexpected, MOST)}")
            lines += advice(tuple(name.split("/")) for name in self.unexpected)
        return lines + [f"units of {stage!r}: {why}" for stage, why in self.misread.items()]

    def misfits(self) -> list[str]:
        found: dict[str, list[str]] = {"shape": [], "dtype": []}
        for stage, entries in self.entries.items():
            for field, (site, i) in self.needed[stage].items():
                name, wanted = site.names[i], (site.layout.shape, self.view.dtype(site))
                for kind, expected in zip(found, wanted, strict=True):
                    for x in {getattr(x, kind) for x in entries.get(field, ())} - {expected}:
                        if kind == "dtype" and site.slot and _is_compression(x, expected):
                            continue
                        found[kind].append(
                            f"{kind} of {name!r}: expected {expected}, but found {x}"
                        )
        lines = []
        for kind, problems in found.items():
            lines += problems[:MOST]
            if len(problems) > MOST:
                lines.append(f"{kind} of {len(problems) - MOST} more")
        return lines

    def restart(self) -> None:
        """Starts whole stages afresh if they have no slot to keep: a count belongs to its slots."""
        for stage in [stage for stage in self.entries if stage in self.ours]:
            own, entries = self.index.stages[stage].stage, self.entries[stage]
            slots = [field for field, (site, _) in self.needed[stage].items() if not site.is_scalar]
            fresh = [field for field in slots if field not in entries]
            if stage in self.misread:
                self.doubts.append(f"{stage!r} starts afresh, because {self.misread[stage]}.")
                del self.entries[stage]
            elif isinstance(own, Rule) and len(fresh) == len(slots):
                del self.entries[stage]

    def check_counts(self) -> None:
        """After `restart`, refuses to put a leaf under a count that is not its own age."""
        problems = []
        for stage, entries in self.entries.items():
            fresh = {
                field: self.index.paths[site.params[i]]
                for field, (site, i) in self.needed[stage].items()
                if site.params and field not in entries
            }
            problems += self._wrong_counts.get(stage, [])
            problems += counts.late_starts(stage, self.index.stages[stage].stage, entries, fresh)
        if problems:
            raise Misuse("\n".join(problems))

    def values(self, site: StateEntry) -> np.ndarray:
        """What `StateView.build` takes. Replicas are averaged where they cannot stay apart."""
        copies, dtype, columns = self.view.copies(site), self.view.dtype(site), []
        entries = self.entries.get(site.stage, {})
        may_differ = site.unreduced_axes or not self.index.program.replica_axes
        for i, name in enumerate(site.names):
            found = entries.get(name[len(site.stage) + 1 :])
            found = found or [np.array(self._first(site, i), dtype)]
            is_as_many = len(found) == copies and may_differ
            columns.append(found if len(found) == 1 or is_as_many else [_mean(found)])
        if len(columns) == 1 and len(columns[0]) == 1:
            return columns[0][0].astype(dtype, copy=False)[None, None]
        rows = range(max(map(len, columns)))
        return np.array([[column[row % len(column)] for column in columns] for row in rows], dtype)

    def _in_todays_places(self, entries: Entries) -> Entries:
        """Drops and moves the slots that release 0.2.0 had where there are none now."""
        sites = {tuple(name.split("/")): site for site in self.index.sites for name in site.names}

        def zeros(path: tuple[str, ...]) -> list[np.ndarray]:
            return [np.zeros(sites[path].layout.shape, self.view.dtype(sites[path]))]

        found = {tuple(name.split("/")): values for name, values in entries.items()}
        found = with_residuals_moved_out(without_slots_of_statistics(found, sites), sites, zeros)
        return {"/".join(path): values for path, values in found.items()}

    def _bring_up_to_date(self) -> None:
        """Adds what release 0.1.0 did not keep, also for a chain that a foreign stage holds."""
        for stage, entries in self.entries.items():
            kind = self.index.stages[stage].stage.name
            if kind not in ("accumulate", "foreign"):
                continue
            # A window sums `value=` only for stages that use it, and those may come and go.
            if kind == "accumulate" and "value" not in self.needed[stage]:
                entries.pop("value", None)
            wanted = {
                (kind, *field.split("/")): jax.ShapeDtypeStruct(x.layout.shape, self.view.dtype(x))
                for field, (x, _) in self.needed[stage].items()
            }
            found = {(kind, *field.split("/")): values for field, values in entries.items()}
            added = {path: [x] for path, x in added_since_release(wanted).items()}
            found = with_norms_renamed(found, wanted)
            found |= {path: x for path, x in added.items() if path not in found}
            self.entries[stage] = {"/".join(path[1:]): values for path, values in found.items()}

    def _fit_counts_and_reports(self, stage: str) -> None:
        own, entries, needed = (
            self.index.stages[stage].stage,
            self.entries[stage],
            self.needed[stage],
        )
        if only_reports(own):
            shapes = {field: site.layout.shape for field, (site, _) in needed.items()}
            self.entries[stage] = {k: x for k, x in entries.items() if x[0].shape == shapes.get(k)}
        elif isinstance(own, Rule):
            origins = {field: self.saved[self.origin(stage, field)] for field in entries}
            self._wrong_counts[stage] = counts.fit_leaf_counts(stage, own, entries, needed, origins)

    def _unexpected(self) -> list[str]:
        targets, names = {old: stage for stage, old in self.source.items()}, []
        for old, fields in self.saved.items():
            stage = targets.get(old)
            if stage in self.strict:
                names += [f"{old}/{x}" for x in self.entries[stage] if x not in self.needed[stage]]
            elif old in self.theirs:
                names += [f"{old}/{x}".rstrip("/") for x in fields]
        return names

    def _holding(self) -> list[Role]:
        """Our stages that load something in the units of the gradients that reach them."""
        names = holders(self.index) & self.entries.keys()
        return [
            role
            for role in self.roles
            if role.name in names
            and (role.kind != "accumulate" or units.is_mid_window(self.entries[role.name]))
        ]

    def _check_units(self, old: list[Role], guessed: bool) -> None:
        by_name = {role.name: role for role in old}
        for now in self._holding():
            origins = {x for (stage, _), x in self.moved.items() if stage == now.name}
            for name in sorted({self.source[now.name], *origins} & by_name.keys()):
                self._compare_units(old, by_name[name], now, guessed)

    def _compare_units(self, old: list[Role], was: Role, now: Role, guessed: bool) -> None:
        change = units.change_of_units(old, was, self.roles, now, compare_settings=not guessed)
        if change and change.is_wrong:
            self.misread[now.name] = change.text
        elif change:
            self.doubts.append(
                f"The state of {now.name!r} is loaded as it is, but {change.text}. To start "
                "it afresh, delete its entries from `export_state`'s dict and pass "
                "`partial=True`."
            )
        if now.kind == "accumulate":
            self._convert_window(old, was, now)

    def _convert_window(self, old: list[Role], was: Role, now: Role) -> None:
        entries, scale = self.entries[now.name], 1.0
        if before := loss_scale_after(old, was):
            if "loss_scale" not in self.saved.get(before.name, ()):
                self.misread[now.name] = f"it holds scaled gradients, but not {before.name!r}"
                return
            scale /= self.saved[before.name]["loss_scale"][0].item()
        if after := loss_scale_after(self.roles, now):
            scale *= self.values(self.needed[after.name]["loss_scale"][0]).flat[0].item()
        ratio, doubt = units.replica_ratio(now.name, entries, was.replicas, now.replicas)
        units.rescale_window(entries, ratio, scale)
        if doubt:
            self.doubts.append(doubt)

    def _guessed_roles(self, names: list[str]) -> list[Role]:
        """The saved chain, from its entries alone: our stages, in the order of the entries."""
        ours = {self.source[x.name]: x for x in self.roles if x.name in self.source}
        roles = {
            stage: dataclasses.replace(ours[stage], name=stage, replicas=None)
            if stage in ours
            else from_name(stage, self.index.trained)
            for stage in self.saved
        }
        if self._is_in_chain_order(names):
            return list(roles.values())
        gone = [role for stage, role in roles.items() if stage not in ours]
        unchecked = [
            role.name
            for role in self._holding()
            if around(self.roles, role)[0]
            or loss_scale_after(self.roles, role)
            or (role.kind == "accumulate" and any(x.kind in LOSS_SCALES for x in gone))
        ]
        if unchecked:
            self.doubts.append(
                "The checkpoint does not record the order of its stages, which decides the units "
                f"of {listing(unchecked)}. It is taken to be this chain's. If a rate, a sign or a "
                "loss scale has moved, load into the chain that saved it, and save again."
            )
        return [roles[stage] for stage in ours] + [x for x in gone if x.kind not in LOSS_SCALES]

    def _is_in_chain_order(self, names: list[str]) -> bool:
        """Whether the entries are as `export_state` listed them. Many containers sort them."""
        runs = list(itertools.groupby(map(self._stage, names)))
        counts_lead = all(next(iter(x)) == "count" for x in self.saved.values() if "count" in x)
        return counts_lead and len(runs) == len(self.saved) and names != sorted(names)

    def _first(self, site: StateEntry, i: int) -> Any:
        if site.stage in self.strict or site.names[i] != f"{site.stage}/count":
            return site.first(i)
        # A new schedule joins at the step that the run has reached, as `metrics` counts it.
        steps = {stage: x["count"][0] for stage, x in self.saved.items() if "count" in x}
        near = [x for x in steps if self._scope(x) == self._scope(site.stage)] or list(steps)
        rates = [stage for stage in near if "learning_rate" in self.saved[stage]]
        return min((steps[stage] for stage in rates or near if not steps[stage].ndim), default=0)

    def _scope(self, name: str) -> str:
        return next(scope for scope in self.scopes if name.startswith(scope))

    def _stage(self, name: str) -> str:
        scope = self._scope(name)
        return scope + name[len(scope) :].partition("/")[0]


def _is_compression(a: Any, b: Any) -> bool:
    """Whether two dtypes may be those of one slot, wide and compressed."""
    are_real = all(jnp.issubdtype(x, jnp.floating) for x in (a, b))
    return are_real and min(a.itemsize, b.itemsize) < 4


def _has_slots(entries: Entries) -> bool:
    return any(not field or "/" in field or x[0].ndim for field, x in entries.items())


def _by_replica(arrays: dict[str, Any]) -> dict[str, list[np.ndarray]]:
    found: dict[str, dict[int | None, np.ndarray]] = collections.defaultdict(dict)
    for name, x in arrays.items():
        entry, replica = split_replica(name)
        found[entry][replica] = x
    broken = [k for k, x in found.items() if set(x) not in ({None}, set(range(len(x))))]
    if broken:
        raise Misuse(f"the replicas of {listing(broken)} are not numbered @0, @1 and so on.")
    return {k: [x[None]] if None in x else [x[i] for i in range(len(x))] for k, x in found.items()}


def _mean(values: list[np.ndarray]) -> np.ndarray:
    dtype = values[0].dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return values[0]  # A count or a key has no mean.
    return np.asarray(sum(x.astype(numerics.wide(dtype)) for x in values) / len(values), dtype)
