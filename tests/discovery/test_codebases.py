"""`savegame run`, on programs in the shapes of well-known codebases. They are in programs/."""

import json
import shutil
import signal
import sys
from pathlib import Path

from tests.support import run_python

PROGRAMS = Path(__file__).with_name("programs")
SAVED, KILLED, LAST = 10, 12, 16  # passes


class Start:
    """A process of a program. `passes` has its state before each pass, as the program itself saw it."""

    def __init__(self, result):
        self.messages = result.stderr
        states = (json.loads(line) for line in result.stdout.splitlines() if line.startswith("{"))
        self.passes = {state["pass"]: state for state in states}

    def lines_with(self, text):
        return [line for line in self.messages.splitlines() if text in line]


def kill_and_restart(name, folder):
    """Checks what holds with or without gaps: it goes on from the checkpoint with all it had learnt, to the end."""
    for file in (name, "witness.py"):
        shutil.copy(PROGRAMS / file, folder)
    words = ["-m", "savegame", "run", "run", "--every", SAVED, "--", sys.executable, name]
    killed = Start(run_python(*words, cwd=folder, KILL=str(KILLED), returncode=-signal.SIGKILL))
    resumed = Start(run_python(*words, cwd=folder))
    assert list(resumed.passes) == list(range(SAVED, LAST + 1)), resumed.messages
    assert resumed.passes[SAVED] == killed.passes[SAVED], resumed.messages
    for part in ("weights", "slots", "replay"):
        assert killed.passes[0][part] != resumed.passes[SAVED][part] != resumed.passes[LAST][part]
    return killed, resumed


def ends_as_a_straight_run(resumed, name, folder):
    return resumed.passes[LAST] == Start(run_python(name, cwd=folder)).passes[LAST]


def test_the_shape_of_tdmpc2_is_exact(tmp_path):
    """Neither a `state_dict` that raises nor a template on the meta device is a gap."""
    killed, resumed = kill_and_restart("planner.py", tmp_path)
    assert ends_as_a_straight_run(resumed, "planner.py", tmp_path), resumed.messages
    assert not killed.lines_with("agent") and not killed.lines_with("replay"), killed.messages
    assert resumed.messages.splitlines()[1:] == [f"savegame: resuming {tmp_path / 'run'} from step {SAVED}"]


def test_the_shape_of_dreamer_is_exact(tmp_path):
    killed, resumed = kill_and_restart("world_model.py", tmp_path)
    assert resumed.passes[LAST]["is_wired"] and ends_as_a_straight_run(resumed, "world_model.py", tmp_path)
    assert f"from step {SAVED}\n" in resumed.messages
    for start in (killed, resumed):
        assert not start.lines_with("stepper.parameters"), "a generator that is used up is no gap"
        assert not start.lines_with("OptimizedModule"), "the loop did not make the wrapper that it put into vars()"
        assert not start.lines_with("agent.batches"), start.messages


def test_the_shape_of_drqv2_goes_on_with_the_replay_in_its_loader(tmp_path):
    _, resumed = kill_and_restart("loader_replay.py", tmp_path)
    assert resumed.passes[LAST]["is_wired"]
    assert "inexactly" not in resumed.messages
    assert ends_as_a_straight_run(resumed, "loader_replay.py", tmp_path)
