"""What a run keeps with no option set."""

import sys

import numpy as np
import pytest

import savegame
import savegame.listeners
from savegame.format import dtypes
from savegame.policy import fallbacks
from tests.support import run_python


def steps(directory):
    return [one.step for one in savegame.Run(directory).checkpoints]


def train(directory, until, state=None, update=lambda state, step: None, *, skip=(), every=1, **options):
    state = {"w": np.zeros(3)} if state is None else state
    with savegame.Checkpointer(directory, state, every=every, **options) as ckpt:
        start = ckpt.resume(skip=skip)
        for step in range(start + 1, until + 1):
            update(state, step)
            ckpt.step(step)
    return start


def test_the_stored_rule_holds_until_another_is_given(tmp_path):
    train(tmp_path, 6, keep_last=None)
    train(tmp_path, 8)
    train(tmp_path, 9, keep_best=2)
    assert steps(tmp_path) == list(range(1, 10))
    train(tmp_path, 10, keep_last=5)
    train(tmp_path, 12)
    assert steps(tmp_path) == [8, 9, 10, 11, 12]


def test_a_stored_keep_every_still_saves_and_none_ends_it(tmp_path):
    train(tmp_path, 10, every=None, keep_every=10, keep_last=1)
    train(tmp_path, 35, every=None)
    train(tmp_path, 55, every=None, keep_every=None)
    assert steps(tmp_path) == [10, 20, 30]


def test_the_stored_mode_and_keep_best_hold(tmp_path):
    for scores, options in (([1, 2], {"mode": "min", "keep_best": 2, "keep_last": 1}), ([9, 8, 7], {})):
        with savegame.Checkpointer(tmp_path, {"w": np.zeros(1)}, **options) as ckpt:
            for step, score in enumerate(scores, ckpt.resume() + 1):
                ckpt.save(step, score=score)
    assert steps(tmp_path) == [1, 2, 5] and savegame.Run(tmp_path).best.step == 1


def test_the_rule_comes_back_from_a_mirror(tmp_path):
    def mirror():
        return [savegame.listeners.Mirror((tmp_path / "bucket").as_uri())]

    (tmp_path / "bucket").mkdir()
    train(tmp_path / "here", 2, keep_last=5, listeners=mirror())
    assert train(tmp_path / "there", 9, listeners=mirror()) == 2
    assert steps(tmp_path / "there") == [5, 6, 7, 8, 9]


def test_savegame_run_leaves_the_stored_rule_alone(tmp_path):
    (tmp_path / "count.py").write_text("import sys\nn = 0\nfor i in range(int(sys.argv[1])):\n    n += 1\n")
    for until, flags, kept in ((5, ["--keep-last", "all"], 5), (7, [], 7), (8, ["--keep-last", "2"], 2)):
        command = ["-m", "savegame", "run", "run", "--every", 1, *flags, "--", sys.executable, "count.py", until]
        run_python(*command, cwd=tmp_path)
        assert len(steps(tmp_path / "run")) == kept


def spoiling(at, value=np.nan):
    def update(state, step):
        state["w"] += value if step == at else 1

    return update


WEIGHTS = {
    "small": lambda: np.zeros(3),
    "half": lambda: np.zeros(3, np.float16),
    "complex": lambda: np.zeros(3, np.complex64),
    "in compressed parts": lambda: np.zeros(5000, np.float32),
    "masked with infinity": lambda: np.array([0, -np.inf, 0]),
    "masked with NaN": lambda: np.array([0, np.nan, 0]),
}


@pytest.mark.parametrize("make", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("restart_at", [4, 5])
def test_the_last_checkpoint_before_nan_is_kept_and_not_resumed_from(tmp_path, tiny_parts, make, restart_at):
    train(tmp_path, restart_at, {"w": make()}, spoiling(5), keep_last=1)
    assert train(tmp_path, 9, {"w": make()}, spoiling(5)) == restart_at
    assert train(tmp_path, 12, {"w": make()}, spoiling(5)) == 9
    assert steps(tmp_path) == [4, 12]
    assert all(one.healthy for one in savegame.Run(tmp_path).checkpoints)
    assert savegame.Run(tmp_path).at(4).load("w")[0] == 4


def test_a_bare_tensor_counts_too_and_prune_ls_and_unpin_know_of_it(tmp_path):
    import torch

    train(tmp_path, 9, {"w": torch.zeros(3)}, spoiling(3, np.inf))
    run_python("-m", "savegame", "prune", tmp_path, "--keep-last", 1)
    assert steps(tmp_path) == [2, 9] and "before NaN" in run_python("-m", "savegame", "ls", tmp_path).stdout
    savegame.Run(tmp_path).at(2).unpin()
    train(tmp_path, 13, {"w": torch.zeros(3)})
    assert steps(tmp_path) == [11, 12, 13]


def test_a_rollback_to_before_nan_ends_its_keeping(tmp_path):
    train(tmp_path, 9, update=spoiling(3))
    run_python("-m", "savegame", "rollback", tmp_path, 2)
    assert train(tmp_path, 7, update=spoiling(None)) == 2
    assert steps(tmp_path) == [5, 6, 7]


def test_nan_that_is_normal_costs_nothing(tmp_path, caplog):
    def update(state, step):
        state["best"][:] = step
        state["log"][step] = 1 / step
        state["mask"] += 1

    state = {"best": np.full(1, -np.inf), "log": np.full(20, np.nan), "mask": np.array([0, -np.inf, np.nan])}
    train(tmp_path, 10, state, update)
    assert steps(tmp_path) == [8, 9, 10] and not caplog.text


def test_logs_that_keep_gaining_nan_cost_a_few_checkpoints_and_do_not_crowd_out_the_weights(tmp_path):
    def update(state, step):
        state["logs"][f"log{step % 12}"][step] = np.nan
        spoiling(10)(state, step)

    train(tmp_path, 30, {"w": np.zeros(2), "logs": {f"log{n}": np.zeros(40 + n) for n in range(12)}}, update)
    assert 9 in steps(tmp_path) and len(steps(tmp_path)) == 3 + fallbacks.MOST_BEFORE_NAN


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_counts_are_numpys(dtype):
    values = np.array([0, -1, np.finfo(dtype).max, np.inf, -np.inf, np.nan, -np.nan, np.nan], dtype)
    assert dtypes.count_nonfinite(dtype, values.view(np.uint8)) == (5, 3)


def test_the_first_and_the_last_checkpoint_that_a_skip_applied_to_are_kept(tmp_path):
    train(tmp_path, 5, update=spoiling(None))
    for until in (10, 15, 20):  # a job that is requeued with its flag
        train(tmp_path, until, update=spoiling(None), skip=["w"])
    train(tmp_path, 25, update=spoiling(None))
    assert steps(tmp_path) == [5, 15, 23, 24, 25]
    assert savegame.Run(tmp_path).at(5).load("w")[0] == 5


def test_a_skip_that_names_nothing_keeps_nothing(tmp_path):
    train(tmp_path, 2)
    train(tmp_path, 9, skip=["other"])
    assert steps(tmp_path) == [7, 8, 9]
