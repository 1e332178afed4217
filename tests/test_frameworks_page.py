"""The manual names the releases that the tests install, and every adapter."""

import pkgutil
import re

from tests.support import ROOT


def test_each_version_is_one_that_is_pinned_and_none_is_left_out():
    installing = "".join(path.read_text() for path in (*ROOT.glob("requirements-*.txt"), ROOT / "Makefile"))
    pinned = set(re.findall(r"([\w-]+)(?:\[.*?\])?==([\d.]+)", installing))
    table = (ROOT / "docs/tested.md").read_text().partition("## Releases")[2]
    cells = [row.split("|")[2] for row in table.splitlines() if row.startswith("| ")][1:]
    listed = {re.fullmatch(r" *`(.+)` ([\d.]+) *", one).groups() for cell in cells for one in cell.split(",")}
    assert listed and listed == {(name, version) for name, version in pinned if name in dict(listed)}


def test_each_adapter_has_a_row():
    page = (ROOT / "docs/frameworks.md").read_text()
    modules = [one.name for one in pkgutil.iter_modules([str(ROOT / "src/savegame/integrations")])]
    assert modules and [name for name in modules if not name.startswith("_") and f"| `{name}` |" not in page] == []
