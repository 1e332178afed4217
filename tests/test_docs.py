"""Every example in the docs runs: a page's `python` blocks in order as one script, and then its `sh` blocks.

A `text` block after a shell command shows lines of its output, in which "..." stands for anything.
"""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

import savegame
from tests.support import ROOT, run_python, script_environment

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, ROOT / "tests/README.md", ROOT / "benchmarks/README.md"]
# The pages whose examples need another environment than the main one.
ELSEWHERE = {"jax.md": pytest.mark.jax_only}

PROGRAMS = {
    "python": f'exec {shlex.quote(sys.executable)} "$@"',
    "savegame": 'exec python -m savegame "$@"',
    # Stand-ins for SLURM. A job's time is up after its third update, and it runs again only if it asks for that.
    "sbatch": """
        export SLURM_JOB_ID=17
        bash "$1" > slurm.out 2>&1 &
        until grep -q "update 3" slurm.out || ! kill -0 $!; do sleep 0.05; done
        kill -USR1 $!
        wait $!
        cat slurm.out
        [ -e "requeue 17" ] && bash "$1"
    """,
    "srun": 'echo $$ > step.pid; exec "$@"',
    "scancel": 'kill "-${1#--signal=}" "$(cat step.pid)"',
    "scontrol": 'touch "$*"',
}


def all_blocks(page):
    """Each fenced block, as its language and its text."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for one, text in all_blocks(page) if one == language]


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def shell(tmp_path):
    """Runs commands where `python` and `savegame` are this interpreter's, and returns all that they print."""
    (tmp_path / "bin").mkdir()
    for program, text in PROGRAMS.items():
        (tmp_path / "bin" / program).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / "bin" / program).chmod(0o755)
    environment = script_environment()
    environment["PATH"] = f"{tmp_path / 'bin'}:{environment['PATH']}"

    def run(text):
        command = ["bash", "-ec", f"exec 2>&1\n{text}"]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
        assert result.returncode == 0, f"{text}\n{result.stdout}"
        return result.stdout

    return run


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=name(page), marks=ELSEWHERE.get(page.name, ())) for page in PAGES if blocks(page, "python")],
)
def test_examples_run(page, tmp_path, shell):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run_python("page.py", cwd=tmp_path)
    if page != README:
        shell("".join(blocks(page, "sh")))


def test_the_tutorial_ends_with_the_same_weights_after_a_kill_and_a_requeue(tmp_path, shell):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    outputs = []
    for language, text in all_blocks(TUTORIAL):
        if language == "sh":
            outputs.append(shell(text))
        elif language == "bash":
            (tmp_path / "job.sh").write_text(text)
        else:
            for line in text.splitlines():
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(f"^{pattern}$", outputs[-1], re.MULTILINE), f"{line}\n{outputs[-1]}"

    printed = "".join(outputs)
    straight, killed, requeued = re.findall(r"^weights (\w+)$", printed, re.MULTILINE)
    assert straight == killed == requeued
    resumes = re.findall(r"resuming .*/runs/(\w+) from step (\d+)", printed)
    assert [run for run, step in resumes if 0 < int(step) < 40] == ["cartpole", "cluster"]


def test_the_readmes_commands_are_the_tutorials_or_the_projects_own():
    project = (ROOT / "pyproject.toml").read_text()
    for words in commands(README):
        if words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        elif words[:2] == ["pip", "install"]:
            assert all(f"\n{extra} = [" in project for extra in words[2].strip(".[]").split(","))
        else:
            assert words in commands(TUTORIAL)


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=name)
def test_no_example_escapes_the_tests_above(page):
    languages = {language for language, _ in all_blocks(page)} - {""}
    assert languages in (set(), {"python"}, {"python", "sh"})


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor


def test_the_pages_that_the_source_cites_exist():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert set(re.findall(r"\bdocs/\S+?\.md", source)) <= set(map(name, MANUAL))


def test_the_readme_links_to_every_page():
    """`make docs` checks the same for the site's navigation."""
    linked = re.findall(r"\]\(([^)#]*)", README.read_text())
    assert [name(page) for page in MANUAL if name(page) not in linked] == []


def test_the_changelog_begins_with_this_release():
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == savegame.__version__
