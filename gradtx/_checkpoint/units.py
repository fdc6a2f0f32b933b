"""Whether saved slots mean the same in an edited chain, and converting those that can be."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gradtx._checkpoint.forms import Held
from gradtx._checkpoint.matching import Entries
from gradtx._checkpoint.roles import FACTOR, WINDOW_SUM, Role, around, loss_scale_after
from gradtx._spec import numerics

_SIGN = "negation"
_WORDS = {
    FACTOR: "a rate or a scale",
    WINDOW_SUM: "`use_grad_mean=False`",
    _SIGN: "a change of sign",
}


class Change(NamedTuple):
    text: str
    is_wrong: bool
    """Whether the slots would be misread. Otherwise the edit may have been meant."""


def change_of_units(
    old: list[Role], was: Role, new: list[Role], now: Role, compare_settings: bool
) -> Change | None:
    """How the state of `was`, a stage of the chain `old`, differs from what `now` expects."""
    if was.convention != now.convention:
        return Change(f"it was saved with `{was.convention}`, and now has `{now.convention}`", True)
    for path, matrix in now.matrices.items():
        if (saved := was.matrices.get(path, matrix)) != matrix:
            return Change(f"{path!r} was saved as `{saved}`, and is now `{matrix}`", True)
    was_scaled, is_scaled = loss_scale_after(old, was), loss_scale_after(new, now)
    if now.kind != "accumulate" and bool(was_scaled) != bool(is_scaled):
        found, expected = ("scaled", "unscaled") if was_scaled else ("unscaled", "scaled")
        return Change(
            f"it holds {found} gradients, and the loss scale now gives it {expected}", True
        )

    sides = (*around(old, was), *around(new, now))
    others = [role for side in sides for role in side]
    # Parameters that pass through the same stages need only one comparison.
    paths = sorted(was.leaves & now.leaves) if others else []
    cases = {tuple(path in role.leaves for role in others): path for path in paths}
    changes = []
    for path in cases.values():
        effects = [_effects(side, path, compare_settings) for side in sides]
        if change := _compare(*effects):
            changes.append(change._replace(text=f"{change.text}, for {path!r}"))
    worst = max(changes, key=lambda change: change.is_wrong, default=None)
    # What a foreign stage keeps is unknown, and a guard's level recovers by itself.
    if worst and now.kind in ("foreign", "skip_spikes"):
        return worst._replace(is_wrong=False)
    return worst


def _effects(roles: Iterable[Role], path: str, with_settings: bool) -> collections.Counter:
    """What the stages do to one parameter's gradient, as pairs of an effect and its settings."""
    found = collections.Counter[tuple[str, str]]()
    for role in (role for role in roles if path in role.leaves):
        found[role.effect, ""] += 1
        if role.negates:
            found[_SIGN, ""] += 1
        if with_settings and role.effect == FACTOR:
            found[role.effect, role.settings] += 1
    return found


def _compare(*sides: collections.Counter) -> Change | None:
    was_before, was_after, before, after = sides
    gained, lost = before - was_before, was_before - before
    moves = {"after it to before it": gained & (was_after - after)}
    moves["before it to after it"] = lost & (after - was_after)
    for direction, moved in moves.items():
        for effect, _ in moved:
            if effect != "foreign":
                return Change(f"{_named(effect)} has moved from {direction}", True)
    # A new value of a rate or a scale is an ordinary change of a hyperparameter.
    changed = [effect for effect, settings in gained + lost if not settings]
    if not changed:
        return None
    effect = WINDOW_SUM if WINDOW_SUM in changed else changed[0]
    verb = "now stands" if (effect, "") in gained else "no longer stands"
    return Change(f"{_named(effect)} {verb} before it", effect == WINDOW_SUM)


def _named(effect: str) -> str:
    return _WORDS.get(effect, f"the stage {effect!r}")


def is_mid_window(entries: Entries) -> bool:
    return "weight" in entries and "mini_step" in entries and bool(entries["mini_step"][0].any())


def replica_ratio(
    name: str, entries: Entries, was: int | None, now: int | None
) -> tuple[float, str]:
    """The factor that takes an open window to another number of replicas, and any doubt about it.

    Under `weight=`, a window holds the replicas' mean weight. Without, it counts calls.
    """
    counts_calls = np.array_equal(entries["weight"][0], entries["mini_step"][0])
    copies = max(map(len, entries.values()))
    if was is None and copies > 1 and counts_calls and now not in (None, copies):
        return 1.0, (
            f"{name!r} is in the middle of a window, and goes from {copies} replicas to {now}. "
            "Release 0.1.0 did not record whether it had `weight=`. If it had, with a mean of 1, "
            "this one window is weighted wrongly."
        )
    was = was or (copies if copies > 1 else None)
    if counts_calls:
        return 1.0, ""
    if was is None or now is None:
        where = "the checkpoint" if was is None else "the new state, which `like` would give"
        return 1.0, (
            f"{name!r} is in the middle of a window under `weight=`, but the number of replicas of "
            f"{where}, is unknown. If that number has changed, this one window is weighted wrongly."
        )
    return was / now, ""


def rescale_window(entries: Entries, ratio: float, loss_scale: float) -> None:
    """Multiplies what a window has summed by `ratio`, and its gradients by `loss_scale` too."""
    for field, values in entries.items():
        factor = 1.0
        if field.startswith("sum/"):
            factor = ratio * loss_scale
        elif field in ("weight", "value"):
            factor = ratio
        if factor != 1:
            entries[field] = [_times(x, factor) for x in values]


def _times(x: Any, factor: float) -> Any:
    if isinstance(x, Held):
        return dataclasses.replace(x, factor=factor)
    return np.asarray(x.astype(numerics.wide(x.dtype)) * factor, x.dtype)
