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
from device_check.requirements import ROOT
from device_check.results import Result, Setting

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
    setting: Setting, results: Sequence[Result], versions: Mapping[str, str], notes: Sequence[str]
) -> str:
    counts = collections.Counter(x.status for x in results)
    summary = ", ".join(f"{counts[x]} {x}" for x in ("failed", "passed", "measured", "skipped"))
    parts = [
        f"# gradtx {setting.version} on {device(setting)}",
        f"**{summary}.** {' '.join(notes)}",
        _environment(versions),
        *_failures([x for x in results if x.status == "failed"]),
        *_skips([x for x in results if x.status == "skipped"]),
        *_tests([x for x in results if x.name not in setting.measurements]),
    ]
    for group, about in setting.about.items():
        rows = [row for x in results if x.name.startswith(f"{group}/") for row in x.rows or ()]
        if rows:
            table = markdown(list(rows[0]), [list(row.values()) for row in rows])
            parts += [f"## {group.capitalize()}", about, table]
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
    for names, detail in _by_detail(results):
        yield f"{names}:\n\n{_quoted(detail)}"


def _skips(results: Sequence[Result]) -> Iterator[str]:
    if results:
        yield "## Skipped"
        lines = (f"- {names}: {' '.join(anonymous(x).split())}" for names, x in _by_detail(results))
        yield "\n".join(lines)


def _tests(results: Sequence[Result]) -> Iterator[str]:
    """How the tests of each file fared."""
    files = collections.defaultdict(collections.Counter)
    for result in results:
        files[result.name.partition("::")[0]][result.status] += 1
    statuses = "passed", "failed", "skipped"
    if files:
        yield "## Tests"
        rows = [[file, *(str(counts[x]) for x in statuses)] for file, counts in files.items()]
        yield markdown(["File", *map(str.capitalize, statuses)], rows)
