"""The command line and the tables of a benchmark that is made of sections, one table each."""

import argparse
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.harness import Figures

Table = dict[str, Figures]


class Command(argparse.ArgumentParser):
    """`python -m benchmarks.<name>`. Each section keeps its table in <name>.json."""

    def __init__(self, name: str, description: str | None, sections: Collection[str]) -> None:
        super().__init__(prog=f"python -m benchmarks.{name}", description=description)
        self._name, self._sections = name, sections
        self.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; all by default")
        self.add_argument("--report", action="store_true", help="only print what the JSON holds")
        self.add_argument("--tiny", action="store_true", help="try the sections out at a toy size")
        self.add_argument("--out", type=Path, default=results.OUT)

    def run(self, measure: Callable[[str, argparse.Namespace], tuple[str, Table]]) -> None:
        """Prints each section that is asked for. `measure` gives one's title and table."""
        args = self.parse_args()
        if unknown := [name for name in args.sections if name not in self._sections]:
            known = ", ".join(self._sections)
            self.error(f"no section {', '.join(unknown)}. The sections are {known}.")

        path = args.out / f"{self._name}{'_tiny' * args.tiny}.json"
        for name in args.sections or self._sections:
            if not args.report:
                title, table = measure(name, args)
                results.merge(path, name, {"title": title, "table": table})
            section = results.load(path).get(name)
            print(
                as_text(section) if section else f"{path} has nothing for {name} yet.\n", flush=True
            )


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
