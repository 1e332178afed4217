"""Each script is killed between two checkpoints, starts again in a new interpreter, and ends as a straight run does."""

import json
import os
import re
import signal
import sys

import pytest

import savegame
from tests.support import ROOT, run_python

SCRIPTS = ROOT / "tests/jax/scripts"


class Script:
    """`results` is an expression of the script's variables. Its arrays are compared in type, placement and bytes."""

    def __init__(self, folder, results, **environment):
        self.folder, self.results = folder, results
        self.environment = {
            "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests/jax/kills'}",
            "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            **environment,
        }

    def finish(self, *words):
        output = run_python(*words, cwd=self.folder, RESULTS=self.results, **self.environment)
        path = self.folder / "results.json"
        assert path.exists(), output.stderr
        found = json.loads(path.read_text())
        path.unlink()
        return found, output.stderr

    def kill(self, step, *words):
        run_python(*words, cwd=self.folder, KILL_AT=str(step), returncode=-signal.SIGKILL, **self.environment)
        return savegame.Run(self.folder / "killed").latest.step

    def compilations(self):
        return sorted((self.folder / "compiled").glob("jit_train-*-cache"))

    def assert_resumes(self, straight, killed, kill_at, saved):
        """Returns what the restart wrote to stderr."""
        expected, _ = self.finish(*straight)
        compiled = self.compilations()
        assert self.kill(kill_at, *killed) == saved
        found, messages = self.finish(*killed)
        assert re.search(rf"(?i)resum.* step {saved}\b", messages) and "inexact" not in messages, messages
        assert found == expected and len(expected) > 10
        assert self.compilations() == compiled != []
        return messages


def in_both_directories(*words):
    return [*words, "straight"], [*words, "killed"]


def test_the_example(tmp_path):
    words = in_both_directories(ROOT / "examples/ppo_jax.py", "--chunks", 5, "--updates", 2, "--directory")
    Script(tmp_path, "agent, game, key").assert_resumes(*words, kill_at=3, saved=2)


@pytest.mark.slow
def test_the_example_learns(tmp_path):
    output = run_python(ROOT / "examples/ppo_jax.py", cwd=tmp_path).stdout
    returns = [float(line.split()[-1]) for line in output.splitlines()]
    assert returns[0] < 150 and min(returns[-3:]) > 400


def test_a_dqn_with_flashbax_and_donation_on_four_devices(tmp_path):
    script = Script(tmp_path, "carry", XLA_FLAGS="--xla_force_host_platform_device_count=4")
    assert "devices 4" in script.assert_resumes(*in_both_directories(SCRIPTS / "sharded_dqn.py"), kill_at=18, saved=15)


def test_an_nnx_model_with_dropout_and_batch_norm(tmp_path):
    Script(tmp_path, "states").assert_resumes(*in_both_directories(SCRIPTS / "nnx_model.py"), kill_at=7, saved=4)


def test_mjx_in_the_middle_of_an_episode(tmp_path):
    words = in_both_directories(SCRIPTS / "mjx_episode.py")
    Script(tmp_path, "vars(episode)").assert_resumes(*words, kill_at=25, saved=20)


def test_an_unedited_script_under_savegame_run(tmp_path):
    plain = [SCRIPTS / "single_file.py"]
    under_savegame = ["-m", "savegame", "run", "killed", "--every", 10, "--", sys.executable, *plain]
    script = Script(tmp_path, "actor_state, critic_state, key, loss, obs, rb.rows")
    script.assert_resumes(plain, under_savegame, kill_at=24, saved=20)
