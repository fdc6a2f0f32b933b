"""Which saved stage each stage of an edited chain continues.

Repeated stages are numbered by position, so their names change when one comes, goes or moves.
"""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from gradtx._checkpoint.names import family, kind_of
from gradtx._checkpoint.roles import Role
from gradtx._spec.errors import listing

Entries = dict[str, list[np.ndarray]]
"""One stage's entries, by the rest of their names. Each has a value for every replica, or one."""

# A stage does not read these back, or they follow from the step that the run has reached.
_REPORTS = {
    *("count", "learning_rate", "grad_norm", "checked_norm", "update_norm", "skipped"),
    *("accepted", "total_skips"),
}


class Pair(NamedTuple):
    old: Any
    new: Any
    old_rivals: list[Any]
    """The other saved stages that fit `new` just as well."""
    new_rivals: list[Any]


def best_pairs(
    olds: Sequence[Hashable], news: Sequence[Hashable], fit: Callable[[Any, Any], Any]
) -> Iterator[Pair]:
    """Pairs the best fits first, and equal fits in order. A fit of `None` rules a pair out."""
    fits = {(old, new): x for old in olds for new in news if (x := fit(old, new)) is not None}
    while fits:
        old, new = max(fits, key=fits.__getitem__)
        tied = [pair for pair, x in fits.items() if x == fits[old, new]]
        old_rivals = [a for a, b in tied if b == new and a != old]
        yield Pair(old, new, old_rivals, [b for a, b in tied if a == old and b != new])
        fits = {(a, b): x for (a, b), x in fits.items() if a != old and b != new}


def overlap(a: Set[str], b: Set[str]) -> float:
    return len(a & b) / max(len(a | b), 1)


class Matching:
    """Pairs saved stages with ours of the same kind: by parameters, entries, then settings."""

    def __init__(
        self,
        saved: Mapping[str, Entries],
        needed: Mapping[str, Set[str]],
        old_roles: Iterable[Role] | None,
        new_roles: Iterable[Role],
    ) -> None:
        self.saved, self.needed = saved, needed
        self.olds = {role.name: role for role in old_roles or ()}
        self.news = {role.name: role for role in new_roles}
        self.source: dict[str, str] = {}
        """For each of our stages that has one, the saved stage that it continues."""
        self.doubts: list[str] = []
        families: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
        # The order of a file's entries is not the chain's. Shorter names have smaller numbers.
        for name in sorted(saved, key=lambda name: (len(name), name)):
            families[family(name)][0].append(name)
        for name in sorted(needed, key=lambda name: (len(name), name)):
            families[family(name)][1].append(name)
        for olds, news in families.values():
            self._match(olds, news)
        self._note_strays()

    def _match(self, olds: list[str], news: list[str]) -> None:
        if len(olds) == len(news) == 1 and any("/" in x for x in self.needed[news[0]]):
            self.source[news[0]] = olds[0]  # The names of its slots will show what differs.
            return
        for pair in best_pairs(olds, news, self._fit):
            self.source[pair.new] = pair.old
            if self._is_a_guess(pair):
                self.doubts.append(
                    f"The saved {listing([pair.old, *pair.old_rivals])} and this chain's "
                    f"{listing([pair.new, *pair.new_rivals])} cannot be told apart, so "
                    f"{pair.new!r} takes the state of {pair.old!r}. `named_chain` gives stages "
                    "names that an edit does not change."
                )
        self._note_conflicts(olds, news)

    def _note_conflicts(self, olds: list[str], news: list[str]) -> None:
        """Says so if the masks suggest one pairing, and the hyperparameters another."""
        alike = [
            (old, new)
            for old in olds
            for new in news
            if old in self.olds and self.olds[old].settings == self.news[new].settings
        ]
        agreed = [(old, new) for old, new in alike if self.source.get(new) == old]
        for old, new in alike:
            is_settled = any(old == a or new == b for a, b in agreed)
            if not is_settled and self._fit(old, new) and self.saved[old].keys() - _REPORTS:
                self.doubts.append(
                    f"{new!r} has the hyperparameters of the saved {old!r}, but does not take its "
                    "state: stages are matched by their parameters first. `named_chain` gives "
                    "stages names that an edit does not change."
                )

    def _fit(self, old: str, new: str) -> tuple[float, ...] | None:
        entries = overlap(self.saved[old].keys() - {"count"}, self.needed[new] - {"count"})
        was, now = self.olds.get(old), self.news[new]
        if now.builds and not entries:
            return None
        if was is None:
            return 0, entries
        if was.leaves and now.leaves and was.leaves.isdisjoint(now.leaves):
            return None
        if now.builds and set(was.builds).isdisjoint(now.builds):
            return None
        alike = was.builds == now.builds, was.settings == now.settings, was.windows == now.windows
        # A saved stage without a mask seems to have seen new leaves too, but has no slot for them.
        shared = self.needed[new] & self.saved[old].keys()
        shares_slots = any(self.saved[old][x][0].ndim for x in shared)
        return shares_slots, overlap(was.leaves, now.leaves), entries, *alike

    def _is_a_guess(self, pair: Pair) -> bool:
        own, described = self.saved[pair.old], pair.old in self.olds
        if described and len(pair.old_rivals) == len(pair.new_rivals):
            return False  # Like stages, as many as before, keep their order.
        fields = own.keys() - _REPORTS
        if fields and len(pair.new_rivals) > len(pair.old_rivals):
            return True
        if described:
            fields |= own.keys() & {"count"}
        return any(
            not np.array_equal(own[field], self.saved[rival].get(field, ()))
            for rival in pair.old_rivals
            for field in fields
        )

    def _note_strays(self) -> None:
        """Scalars that are dropped in one place and start afresh in another were likely meant."""
        left = [name for name in self.saved if name not in self.source.values()]
        for new in (name for name in self.needed if name not in self.source):
            scalars = {x for x in self.needed[new] - _REPORTS if "/" not in x}
            kind = self.news[new].kind
            for old in left:
                shared = sorted(scalars & self.saved[old].keys())
                if shared and kind_of(old) == kind and kind != "foreign":
                    self.doubts.append(
                        f"{new!r} starts afresh. The saved {old!r} has {listing(shared)} too, but "
                        "under another name, for other parameters or for other stages, so it is "
                        "dropped. To keep it, rename its entries in `export_state`'s dict."
                    )
