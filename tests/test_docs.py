"""Every snippet in the docs and docstrings runs, and every link leads somewhere."""

import doctest
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from docs import reference
from tests.versions import JAX

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [info.name for info in pkgutil.walk_packages(gradtx.__path__, "gradtx.")]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_files(page):
    """Writes each block that has a file's name as its title into the current folder."""
    blocks = re.findall(r'^```\w+ title="(.*?)"\n(.*?)^```', page.read_text(), re.S | re.M)
    for name, text in blocks:
        Path(name).write_text(text)


@pytest.mark.mostly_swept("README.md", "configs.md")
@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(page)
    namespace = {"__name__": __name__}
    for n, snippet in enumerate(snippets(page), 1):
        exec(compile(snippet, f"{page.name}, snippet {n}", "exec"), namespace)


@pytest.mark.sweep
def test_docstrings():
    names = {"gradtx": gradtx, "jax": jax, "jnp": jnp, "np": np}
    # The functions of `gradtx.optax` carry Optax's docstrings, which are Optax's to test.
    left_out = {"gradtx.optax"}
    if JAX < (0, 10, 2):
        left_out.add("gradtx._wrappers.offloading")  # It is refused there.
    modules = [importlib.import_module(name) for name in MODULES if name not in left_out]
    results = [doctest.testmod(module, globs=names) for module in modules]
    assert sum(result.attempted for result in results) > 50
    assert sum(result.failed for result in results) == 0


def anchors(page):
    """The ids that MkDocs and GitHub give to a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[-\s]+", "-", re.sub(r"[^\w\s-]", "", text).lower()) for text in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_navigation_lists_every_page():
    listed = re.findall(r": (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_the_reference_lists_every_public_name():
    entries, types = reference.PAGE.read_text().split("## Types")
    listed = [*reference.ENTRY.findall(entries), *re.findall(r"`(\w+)`", types)]
    expected = set(gradtx.__all__) - {"schedules"}
    assert sorted(name for name in listed if "." not in name) == sorted(expected)


def test_the_reference_has_todays_links_and_summaries():
    text = reference.PAGE.read_text()
    assert reference.refreshed(text) == text, "Run `python docs/reference.py`."


def test_help_shows_plain_types():
    for name in reference.ENTRY.findall(reference.PAGE.read_text()):
        signature = str(inspect.signature(reference.find(name)))
        assert "Annotated" not in signature and "object at 0x" not in signature, name
    hints = typing.get_type_hints(gradtx.adamw)
    assert str(hints["b1"]) == "float | gradtx.Schedule"
    assert hints["nesterov"] is bool
