"""What changes around a run while it trains: its directory, its checkpoints' scores, the clock, and the system."""

import errno
import shutil
import time
import types

import numpy as np
import pytest

import savegame
from savegame.listeners import Logger
from savegame.store import fs, keeper, locks
from tests.logs.support import events, steps
from tests.support import run_code


class Alerts(list):
    def alert(self, alert):
        self.append(alert.kind)


def move(run):
    run.rename(run.with_name("elsewhere"))


def replace_by_an_empty_one(run):
    move(run)
    run.mkdir()


LOSSES = [shutil.rmtree, move, replace_by_an_empty_one, lambda run: shutil.rmtree(run.parent)]


@pytest.mark.parametrize("lose", LOSSES)
def test_a_lost_directory_is_made_again_and_saved_whole(tmp_path, tiny_parts, lose):
    run, alerts, written = tmp_path / "runs/ant", Alerts(), 500
    replay = np.random.default_rng(0).random((1000, 4))
    state = {"replay": savegame.Ring(replay, written=lambda: written)}
    with savegame.Checkpointer(run, state, every=None, listeners=[alerts]) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, score=9)
        ckpt.wait()
        run_id = (run / ".run-id").read_text()
        lose(run)
        replay[written], written = -1, written + 1
        assert ckpt.step(6, score=1)  # the best is gone too
        ckpt.wait()
        assert locks.has_writer(run)
        ckpt.save(7)
    assert alerts == ["directory"]
    assert (run / ".run-id").read_text() == run_id
    assert [(one.step, one.commit) for one in savegame.Run(run).checkpoints] == [(6, 6), (7, 7)]
    restored = np.zeros_like(replay)
    with savegame.Checkpointer(run, {"replay": savegame.Ring(restored, written=lambda: written)}) as ckpt:
        assert ckpt.resume() == 7 and ckpt.resumed.exact
    assert np.array_equal(restored, replay)


def lose_during_saves(monkeypatch, run, times):
    create, left = fs.create, [times]

    def losing(path, **options):
        if path.name == "manifest.json" and left[0]:
            left[0] -= 1
            shutil.rmtree(run)
        return create(path, **options)

    monkeypatch.setattr(fs, "create", losing)


def test_a_save_that_loses_its_directory_is_taken_again_at_the_next_step(tmp_path, monkeypatch):
    run, alerts = tmp_path / "run", Alerts()
    with savegame.Checkpointer(run, {"w": np.ones(3)}, every=None, listeners=[alerts]) as ckpt:
        lose_during_saves(monkeypatch, run, 1)
        ckpt.save(1)
        ckpt._pipeline.wait()
        assert [ckpt.step(2), ckpt.step(3)] == [True, False]
    assert alerts == ["save_failed", "directory"]
    savegame.Run(run).at(2).verify()


def test_wait_does_not_confirm_a_save_that_lost_its_directory(tmp_path, monkeypatch):
    with savegame.Checkpointer(tmp_path / "run", {"w": np.ones(3)}) as ckpt:
        lose_during_saves(monkeypatch, tmp_path / "run", 1)
        ckpt.save(1)
        with pytest.raises(savegame.SaveFailedError, match="deleted or moved") as failure:
            ckpt.wait()
    assert "intact" not in str(failure.value)


def test_a_directory_that_keeps_vanishing_is_an_error(tmp_path, monkeypatch):
    with savegame.Checkpointer(tmp_path / "run", {"w": np.ones(3)}) as ckpt:
        lose_during_saves(monkeypatch, tmp_path / "run", 2)
        ckpt.save(1), ckpt.save(2)
        with pytest.raises(savegame.SaveFailedError, match="step 2"):
            ckpt.save(3)


def test_closing_tells_of_a_directory_that_is_gone_and_leaves_it_so(tmp_path):
    alerts = Alerts()
    with savegame.Checkpointer(tmp_path / "run", {}, listeners=[alerts]) as ckpt:
        ckpt.save(1), ckpt.wait()
        shutil.rmtree(tmp_path / "run")
    assert alerts == ["directory"] and not (tmp_path / "run").exists()


@pytest.mark.parametrize("lost", ["", locks.WRITER_LOCK])
def test_a_directory_that_another_process_has_used_since_is_left_alone(tmp_path, lost):
    run = tmp_path / "run"
    other = "import savegame, sys\nwith savegame.Checkpointer(sys.argv[1], {}) as c:\n    c.resume(), c.save(50)"
    with savegame.Checkpointer(run, {}, keep_last=1) as ckpt:
        ckpt.save(1), ckpt.wait()
        (run / lost).unlink() if lost else shutil.rmtree(run)
        run_code(other, run)
        for step in (2, 3):
            with pytest.raises(savegame.SaveFailedError, match="another process"):
                ckpt.save(step), ckpt.wait()
    assert [one.step for one in savegame.Run(run).checkpoints] == [50]


def test_a_lock_file_that_a_purge_removed_is_taken_again(tmp_path):
    with savegame.Checkpointer(tmp_path, {}, keep_last=2) as ckpt:
        ckpt.save(1, score=9), ckpt.save(2), ckpt.wait()
        (tmp_path / locks.WRITER_LOCK).unlink()
        ckpt.save(3), ckpt.save(4)
        assert locks.has_writer(tmp_path)
    assert [one.step for one in savegame.Run(tmp_path).checkpoints] == [1, 3, 4]


