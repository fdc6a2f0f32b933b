"""What the report is made from."""

from typing import NamedTuple


class Setting(NamedTuple):
    """The device, and what can be measured on it."""

    platform: str
    kind: str
    count: int
    version: str
    """Of gradtx."""
    measurements: list[str]
    """Their names, each as "group/case"."""
    about: dict[str, str]
    """For each group of measurements, how they are taken."""


class Result(NamedTuple):
    name: str
    status: str
    """One of "passed", "failed", "skipped" and "measured"."""
    detail: str = ""
    """The exception, or the reason for a skip."""
    rows: list[dict[str, str]] | None = None
    """A measurement's part of a table."""
