"""Following a parameter from one group or mask into another."""

import collections
from collections.abc import Mapping

from gradtx._checkpoint.index import StateEntry
from gradtx._checkpoint.matching import Entries
from gradtx._checkpoint.names import kind_of


def follow_parameters(
    saved: Mapping[str, Entries],
    needed: Mapping[str, Mapping[str, tuple[StateEntry, int]]],
    source: dict[str, str],
    entries: dict[str, Entries],
) -> dict[tuple[str, str], str]:
    """Adds to `entries` each slot that just one stage gives up, and just one of its kind lacks.

    A stage that keeps nothing of its `source` continues the stage that gives it the most.

    Returns:
        By stage and field, the saved stage that each of those slots comes from.
    """
    taken = {(source[stage], x) for stage in entries for x in entries[stage] if x in needed[stage]}
    offers, claims = collections.defaultdict(list), collections.defaultdict(list)
    for old, fields in saved.items():
        for field in (x for x in fields if (old, x) not in taken):
            offers[kind_of(old), field].append(old)
    for stage, slots in needed.items():
        for field, (site, _) in slots.items():
            if site.params and field not in entries.get(stage, ()):
                claims[kind_of(stage), field].append(stage)
    gifts: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for (kind, field), stages in claims.items():
        # An open window's sum means nothing without that window's position and weight.
        if len(stages) == len(offers[kind, field]) == 1 and kind != "accumulate":
            gifts[stages[0]][field] = offers[kind, field][0]

    for stage, given in gifts.items():
        own = {field for field, (site, _) in needed[stage].items() if site.params}
        if own.isdisjoint(entries.get(stage, ())):
            source[stage] = collections.Counter(given.values()).most_common(1)[0][0]
            shared = needed[stage].keys() - own
            entries[stage] = {k: x for k, x in saved[source[stage]].items() if k in shared}
        entries[stage] |= {field: saved[old][field] for field, old in given.items()}
    return {(stage, x): old for stage, given in gifts.items() for x, old in given.items()}
