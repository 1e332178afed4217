"""The memory that a save is copied into: on the device where it can be, and else on the host."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from savegame.arrays import memory
from savegame.arrays.leaf import Accelerator, SlabDevice

_SLAB_BYTES = 64 << 20
_IDLE_SAVES = 3  # a slab that this many saves did not need goes back to the system


class Slab:
    def __init__(self, content: Any, size: int) -> None:
        self.memory = content
        self.size = size
        self.used = 0
        self.idle = 0
        self.pinned = False
        self.twins: dict[int, tuple[Any, Any]] = {}  # by offset: what was last laid out there, and its views


class Pool:
    """Slabs that are reused from save to save: copying into fresh memory is several times slower."""

    def __init__(self, cap_bytes: int | None, spare: Callable[[], int], allocate: Callable[[int], Any]) -> None:
        self._cap_bytes = cap_bytes
        self._cap_now = cap_bytes
        self._spare = spare
        self._allocate = allocate
        self.slabs: list[Slab] = []

    def take(self, nbytes: int) -> tuple[Slab, int] | None:
        """A slab and a page-aligned offset in it."""
        padded = nbytes + -nbytes % memory.PAGE_BYTES
        slab = next((slab for slab in self.slabs if slab.used + padded <= slab.size), None) or self._grow(padded)
        if slab is None:
            return None
        slab.used += padded
        return slab, slab.used - padded

    def _grow(self, nbytes: int) -> Slab | None:
        held = sum(slab.size for slab in self.slabs)
        if self._cap_now is None:
            self._cap_now = (held + self._spare()) // memory.SHARE
        room = self._cap_now - held
        if room < nbytes:
            return None
        size = min(room, nbytes * max(1, _SLAB_BYTES // nbytes))  # like sizes follow
        content = self._allocate(size)
        if content is None:
            self._cap_now = held
            return None
        self.slabs.append(Slab(content, size))
        return self.slabs[-1]

    def recycle(self) -> None:
        for slab in self.slabs:
            slab.idle, slab.used = 0 if slab.used else slab.idle + 1, 0
        self.slabs = [slab for slab in self.slabs if slab.idle < _IDLE_SAVES]
        self._cap_now = self._cap_bytes


class Staging:
    """Hands out the memory of one save. Only the training thread may use it, since it calls on the device."""

    def __init__(self, host_bytes: int | None, device_bytes: int | None = 0) -> None:
        """The caps. That for devices holds for each one."""
        self.uses_devices = device_bytes != 0
        self.device_bytes = device_bytes
        self._host = Pool(host_bytes, memory.available_bytes, _host_memory)
        self._devices: dict[SlabDevice, Pool] = {}

    def on_host(self, nbytes: int, pinned_for: Accelerator | None = None) -> np.ndarray | None:
        place = self._host.take(nbytes)
        if place is None:
            return None
        slab, offset = place
        if pinned_for is not None and not slab.pinned:
            slab.pinned = True
            weakref.finalize(slab, pinned_for.pin(slab.memory)).atexit = False
        buffer: np.ndarray = slab.memory[offset : offset + nbytes]
        return buffer

    def on_device(self, device: SlabDevice, nbytes: int) -> tuple[Slab, int] | None:
        if not (nbytes and self.uses_devices and device.works()):
            return None
        if device not in self._devices:
            self._devices[device] = Pool(self.device_bytes, device.spare_bytes, device.allocate)
        return self._devices[device].take(nbytes)

    def recycle(self) -> None:
        """Begin a save. One is in flight at most, so all that the last one took is free."""
        self._host.recycle()
        for device, pool in self._devices.items():
            pool.recycle()
            if self.device_bytes is None and pool.slabs and device.is_short_of_memory():
                pool.slabs = []

    def release(self) -> None:
        self._host.slabs = []
        self._devices = {}


def _host_memory(nbytes: int) -> np.ndarray | None:
    try:
        return memory.aligned(nbytes, huge_pages=True)
    except (OSError, MemoryError):
        return None
