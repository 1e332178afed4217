"""The listeners' worker, on the background thread that the writer also uses."""

import sys
import threading

import numpy as np

import savegame
from savegame.listeners.worker import Worker
from savegame.loop.deadline import Deadline
from savegame.run import stored
from savegame.store import marks


def test_a_wait_covers_the_job_that_replaces_the_last_one():
    worker, gate, done = Worker("test"), threading.Event(), []

    def replace_the_next():
        gate.wait()
        worker.submit(lambda: done.append("new"), replaces="file")

    worker.submit(replace_the_next)
    worker.submit(lambda: done.append("stale"), replaces="file")
    assert not worker.wait(0)
    threading.Timer(0.02, gate.set).start()
    assert worker.wait() and done == ["new"]
    assert worker.stop(Deadline.never())


def test_a_job_that_exits_does_not_end_the_thread():
    errors, done = [], []
    worker = Worker("test", errors.append)
    for job in (lambda: 1 / 0, sys.exit, lambda: done.append(1)):
        worker.submit(job)
    assert worker.wait(30) and done == [1]
    assert [type(error) for error in errors] == [ZeroDivisionError]
    assert worker.stop(Deadline.never())


def test_a_stop_past_the_deadline_drops_waiting_jobs_and_their_leases(tmp_path):
    with savegame.Checkpointer(tmp_path, {"x": np.zeros(3)}, every=None) as ckpt:
        ckpt.save(1)
    checkpoint = savegame.Run(tmp_path).latest
    worker, gate, done = Worker("test"), threading.Event(), []
    worker.submit(gate.wait)
    worker.submit(lambda: done.append(1), checkpoint)
    assert stored(checkpoint).mark(marks.BUSY) is not None
    assert not worker.stop(Deadline(0, lambda: 0.0))
    assert stored(checkpoint).mark(marks.BUSY) is None
    gate.set()
    assert worker.wait() and done == []
