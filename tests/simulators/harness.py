"""Saves a run at several points, resumes each in a new process, and compares the three episodes that follow.

    python -m tests.simulators.harness record|resume MODULE FAMILY DIRECTORY

A family is a dict of functions that make a `Player`, as a script would before its loop.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import savegame
from tests.envs.harness import digest, is_vector
from tests.support import ROOT, run_python, script_environment

EPISODES = 3


class Player:
    """Takes random actions in one of Gymnasium's envs."""

    def __init__(self, env, seed=1):
        self.env, self.has_ended = env, False
        self.observation = env.reset(seed=seed)[0]
        env.action_space.seed(seed)

    def act(self):
        return self.env.action_space.sample()

    def advance(self):
        """Take a step, or the reset that is owed. Returns a digest of the result, and whether an episode ended."""
        if self.has_ended:
            self.observation, self.has_ended = self.env.reset()[0], False
            return digest(self.observation), False
        self.observation, reward, terminated, truncated, _ = self.env.step(self.act())
        has_ended = bool(np.atleast_1d(terminated | truncated)[0])
        self.has_ended = has_ended and not is_vector(self.env)
        return digest([self.observation, reward, terminated, truncated]), has_ended

    def close(self):
        self.env.close()


def record(make, directory):
    """Return, by the step of each save, what a run that savegame never saw goes on to do."""
    player, trace, ends = make(), [], []
    while len(ends) < 3 + EPISODES:
        result, has_ended = player.advance()
        trace.append(result)
        ends += [len(trace)] if has_ended else []
    player.close()
    points = [ends[0] // 2, ends[1], (ends[1] + ends[2] + 1) // 2]
    player = make()
    with savegame.Checkpointer(directory, {"player": player}, every=None, keep_last=None) as ckpt:
        for step in range(ckpt.resume(), points[-1] + 1):
            if step in points:
                ckpt.save(step)
            assert player.advance()[0] == trace[step], f"recording changed step {step}"
    player.close()
    return {point: trace[point:] for point in points}


def resume(make, directory, expected):
    """Yield what went wrong. The run from the first point is saved and resumed once more, so it replays a replay."""
    checkpoints = savegame.Run(directory).checkpoints
    for checkpoint in checkpoints:
        trace, again = expected[str(checkpoint.step)], directory.with_name(f"{directory.name}-{checkpoint.step}")
        for stop in (len(trace) // 2, len(trace)) if checkpoint is checkpoints[0] else (len(trace),):
            player = make()
            with savegame.Checkpointer(again, {"player": player}, every=None) as ckpt:
                start = ckpt.resume(start_from=checkpoint) - checkpoint.step
                yield from (f"saved at {ckpt.resumed.step}: {why}" for why in ckpt.resumed.inexact)
                wrong = [step for step in range(start, stop) if player.advance()[0] != trace[step]]
                yield from (f"saved at {ckpt.resumed.step}, differs {step - start} steps on" for step in wrong[:1])
                ckpt.save(checkpoint.step + stop)
            player.close()


def with_packages(*names):
    """Return the variables for a process that can import these of `make test-all`'s simulators."""
    folders = [ROOT / ".tools/simulators" / name / "site-packages" for name in names]
    assert all(map(Path.is_dir, folders)), "`make test-all` installs them"
    return {"PYTHONPATH": os.pathsep.join([*map(str, folders), script_environment()["PYTHONPATH"]])}


def assert_exact(module, family, tmp_path, packages=()):
    for stage in ("record", "resume"):
        arguments = stage, f"tests.simulators.{module}", family, tmp_path
        run_python("-m", "tests.simulators.harness", *arguments, timeout=1500, **with_packages(*packages))


def assert_survives_a_kill(script, arguments, tmp_path, packages=(), every=1, at=47):
    """Under `savegame run`, a script that is killed ends as it does when Python alone runs it."""
    (tmp_path / "train.py").write_text(script)
    command = [sys.executable, "train.py", *arguments]
    saving = [sys.executable, "-m", "savegame", "run", "run", "--every", str(every), "--", *command]

    def run(words, **extra):
        environment = script_environment(**with_packages(*packages), PYTHONHASHSEED="0", **extra)
        options = {"capture_output": True, "text": True, "timeout": 1500, "start_new_session": True}
        return subprocess.run(words, cwd=tmp_path, env=environment, **options)

    straight, killed, resumed = run(command), run(saving, KILL_AT=str(at)), run(saving)
    assert (straight.returncode, killed.returncode) == (0, -signal.SIGKILL), straight.stderr + killed.stderr
    assert "savegame: resuming" in resumed.stderr and "inexact" not in resumed.stderr, resumed.stderr
    assert resumed.stdout.rpartition("FINAL")[1:] == straight.stdout.rpartition("FINAL")[1:], resumed.stderr


def main(stage, module, family, root):
    cases, traces = getattr(importlib.import_module(module), family), root / "traces.json"
    if stage == "record":
        traces.write_text(json.dumps({name: record(make, root / name) for name, make in cases.items()}))
        return
    expected = json.loads(traces.read_text())
    wrong = [f"{name}, {text}" for name, make in cases.items() for text in resume(make, root / name, expected[name])]
    assert expected and not wrong, "\n".join(wrong)


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]))
