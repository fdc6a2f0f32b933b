"""Whether an Optax chain had its rate and its rules in the same order as ours.

The state shows where each transform stood. A constant rate has an empty state, as a clip has.
"""

from typing import Any, NamedTuple

import jax

from gradtx._checkpoint.roles import FACTOR, around, holders
from gradtx._convert.draft import Draft
from gradtx._spec.errors import Misuse, warn


class Place(NamedTuple):
    """Where a state stands in an Optax state."""

    chains: tuple[tuple[Any, int | None], ...] = ()
    """The states of the chains round it, outside in, each with its position there if known."""
    windows: int = 0
    """How many `MultiSteps` wrap it."""

    def inside(self, chain: Any, position: int | None) -> "Place":
        return self._replace(chains=(*self.chains, (chain, position)))

    def precedes(self, other: "Place") -> bool:
        for (chain, i), (other_chain, j) in zip(self.chains, other.chains, strict=False):
            if chain is not other_chain or i is None or j is None:
                return False
            if i != j:
                return i < j
        return False


def check_order(draft: Draft, places: dict[str, Place]) -> None:
    """Refuses to give a stage slots that Optax filled with gradients in other units."""
    holding = holders(draft.index) & places.keys()
    for role in (role for role in draft.roles if role.name in holding):
        if role.kind == "accumulate":
            continue
        title, place = draft.index.stages[role.name].title, places[role.name]
        before, after = around(draft.roles, role)
        moved = [x for x in before if x.name in holding and place.precedes(places[x.name])]
        moved += [x for x in after if x.name in holding and places[x.name].precedes(place)]
        if moved:
            raise Misuse(
                f"{title} and {moved[0].name!r} stand in the other order in Optax's chain, so "
                "their slots are in other units. Give them Optax's order."
            )
        rate_before = any(x.effect == FACTOR for x in before)
        rate_after = any(x.effect == FACTOR for x in after)
        if rate_before != rate_after:
            _check_rate(title, role.kind, place, rate_before)


def _check_rate(title: str, kind: str, place: Place, rate_before: bool) -> None:
    """Our stage has a rate on one side only. Optax's must have had it on the same side."""
    if not place.chains or any(i is None for _, i in place.chains):
        return
    before = [x for chain, i in place.chains for x in chain[:i]]
    after = [x for chain, i in place.chains for x in chain[(i or 0) + 1 :]]
    same, other = (before, after) if rate_before else (after, before)
    if not any(map(_may_hold_a_rate, other)):
        return
    chain, position = place.chains[-1]
    ours, theirs = ("before", "after") if rate_before else ("after", "before")
    fix = f"Build it with `lr_in_momentum={not rate_before}`, or move the rate {theirs} it."
    if rate_before:
        is_sgd = kind == "trace" and (len(chain), position) == (2, 0) and _may_hold_a_rate(chain[1])
        is_wrong = is_sgd or not any(map(_may_hold_a_rate, same))
        is_unclear = kind == "trace" and position != len(chain) - 1
    else:
        # Optax's `rmsprop` and `lars` end in their momentum. One state before it may be a clip.
        ends = kind == "trace" and position == len(chain) - 1 and position != 0
        is_unclear = kind == "trace" and not any(map(_may_hold_a_rate, same))
        is_unclear |= ends and len(chain) > 2
        is_wrong = is_unclear and len(before) > 1 and not after
    if is_wrong:
        raise Misuse(
            f"{title} has the rate {ours} it, but Optax's had it {theirs}, so its slots are in "
            f"other units. {fix}"
        )
    if is_unclear:
        warn(f"{title} has the rate {ours} it, but Optax's may have had it {theirs}. If so: {fix}")


def _may_hold_a_rate(state: Any) -> bool:
    """All states may, but those of a bare rule with slots."""
    is_rule = hasattr(state, "_fields") and not any("inner" in x for x in state._fields)
    return not (is_rule and any(getattr(x, "ndim", 0) for x in jax.tree.leaves(state)))
