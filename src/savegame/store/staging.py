"""Reused, page-aligned host memory under a cap. Copying into it is several times faster than into fresh memory."""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from savegame.format import limits
from savegame.format.leaves import import_torch
from savegame.store import fs

SCRATCH_BYTES = limits.PART_BYTES + fs.BLOCK_BYTES  # any one part, with its header
_SLAB_BYTES = 64 << 20
_IDLE_SAVES = 3  # a slab that this many saves did not need goes back to the system


def aligned(nbytes: int, *, huge_pages: bool = False) -> np.ndarray:
    if sys.platform == "win32":
        memory = mmap.mmap(-1, nbytes)
    else:
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if huge_pages and sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


_free_scratch: list[np.ndarray] = []


@contextmanager
def scratch() -> Iterator[np.ndarray]:
    """A buffer of SCRATCH_BYTES on loan. Only the pages that are used become resident."""
    try:
        buffer = _free_scratch.pop()
    except IndexError:
        buffer = aligned(SCRATCH_BYTES)
    try:
        yield buffer
    finally:
        _free_scratch.append(buffer)


def available_bytes() -> int:
    """Memory that this process could still take, by the machine's and every enclosing cgroup's account."""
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


class _Slab:
    def __init__(self, nbytes: int) -> None:
        self.memory = aligned(nbytes, huge_pages=True)
        self.used = 0
        self.idle = 0
        self.pinned = False

    def pin(self) -> None:
        """Page-lock it for CUDA. Where that is refused, copies still work and are only slower."""
        if not self.pinned:
            self.pinned = True
            runtime, address = import_torch().cuda.cudart(), self.memory.ctypes.data
            if int(runtime.cudaHostRegister(address, self.memory.size, 0)) == 0:
                owner, memory = os.getpid(), self.memory  # the memory must outlive its registration
                release = weakref.finalize(
                    self, lambda: os.getpid() == owner and runtime.cudaHostUnregister(memory.ctypes.data)
                )
                release.atexit = False


class Staging:
    """Hands out the memory of one save. One save is in flight at most, so `recycle` frees it all at once."""

    def __init__(self, cap_bytes: int | None) -> None:
        """Without a cap, it takes up to a quarter of the memory that is available whenever it grows."""
        self._cap_bytes = cap_bytes
        self._slabs: list[_Slab] = []
        self._cap_now: int | None = cap_bytes

    def take(self, nbytes: int, *, pinned: bool = False) -> np.ndarray | None:
        padded = nbytes + -nbytes % fs.BLOCK_BYTES
        slab = next((slab for slab in self._slabs if slab.used + padded <= slab.memory.size), None) or self._grow(
            padded
        )
        if slab is None:
            return None
        if pinned:
            slab.pin()
        slab.used += padded
        return slab.memory[slab.used - padded : slab.used - padded + nbytes]

    def _grow(self, nbytes: int) -> _Slab | None:
        held = sum(slab.memory.size for slab in self._slabs)
        if self._cap_now is None:
            self._cap_now = (held + available_bytes()) // 4
        room = self._cap_now - held
        if room < nbytes:
            return None
        try:
            self._slabs.append(_Slab(min(room, nbytes * max(1, _SLAB_BYTES // nbytes))))  # like sizes follow
        except (OSError, MemoryError):
            return None
        return self._slabs[-1]

    def recycle(self) -> None:
        for slab in self._slabs:
            slab.idle, slab.used = 0 if slab.used else slab.idle + 1, 0
        self._slabs = [slab for slab in self._slabs if slab.idle < _IDLE_SAVES]
        self._cap_now = self._cap_bytes

    def release(self) -> None:
        self._slabs = []
