"""Real ranks under torchrun and gloo. The scenarios are in the modules named here, and assert for themselves."""

import shutil

import numpy as np
import pytest

import savegame
from tests.ranks.launch import TWO_RANKS, assert_passed, launch_once, scenarios_of
from tests.support import assert_same, flip_bit, run_python


@pytest.mark.parametrize("scenario", [name for module in TWO_RANKS for name in scenarios_of(module)])
def test_two_ranks(root, scenario):
    assert_passed(root, 2, scenario)


@pytest.mark.parametrize("scenario", scenarios_of("three_ranks"))
def test_three_ranks(root, scenario):
    launch_once(root, 3, "three_ranks")
    assert_passed(root, 3, scenario, reporting=[0, 2] if "dies" in scenario else None)


def test_two_ranks_shards_resume_in_one_plain_model(root, tmp_path):
    import torch

    from tests.ranks.rigs import learner, train, whole

    source = root / "saving_does_not_change_training"
    shutil.copytree(source / "run", tmp_path / "run")
    state = learner(1)
    with savegame.Checkpointer(tmp_path / "run", state) as ckpt:
        assert ckpt.resume(allow_new=["seed"]) == 4
        assert ckpt.resumed.changed["ranks"] == (2, 1) and "rank 1: no longer here" in ckpt.resumed.inexact[0]
        assert_same(whole(state), torch.load(source / "whole.pt"))
        assert state["model"].third.weight is state["model"].second.weight
        train(state, [4])
        ckpt.save(5)
    savegame.Run(tmp_path / "run").latest.restore(again := learner(2))
    assert_same(whole(again), whole(state))


def test_readers_assemble_shards_without_a_process_group(root):
    import torch

    from tests.ranks.rigs import Net

    source = root / "saving_does_not_change_training"
    expected, model = torch.load(source / "whole.pt"), Net(1)
    weights = savegame.load(source / "run", "model")
    assert_same(dict(weights), {name: expected[name] for name in model.state_dict()})
    assert_same(savegame.load(source / "run", "optimizer.state.0.exp_avg"), expected["0.exp_avg"])
    savegame.warm_start(model, source / "run", item="model")
    assert_same(dict(model.state_dict()), dict(weights))
    large = savegame.load(root / "any_placement_loads_into_any_other", "grids.large")
    assert np.array_equal(large.numpy().ravel(), 1 + np.arange(701 * 1001))


def test_each_rank_can_be_read(root):
    checkpoint = savegame.Run(root / "save_streams_for_other_rank_counts/run").latest
    assert [checkpoint.load("own"), checkpoint.load("own", rank=1)] == [[0], [1]]
    with pytest.raises(savegame.CheckpointNotFoundError, match="no rank 2"):
        checkpoint.load("own", rank=2)


def test_verify_and_the_command_cover_every_rank(root, tmp_path):
    run = shutil.copytree(root / "saving_does_not_change_training/run", tmp_path / "run")
    latest = savegame.Run(run).latest
    latest.verify()
    without_torch = "import sys; sys.modules['torch'] = None; from savegame.cli import main; main()"
    assert "float32[7, 5]" in run_python("-c", without_torch, "show", run).stdout
    flip_bit(latest.path / "rank-1/model.safetensors")
    with pytest.raises(savegame.CorruptCheckpointError, match=r"rank-1/model\.safetensors"):
        latest.verify()
    result = run_python("-m", "savegame", "verify", run, returncode=1)
    assert "rank-1/model.safetensors" in result.stdout + result.stderr
