"""The entries that releases 0.1.0 and 0.2.0 lacked, or kept elsewhere or in another format."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from gradtx._backends.tiles import BLOCK
from gradtx._chain.statistics import COLLECTION
from gradtx._checkpoint.entries import Entry
from gradtx._optimizers.fine_slots import FineSlot
from gradtx._spec.trees import longest_prefix
from gradtx._storage.formats import Blocks
from gradtx._storage.residuals import RESIDUALS

Path = tuple[str, ...]
T = TypeVar("T")

# Orbax and Flax store a Flax box as a dict with one of these keys.
_BOX_KEYS = ("value", "raw_value")


def without_box_keys(stored: dict[Path, Any], wanted: Collection[Path]) -> dict[Path, Any]:
    # A parameter may be called "value" too, so a key is only dropped where that gives a match.
    found = {}
    for path, x in stored.items():
        short = path
        while short and short not in wanted and short[-1] in _BOX_KEYS:
            short = short[:-1]
        found[short if short in wanted and short not in found else path] = x
    return found


def with_todays_scalars(found: dict[Path, Any], wanted: Collection[Path]) -> dict[Path, Any]:
    """The arrays, with the scalars that are wanted and follow from the others."""
    found = dict(found)
    for path in (path for path in wanted if path and path not in found):
        stage, field = path[:-1], path[-1]
        calls, weight = (found.get((*stage, name)) for name in ("mini_step", "weight"))
        if field == "value" and calls is not None:
            found[path] = np.float32(np.nan)  # A window's loss, which is not known.
        elif field == "weighted" and calls is not None and weight is not None:
            # Where the two would have been equal, 0.2.0 changed the last bit of the weight.
            found[path] = (np.asarray(calls) > 0) & (np.asarray(calls) != np.asarray(weight))
        elif field == "bits" and (*stage, "count") in found:
            found[path] = np.int32(24)  # The residuals' own dtype shows if that is not so.
        elif field in ("grad_norm", "checked_norm") and (*stage, "update_norm") in found:
            # 0.1.0 took a gradient for an update once any stage but a clip had seen it.
            found[path] = found.pop((*stage, "update_norm"))
    return found


def with_todays_slots(
    found: dict[Path, T], wanted: Collection[Path], zeros: Callable[[Path], T]
) -> dict[Path, T]:
    """Up to 0.2.0, Flax's float8 statistics had slots, and a foreign stage could have residuals."""
    found = {path: x for path, x in found.items() if COLLECTION not in path or path in wanted}
    return _with_residuals_moved_out(found, wanted, zeros)


def with_bytes_widened(stored: dict[Path, Any], entries: Iterable[Entry]) -> dict[Path, Any]:
    """The arrays, with the 8-bit slots that are now kept in bfloat16 decoded. That is exact."""
    widened = dict(stored)
    for entry in (entry for entry in entries if isinstance(entry.start, FineSlot)):
        path = tuple(map(str, entry.keys))
        # The two may be in Flax's boxes, which add keys of their own.
        parts = sorted(x for x in stored if x[: len(path)] == path)
        if len(parts) != 2:
            continue
        codes, exponents = (np.asarray(stored[part]) for part in parts)
        length = entry.form.layout.part[
            -1
        ]  # Shards may lie end to end, and each has its own blocks.
        blocks = -(-length // BLOCK)
        if codes.itemsize == 1 and codes.size * blocks == exponents.size * length:
            format = Blocks(signed=codes.dtype == np.int8)
            values = format.decode(
                (jnp.reshape(codes, (-1, length)), jnp.reshape(exponents, (-1, blocks)))
            )
            widened[path] = np.asarray(values).astype(format.exact_dtype).reshape(codes.shape)
            del widened[parts[0]], widened[parts[1]]
    return widened


def _with_residuals_moved_out(
    found: dict[Path, T], wanted: Collection[Path], zeros: Callable[[Path], T]
) -> dict[Path, T]:
    """The stored entries, with those of a nested one given to the outer `master_weights`."""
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
