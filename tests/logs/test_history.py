"""The local history: whole lines, no gap and no step twice, whatever ends the run."""

import errno
import io
import logging
import math
import os
import random
import threading

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import savegame
from savegame.cli import main
from savegame.listeners import Logger
from savegame.listeners.logger import history
from tests.logs.support import events, lines, series, steps
from tests.support import flip_bit, run_code


def opened(run, logger=None, **options):
    logger = logger or Logger(summary=False)
    return logger, savegame.Checkpointer(run, {"w": np.zeros(3)}, listeners=[logger], **{"every": 10, **options})


def train(run, stop, *, before=None, after=None, value=0, **options):
    """`before` and `after` give the step to log on either side of the safe point."""
    logger, ckpt = opened(run, **options)
    with ckpt:
        for i in range(ckpt.resume(), stop):
            if before:
                logger.log({"before": value}, before(i))
            ckpt.step(i + 1)
            if after:
                logger.log({"after": value}, after(i))


def test_values_of_all_sorts_are_stored_under_their_mode(tmp_path):
    logger, ckpt = opened(tmp_path)
    with ckpt:
        ckpt.resume()
        numbers = {"a": 0.1, "b": np.float32(0.5), "c": np.array([3]), "d": True, "e": np.bool_(False), "f": 2**70}
        logger.log({**numbers, "none": None, "text": "x\ny", 7: 1, "group": {"inner": 2}, "train/own": 3}, np.int64(5))
        logger.log({"return": math.nan, "step": 1, "time": -math.inf}, 6, mode="eval")
        logger.log({}, 7)
    first, second = lines(tmp_path / "logs/metrics.jsonl")
    del first["time"]
    expected = {
        "a": 0.1,
        "b": 0.5,
        "c": 3,
        "d": 1,
        "e": 0,
        "f": 2**70,
        "text": "x\ny",
        "7": 1,
        "group/inner": 2,
        "own": 3,
    }
    assert first == {"step": 5, **{f"train/{name}": value for name, value in expected.items()}}
    assert (second["step"], second["eval/step"], second["eval/time"]) == (6, 1, -math.inf)
    assert math.isnan(second["eval/return"])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (({"a": 1}, 1, "test"), ValueError, 'mode must be "train" or "eval"'),
        (({"a": 1}, -1), ValueError, "step must be at least 0"),
        (({"a": 1}, 0.5), ValueError, "step must be a whole number"),
        ((0.5, 1), TypeError, "metrics must be a dict"),
        (({"ok": 1, "q": np.zeros((2, 3))}, 1), TypeError, r"train/q must be one number.*shape \(2, 3\)"),
        (({"a": 1j}, 1), TypeError, "train/a must be one number"),
    ],
)
def test_bad_calls_are_refused_and_leave_nothing(tmp_path, arguments, error, message):
    logger, ckpt = opened(tmp_path)
    with ckpt, pytest.raises(error, match=message):
        ckpt.resume()
        logger.log(*arguments)
    assert lines(tmp_path / "logs/metrics.jsonl") == []


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "counter",
    [lambda i: i + 1, lambda i: i, lambda i: 64 * (i + 1)],
    ids=["steps completed", "from zero", "frames"],
)
@pytest.mark.parametrize("stops", [(5, 13), (10, 20), (13, 17, 29)])
def test_a_restarted_run_has_each_step_once(tmp_path, when, counter, stops):
    for stop in (*stops, 35):
        train(tmp_path, stop, **{when: counter})
    assert steps(tmp_path, f"train/{when}") == [counter(i) for i in range(35)]


def test_steps_logged_again_take_the_new_values_and_the_old_are_set_aside(tmp_path):
    options = {"before": lambda i: i, "after": lambda i: i + 1}
    train(tmp_path, 13, value=1, **options)
    train(tmp_path, 15, value=2, **options)
    assert series(tmp_path, "train/before") == [(step, 1 if step < 10 else 2) for step in range(15)]
    assert series(tmp_path, "train/after") == [(step, 1 if step <= 10 else 2) for step in range(1, 16)]
    assert sorted(steps(tmp_path, "train/before", "abandoned.jsonl")) == [10, 11, 12]


