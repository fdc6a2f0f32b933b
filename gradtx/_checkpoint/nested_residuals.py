"""Reading the state of a `master_weights` that stood inside a foreign stage, up to 0.2.0."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from gradtx._spec.trees import longest_prefix
from gradtx._storage.residuals import RESIDUALS

Path = tuple[str, ...]


def with_residuals_moved_out(
    found: dict[Path, Any], wanted: Collection[Path], zeros: Callable[[Path], Any]
) -> dict[Path, Any]:
    """The stored entries, with that stage's given to the `master_weights` of the outer chain."""
    nested = {stage for path in found if (stage := _stage_of(path)) and _is_nested(stage)}
    nested = {stage for stage in nested if (*stage, "count") not in wanted}
    if not nested:
        return found
    # For each residual's slot and parameter, the outer stage that keeps it now.
    outer = {
        path[len(stage) :]: stage
        for path in wanted
        if (stage := _stage_of(path)) and not _is_nested(stage) and path != (*stage, "count")
    }
    if not outer:
        return found
    moved = dict(found)
    for stage in nested:
        if (count := moved.pop((*stage, "count"), None)) is not None:
            moved = {(*x, "count"): count for x in outer.values()} | moved
    for path in found:
        stage = _stage_of(path)
        # A Flax box adds a key of its own after the parameter's.
        if stage in nested and (residual := longest_prefix(path[len(stage) :], outer)):
            moved[outer[residual] + residual] = moved.pop(path)
    # The other parameters had no remainder.
    lacking = [stage + residual for residual, stage in outer.items()]
    return moved | {path: zeros(path) for path in lacking if path not in moved}


def advice(unexpected: Iterable[Path]) -> list[str]:
    """What to add to an error about these entries."""
    if not any(_is_nested(path) and set(path) & set(RESIDUALS.values()) for path in unexpected):
        return []
    return [
        "To keep the residuals of the `master_weights` inside the foreign stage, move that stage "
        "to the outer `gradtx.chain`, and pass that chain."
    ]


def _stage_of(path: Path) -> Path:
    """The keys that lead to the `master_weights` which has this entry. Empty if none has."""
    for i, key in enumerate(path):
        if key in RESIDUALS.values():
            return path[:i]
    if path[-2:] == ("master_weights", "count"):
        return path[:-1]
    return ()


def _is_nested(path: Path) -> bool:
    return any(re.search(r"(^|:)foreign(_[0-9]+)?$", key) for key in path)
