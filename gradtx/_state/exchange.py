"""A state as a flat map from names to arrays, in a form that no layout in memory changes."""

import collections
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx._core import numerics
from gradtx._core.arguments import Flag, PyTree, check_argument, wrong_type
from gradtx._core.chain import as_transform
from gradtx._core.errors import Misuse, blaming, listing, warn
from gradtx._core.transform import Transform
from gradtx._core.trees import Tree
from gradtx._state.frames import Frame
from gradtx._state.names import of_replica, split_replica
from gradtx._state.sites import Site, Survey

_MOST = 20  # Entries named for each kind of problem. The rest are counted.


def export_state(tx: Transform, state: PyTree, params: PyTree) -> dict[str, np.ndarray]:
    """The state as NumPy arrays by name: `stage/scalar` and `stage/slot/path`.

    Each slot has its parameter's own shape, whether the state is sharded, packed or compressed.
    What differs between replicas has one entry for each, with `@0`, `@1` and so on appended.

    Args:
        state: It may have a leading replica axis, or come from `shard_map`.
        params: One copy of the parameters. Only their shapes and dtypes are read.

    Examples:
        >>> tx, params = gradtx.sgd(0.1, momentum=0.9), {"w": jnp.ones(2)}
        >>> list(gradtx.export_state(tx, tx.init(params), params))
        ['trace/count', 'trace/trace/w', 'learning_rate/count', 'learning_rate/learning_rate']
    """
    with blaming("export_state"):
        return exported(as_transform(tx, "export_state"), state, params)


def import_state(
    tx: Transform,
    arrays: Mapping[str, Any],
    params: PyTree,
    like: PyTree = None,
    partial: bool = False,
) -> PyTree:
    """The state of `tx` that has the values from `export_state`.

    Stages without slots, such as clips, guards, rates and decay, may have come or gone. Any other
    difference is an error that lists them all.

    Args:
        params: One copy of the parameters, real or abstract. The state lands on their devices.
        like: A state, real or abstract, whose containers, replica axis and shardings the result
            takes instead.
        partial: Start new stages and parameters afresh and drop those that are gone, with a
            warning. A changed shape or dtype is still an error.

    Examples:
        >>> old, w = gradtx.adam(0.1), jnp.ones(2)
        >>> w, state = old.step(w, old.init(w), w)
        >>> new = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.01))
        >>> state = gradtx.import_state(new, gradtx.export_state(old, state, w), w)
        >>> print(gradtx.metrics(state)["step"])
        1
    """
    if not (isinstance(arrays, Mapping) and all(isinstance(name, str) for name in arrays)):
        raise TypeError("import_state: `arrays` must map names to arrays, as `export_state`'s do.")
    copies = {name: np.array(x) for name, x in arrays.items()}
    for name in (name for name, x in copies.items() if x.dtype.kind in "OSU"):
        raise wrong_type(f"import_state: the entry {name!r}", "an array", arrays[name])
    with blaming("import_state"):
        frame = Frame.like(as_transform(tx, "import_state"), params, like)
        return imported(frame, copies, check_argument(Flag, partial, "import_state: `partial`"))


def exported(tx: Transform, state: PyTree, params: PyTree) -> dict[str, np.ndarray]:
    frame, arrays = Frame(Survey(tx, Tree(params)), state, "`state`"), {}
    for site in frame.survey.sites:
        values = frame.read(site)
        for replica, i in np.ndindex(values.shape[:2]):
            name = site.names[i] if len(values) == 1 else of_replica(site.names[i], replica)
            arrays[name] = np.asarray(values[replica, i, ...], order="C")
    return arrays


def imported(
    frame: Frame, arrays: dict[str, np.ndarray], partial: bool, origin: str = ""
) -> PyTree:
    """A state like `frame`'s, which may keep the memory of `arrays`."""
    source = _Source(frame, arrays)
    gaps, misfits = source.gaps(), source.misfits()
    if misfits or (gaps and not partial):
        problems = "".join(f"\n  {line}" for line in ([] if partial else gaps) + misfits)
        hint = "\n`partial=True` starts what is missing afresh, and drops what is unexpected."
        raise Misuse(
            f"the checkpoint does not fit this optimizer and these parameters.{problems}{origin}"
            + hint * bool(gaps and not partial)
        )
    if gaps:
        notes = {"Started afresh": source.missing, "Dropped": source.unexpected}
        warn(" ".join(f"{key}: {listing(x, _MOST)}." for key, x in notes.items() if x))
    return frame.build(source.values)


