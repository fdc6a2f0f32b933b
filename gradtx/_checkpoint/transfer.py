"""One stage of the state that is being restored, and the saved values that it is to get."""

import dataclasses
import functools
from collections.abc import Mapping

from gradtx._checkpoint.entries import Entry, StageEntries
from gradtx._checkpoint.forms import Saved
from gradtx._checkpoint.records import Record


@dataclasses.dataclass
class Transfer:
    stage: StageEntries
    record: Record
    members: Mapping[str, tuple[Entry, int]]
    """By field, what it needs."""
    paths: Mapping[str, str]
    """For each of those fields that belongs to a parameter, that parameter's path."""
    values: dict[str, Saved]
    """By field, what it gets. The rest starts afresh."""
    origins: dict[str, Record]
    """For those of `values` that were saved as they are, the stage that had them."""

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def kept(self) -> dict[str, Record]:
        """By the path of each parameter that keeps slots, the saved stage that had them."""
        return {self.paths[field]: x for field, x in self.origins.items() if field in self.paths}

    @functools.cached_property
    def has_slots(self) -> bool:
        """Whether it has state that cannot start afresh without loss."""
        return self.stage.is_opaque or (bool(self.paths) and not self.record.is_disposable)

    def restart(self, *fields: str) -> None:
        for field in fields:
            self.values.pop(field, None)
            self.origins.pop(field, None)


@dataclasses.dataclass
class Problems:
    """Sentences for one error that lists them all."""

    losses: list[str] = dataclasses.field(default_factory=list)
    """Those that `partial=True` solves, by dropping the state."""
    misfits: list[str] = dataclasses.field(default_factory=list)
    wrong_counts: list[str] = dataclasses.field(default_factory=list)
