"""The step count by which a rule corrects its slots: the stage's, or each leaf's own."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gradtx._chain.foreign import Foreign
from gradtx._chain.leaf_counts import COUNT
from gradtx._chain.rule import Rule
from gradtx._checkpoint.matching import Entries
from gradtx._spec.errors import listing

_PER_LEAF = "leaf_"  # `count_per_leaf` puts it before the name of each scalar that it copies.


def depends_on_count(stage: Any) -> bool:
    """Whether it is a rule whose fresh slots give wrong steps under an old count, as Adam's do."""
    return isinstance(stage, Rule) and stage._depends_on_count


def copied_scalar(field: str, scalars: Collection[str]) -> str | None:
    """Which of a stage's `scalars` this entry is one leaf's copy of, if any."""
    slot = field.partition("/")[0]
    scalar = slot.removeprefix(_PER_LEAF)
    return scalar if slot not in (scalar, field) and scalar in scalars else None


def fit_leaf_counts(
    name: str, rule: Rule, entries: Entries, needed: Collection[str], origins: Mapping[str, Entries]
) -> list[str]:
    """Gives kept leaves their own counts or takes them away, as `needed`. Returns the problems.

    Args:
        origins: For each of `entries`, the entries of the saved stage that it comes from.
    """
    scalars = {"count", *rule.carried()}
    kept = {x.partition("/")[2]: origins[x] for x in entries if "/" in x and x in needed}
    for field in [x for x in entries if copied_scalar(x, scalars) and x not in needed]:
        del entries[field]
    for field in needed:
        scalar, origin = copied_scalar(field, scalars), kept.get(field.partition("/")[2], {})
        if scalar and scalar in origin and field not in entries:
            entries[field] = origin[scalar]
    counts_leaves = any(field.startswith(f"{COUNT}/") for field in needed)
    if "count" not in entries or counts_leaves or not rule._depends_on_count:
        return []
    shared = entries["count"][0]
    own = {path: x.get(f"{COUNT}/{path}", x.get("count", [shared]))[0] for path, x in kept.items()}
    others = {path: int(count) for path, count in own.items() if count != shared}
    return [other_ages(name, rule, int(shared), others)] if others else []


def late_starts(name: str, stage: Any, entries: Entries, fresh: Mapping[str, str]) -> list[str]:
    """The problems if some slots start in a stage that keeps `entries`.

    Args:
        fresh: For the field of each such slot, its parameter's path.
    """
    if isinstance(stage, Foreign):
        for field, (count, *_) in entries.items():
            # Its code cannot be read, so any count beside or above a slot may correct that slot.
            is_count = not count.ndim and np.issubdtype(count.dtype, np.signedinteger)
            parent = field[: field.rfind("/") + 1]
            late = {path: 0 for slot, path in fresh.items() if slot.startswith(parent)}
            if is_count and count and late:
                return [other_ages(name, stage, int(count), late)]
    if not (depends_on_count(stage) and "count" in entries and entries["count"][0]):
        return []
    kept = {field.partition("/")[2] for field in entries}
    if added := [f"{name}/{field}" for field, path in fresh.items() if path in kept]:
        return [
            f"{listing(added)} would start from nothing, but their leaves keep their step counts "
            f"in {name!r}, so their bias correction would be wrong. Undo the edit, or start the "
            "stage afresh: delete its entries from `export_state`'s dict, and pass that to "
            "`import_state` with `partial=True`."
        ]
    if fresh and not any(field.startswith(f"{COUNT}/") for field in (*entries, *fresh)):
        return [other_ages(name, stage, int(entries["count"][0]), dict.fromkeys(fresh.values(), 0))]
    return []


def other_ages(name: str, stage: Any, shared: int, ages: Mapping[str, int]) -> str:
    """The error for leaves that have taken `ages` steps, under the count `shared`."""
    fix = "Put `count_per_leaf()` before it in a `gradtx.chain`, so that each leaf keeps its own."
    if isinstance(stage, Foreign) or stage._measures:
        fix = (
            "`count_per_leaf()` cannot serve this stage, so give those leaves one of their own, as "
            "in `gradtx.chain(gradtx.masked(tx, ~late), gradtx.masked(tx, late))` with a selector "
            "`late`."
        )
    return (
        f"{listing(ages)} have taken {listing(sorted(set(ages.values())))} steps, but {name!r} has "
        f"one count for all its leaves, which is {shared}, so their steps would have the wrong "
        f"size. {fix}"
    )
