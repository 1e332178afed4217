"""The project as a user gets it."""

import ast
import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import savegame
from tests.support import ROOT, run_python

USE = """
import importlib.util, numpy as np, savegame
assert "site-packages" in savegame.__file__ and not importlib.util.find_spec("torch")
weights = np.zeros(3)
with savegame.Checkpointer("run", {"weights": weights}, every=5) as ckpt:
    start = ckpt.resume()
    for step in range(start, start + 5):
        weights += np.random.random()
        ckpt.step(step + 1)
print(start, (weights > 0).all())
"""


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_installed_from_a_wheel_and_from_git_it_works_without_torch(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    identity = ("-c", "user.name=savegame", "-c", "user.email=savegame@localhost")
    for words in (("init",), ("add", "."), (*identity, "commit", "-m", "Import")):
        run("git", *words, cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert "savegame/py.typed" in zipfile.ZipFile(wheel).namelist()
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    for start, origin in ((0, wheel), (5, f"git+{source.as_uri()}")):
        run(*pip, "install", "--no-compile", origin, cwd=tmp_path)
        assert run(python, "-c", USE, cwd=tmp_path).split() == [str(start), "True"]
        assert (
            json.loads(run(python.with_name("savegame"), "ls", "run", "--json", cwd=tmp_path))[-1]["step"] == start + 5
        )
        run(*pip, "uninstall", "-y", "savegame", cwd=tmp_path)


@pytest.mark.slow
def test_the_demo(tmp_path):
    output = run_python(ROOT / "examples/demo.py", tmp_path, "--steps", 4000).stdout
    assert output.count("SIGKILL") == 3
    assert "identical, bit for bit" in output and "torch.save" in output
    assert (tmp_path / "killed/report.html").exists()


# A name that has been released stays, so this only grows.
PUBLIC = {
    "__init__.py": "Batches Checkpoint CheckpointNotFoundError Checkpointer CorruptCheckpointError FormatVersionError "
    "Interrupted MirrorError Record Ring Run RunLockedError SaveFailedError SavegameError StateMismatchError "
    "UnsupportedValueError __version__ attrs check_resume export_onnx find_runs inexact listeners load per_rank "
    "read_foreign register resumable save warm_start",
    "listeners/__init__.py": "Alert Listener Logger Mirror OnnxExport Start TorchFile",
    "integrations/ding/__init__.py": "CkptSaver",
    "integrations/lerobot.py": "Logger",
    "integrations/mlagents/__init__.py": "SavegameModelSaver",
    "integrations/rsl_rl/__init__.py": "attach",
    "integrations/sb3/__init__.py": "SavegameCallback",
    "integrations/torchrl/__init__.py": "PolicyCheckpointHook SavegameHook",
    "integrations/transformers/__init__.py": "ModelSaveCallback SavegameCallback",
}


@pytest.mark.parametrize("file", PUBLIC)
def test_the_public_names_are_these_and_are_documented(file):
    source = (ROOT / "src/savegame" / file).read_text()  # no environment has every framework
    names = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.DOTALL | re.MULTILINE)[1])
    assert names == PUBLIC[file].split()
    pages = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    assert [name for name in names if name not in pages and name != "__version__"] == []


@pytest.mark.parametrize("module", [savegame, savegame.listeners])
def test_every_name_that_is_imported_on_first_use_is_found(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert not hasattr(module, "Checkpoints")
