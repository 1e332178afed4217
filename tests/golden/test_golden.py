"""A run of each released format version still opens, whole."""

import random
import shutil

import numpy as np
import pytest
import torch

import savegame
from savegame.format.manifest import VERSION
from tests.golden.state import FOLDER, build
from tests.support import assert_same

pytestmark = pytest.mark.parametrize("version", [f"v{number}" for number in range(1, VERSION + 1)])


def observe(state):
    python, numpy, generator = state["generators"]
    return [
        *(state[name].state_dict() for name in ("policy", "optimizer")),
        *(state[name] for name in ("rows", "progress", "values")),
        *(vars(state["replay"].target), state["env"].step(0)),
        *(python.random(), numpy.random(), torch.rand(1, generator=generator)),
    ]


def test_it_resumes_and_goes_on(tmp_path, version):
    shutil.copytree(FOLDER / version / "run", tmp_path / "run")
    state = build(7)
    with savegame.Checkpointer(tmp_path / "run", state, keep_last=1) as ckpt:
        assert ckpt.resume(settings="saved") == 20 and ckpt.resumed.exact
        assert (random.random(), np.random.random()) == (random.Random(2).random(), np.random.RandomState(2).random())
        assert_same(observe(state), observe(build(2)))
        assert ckpt.rollback("best") == 10
        assert_same(observe(state), observe(build(1)))


def test_it_reads(version):
    run = savegame.Run(FOLDER / version / "run")
    found = [(one.step, one.score, one.pinned, one.meta, one.verify()) for one in run.checkpoints]
    assert found == [(10, 5, True, {"n": 1}, None), (20, 3, False, {"n": 2}, None)]
    assert_same(run.latest.load()["values"], build(2)["values"])


def test_a_run_of_two_ranks_reads(version):
    checkpoint = savegame.Run(FOLDER / version / "ranks").latest
    assert_same(checkpoint.load("sharded"), torch.arange(6.0).reshape(3, 2))
    assert [checkpoint.load("own", rank=rank) for rank in (0, 1)] == [{"rank": 0}, {"rank": 1}]
