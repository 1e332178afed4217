"""A filesystem whose calls wait for a server."""

import errno
import os
import threading
import time
from collections import Counter

import pytest

import savegame
from savegame.store import parallel
from tests.durability.workload import PART_BYTES, leftovers, noise
from tests.support import assert_same


class Server:
    """A hook for the `seam` fixture. A call of each of these kinds only returns once `wanted` are in flight."""

    def __init__(self, kinds, wanted):
        self.enough = {kind: threading.Event() for kind in kinds}
        self._wanted = wanted
        self._folders = {kind: Counter() for kind in kinds}
        self._lock = threading.Lock()

    def __call__(self, name, perform, *arguments):
        time.sleep(0.02 if name == "mkdir" else 0.001)
        if name not in self.enough:
            return perform(*arguments)
        folder = os.path.dirname(arguments[-1])
        with self._lock:
            self._folders[name][folder] += 1
            if len(+self._folders[name]) >= self._wanted:  # calls in one folder would wait for each other
                self.enough[name].set()
        self.enough[name].wait(0.05)
        with self._lock:
            self._folders[name][folder] -= 1
        return perform(*arguments)

    def served_together(self):
        return {kind for kind, event in self.enough.items() if event.is_set()}


@pytest.fixture
def state(seam, monkeypatch):
    for name, threads in (("IO_THREADS", 4), ("SLOW_IO_THREADS", 16), ("SLOW_CALL_THREADS", 48)):
        monkeypatch.setattr(parallel, name, threads)
    return {"replay": noise(300 * PART_BYTES // 8, 1)}


def test_a_save_and_a_resume_keep_many_calls_in_flight_in_different_folders(seam, tmp_path, state):
    with savegame.Checkpointer(tmp_path, state, keep_last=1) as ckpt:
        seam.hook = first = Server({"create"}, 10)
        ckpt.save(1)
        ckpt.wait()
        state["replay"][:10] += 1
        seam.hook = second = Server({"link", "unlink"}, 10)
        ckpt.save(2)
    other = {"replay": state["replay"] * 0}
    seam.hook = resuming = Server({"stat", "open_read"}, 10)
    with savegame.Checkpointer(tmp_path, other) as ckpt:
        assert ckpt.resume() == 2
    assert_same(other, state)
    assert [path.name for path in tmp_path.glob("*step*")] == ["step-000000002-c0002"] and not leftovers(tmp_path)
    for server in (first, second, resuming):
        assert server.served_together() == server.enough.keys()


@pytest.mark.parametrize("operation", ["mkdir", "link", "sync_directory"])
def test_one_failure_among_many_calls_in_flight_fails_the_save_and_deletes_nothing(seam, tmp_path, state, operation):
    def hook(name, perform, *arguments):
        time.sleep(0.002)
        if name == operation and "/replay/11" in str(arguments[-1]):
            raise OSError(errno.ENOSPC, "full")
        return perform(*arguments)

    with savegame.Checkpointer(tmp_path, state, keep_last=1) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        seam.hook = hook
        ckpt.save(2)
        with pytest.raises(savegame.SaveFailedError, match="full"):
            ckpt.wait()
        seam.hook = None
        assert savegame.Run(tmp_path).latest.step == 1 and not leftovers(tmp_path)
        ckpt.save(3)
    assert_same(savegame.load(tmp_path), state)


def test_calls_stay_on_one_thread_until_they_prove_slow(monkeypatch):
    now, pace = [0.0], parallel.Pace()
    monkeypatch.setattr(parallel, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def call(seconds):
        now[0] += seconds
        return seconds

    hiccup = [0.01] + [0.0001] * 500
    assert pace.run(call, hiccup) == hiccup and pace.io_threads == parallel.IO_THREADS
    slow = [0.005 + number / 1e6 for number in range(20)]
    assert pace.run(call, slow) == slow and pace.io_threads == parallel.SLOW_IO_THREADS
