"""Carrying float32 weights over, when the parameter's dtype or its residual changes.

A weight is its parameter plus its residual, if it has one. A residual alone cannot be converted.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._checkpoint.entries import Entry
from gradtx._checkpoint.forms import Saved
from gradtx._checkpoint.placing import Workplace
from gradtx._checkpoint.report import MigrationReport
from gradtx._checkpoint.restore import fits_into
from gradtx._checkpoint.table import StateTable
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import dtype_of
from gradtx._storage import rounding
from gradtx._storage.residuals import ByteResidual, Residual
from gradtx._wrappers.precision import MasterWeights


class _Kept(NamedTuple):
    """Where a state keeps one parameter's residual."""

    name: str
    entry: Entry
    member: int
    residual: Residual


def _residuals_in(table: StateTable) -> dict[int, _Kept]:
    return {
        entry.params[i]: _Kept(f"{name}/{field}", entry, i, stage.node.stage.residual)
        for name, stage in table.stages.items()
        if isinstance(stage.node.stage, MasterWeights)
        for field, (entry, i) in stage.members().items()
        if entry.params
    }


class Residuals:
    """Makes the new state's residuals one at a time, and reports on them."""

    def __init__(
        self,
        old: StateTable,
        new: StateTable,
        successors: Mapping[int, int | None],
        report: MigrationReport,
    ) -> None:
        self._old, self._new, self._successors, self._report = old, new, successors, report
        self._was, self._now = _residuals_in(old), _residuals_in(new)
        self._predecessors = {b: a for a, b in successors.items() if b is not None}

    def old_names(self) -> set[str]:
        return {x.name for x in self._was.values()}

    def makers(self) -> dict[str, Callable[[], Saved | None]]:
        return {x.name: functools.partial(self._make, at) for at, x in self._now.items()}

    def report_dropped(self) -> None:
        for before, was in self._was.items():
            at = self._successors.get(before)
            if at not in self._now:
                self._report.dropped.append(was.name)
                if at is not None:
                    self._converted(before, at)

    def _make(self, at: int) -> Saved | None:
        before, now, report = self._predecessors.get(at), self._now[at], self._report
        if before is None:
            report.started.append(now.name)
            return None
        old, new = self._old.params.values[before], self._new.params.values[at]
        was, is_same_dtype = self._was.get(before), dtype_of(old) == dtype_of(new)
        if was is None and (is_same_dtype or not fits_into(np.shape(old), np.shape(new))):
            report.started.append(now.name)
            return None
        if was and was.name != now.name:
            report.moved[now.name] = was.name
        if np.shape(old) != np.shape(new):
            report.padded[now.name] = f"{np.shape(old)} to {np.shape(new)}"
        is_same = was and is_same_dtype and was.residual == now.residual
        if was and is_same and fits_into(np.shape(old), np.shape(new)):
            if now.name not in report.padded:
                report.kept.append(now.name)
            return self._old.held(was.entry, was.member)
        report.converted[now.name] = f"from {dtype_of(old)} weights"
        return self._converted(before, at)

    def _converted(self, before: int, at: int) -> Saved | None:
        """The new residual, if there is one. Notes whether the weights come through."""
        old, new = self._old.params.values[before], self._new.params.values[at]
        was, now, path = self._was.get(before), self._now.get(at), self._new.params.paths[at]
        if not fits_into(np.shape(old), np.shape(new)):
            raise Misuse(
                f"the master weights of {path!r} cannot go from shape {np.shape(old)} to "
                f"{np.shape(new)}. To start that parameter afresh, give it `None` in `rename`."
            )
        if isinstance(old, jax.ShapeDtypeStruct):
            raise Misuse(f"the master weights of {path!r} change, so `old_params` must be real.")
        convert = functools.partial(_carried_over, was and was.residual, now and now.residual)
        held = was and self._old.held(was.entry, was.member)
        workplace = Workplace(self._new.models[now.entry.keys] if now else new)
        residual, is_rounded = workplace.run(convert, held, old, new)
        if is_rounded:
            self._report.rounded.append(path)
        return None if residual is None else Saved.of(residual)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _carried_over(
    was: Residual | None, now: Residual | None, held: Saved | None, old: jax.Array, new: jax.Array
) -> tuple[jax.Array | None, jax.Array]:
    """The residual of `new`, as one copy in the shape of `old`, and whether any weight is lost."""
    master, new = old.astype(jnp.float32), new[tuple(map(slice, old.shape))]
    if was and held:
        master = was(jnp.asarray(held.read()[0]), old)
    if now is None:
        return None, jnp.any(new != master)
    reached = new.astype(jnp.float32)
    # Only a parameter that is the weight, rounded, gets a residual. Any other has been edited.
    is_rounded = reached == rounding.nearest(master, new.dtype)
    is_rounded |= reached == rounding.nearest(old.astype(jnp.float32), new.dtype)
    stored = jnp.where(is_rounded, now.encode(master, reached, new.dtype), 0)
    unit = (
        jnp.abs(now(jnp.ones_like(stored), new) - reached) if isinstance(now, ByteResidual) else 0
    )
    return stored[None], jnp.any(jnp.abs(now(stored, new) - master) > unit)
