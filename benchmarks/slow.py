"""A filesystem on which every call waits, as on a busy NFS or Lustre server."""

import multiprocessing
import os
import signal
import statistics
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np

import savegame
from benchmarks import common, machine

LAG_SECONDS = 0.02
BUFFER_BYTES = 2 * 10**9
_CALLS = ("open", "fsync", "stat", "lstat", "scandir")
# Linux holds a folder's lock while a name in it changes. By call, which argument is that name.
_CHANGES = {"link": 1, "replace": 1, "unlink": 0, "mkdir": 0, "rmdir": 0}


@contextmanager
def lagging(seconds):
    """Makes this process's file calls wait. Those that change one folder wait one after another."""
    locks, real = {}, {name: getattr(os, name) for name in (*_CALLS, *_CHANGES)}

    def slowed(name):
        def call(*arguments, **options):
            with ExitStack() as stack:
                if name in _CHANGES or (name == "open" and arguments[1] & os.O_CREAT):
                    folder = os.path.dirname(arguments[_CHANGES.get(name, 0)])
                    stack.enter_context(locks.setdefault(folder, threading.Lock()))
                time.sleep(seconds)
            return real[name](*arguments, **options)

        return call

    try:
        for name in real if seconds else ():
            setattr(os, name, slowed(name))
        yield
    finally:
        for name, call in real.items():
            setattr(os, name, call)


class Buffer:
    """A full ring of noise, saved by hashing."""

    def __init__(self, nbytes):
        self.rng, self.written = np.random.default_rng(0), 0
        self.rows = self.rng.random((nbytes // 2000, 500), np.float32)

    def advance(self):
        count = len(self.rows) // 100
        self.rng.random(out=self.rows[self.written : self.written + count], dtype=np.float32)
        self.written += count


def _train(directory, nbytes, lag, pipe):
    """Tells its times, and then starts a save and trains on until it is stopped."""
    buffer, saves = Buffer(nbytes), []

    def open_run():
        return savegame.Checkpointer(directory, {"replay": buffer.rows}, every=None)

    def save(step):
        buffer.advance()
        return machine.timed(lambda: (ckpt.save(step), ckpt.wait()))

    with open_run() as ckpt:
        for step in range(ckpt.resume(), 3):  # from here on, each save deletes a checkpoint
            save(step)
    common.evict(directory)
    with lagging(lag):
        started = time.perf_counter()
        with open_run() as ckpt:
            step = ckpt.resume()
            resume = time.perf_counter() - started
            saves += (save(step + number) for number in (1, 2, 3))
            buffer.advance()
            ckpt.save(step + 4)
            buffer.advance()
            pipe.send({"save": statistics.median(saves), "resume": resume})
            while True:
                ckpt.step(step + 5)
                time.sleep(0.001)


def measure(directory, nbytes, lag):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_train, args=(directory, nbytes, lag, theirs), daemon=True)
    process.start()
    theirs.close()
    times = ours.recv()
    times["stop"] = machine.timed(lambda: (process.terminate(), process.join()))
    assert process.exitcode == 128 + signal.SIGTERM and savegame.Run(directory).latest.step == 7
    return times


def slow_filesystem(folder):
    return {name: measure(folder / name, BUFFER_BYTES, lag) for name, lag in (("fast", 0), ("slow", LAG_SECONDS))}
