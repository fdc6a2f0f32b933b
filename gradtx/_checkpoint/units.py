"""Whether saved slots mean the same in an edited chain."""

import collections
from collections.abc import Iterable, Sequence

from gradtx._chain.stage import FACTOR
from gradtx._chain.traits import Trait
from gradtx._checkpoint.checkpoint import Checkpoint
from gradtx._checkpoint.records import Record, slot_units
from gradtx._checkpoint.table import StateTable
from gradtx._checkpoint.transfer import Transfer
from gradtx._checkpoint.windows import convert_window
from gradtx._spec.errors import quoted

_SIGN = "sign"
_WORDS = {
    FACTOR: "a rate or a scale",
    "window_sum": "`use_grad_mean=False`",
    _SIGN: "a change of sign",
}


def change_of_units(
    transfer: Transfer,
    saved: Checkpoint,
    chain: Sequence[Record],
    table: StateTable,
    loss_scale: float,
) -> str | None:
    """Why the stage's slots would mean something else in `chain`. An open window is converted.

    `loss_scale` is the one that the new state starts with.
    """
    now, declared = transfer.record, slot_units(transfer.stage, table)
    paths = collections.defaultdict[Record, set[str]](set)
    for path, was in transfer.kept.items():
        if path in declared and not was.is_disposable:
            paths[was].add(path)
    for was, own in paths.items():
        if change := _compare(saved.records, was, chain, now, own):
            return change
        scaler, is_scaled = _loss_scale_after(saved.records, was), _loss_scale_after(chain, now)
        if transfer.stage.node.has(Trait.COMBINES_CALLS):
            if late := sorted(set(transfer.paths.values()) - own):
                return f"its window is open, and has no gradients for {quoted(late)}"
            before = saved.values.get(scaler.name, {}).get("loss_scale") if scaler else None
            if scaler and not before:
                return f"it holds scaled gradients, but not {scaler.name!r}"
            scale = (loss_scale if is_scaled else 1) / (before.read()[0].item() if before else 1)
            convert_window(transfer, was, saved.values[was.name], scale)
        elif bool(scaler) != bool(is_scaled):
            return f"it holds {'scaled' if scaler else 'unscaled'} gradients, and now gets others"
    return None


def _compare(
    old: Sequence[Record], was: Record, new: Sequence[Record], now: Record, paths: Iterable[str]
) -> str | None:
    """How the slots of `was`, a stage of the chain `old`, differ from what `now` expects."""
    sides = (*around(old, was), *around(new, now))
    others = [record for side in sides for record in side]
    # Parameters that are treated alike need only one comparison.
    cases = {
        (was.slot_units.get(x), now.slot_units.get(x), *(x in y.leaves for y in others)): x
        for x in sorted(paths, reverse=True)
    }
    for path in cases.values():
        units = now.slot_units.get(path, "")
        if (saved := was.slot_units.get(path, "" if was.digest else units)) != units:
            return f"{path!r} was saved as `{saved}`, and is now `{units}`"
        if change := _change(*([x for x in side if path in x.leaves] for side in sides)):
            if not was.digest:
                return "the checkpoint does not say which stages stood before it"
            return f"{change}, for {path!r}"
    return None


def around(chain: Sequence[Record], stage: Record) -> tuple[list[Record], list[Record]]:
    """The stages before `stage`, and after it, that may change units."""
    relevant = [x for x in chain if x is stage or x.output_units or not x.name]
    at = relevant.index(stage)
    return relevant[:at], relevant[at + 1 :]


def _loss_scale_after(chain: Sequence[Record], stage: Record) -> Record | None:
    """The stage that unscales the gradients, if `stage` sees them while they are still scaled."""
    return next((x for x in chain[chain.index(stage) + 1 :] if x.unscales), None)


def _change(
    was_before: list[Record], was_after: list[Record], before: list[Record], after: list[Record]
) -> str | None:
    def each(records: list[Record]) -> collections.Counter[tuple[str, str]]:
        return collections.Counter((x.output_units or x.kind, x.digest) for x in records)

    moves = {
        "after it to before it": (each(before) - each(was_before))
        & (each(was_after) - each(after)),
        "before it to after it": (each(was_before) - each(before))
        & (each(after) - each(was_after)),
    }
    for direction, moved in moves.items():
        for units, _ in moved:
            return f"{_named(units)} has moved from {direction}"
    # A new value of a rate or a scale is an ordinary change of a hyperparameter.
    then, now = _effects(was_before), _effects(before)
    unknown = [sum(not x.output_units for x in side) for side in (was_before, before)]
    rates = [_effects(side)[FACTOR] for side in (was_after, after)]
    if (unknown[1] - unknown[0]) * (rates[1] - rates[0]) < 0:
        return "a rate on one side of it has been exchanged for a foreign stage on the other"
    for units in now - then:
        return f"{_named(units)} now stands before it"
    for units in then - now:
        return f"{_named(units)} no longer stands before it"
    return None


def _effects(records: list[Record]) -> collections.Counter[str]:
    effects = [x.output_units for x in records if x.output_units]
    return collections.Counter(effects + [_SIGN] * (sum(x.negates for x in records) % 2))


def _named(units: str) -> str:
    return _WORDS.get(units, f"the stage {units!r}")
