"""Page-aligned host memory, and how much of it there is to take."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from savegame.format import limits

PAGE_BYTES = 4096
SHARE = 4  # without a cap, a snapshot takes one part in so many of the memory that is to spare, on any device
_WIPE_ON_FORK = 18  # MADV_WIPEONFORK, which `mmap` has no name for
SCRATCH_BYTES = limits.PART_BYTES + PAGE_BYTES  # any one part, with its header


def aligned(nbytes: int, *, huge_pages: bool = False) -> np.ndarray:
    """Return zeroed bytes that begin at a page boundary, as direct I/O needs."""
    if sys.platform == "win32":
        memory = mmap.mmap(-1, nbytes)
    else:
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if huge_pages and sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def keep_from_forks(buffer: np.ndarray) -> None:
    """Have a forked child get zeros in place of this `aligned` memory.

    If it shared the pages, this process would move to new ones at its next write, while a device kept to the old.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            buffer.base.obj.madvise(_WIPE_ON_FORK)  # type: ignore[union-attr]


class BufferLender:
    """A stock of buffers of SCRATCH_BYTES, each lent for a `with` block and then kept for the next borrower."""

    def __init__(self, prepare: Callable[[np.ndarray], object] = lambda buffer: None) -> None:
        self._prepare = prepare
        self._free: list[np.ndarray] = []
        self._prepared: list[object] = []  # what `prepare` has returned

    @contextmanager
    def __call__(self) -> Iterator[np.ndarray]:
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = aligned(SCRATCH_BYTES)
            self._prepared.append(self._prepare(buffer))
        try:
            yield buffer
        finally:
            self._free.append(buffer)


scratch = BufferLender()  # only the pages that are used become resident


def available_bytes() -> int:
    """Return how much memory this process could still take, by the machine's and every enclosing cgroup's account.

    psutil would not do: it knows nothing of cgroups, and it is their limit that kills a job under SLURM or in a
    container. Without `/proc`, the answer is a guess. It only sets the default cap of a snapshot.
    """
    try:
        available = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    except (OSError, ValueError):
        try:
            return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
        except (AttributeError, OSError, ValueError):
            return 4 << 30
    with suppress(OSError):
        return min([available, *_cgroup_room(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))])
    return available


def _cgroup_room(membership: str, root: Path) -> Iterator[int]:
    """Yield the bytes left under the limit of each cgroup in `membership`, and of each above those."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            base, limit, used, cache = root, "memory.max", "memory.current", "inactive_file"
        elif "memory" in controllers.split(","):
            base, limit, used = root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            cache = "total_inactive_file"
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (base / inner for inner in (relative, *relative.parents)):
            with suppress(OSError, ValueError):  # no such level, or "max"
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                yield max(0, room + _field(folder / "memory.stat", cache))


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
