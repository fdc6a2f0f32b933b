"""The report, in Markdown. It is meant for a public bug, so it names no user, host or folder."""

import collections
import contextlib
import getpass
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.tables import markdown
from device_check.records import Result, Setting
from device_check.requirements import ROOT

_SETTINGS = ("JAX_PLATFORMS", "JAX_DEFAULT_MATMUL_PRECISION", "XLA_FLAGS", "LIBTPU_INIT_ARGS")
_FOLDERS = re.compile(r"(?<![\w.\]])(?:[A-Za-z]:|~)?[/\\]+(?:[^\s'\"/\\]+[/\\]+)+")
_LONGEST = 1200
"""Of a message. A compiler's may hold a whole program."""


def device(setting: Setting) -> str:
    if setting.platform == "cpu":
        virtual = f", as {setting.count} devices" if setting.count > 1 else ""
        return f"the CPU, not an accelerator ({setting.kind}{virtual})"
    return f"{setting.count} x {setting.kind} ({setting.platform.upper()})"


def of_results(
    setting: Setting,
    results: Sequence[Result],
    versions: Mapping[str, str],
    small: bool,
    seconds: float,
) -> str:
    counts = collections.Counter(x.status for x in results)
    summary = ", ".join(f"{counts[x]} {x}" for x in ("failed", "passed", "measured", "skipped"))
    notes = [f"It took {seconds:.0f} s."]
    if len(results) < len(setting.names):
        notes.append(f"Only {len(results)} of the {len(setting.names)} checks were asked for.")
    if small:
        notes.append("Times and memory are of toy models, and say nothing about real ones.")
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.name.partition("/")[0]].append(result)
    parts = [
        f"# gradtx {setting.version} on {device(setting)}",
        f"**{summary}.** {' '.join(notes)}",
        _environment(versions),
        *_failures([x for x in results if x.status == "failed"]),
        *_skips([x for x in results if x.status == "skipped"]),
        *(x for name, own in groups.items() for x in _group(name, setting.about[name], own)),
    ]
    return "\n\n".join(parts)


def of_no_start(message: str, versions: Mapping[str, str]) -> str:
    title = "# gradtx on no device: the check could not start"
    return "\n\n".join([title, _environment(versions), _quoted(message)])


def anonymous(text: str) -> str:
    """`text` with only the last part of each absolute path, and no name of a user or host."""
    # These go first, since a space in one of them would end a path.
    for folder in sorted([str(ROOT), sys.prefix, os.path.expanduser("~")], key=len, reverse=True):
        if len(folder) > 1:
            text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?![\w.-])", "~", text)
    text = _FOLDERS.sub(".../", text)
    names = {"<host>": platform.node()}
    with contextlib.suppress(KeyError, OSError, ImportError):  # A container's user may have none.
        names["<user>"] = getpass.getuser()
    for mask, name in names.items():
        if name not in ("", "root"):
            text = re.sub(rf"\b{re.escape(name)}\b", mask, text)
    return text


def _environment(versions: Mapping[str, str]) -> str:
    settings = [f"`{x}={anonymous(os.environ[x])}`" for x in _SETTINGS if os.environ.get(x)]
    return ", ".join([*(f"{name} {x}" for name, x in versions.items()), *settings])


def _quoted(message: str) -> str:
    message = anonymous(message).replace("```", "'''")
    if len(message) > _LONGEST:
        message = f"{message[: _LONGEST // 2]}\n[...]\n{message[-_LONGEST // 2 :]}"
    return f"```text\n{message}\n```"


def _by_detail(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    """Each message once, after the names of the checks that share it."""
    names = collections.defaultdict(list)
    for result in results:
        names[result.detail].append(f"`{result.name}`")
    return ((", ".join(own), detail) for detail, own in names.items())


def _failures(results: Sequence[Result]) -> Iterator[str]:
    if results:
        yield "## Failures"
    if wrong := [x for x in results if x.error is not None]:
        rows = [[x.name, *_figures(x), x.detail] for x in wrong]
        yield markdown(["Wrong result", "Error", "Tolerance", "Where"], rows)
    for names, detail in _by_detail([x for x in results if x.error is None]):
        yield f"{names}:\n\n{_quoted(detail)}"


def _skips(results: Sequence[Result]) -> Iterator[str]:
    if results:
        yield "## Skipped"
        lines = (f"- {names}: {' '.join(anonymous(x).split())}" for names, x in _by_detail(results))
        yield "\n".join(lines)


def _figures(result: Result) -> list[str]:
    return ["" if x is None else f"{x:.2g}" for x in (result.error, result.tolerance)]


def _group(group: str, about: str, results: Sequence[Result]) -> Iterator[str]:
    """A table of measurements, or a folded one of errors."""
    if rows := [row for result in results for row in result.rows or ()]:
        yield f"## {group.capitalize()}\n\n{about}"
        yield markdown(list(rows[0]), [list(row.values()) for row in rows])
        return
    passed = sum(x.status == "passed" for x in results)
    yield f"<details><summary>{group}: {passed} of {len(results)} passed</summary>\n\n{about}"
    cells = [[x.name.partition("/")[2], *_figures(x), x.status] for x in results]
    yield markdown(["Check", "Error", "Tolerance", "Result"], cells)
    yield "</details>"
