"""Each example is killed between two checkpoints, and must end where an uninterrupted run does."""

import signal

import pytest

import savegame
from tests.support import ROOT, assert_same, run_code

# Runs the script as it is. SIGKILL comes at a chosen safe point, once the save before it is on disk.
LAUNCH = """
    import os, runpy, signal, sys
    import savegame

    kill_at, real_step, steps = int(sys.argv.pop(1)), savegame.Checkpointer.step, []

    def step(ckpt, number):
        if not steps:
            print("first step", number, "exact", ckpt.resumed and ckpt.resumed.exact, flush=True)
        steps.append(number)
        if number == kill_at:
            ckpt.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return real_step(ckpt, number)

    savegame.Checkpointer.step = step
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("script", "options", "kill_at", "saved", "items"),
    [
        ("ppo_mujoco.py", "--updates 5 --rollout 24 --every 2", 3, 2, ["agent", "optimizer", "loop"]),
        (
            "dqn_atari.py",
            "--steps 130 --capacity 64 --warmup 60 --batch 4 --target-every 30 --every 40",
            95,
            80,
            ["q", "target", "optimizer", "replay", "loop"],
        ),
    ],
    ids=["ppo", "dqn"],
)
def test_killed_and_resumed_to_identical_weights(tmp_path, script, options, kill_at, saved, items):
    def launch(name, kill_at=-1, **expected):
        command = [ROOT / "examples" / script, "--directory", tmp_path / name, *options.split()]
        return run_code(LAUNCH, kill_at, *command, **expected)

    launch("straight")
    launch("killed", kill_at, returncode=-signal.SIGKILL)
    halfway = savegame.Run(tmp_path / "killed").latest
    assert halfway.step == saved
    weights = halfway.load(items[0])
    assert f"first step {saved + 1} exact True" in launch("killed").stdout
    straight, resumed = (savegame.Run(tmp_path / name).latest for name in ("straight", "killed"))
    assert straight.step == resumed.step > kill_at
    for item in items:
        assert_same(resumed.load(item), straight.load(item), item)
    assert any(not weights[name].equal(final) for name, final in resumed.load(items[0]).items())
