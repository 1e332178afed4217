"""The `python` blocks of each page run, in order, as one script. `py` blocks are fragments, and only have to parse."""

import ast
import re

import pytest

from tests.support import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# The pages whose examples need another environment than the main one.
ELSEWHERE = {
    "mlagents.md": pytest.mark.floor_only,
    "ding.md": pytest.mark.floor_only,
    "jax.md": pytest.mark.jax_only,
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=name(page), marks=ELSEWHERE.get(page.name, ())) for page in PAGES if blocks(page, "python")],
)
def test_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run_python("page.py", cwd=tmp_path, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_fragments_parse_and_links_lead_somewhere(page):
    for block in blocks(page, "py"):
        ast.parse(block)
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor


def test_the_readme_links_to_every_page():
    """`make docs` checks the same for the site's navigation."""
    linked = re.findall(r"\]\(([^)#]*)", (ROOT / "README.md").read_text())
    assert [name(page) for page in PAGES if name(page) not in {"README.md", *linked}] == []
