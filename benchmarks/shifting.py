"""Buffers that drop their oldest entries, so that every other one moves."""

import collections
import statistics

import numpy as np

import savegame
from benchmarks import common, machine

SAVES = 10


def _transition(rng, width):
    return rng.random(width, np.float32), int(rng.integers(4)), rng.random(), rng.random(width, np.float32), False


def _episode(rng):
    steps = int(rng.integers(50, 250))
    return {"obs": rng.random((steps, 64), np.float32), "reward": rng.random(steps, np.float32)}


BUFFERS = {
    "deque of 50,000 transitions": (lambda rng: _transition(rng, 256), 50_000),
    "list of 5,000 episodes": (_episode, 5000),
    "deque of 100,000 short transitions": (lambda rng: _transition(rng, 8), 100_000),
}


def _bytes_in(entry):
    return sum(np.asarray(field).nbytes for field in (entry.values() if isinstance(entry, dict) else entry))


def _measure(directory, make, count):
    rng, stalls, ratios = np.random.default_rng(0), [], []
    entries = [make(rng) for _ in range(count)]
    buffer = collections.deque(entries, count) if isinstance(entries[0], tuple) else entries
    with savegame.Checkpointer(directory, {"buffer": buffer}) as ckpt:
        ckpt.save(ckpt.resume())
        for step in range(1, SAVES + 1):
            new = [make(rng) for _ in range(count // 100)]
            buffer.extend(new)
            if isinstance(buffer, list):
                del buffer[: len(new)]
            ckpt.wait()
            stalls.append(machine.timed(lambda: ckpt.save(step)))  # noqa: B023
            ckpt.wait()
            files = [path.stat() for path in common.files_under(savegame.Run(directory).latest.path)]
            ratios.append(sum(file.st_size for file in files if file.st_nlink == 1) / sum(map(_bytes_in, new)))
    sizes = {"bytes": sum(map(_bytes_in, buffer)), "files": len(files)}
    return {**sizes, "stall": statistics.median(stalls), "mean": statistics.mean(ratios), "most": max(ratios)}


def shifting_buffers(folder):
    """With 1% new at each save: the bytes of new files, the manifest included, over those of the new entries."""
    return {name: _measure(folder / name, *buffer) for name, buffer in BUFFERS.items()}
