"""The table of docs/frameworks.md names the releases that the tests install."""

import re

from tests.support import ROOT

PAGE = (ROOT / "docs/frameworks.md").read_text()


def test_each_version_is_one_that_is_pinned_and_none_is_left_out():
    installing = "".join(path.read_text() for path in (*ROOT.glob("requirements-*.txt"), ROOT / "Makefile"))
    pinned = set(re.findall(r"([\w-]+)(?:\[.*?\])?==([\d.]+)", installing))
    cells = [row.split("|")[2] for row in PAGE.splitlines() if row.startswith("| ")][1:]
    listed = {re.fullmatch(r" *`(.+)` ([\d.]+) *", one).groups() for cell in cells for one in cell.split(",")}
    assert listed == {(name, version) for name, version in pinned if name in dict(listed)}


def test_each_adapters_page_has_a_row():
    pages = (ROOT / "docs/integrations").glob("*.md")
    assert [page.name for page in pages if f"(integrations/{page.name})" not in PAGE] == []
