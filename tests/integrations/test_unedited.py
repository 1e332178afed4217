"""`savegame run` on scripts that leave their training to a framework."""

import signal
import sys
from pathlib import Path

import pytest
import torch

from savegame import Run
from tests.integrations.forking import KILLED, server_of
from tests.support import assert_same, run_python

server = server_of("tests.integrations.unedited_scripts")
SCRIPTS = Path(__file__).parent / "unedited"
EVERY_STEP = ["--every", "1"]
TERMINATED = 128 + signal.SIGTERM


def assert_ends_as_straight(server, folder, script, stops):
    """Each start is stopped at its own tick, by SIGTERM and SIGKILL in turn. Returns what the last one printed."""
    server.run("start", folder / "straight", *script)
    for number, tick in enumerate(stops):
        by, code = (signal.SIGKILL, KILLED) if number % 2 else (signal.SIGTERM, TERMINATED)
        printed = server.run("start", folder / "run", *script, options=EVERY_STEP, stop_at=tick, by=by, returncode=code)
        assert "inexact" not in printed, printed
    printed = server.run("start", folder / "run", *script, options=EVERY_STEP)
    assert "savegame: resuming" in printed and "inexact" not in printed, printed
    assert_same(*(torch.load(folder / name / "result.pt", weights_only=False) for name in ("run", "straight")))
    return printed


@pytest.mark.parametrize("script", ["sb3", "hugging_face", "lit", "rsl", "games", "sk", "torch_rl"])
def test_a_trainer_gets_its_adapter(server, tmp_path, script):
    printed = assert_ends_as_straight(server, tmp_path, [f"{script}.py"], [3, 4])
    assert printed.count("savegame: the training is") == 1 and "the loop is" not in printed, printed
    assert not list((tmp_path / "run").glob("run/stage-*"))


def test_each_stage_of_a_script_has_a_run(server, tmp_path):
    assert_ends_as_straight(server, tmp_path, ["sb3_stages.py"], [2, 5, 4, 6, 3])
    assert sorted(path.name for path in tmp_path.glob("run/run/stage-*")) == ["stage-2", "stage-3"]


def test_a_dry_run_lists_the_items(server, tmp_path):
    printed = server.run("start", tmp_path, "sb3.py", options=["--dry-run"])
    assert "Stable-Baselines3's PPO.learn()" in printed and "they hold:\n  policy" in printed, printed
    assert not list(tmp_path.iterdir())


def test_the_ranks_that_lightning_starts_are_saved(server, tmp_path):
    server.run("start", tmp_path / "straight", "lit.py", "ranks")
    command = ["-m", "savegame", "run", "run", "--", sys.executable, SCRIPTS / "lit.py", "ranks"]
    run_python(*command, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo", STOP_AT="6", returncode=TERMINATED, timeout=120)
    printed = run_python(*command, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo", timeout=120).stderr
    assert "savegame: resuming" in printed and "inexact" not in printed, printed
    assert_same(*(torch.load(folder / "result.pt") for folder in (tmp_path, tmp_path / "straight")))


def test_a_framework_is_noticed_as_the_script_imports_it(tmp_path):
    script = "import stable_baselines3 as sb3\nsb3.A2C('MlpPolicy', 'CartPole-v1', seed=0).learn(40)"
    (tmp_path / "train.py").write_text(script)
    printed = run_python("-m", "savegame", "run", "run", "--", sys.executable, "train.py", cwd=tmp_path).stderr
    assert "A2C.learn()" in printed and Run(tmp_path / "run").latest.step == 40
