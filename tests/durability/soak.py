"""Thousands of saves in one process: nothing may pile up, and a save may not get dearer."""

import ctypes
import gc
import os
import statistics
import sys
import threading
import time
from pathlib import Path

import savegame
from savegame.store import fs
from tests.durability.workload import Workload, leftovers, resumed

_EARLY, _WINDOW = 50, 30  # costs are compared over this many saves, from the 50th on and at the end
_M_ARENA_MAX = -8
_BYTES_PER_KEPT = 6000  # the writer remembers each kept checkpoint's step, score and marks


class Leasing:
    """Marks each checkpoint as an exporter and an evaluator would."""

    def committed(self, checkpoint):
        with checkpoint.lease():
            checkpoint.set_score(checkpoint.step % 97)


def _gauges():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    threads = sum(thread.name != "savegame-worker" for thread in threading.enumerate())  # the pool has its own cap
    return pages * os.sysconf("SC_PAGE_SIZE"), threads, len(os.listdir("/proc/self/fd"))


def _cost(work, ckpt, calls):
    """Medians for one save: calls on the seam, function calls in all threads, and CPU seconds."""
    seam, functions, seconds = [], [], []
    for _ in range(_WINDOW):
        before = time.process_time()
        work.save_next(ckpt)
        seconds.append(time.process_time() - before)
    for _ in range(_WINDOW):
        calls.begin()
        work.save_next(ckpt)
        calls.end()
        seam.append(calls.on_seam)
        functions.append(calls.total)
    return statistics.median(seam), statistics.median(functions), statistics.median(seconds)


class _Calls:
    """Counts the function calls of this thread and of those that start while it is installed."""

    def __init__(self):
        self.total = self.on_seam = 0
        self._on = False

    def __call__(self, frame, event, argument):
        if self._on and event == "call":
            self.total += 1
            self.on_seam += frame.f_globals is vars(fs)

    def begin(self):
        self.total = self.on_seam = 0
        self._on = True
        sys.setprofile(self)

    def end(self):
        sys.setprofile(None)
        self._on = False


_calls = _Calls()  # one for all trials: savegame's pool threads outlive the first, and keep their counter


def _one(directory, saves, keep_last):
    # Python rebuilds its table of interned names now and then, and each of glibc's arenas would keep an old copy.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    threading.setprofile(_calls)
    try:
        work, ckpt = resumed(directory, keep_last=keep_last, listeners=[Leasing()])
        with ckpt:
            while work.step < _EARLY:
                work.save_next(ckpt)
            early_cost, early, first = _cost(work, ckpt, _calls), _gauges(), work.step
            blocks = sys.getallocatedblocks()
            while work.step < saves - 2 * _WINDOW:
                work.save_next(ckpt)
            late_cost, late = _cost(work, ckpt, _calls), _gauges()
            blocks = sys.getallocatedblocks() - blocks
    finally:
        threading.setprofile(None)
    run = savegame.Run(directory)
    kept = len(run.checkpoints)
    Workload().check(run.latest.load(), work.step)
    assert kept == work.step if keep_last is None else kept <= keep_last + 1
    assert not leftovers(directory) and len(os.listdir(directory / "marks")) <= kept + 2
    # Resident memory moves by up to three steps of 0.9 MB, and then stays. The count of objects is the finer gauge.
    allowed = (4 << 20) + (_BYTES_PER_KEPT * (work.step - first) if keep_last is None else 0)
    assert late[0] - early[0] < allowed, f"resident memory grew from {early[0]} to {late[0]} bytes"
    assert keep_last is None or blocks < 1000, f"{blocks} more Python objects are alive"
    assert late[1:] == early[1:], f"threads and descriptors went from {early[1:]} to {late[1:]}"
    assert late_cost[0] <= early_cost[0] * 1.05, f"file operations went from {early_cost[0]} to {late_cost[0]}"
    assert late_cost[1] <= early_cost[1] * 1.05, f"function calls went from {early_cost[1]} to {late_cost[1]}"
    return {
        "saves": work.step,
        "kept": kept,
        "resident MB": f"{early[0] / 1e6:.1f} -> {late[0] / 1e6:.1f}",
        "threads": f"{early[1]} -> {late[1]}",
        "descriptors": f"{early[2]} -> {late[2]}",
        "file operations a save": f"{early_cost[0]:.0f} -> {late_cost[0]:.0f}",
        "function calls a save": f"{early_cost[1]:.0f} -> {late_cost[1]:.0f}",
        "CPU ms a save": f"{early_cost[2] * 1000:.1f} -> {late_cost[2] * 1000:.1f}",
    }


def keeping_three(folder, saves, seed):
    return _one(folder / "three", saves, 3)


def keeping_all(folder, saves, seed):
    return _one(folder / "all", saves, None)
