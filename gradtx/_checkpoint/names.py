"""The names of a checkpoint's entries. They are part of the file format, and must never change."""

import numbers
import re
import urllib.parse
from collections.abc import Iterable
from typing import Any

STAGES = "#stages"
"""The entry of an exported state that describes the chain. No stage's name starts with "#"."""

_RESERVED = re.compile(r"[%/:@#'\x00-\x1f\ud800-\udfff]")
_AMBIGUOUS = re.compile(r"|\.|-?[0-9]+")
_REPLICA = re.compile(r"(.*)@(0|[1-9][0-9]{0,8})")


def spell(key: object) -> str:
    """One key of a tree as one part of a name. Different keys get different spellings."""
    if isinstance(key, str):
        return f"'{_escaped(key)}'" if _AMBIGUOUS.fullmatch(key) else _escaped(key)
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return str(int(key))
    return "#" + _escaped(repr(key))


def spell_path(keys: Iterable[Any]) -> str:
    """A position in a tree. A tree that is a bare array has the one position "."."""
    return "/".join(map(spell, keys)) or "."


def of_replica(name: str, replica: int) -> str:
    return f"{name}@{replica}"


def split_replica(name: str) -> tuple[str, int | None]:
    match = _REPLICA.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def family(stage: str) -> str:
    """A stage's name without the numbers that it, and the partitions round it, have by position."""
    parts = stage.split("/")  # Stages and the labels of their groups take turns.
    parts[::2] = [x if ":" in x else re.sub(r"_[0-9]+$", "", x) for x in parts[::2]]
    return "/".join(parts)


def group_of(stage: str) -> str:
    """What the names of all the stages in the same group start with."""
    return stage[: stage.rfind("/") + 1]


def paths_in(field: str) -> list[str]:
    """Each end of a field that may be a parameter's path, the longest first."""
    parts = field.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def kind_of(stage: str) -> str:
    return re.split("[/:]", family(stage))[-1]


def _escaped(text: str) -> str:
    return _RESERVED.sub(lambda c: urllib.parse.quote(c[0], safe="", errors="surrogatepass"), text)
