"""Which saved stage each stage of an edited chain continues. Where that is not certain, none."""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import NamedTuple

from gradtx._checkpoint.names import family, spell
from gradtx._checkpoint.records import Record, Values
from gradtx._checkpoint.table import StateTable


class _Candidate(NamedTuple):
    record: Record
    leaves: frozenset[str]
    """Those of its parameters that both sides have."""
    keeps: frozenset[str]
    """The names of its scalars and slots."""


# From the closest agreement to the loosest. Repeated stages are numbered by position, so it is
# their `family` that counts as their name.
_SAME_LEAVES: list[Callable[[_Candidate], Hashable]] = [
    lambda x: (family(x.record.name), x.leaves, x.keeps),
    lambda x: (family(x.record.name), x.leaves),
    lambda x: (x.record.kind, x.leaves),
]
_OTHER_LEAVES: list[Callable[[_Candidate], Hashable]] = [
    lambda x: family(x.record.name),
    lambda x: x.record.kind,
]


def match_stages(
    values: Values, saved: Sequence[Record], table: StateTable, wanted: Sequence[Record]
) -> dict[str, str]:
    """For each of the table's stages that has one, the name of the saved stage."""
    common = table.trained.intersection(path for x in saved for path in x.leaves)
    olds = {x.name: _candidate(x, values[x.name].keys(), common) for x in saved if x.name in values}
    news = {
        x.name: _candidate(x, table.stages[x.name].members().keys(), common)
        for x in wanted
        if x.name in table.stages
    }
    sources = {}

    def pair(old: str, new: str) -> None:
        sources[new] = old
        del olds[old], news[new]

    for new in list(news):
        if (old := _namesake(table, new, olds)) is not None:
            pair(old, new)
    for key in (*_SAME_LEAVES, *_OTHER_LEAVES):
        groups = collections.defaultdict[Hashable, tuple[list[_Candidate], ...]](lambda: ([], []))
        for side, candidates in enumerate((olds, news)):
            for x in candidates.values():
                groups[key(x)][side].append(x)
        for before, after in groups.values():
            if _keep_order(before, after) if key in _SAME_LEAVES else _overlap(before, after):
                for a, b in zip(before, after, strict=True):
                    pair(a.record.name, b.record.name)
    return sources


def _candidate(record: Record, fields: Set[str], common: frozenset[str]) -> _Candidate:
    return _Candidate(
        record, record.leaves & common, frozenset(x.partition("/")[0] for x in fields)
    )


def _namesake(table: StateTable, new: str, olds: Mapping[str, _Candidate]) -> str | None:
    """The saved stage of the same kind whose name `named_chain` has given to this one."""
    node = table.stages[new].node
    if not (node.link and node.link.name):
        return None
    names = {spell(node.name), f"{spell(node.name)}:{spell(node.stage.name)}"}
    found = [
        old
        for old, x in olds.items()
        if x.record.kind == node.stage.name and old.rpartition("/")[2] in names
    ]
    return new if new in found else found[0] if len(found) == 1 else None


def _keep_order(before: list[_Candidate], after: list[_Candidate]) -> bool:
    """Whether there are as many as before, and none has the hyperparameters of another."""
    if len(before) != len(after):
        return False
    changed = [
        (a, b) for a, b in zip(before, after, strict=True) if a.record.digest != b.record.digest
    ]
    return {a.record.digest for a, _ in changed}.isdisjoint(b.record.digest for _, b in changed)


def _overlap(before: list[_Candidate], after: list[_Candidate]) -> bool:
    """Whether there is one on each side, and they share a parameter."""
    return len(before) == len(after) == 1 and bool(before[0].leaves & after[0].leaves)


def follow_parameters(
    values: Values, saved: Sequence[Record], table: StateTable, sources: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    """By stage and field, the saved stage that each of the table's values comes from.

    Besides what `sources` has, a slot moves if just one stage gives it up, and just one of its
    kind lacks it. A stage that has only such slots takes its scalars from where most come from.
    """
    members = {name: stage.members() for name, stage in table.stages.items()}
    origins = {
        name: {x: sources[name] for x in fields if name in sources and x in values[sources[name]]}
        for name, fields in members.items()
    }
    taken = {(old, field) for own in origins.values() for field, old in own.items()}
    offers, claims = collections.defaultdict(list), collections.defaultdict(list)
    for record in saved:
        for field in values.get(record.name, ()):
            if (record.name, field) not in taken:
                offers[record.kind, field].append(record.name)
    for name, fields in members.items():
        for field, (entry, _) in fields.items():
            if entry.params and field not in origins[name]:
                claims[table.stages[name].node.stage.name, field].append(name)
    for key, names in claims.items():
        if len(names) == len(offers[key]) == 1:
            origins[names[0]][key[1]] = offers[key][0]
    for name, own in origins.items():
        if own and name not in sources:
            old = collections.Counter(own.values()).most_common(1)[0][0]
            own |= {
                x: old for x, (y, _) in members[name].items() if not y.params and x in values[old]
            }
    return origins