class _Source:
    """A checkpoint's entries, compared with those that a state needs."""

    def __init__(self, frame: Frame, arrays: dict[str, np.ndarray]) -> None:
        self.frame, self.entries = frame, _by_replica(arrays)
        self.scopes = sorted(frame.survey.scopes, key=len, reverse=True)
        self.needed = {name: site for site in frame.survey.sites for name in site.names}
        self.stage_of = {name: self._stage(name) for name in self.entries}
        # A stage that has only scalars, on both sides, may come, go or change its fields.
        self.ours = {site.stage for site in frame.survey.sites if not site.is_scalar}
        self.theirs = {
            stage
            for name, stage in self.stage_of.items()
            if name.count("/") != stage.count("/") + 1 or self.entries[name][0].ndim
        }
        self.strict = self.ours | self.theirs
        self.missing = [
            name
            for name, site in self.needed.items()
            if name not in self.entries and site.stage in self.strict
        ]
        self.unexpected = [
            name
            for name, stage in self.stage_of.items()
            if name not in self.needed and stage in self.strict
        ]

    def gaps(self) -> list[str]:
        gone, new = sorted(self.theirs - self.ours), sorted(self.ours - self.theirs)
        algorithm = (
            f"algorithm: expected the slots of {listing(new) or 'no other stage'}, but found those "
            f"of {listing(gone) or 'no other stage'}"
        )
        if not (self.missing or self.unexpected):
            return []
        return (
            [algorithm] * bool(gone or new)
            + [f"missing: {listing(self.missing, _MOST)}"] * bool(self.missing)
            + [f"unexpected: {listing(self.unexpected, _MOST)}"] * bool(self.unexpected)
        )

    def misfits(self) -> list[str]:
        found: dict[str, list[str]] = {"shape": [], "dtype": []}
        for name, site in self.needed.items():
            for kind, expected in ("shape", site.layout.shape), ("dtype", self.frame.dtype(site)):
                for x in {getattr(x, kind) for x in self.entries.get(name, ())} - {expected}:
                    found[kind].append(f"{kind} of {name!r}: expected {expected}, but found {x}")
        return [
            line
            for kind, lines in found.items()
            for line in lines[:_MOST]
            + [f"{kind} of {len(lines) - _MOST} more"] * (len(lines) > _MOST)
        ]

    def values(self, site: Site) -> np.ndarray:
        """What `Frame.build` takes. Replicas are averaged if the state has another number."""
        copies, dtype, columns = self.frame.copies(site), self.frame.dtype(site), []
        for i, name in enumerate(site.names):
            found = self.entries.get(name) or [np.array(self._first(site, i), dtype)]
            columns.append(found if len(found) in (1, copies) else [_mean(found)])
        if len(columns) == 1 and len(columns[0]) == 1:
            return columns[0][0][None, None]
        rows = range(max(map(len, columns)))
        return np.array([[column[row % len(column)] for column in columns] for row in rows], dtype)

    def _first(self, site: Site, i: int) -> Any:
        if site.stage in self.strict or site.names[i] != f"{site.stage}/count":
            return site.first(i)
        # A new schedule joins at the step that the run has reached, as `metrics` counts it.
        counts = {
            stage: self.entries[name][0]
            for name, stage in self.stage_of.items()
            if name == f"{stage}/count"
        }
        near = [x for x in counts if self._scope(x) == self._scope(site.stage)] or list(counts)
        rates = [stage for stage in near if f"{stage}/learning_rate" in self.entries]
        return min((counts[stage] for stage in rates or near if not counts[stage].ndim), default=0)

    def _scope(self, name: str) -> str:
        return next(scope for scope in self.scopes if name.startswith(scope))

    def _stage(self, name: str) -> str:
        scope = self._scope(name)
        return scope + name[len(scope) :].partition("/")[0]


def _by_replica(arrays: dict[str, np.ndarray]) -> dict[str, list[np.ndarray]]:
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
