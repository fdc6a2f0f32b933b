"""The recipes in the tables of docs/porting.md, for the recorder and for the tests."""

import math
import re
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "porting.md"

# The symbols in the tables, apart from `params` and `lr`.
SYMBOLS = {
    "b1": 0.85,
    "b2": 0.95,
    "b3": 0.97,
    "eps": 0.01,
    "wd": 0.1,
    "mu": 0.8,
    "tau": 0.3,
    "rho": 0.92,
    "c": 1e-4,
    "inf": math.inf,
}


class Recipe(NamedTuple):
    section: str
    original: str
    ours: str


def traces_of(section):
    """The file that holds a section's inputs, and a trace under the text of each original call."""
    return HERE / f"{section.lower().replace(' ', '_')}.npz"


def read_recipes():
    """Every table row whose first cell is a call."""
    recipes = []
    for part in PAGE.read_text(encoding="utf-8").split("\n## ")[1:]:
        section, *lines = part.splitlines()
        for line in lines:
            if re.match(r"\| `[\w.]+\(", line):
                original, ours = (cell.strip(" `") for cell in line.strip("|").split("|"))
                recipes.append(Recipe(section, original, ours))
    return recipes