def test_a_slower_counter_is_replaced_from_where_it_is_logged_again(tmp_path):
    for stop, value in ((19, 1), (24, 2)):
        logger, ckpt = opened(tmp_path)
        with ckpt:
            for i in range(ckpt.resume(), stop):
                if i % 3 == 2:
                    logger.log({"return": value}, i // 3)
                    logger.log({"length": value}, i // 3)
                ckpt.step(i + 1)
    for name in ("train/return", "train/length"):
        assert series(tmp_path, name) == [(episode, 1 if episode < 3 else 2) for episode in range(8)]


def test_kills_at_any_moment(tmp_path):
    """Forks a trainer again and again, and kills it a random time after it has logged its first row."""
    run_code(
        """
        import os, random, signal, sys, time
        import numpy as np
        import savegame
        from savegame.listeners import Logger

        def train(ready, extra):
            logger, w = Logger(summary=False), np.zeros(1)
            with savegame.Checkpointer(sys.argv[1], {"w": w}, every=40, listeners=[logger]) as ckpt:
                start = ckpt.resume()
                for i in range(start, start + extra):
                    w += 1
                    logger.log({"w": w, "long": "x" * 5000}, i + 1)
                    if i == start:
                        os.write(ready, b"!")
                    ckpt.step(i + 1)

        delays = random.Random(0)
        for _ in range(15):
            waiting, ready = os.pipe()
            if not (child := os.fork()):
                try:
                    train(ready, 10**9)
                finally:
                    os._exit(1)
            os.close(ready)
            assert os.read(waiting, 1)
            time.sleep(delays.uniform(0, 0.08))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
        train(os.open(os.devnull, os.O_WRONLY), 80)
        """,
        tmp_path,
    )
    last = savegame.Run(tmp_path).latest.step
    assert series(tmp_path, "train/w") == [(step, step) for step in range(1, last + 1)]
    assert len(events(tmp_path, "start")) == 16
    assert [save["step"] for save in events(tmp_path, "save")] == list(range(40, last + 1, 40))


@pytest.mark.parametrize("rubbish", [b'{"step":14,"time":1e99,"train/bef', b"\0" * 5000, b'\0\0\n[1]\n{"a":1}\n'])
def test_torn_lines_and_the_zeros_of_a_power_cut_are_removed(tmp_path, rubbish):
    train(tmp_path, 13, before=lambda i: i + 1)
    for name in ("metrics", "events"):
        with (tmp_path / f"logs/{name}.jsonl").open("ab") as file:
            file.write(rubbish)
    (tmp_path / "logs/.writing-abc").write_bytes(rubbish)
    train(tmp_path, 15, before=lambda i: i + 1)
    assert steps(tmp_path, "train/before") == list(range(1, 16))
    assert [event["step"] for event in events(tmp_path, "start")] == [0, 10]
    assert not list(tmp_path.glob("logs/.*"))


def test_the_history_is_on_the_disk_before_its_checkpoint_is_visible(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def spy(fd):
        path = tmp_path / "logs/metrics.jsonl"
        if path.exists() and os.path.samestat(os.fstat(fd), path.stat()):
            synced.append((len(lines(path)), len(list(tmp_path.glob("step-*")))))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", spy)
    train(tmp_path, 10, before=lambda i: i + 1)
    assert (10, 0) in synced


def test_the_history_follows_a_rollback_and_a_fallback(tmp_path):
    train(tmp_path, 45, before=lambda i: i + 1, keep_last=None)
    flip_bit(savegame.Run(tmp_path).latest.path / "manifest.json", 100)
    logger, ckpt = opened(tmp_path, keep_last=None)
    with ckpt:
        assert ckpt.resume() == 30
        assert steps(tmp_path, "train/before") == list(range(1, 31))
        logger.log({"before": 1}, 31)
        assert ckpt.rollback(20) == 20
        logger.log({"before": 1}, 21)
    train(tmp_path, 23, before=lambda i: i + 1, value=2)
    assert series(tmp_path, "train/before") == [(step, 0 if step <= 20 else 2) for step in range(1, 24)]


def test_the_history_follows_the_rollback_command(tmp_path):
    train(tmp_path, 35, before=lambda i: i + 1)
    assert CliRunner().invoke(main, ["rollback", str(tmp_path), "10"]).exit_code == 0
    train(tmp_path, 12, before=lambda i: i + 1)
    assert steps(tmp_path, "train/before") == list(range(1, 13))


def test_a_save_whose_line_a_kill_took_is_recorded_at_the_resume(tmp_path):
    train(tmp_path, 20)
    path = tmp_path / "logs/events.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    train(tmp_path, 30)
    assert [save["step"] for save in events(tmp_path, "save")] == [10, 20, 30]


def test_rows_from_before_resume_are_kept_once(tmp_path):
    for stop in (5, 15, 25):
        logger, ckpt = opened(tmp_path)
        logger.log({"return": stop}, 0, "eval")
        with ckpt:
            for i in range(ckpt.resume(), stop):
                ckpt.step(i + 1)
    assert series(tmp_path, "eval/return") == [(0, 15)]


def test_a_loop_without_resume_and_rows_after_the_end(tmp_path):
    logger, ckpt = opened(tmp_path)
    with ckpt:
        logger.log({"a": 1}, 1)
        ckpt.step(1)
    logger.log({"a": 2}, 2)
    assert series(tmp_path, "train/a") == [(1, 1), (2, 2)]


def test_a_logger_without_a_checkpointer_says_so(caplog):
    logger = Logger()
    with pytest.raises(savegame.SavegameError, match=r"listeners=\[logger\]"):
        for step in range(20_000):
            logger.log({"a": 1}, step)
    logger.__del__()
    assert "never started" in caplog.text
    logger._stand_by()  # as on a rank other than 0
    for step in range(20_000):
        logger.log({"a": 1}, step)
    assert not logger._early


def test_one_logger_serves_a_notebook_cell_that_is_run_again(tmp_path):
    logger = Logger(summary=False)
    for stop in (13, 15):
        _, ckpt = opened(tmp_path, logger)
        for i in range(ckpt.resume(), stop):
            logger.log({"a": 1}, i + 1)
            ckpt.step(i + 1)
    ckpt.close()
    assert steps(tmp_path, "train/a") == list(range(1, 16))


def test_threads_may_log_side_by_side(tmp_path):
    logger, ckpt = opened(tmp_path)

    def work(name):
        for step in range(300):
            logger.log({name: step}, step)

    with ckpt:
        ckpt.resume()
        threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
        for thread in threads:
            thread.start()
        ckpt.save(1)
        for thread in threads:
            thread.join()
    assert all(steps(tmp_path, f"train/{name}") == list(range(300)) for name in "abc")


def test_a_full_disk_costs_no_row_and_does_not_stop_training(tmp_path):
    """The limit on a file's size makes the kernel write part of a line and refuse the rest, as a full disk does."""
    result = run_code(
        """
        import resource, sys
        import numpy as np
        import savegame
        from savegame.listeners import Logger

        logger = Logger(summary=False)
        with savegame.Checkpointer(sys.argv[1], {"w": np.zeros(1)}, listeners=[logger]) as ckpt:
            ckpt.resume()
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            for step in range(100):
                logger.log({"a": step}, step)
            text = open(sys.argv[1] + "/logs/metrics.jsonl").read()
            assert text.endswith("}\\n") and len(text) <= 1000
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            logger.log({"a": 100}, 100)
        """,
        tmp_path,
    )
    assert result.stderr.count("wait in memory") == 1
    assert steps(tmp_path, "train/a") == list(range(101))


def test_saves_and_alerts_are_events(tmp_path, monkeypatch):
    from savegame.store import fs

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    _, ckpt = opened(tmp_path, on_error="warn")
    with ckpt:
        ckpt.resume()
        ckpt.step(10, score=2.5)
        ckpt.wait()
        monkeypatch.setattr(fs, "write", full)
        ckpt.step(20)
        ckpt.wait()
        monkeypatch.undo()
    (save,), (alert,), stats = events(tmp_path, "save"), events(tmp_path, "alert"), savegame.Run(tmp_path).latest.stats
    assert (save["step"], save["score"], alert["kind"]) == (10, 2.5, "save_failed")
    assert all(save[name] == stats[name] > 0 for name in ("stall_seconds", "write_seconds", "bytes_written"))


def test_logs_that_cannot_be_written_never_cost_a_save(tmp_path, caplog):
    (tmp_path / "logs").write_text("a file in the way")
    with caplog.at_level(logging.WARNING):
        train(tmp_path, 20, before=lambda i: i + 1)
    assert savegame.Run(tmp_path).latest.step == 20
    assert "20 lines could not be written" in caplog.text


def test_logging_leaves_the_global_generators_alone(tmp_path):
    before = random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]
    logger, ckpt = opened(tmp_path, Logger({"a": 1}, tensorboard=True))
    with ckpt:
        ckpt.resume()
        logger.log({"a": 1}, 1)
        logger.log_video(np.zeros((2, 8, 8, 3), np.uint8), 1)
        ckpt.save(1)
    assert (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]) == before


@given(st.lists(st.sampled_from([b"\n", b"a", b"bcdefghij"])).map(b"".join), st.integers(1, 12))
def test_reading_backwards_gives_every_line(data, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "_BLOCK_BYTES", block)
        found = list(history._backwards(io.BytesIO(data)))[::-1]
    assert [line for _, line in found] == data.splitlines(keepends=True)
    assert all(data[offset:].startswith(line) for offset, line in found)
