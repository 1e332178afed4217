"""examples/sac_gpu.py, as it is."""

import runpy
import sys

import torch

import savegame
from tests.gpu.device import CUDA, DEVICE
from tests.gpu.support import Outcome, assert_resumes_exactly, kill_after_saves
from tests.support import ROOT

# The buffer is large enough to be cut into parts, and wraps round after the kill.
SIZES = "--envs 4096 --batch 1024" if CUDA else "--envs 512 --batch 32 --width 16"
OPTIONS = f"--device {DEVICE} {SIZES} --capacity 100 --steps 120 --every 10".split()


def example(directory, kill):
    real_step = savegame.Checkpointer.step

    def step(ckpt, number, **options):
        sys.resumed = ckpt.resumed  # where it is no part of the run's state
        if kill and number == 75:
            kill_after_saves(ckpt)
        return real_step(ckpt, number, **options)

    savegame.Checkpointer.step = step
    torch.use_deterministic_algorithms(False)  # the example must do without
    sys.argv = ["sac_gpu.py", "--directory", str(directory), *OPTIONS]
    runpy.run_path(str(ROOT / "examples/sac_gpu.py"), run_name="__main__")
    last = savegame.Run(directory).latest
    replay, envs = (vars(last.load(f"loop.{name}")) for name in ("replay", "envs"))
    return Outcome.of({**last.load("agent"), **replay, **envs}, sys.resumed)


def test_killed_and_resumed_it_ends_as_a_straight_run(tmp_path):
    assert_resumes_exactly(example, tmp_path)
    *_, before, last = savegame.Run(tmp_path / "killed").checkpoints
    assert not before.load("agent")["actor.0.weight"].equal(last.load("agent")["actor.0.weight"])
