"""Analysis and evaluation beside a run."""

import threading

import numpy as np
import pytest

import savegame

pytestmark = pytest.mark.pythons


def test_history_reads_only_what_it_follows(tmp_path):
    state = {"policy": {"w": np.zeros(2)}, "replay": np.zeros(4)}
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        for step in (1, 2, 3):
            state["policy"]["w"] += 1
            ckpt.save(step)
            state["policy"]["late"] = step
    for file in tmp_path.glob("*/replay.safetensors"):
        file.unlink()
    run = savegame.Run(tmp_path)
    assert [(checkpoint.step, w[0]) for checkpoint, w in run.history("policy.w")] == [(1, 1), (2, 2), (3, 3)]
    assert [value for _, value in run.history("policy.late")] == [1, 2]
    with pytest.raises(savegame.CheckpointNotFoundError, match="Its items are: policy, replay"):
        list(run.history("polcy"))


def test_an_evaluator_follows_a_run_to_its_end(tmp_path):
    progress, seen = {"step": 0}, []

    def evaluate():
        for checkpoint in savegame.Run(tmp_path).follow(poll_seconds=0.01, timeout=120):
            seen.append(checkpoint.load("progress.step"))
            checkpoint.set_score(-abs(seen[-1] - 3))

    evaluator = threading.Thread(target=evaluate)
    evaluator.start()
    with savegame.Checkpointer(tmp_path, {"progress": progress}, keep_last=1, total=6) as ckpt:
        for progress["step"] in range(1, 7):
            ckpt.save(progress["step"], hold=True)
        evaluator.join()
    assert seen == [1, 2, 3, 4, 5, 6]
    assert [checkpoint.step for checkpoint in savegame.Run(tmp_path).checkpoints] == [3, 6]


def test_following_ends_at_its_timeout(tmp_path):
    assert list(savegame.Run(tmp_path).follow(timeout=0)) == []
