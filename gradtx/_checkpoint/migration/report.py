"""What a migration did."""

import dataclasses

from gradtx._spec.errors import listing


@dataclasses.dataclass(frozen=True)
class MigrationReport:
    """What `migrate_state` did with each entry, by the names that `export_state` gives them.

    `str` gives a few lines for a log.

    Attributes:
        kept: New entries that have an old one's values.
        converted: Those whose values went into another format or unit, each with a description.
        padded: Those that have grown, each with both shapes. One may be converted as well.
        started: Those that start afresh.
        dropped: Old entries that nothing continues.
        moved: The old name of each new entry that had another.
    """

    kept: list[str] = dataclasses.field(default_factory=list)
    converted: dict[str, str] = dataclasses.field(default_factory=dict)
    padded: dict[str, str] = dataclasses.field(default_factory=dict)
    started: list[str] = dataclasses.field(default_factory=list)
    dropped: list[str] = dataclasses.field(default_factory=list)
    moved: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"migrate_state kept {len(self.kept)} entries."]
        for verb, changes in ("converted", self.converted), ("padded", self.padded):
            for change in dict.fromkeys(changes.values()):
                names = [name for name, x in changes.items() if x == change]
                lines.append(f"{verb} {len(names)}, {change}: {listing(names, 4)}")
        for verb in "started", "dropped", "moved":
            if names := getattr(self, verb):
                lines.append(f"{verb} {len(names)}: {listing(names, 4)}")
        return "\n  ".join(lines)
