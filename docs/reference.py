"""Keeps api.md useful in the repository and on the site.

`python docs/reference.py` gives each name that the page lists a link to its source and the first
line of its docstring. As a hook of MkDocs, this file replaces each such line by the whole entry.
"""

import inspect
import pkgutil
import re
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
ENTRY = re.compile(r"^- \[?`([\w.]+)`.*$", re.MULTILINE)
MEMBERS = {
    "Transform": "[init, update, step]",
    "Rows": "[to_dense]",
    "Rule": "[slots, carried, scalars, apply, measure, conclude, stacked_axes, slot_units]",
    "Slot": "false",
    "GradientTransformation": "false",
    "_chain.views.Slots": "false",
}


def find(name):
    return pkgutil.resolve_name(f"gradtx.{name}")


def refreshed(text):
    def line(entry):
        found = find(entry[1])
        source = found.__module__.replace(".", "/")
        summary = inspect.getdoc(found).splitlines()[0]
        return f"- [`{entry[1]}`](../{source}.py): {summary}"

    return ENTRY.sub(line, text)


def on_page_markdown(markdown, page, **_):
    def whole(entry):
        name = entry[1]
        options = f"    options:\n      members: {MEMBERS[name]}\n" if name in MEMBERS else ""
        return f"::: gradtx.{name}\n{options}"

    return ENTRY.sub(whole, markdown) if page.file.src_uri == PAGE.name else markdown


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
