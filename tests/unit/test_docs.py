"""The manual names what exists, and its links lead somewhere."""

import inspect
import re

import pytest

import ds_guard
from ds_guard.cli.main import COMMANDS
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_reference_is_complete():
    text = (ROOT / "docs/reference.md").read_text()
    names = [*ds_guard.__all__, *COMMANDS, *ds_guard.Incident.model_fields]
    assert [name for name in names if name not in text] == ["__version__"]
    for name, field in ds_guard.GuardConfig.model_fields.items():
        assert re.search(rf"\| `{name}` \| .+ \| {re.escape(field.description)} \|", text)


@pytest.mark.parametrize("name", ds_guard.__all__)
def test_reference_names_every_argument(name):
    value, text = getattr(ds_guard, name), (ROOT / "docs/reference.md").read_text()
    if inspect.isfunction(value) or value is ds_guard.Guard:
        (documented,) = re.findall(rf"^\|[^|]*`{name}\(([^`]*)\)`", text, re.MULTILINE)
        arguments = set(inspect.signature(value).parameters) - {"args", "kwargs"}
        assert set(re.findall(r"(?:^|, )(\w+)", documented)) == arguments
