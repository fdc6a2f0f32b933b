"""What a worker sends to the parent process. Importing this does not import JAX."""

from typing import NamedTuple

MARK = "@device-check "
"""Starts each line of a worker's output that holds a record, as JSON."""


class Setting(NamedTuple):
    """The device, and what can be checked on it."""

    platform: str
    kind: str
    count: int
    version: str
    """Of gradtx."""
    names: list[str]
    """Of the checks, each as "group/check"."""
    about: dict[str, str]
    """For each group, what its checks compare or measure."""


class Result(NamedTuple):
    name: str
    status: str
    """One of "passed", "failed", "skipped" and "measured"."""
    detail: str = ""
    """The exception, the reason for a skip, or where the error is largest."""
    error: float | None = None
    tolerance: float | None = None
    rows: list[dict[str, str]] | None = None
    """A measurement's part of a table."""
