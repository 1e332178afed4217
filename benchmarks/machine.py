"""What the machine can do at best, and the instruments that the measurements share."""

import ctypes
import gc
import os
import platform
import statistics
import time
from pathlib import Path

import numpy as np
import xxhash

from savegame.arrays import memory
from savegame.store import parallel

PIECE_BYTES = 8 << 20
STAGING_BYTES = 256 << 20  # what savegame is allowed where its memory is measured


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _status(field):
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(field) + 1]) << 10


def resident():
    """Bytes in use once garbage is gone. This also starts `peak` anew."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS:")


def peak():
    return _status("VmHWM:")


def _pieces(arrays):
    flat = [array.reshape(-1).view(np.uint8) for array in arrays]
    return [one[start : start + PIECE_BYTES] for one in flat for start in range(0, one.size, PIECE_BYTES)]


def hash_pass(arrays):
    """Seconds to hash these arrays on all the threads that savegame uses."""
    pieces = _pieces(arrays)
    return timed(lambda: parallel.run(lambda piece: xxhash.xxh3_128_digest(piece.data), pieces, parallel.CPU_THREADS))


def copy_pass(arrays, target):
    """Seconds to copy them into memory that is in use already, on the same threads."""
    pieces = _pieces(arrays)
    pairs = list(zip(np.split(target, np.cumsum([piece.size for piece in pieces]))[:-1], pieces, strict=True))
    resident()  # as before each save, which leaves the caches cold
    return timed(lambda: parallel.run(lambda pair: np.copyto(*pair), pairs, parallel.CPU_THREADS))


def noise(nbytes):
    """In memory like savegame's own: aligned for direct I/O, and on huge pages."""
    data = memory.aligned(nbytes + -nbytes % 4096, huge_pages=True)
    np.random.default_rng(0).random(out=data.view(np.float64))
    return data


def raw_write(folder, data, *, direct):
    """Seconds to write one file from memory and sync it."""
    path = Path(folder) / "raw"
    start = time.perf_counter()
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if direct else 0))
    for at in range(0, data.size, 64 << 20):
        piece = data[at : at + (64 << 20)]
        assert os.write(fd, piece) == piece.size
    os.fsync(fd)
    os.close(fd)
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds


def limits(folder):
    """In GB/s."""
    data, target = noise(1 << 30), noise(1 << 30)
    passes = {
        "copy": lambda: copy_pass([data], target),
        "hash": lambda: hash_pass([data]),
        "write + fsync, buffered": lambda: raw_write(folder, data, direct=False),
        "write + fsync, direct": lambda: raw_write(folder, data, direct=True),
    }
    return {name: data.size / statistics.median(one() for _ in range(3)) / 1e9 for name, one in passes.items()}


def describe():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{model}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB, Python {platform.python_version()}"
