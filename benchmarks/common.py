"""What the comparisons on the CPU, on a GPU and in JAX share.

It imports no framework, and uses only savegame's released names, so that an earlier release can be measured too.
"""

import functools
import logging
import os
import shutil
import statistics
import time
from pathlib import Path

ENVS, FEATURES, BATCH = 128, 64, 4096  # of the buffers and loops on a GPU


def files_under(path):
    return [file for file in Path(path).rglob("*") if file.is_file()]


def sizes(folder):
    """By the files' identities, so that a link to an earlier file does not count as written."""
    return {(stat.st_ino, stat.st_mtime_ns): stat.st_size for stat in map(os.stat, files_under(folder))}


def bytes_written(folder, before):
    """Since `sizes` gave `before`."""
    return sum(size for identity, size in sizes(folder).items() if identity not in before)


def sync_tree(path):
    """What a tool that does not sync leaves to be done before its checkpoint is durable."""
    for entry in (*Path(path).rglob("*"), Path(path), Path(path).parent):
        fd = os.open(entry, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def evict(path):
    for file in files_under(path):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_turn(tools, number):
    """Whoever comes first meets the machine in another state, so each round starts with the next tool."""
    turn = number % len(tools)
    return tools[turn:] + tools[:turn]


def _seconds_per_step(tool, step, period, *, saving):
    """Over two periods. When saving, each begins with a save, and waiting for the last one counts too."""
    start, steps = time.perf_counter(), 0
    for _ in range(2):
        deadline = time.perf_counter() + period
        if saving:
            tool.prepare()
            tool.save()
        while True:
            step()
            steps += 1
            if time.perf_counter() >= deadline:
                break
    tool.finish()
    return (time.perf_counter() - start) / steps


def slowdown(tool, step, period, repeats):
    """What a save every `period` seconds costs a loop over `step`.

    Each window with saves is set against the two around it that have none, which cancels drift.
    """
    window = functools.partial(_seconds_per_step, tool, step, period)
    for _ in range(tool.warm_up_saves // 2):
        window(saving=True)
    plain, losses = [window(saving=False)], []
    for _ in range(max(2, repeats)):
        saving = window(saving=True)
        plain.append(window(saving=False))
        losses.append(saving / statistics.mean(plain[-2:]) - 1)
    error = statistics.stdev(losses) / len(losses) ** 0.5
    return {"step": statistics.mean(plain), "slower": statistics.mean(losses), "error": error}


class Warnings(logging.Handler):
    """savegame warns when it falls back to a slower path, and that belongs beside the figures."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


class Tool:
    """`save` returns when training may go on, and `finish` when the files are written."""

    def __init__(self, workload, folder):
        self.workload, self.folder, self.saves = workload, folder, 0
        folder.mkdir(exist_ok=True)

    @property
    def path(self):
        return self.folder / str(self.saves)

    def prepare(self):
        """Untimed: no tool's time includes deleting its old checkpoints."""
        shutil.rmtree(self.path, ignore_errors=True)
        self.saves += 1


class Saving:
    """For a `Tool` whose `ckpt` is a Checkpointer. If it is also its listener, `finish` gives the commit's time."""

    durable_at = None
    warm_up_saves = 6  # it has a few saves to find the axis along which a buffer is written

    def save(self):
        self.ckpt.save(self.saves)

    def committed(self, checkpoint):
        self.durable_at = time.perf_counter()

    def finish(self):
        self.ckpt.wait()
        return self.durable_at