@pytest.mark.parametrize("lost", ["", "logs"])
def test_the_logs_come_back_whole(tmp_path, lost):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, logger = tmp_path / "run", Logger({"lr": 0.1}, tensorboard=True, summary=False)
    with savegame.Checkpointer(run, {}, every=2, listeners=[logger]) as ckpt:
        for step in range(ckpt.resume() + 1, 7):
            logger.log({"loss": step}, step)
            ckpt.step(step), ckpt.wait()
            if step == 3:
                shutil.rmtree(run / lost)
    assert steps(run, "train/loss") == [1, 2, 3, 4, 5, 6]
    assert [event["step"] for event in events(run, "save")] == [2, 4, 6]
    assert savegame.Run(run).config == {"lr": 0.1}
    board = EventAccumulator(str(run / "logs/tensorboard")).Reload()
    assert [one.step for one in board.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_a_score_that_is_lowered_late_makes_room_for_the_next(tmp_path, mode, sign):
    with savegame.Checkpointer(tmp_path, {}, every=None, keep_last=1, mode=mode) as ckpt:
        ckpt.step(1, score=9 * sign), ckpt.wait()
        assert not ckpt.step(2, score=8 * sign)
        savegame.Run(tmp_path).best.set_score(2 * sign)
        assert [ckpt.step(step, score=8 * sign) for step in (3, 4, 5)] == [True, False, False]
    assert [one.step for one in savegame.Run(tmp_path).checkpoints] == [3]


def test_after_a_late_score_the_bar_is_the_best_of_all_that_are_kept(tmp_path):
    with savegame.Checkpointer(tmp_path, {}, every=None, keep_last=1, keep_every=10) as ckpt:
        ckpt.step(10, score=7), ckpt.step(11, score=9), ckpt.save(12), ckpt.wait()
        run = savegame.Run(tmp_path)
        run.at(11).set_score(2)
        assert not ckpt.step(13, score=6)
        run.at(12).set_score(20)
        assert not ckpt.step(14, score=10)
        shutil.rmtree(run.at(12).path)
        assert ckpt.step(15, score=8)
    assert [one.step for one in run.checkpoints] == [10, 15]


def test_a_slow_disk_is_not_asked_about_scores_at_every_step(tmp_path, monkeypatch):
    now, looks = [0.0], []

    def slow_look(self):
        looks.append(now[0])
        now[0] += 0.04

    monkeypatch.setattr("savegame.loop.best.monotonic", lambda: now[0])
    monkeypatch.setattr(keeper.Keeper, "best_has_changed", slow_look)
    with savegame.Checkpointer(tmp_path, {}, every=None) as ckpt:
        ckpt.step(1, score=9), ckpt.wait()
        for step in range(2, 10_000):
            now[0] += 0.01
            ckpt.step(step, score=1)
    assert len(looks) * 0.04 < 1 + 0.011 * now[0] and looks[-1] > now[0] - 5


@pytest.mark.parametrize("jump", [-5, -1e6, 1e6])
@pytest.mark.parametrize("at", [8, 10, 11, "restart"])
def test_a_step_of_the_clock_confuses_no_trigger_retention_or_history(tmp_path, monkeypatch, jump, at):
    real, offset = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real() + offset[0])
    for stop in (15, 27, 40):
        logger = Logger(summary=False)
        with savegame.Checkpointer(tmp_path, {}, every=[10, "1h"], keep_last=2, listeners=[logger]) as ckpt:
            for i in range(ckpt.resume(), stop):
                offset[0] = jump if i == at else offset[0]
                logger.log({"a": i}, i + 1)
                assert ckpt.step(i + 1) == (i % 10 == 9)
        offset[0] = jump
    assert steps(tmp_path, "train/a") == list(range(1, 41))
    assert steps(tmp_path, "train/a", "abandoned.jsonl") == [*range(11, 16), *range(21, 28)]
    older, newer = savegame.Run(tmp_path).checkpoints
    assert (older.step, newer.step) == (30, 40) and older.time < newer.time


@pytest.mark.parametrize("call", ["try_lock", "link", "fsync", "sync_directory", "set_direct"])
def test_errno_524_means_that_a_filesystem_lacks_a_feature(tmp_path, monkeypatch, call):
    def refuse(*arguments, **options):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr(fs, call, refuse)
    state = {"w": np.random.default_rng(0).random(100_000)}
    with savegame.Checkpointer(tmp_path, state, keep_last=1) as ckpt:
        ckpt.save(1), ckpt.wait()
        savegame.Run(tmp_path).latest.set_score(1)
        ckpt.save(2), ckpt.save(3)
    assert [one.step for one in savegame.Run(tmp_path).checkpoints] == [1, 3]
    assert np.array_equal(savegame.load(tmp_path, "w"), state["w"])


@pytest.mark.parametrize("supported", [True, False])
def test_on_macos_a_directory_gets_the_full_sync(tmp_path, monkeypatch, supported):
    calls = []

    def fcntl(fd, command):
        calls.append(command)
        if not supported:
            raise OSError(errno.ENOTSUP, "not on this filesystem")

    monkeypatch.setattr(fs, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fs, "fcntl", types.SimpleNamespace(fcntl=fcntl, F_FULLFSYNC="full"))
    monkeypatch.setattr(fs.os, "fsync", lambda fd: calls.append("plain"))
    fs.sync_directory(tmp_path)
    assert calls == (["full"] if supported else ["full", "plain"])
