"""savegame as a user installs it: outside the checkout, with only its required packages."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.install

TRAIN = """
import hashlib, os, signal, sys
import numpy as np

rng, weights, replay = np.random.default_rng(0), np.zeros(3), np.zeros((200_000, 3))
for step in range(100):
    if step == int(os.environ.get("KILL_AT", -1)):
        os.kill(os.getpid(), signal.SIGKILL)
    print(step)
    replay[step] = rng.normal(size=3) + weights
    weights += 0.1 * replay[rng.integers(step + 1)]
print(hashlib.sha256(weights.tobytes() + replay.tobytes()).hexdigest())
"""
ONE_LINE = "import savegame" + TRAIN.replace("range(100)", "savegame.resumable(range(100), sys.argv[1], every=20)")
WHERE = "import importlib.util, savegame; print(savegame.__file__, importlib.util.find_spec('torch'))"


def run(*command, cwd, returncode=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == returncode, result.stdout + result.stderr
    return result.stdout


def repository_of_the_working_tree(folder):
    """The checkout itself may have changes that are not committed, or be no repository."""
    run("git", "init", "--bare", "source.git", cwd=folder)
    git = ("git", f"--git-dir={folder / 'source.git'}", f"--work-tree={ROOT}")
    run(*git, "add", "--all", cwd=ROOT)
    settings = ("-c", "user.name=savegame", "-c", "user.email=savegame@localhost", "-c", "commit.gpgsign=false")
    run(*git, *settings, "commit", "--no-verify", "--message", "Import", cwd=ROOT)
    return f"git+{(folder / 'source.git').as_uri()}"


def kill_and_resume(command, straight, cwd):
    run(*command, cwd=cwd, returncode=-signal.SIGKILL, KILL_AT="50")
    resumed = run(*command, cwd=cwd).split()
    assert resumed[0] in ("20", "40")  # the save of step 40 may have been in flight
    assert resumed == straight[int(resumed[0]) :]


def test_installed_from_a_wheel_and_from_git_it_resumes_a_killed_run(tmp_path):
    url = repository_of_the_working_tree(tmp_path)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    sources = [path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.relative_to(ROOT / "src").as_posix() for path in sources} <= set(zipfile.ZipFile(wheel).namelist())

    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/savegame"
    pip = (sys.executable, "-m", "pip", "--python", python)
    (tmp_path / "plain.py").write_text(TRAIN)
    (tmp_path / "one_line.py").write_text(ONE_LINE)
    for name, origin in (("wheel", wheel), ("git", url)):
        run(*pip, "install", "--no-compile", origin, cwd=tmp_path)
        file, torch = run(python, "-c", WHERE, cwd=tmp_path).rsplit(maxsplit=1)
        assert file.startswith(str(tmp_path / "env")) and torch == "None"

        straight = run(python, "plain.py", cwd=tmp_path).split()
        kill_and_resume((python, "one_line.py", f"{name}/one"), straight, tmp_path)
        kill_and_resume((command, "run", f"{name}/none", "--every", 20, "--", python, "plain.py"), straight, tmp_path)
        for directory in (f"{name}/one", f"{name}/none"):
            assert json.loads(run(command, "ls", directory, "--json", cwd=tmp_path))[-1]["step"] == 100
            run(command, "verify", directory, cwd=tmp_path)
        run(*pip, "uninstall", "--yes", "savegame", cwd=tmp_path)
