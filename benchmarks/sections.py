"""The tables of a benchmark that is made of sections, one table each."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.harness import Figures

Table = dict[str, Figures]


def print_sections(
    path: Path, names: Iterable[str], measure: Callable[[str], tuple[str, Table]], report: bool
) -> None:
    """Measures each section, keeps it in the JSON file at `path`, and prints it.

    Args:
        measure: Gives a section's title and table.
        report: Whether only to print what the file holds.
    """
    for name in names:
        if not report:
            title, table = measure(name)
            results.merge(path, name, {"title": title, "table": table})
        section = results.load(path).get(name)
        print(as_text(section) if section else f"{path} has nothing for {name} yet.\n", flush=True)


def at_most(row: Figures, limits: Mapping[str, float]) -> None:
    """Adds a column that says whether the row's figures are within their limits."""
    verdicts = (f"≤ {x}: {'met' if row[key] <= x else 'MISSED'}" for key, x in limits.items())
    row["Bars"] = "; ".join(f"{key} {x}" for key, x in zip(limits, verdicts, strict=True))


def as_text(section: Mapping[str, Any]) -> str:
    def cell(value: Any) -> str:
        return f"{value:.2f}" if isinstance(value, float) else str(value)

    table = section["table"]
    columns = list(dict.fromkeys(key for row in table.values() for key in row))
    rows = [[name, *(cell(row.get(key, "")) for key in columns)] for name, row in table.items()]
    return f"{section['title']}\n\n{results.markdown(['Optimizer', *columns], rows)}\n"
