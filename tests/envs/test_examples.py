"""Each example is killed between two checkpoints, and must end where an uninterrupted run does."""

import pytest

import savegame
from tests.support import ROOT, assert_same, run_code

# Runs the script as it is, three times. Each run is a fork of this process, which has only imported the libraries.
# SIGKILL comes at a chosen safe point, once the save before it is on disk.
LAUNCH = """
    import multiprocessing, os, runpy, signal, sys
    import gymnasium, savegame, torch._dynamo

    root, kill_step, script, *options = sys.argv[1:]
    real_step = savegame.Checkpointer.step

    def run(name, kill_at):
        def step(ckpt, number, **options):
            if not hasattr(sys, "has_stepped"):  # where a resume does not restore it
                print(name, "from", number - 1, "exact", ckpt.resumed and ckpt.resumed.exact, flush=True)
            sys.has_stepped = True
            if number == kill_at:
                ckpt.wait()
                os.kill(os.getpid(), signal.SIGKILL)
            return real_step(ckpt, number, **options)

        savegame.Checkpointer.step = step
        sys.argv = [script, "--directory", f"{root}/{name}", *options]
        runpy.run_path(script, run_name="__main__")

    for name, kill_at in [("straight", None), ("killed", int(kill_step)), ("killed", None)]:
        process = multiprocessing.get_context("fork").Process(target=run, args=(name, kill_at))
        process.start()
        process.join()
        assert process.exitcode == (-signal.SIGKILL if kill_at else 0)
"""


@pytest.mark.parametrize(
    ("script", "options", "kill_at", "saved", "items"),
    [
        ("ppo_mujoco.py", "--updates 5 --rollout 24 --every 2", 3, 2, ["agent", "optimizer", "loop.next_obs"]),
        pytest.param(
            "dqn_atari.py",
            "--steps 130 --capacity 64 --warmup 60 --batch 4 --target-every 30 --every 40",
            95,
            80,
            ["q", "target", "optimizer", "replay", "loop.obs"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["ppo", "dqn"],
)
def test_killed_and_resumed_to_identical_weights(tmp_path, script, options, kill_at, saved, items):
    output = run_code(LAUNCH, tmp_path, kill_at, ROOT / "examples" / script, *options.split()).stdout
    assert f"killed from {saved} exact True" in output
    straight, resumed = (savegame.Run(tmp_path / name) for name in ("straight", "killed"))
    assert straight.latest.step == resumed.latest.step > kill_at
    for item in items:
        assert_same(resumed.latest.load(item), straight.latest.load(item), item)
    halfway = resumed.at(saved).load(items[0])
    assert any(not halfway[name].equal(final) for name, final in resumed.latest.load(items[0]).items())
