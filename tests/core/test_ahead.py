"""Large arrays are written ahead of a run's first timed save."""

import itertools
import threading
import time

import numpy as np
import pytest

import savegame
from savegame.loop import head_start
from savegame.snapshot import staging, writer
from savegame.store import fs


class Clock:
    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr("savegame.checkpointer.monotonic", lambda: self.now)
        monkeypatch.setattr(head_start, "LEAST_BYTES", 1 << 20)

    def step(self, ckpt, now):
        self.now = now
        return ckpt.step(int(now))


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def staged(monkeypatch):
    """The sizes of what saves copy."""
    sizes, on_host = [], staging.Staging.on_host
    monkeypatch.setattr(staging.Staging, "on_host", lambda *given: sizes.append(given[1]) or on_host(*given))
    return sizes


@pytest.fixture
def written(monkeypatch):
    """Is set when writing ahead has ended."""
    event, write_ahead = threading.Event(), writer.Writer.write_ahead
    monkeypatch.setattr(writer.Writer, "write_ahead", lambda *given: write_ahead(*given) or event.set())
    return event


def noise():
    buffer = np.random.default_rng(0).random((8192, 256))
    buffer[6000:] = 0
    return buffer


def hidden(directory):
    return list(directory.glob(".writing-*"))


@pytest.mark.parametrize("hint", [lambda buffer: buffer, lambda buffer: savegame.Ring(buffer, written=lambda: 0)])
def test_the_first_save_copies_only_what_has_changed_since(tmp_path, clock, staged, written, hint):
    buffer = noise()
    with savegame.Checkpointer(tmp_path, {"buffer": hint(buffer)}, every="100s") as ckpt:
        ckpt.resume()
        assert not any(clock.step(ckpt, now) for now in (10, 60, 89)) and not hidden(tmp_path)
        assert not clock.step(ckpt, 91) and written.wait(60)
        assert savegame.Run(tmp_path).checkpoints == []
        buffer[[5, 7000]] = 1
        assert clock.step(ckpt, 100)
        expected, buffer[:] = buffer.copy(), 2
    assert sum(staged) < buffer.nbytes / 10 and not hidden(tmp_path)
    latest = savegame.Run(tmp_path).latest
    assert np.array_equal(latest.load("buffer"), expected)
    assert latest.stats["bytes_written"] > expected[:6000].nbytes


def test_a_part_that_changed_while_it_was_read_is_not_trusted(tmp_path, clock, written):
    buffer = noise()
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, every="100s") as ckpt:
        ckpt.resume()
        clock.step(ckpt, 95)
        while not written.is_set():
            buffer[::7] += 1
        clock.step(ckpt, 100)
    assert np.array_equal(savegame.load(tmp_path, "buffer"), buffer)


def test_a_save_stops_it_and_takes_what_there_is(tmp_path, clock, staged, monkeypatch):
    buffer, count, store, paused = noise(), itertools.count(1), writer._store, threading.Event()

    def slowly(*given):
        if not staged and next(count) > 2 * 20:  # it calls itself once for each part
            paused.set()
            time.sleep(0.2)
        return store(*given)

    monkeypatch.setattr(writer, "_store", slowly)
    monkeypatch.setattr("savegame.store.parallel.IO_THREADS", 1)
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, every="100s") as ckpt:
        ckpt.resume()
        clock.step(ckpt, 95)
        assert paused.wait(60)
        ckpt.save(96)
    assert 0 < sum(staged) < buffer[:6000].nbytes / 4
    assert np.array_equal(savegame.load(tmp_path, "buffer"), buffer)


def test_a_failure_costs_only_the_head_start(tmp_path, clock, written, monkeypatch):
    buffer = noise()
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, every="100s") as ckpt:
        ckpt.resume()
        with monkeypatch.context() as patch:
            patch.setattr(fs, "mkdir", lambda path: 1 / 0)
            clock.step(ckpt, 95)
            assert written.wait(60)
        assert clock.step(ckpt, 100)
    assert np.array_equal(savegame.load(tmp_path, "buffer"), buffer)


def test_a_run_that_ends_unsaved_leaves_nothing(tmp_path, clock, written):
    with savegame.Checkpointer(tmp_path, {"buffer": noise()}, every="100s") as ckpt:
        ckpt.resume()
        clock.step(ckpt, 95)
        assert written.wait(60) and hidden(tmp_path)
    assert not hidden(tmp_path) and savegame.Run(tmp_path).checkpoints == []


def test_it_finds_a_buffer_that_only_code_holds(tmp_path, clock, staged, written):
    def make_buffer():
        rows = noise()
        return lambda step: rows[step].fill(step)

    add = make_buffer()
    for step in savegame.resumable(range(3), tmp_path, every="100s"):
        add(step)
        clock.now = 95 + 5 * step
        assert not step or written.wait(60)
    assert 0 < sum(staged) < noise().nbytes / 8
