"""The memory that a save is copied into: on the host, or on the device where that is allowed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from savegame.arrays import memory
from savegame.arrays.leaf import Accelerator, SlabDevice

_SLAB_BYTES = 64 << 20
_IDLE_SAVES = 3  # a slab that this many saves did not need goes back to the system
_BUS_BYTES_PER_SECOND = 12e9  # from a device to the host, at the least
_MOST_STALLED = 0.01  # of the time between saves. Beyond that a save is staged on the device even without a cap.


class Slab:
    """One large block of staging memory, which is handed out from its start."""

    def __init__(self, content: Any, size: int) -> None:
        self.memory = content
        self.size = size
        self.used = 0
        self.idle = 0
        self.pinned = False


class SlabPool:
    """The slabs of the host or of one device.

    The host's are reused from save to save: copying into fresh memory is several times slower.
    """

    def __init__(self, cap_bytes: int | None, spare: Callable[[], int], allocate: Callable[[int], Any]) -> None:
        self._cap_bytes = cap_bytes
        self._cap_now = cap_bytes
        self._spare = spare
        self._allocate = allocate
        self.slabs: list[Slab] = []

    def take(self, nbytes: int) -> tuple[Slab, int] | None:
        """Reserve `nbytes`. Return a slab and a page-aligned offset in it, or None if the cap is reached."""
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
        """Mark all slabs as free, and drop those that have long been idle."""
        for slab in self.slabs:
            slab.idle, slab.used = 0 if slab.used else slab.idle + 1, 0
        self.slabs = [slab for slab in self.slabs if slab.idle < _IDLE_SAVES]
        self._cap_now = self._cap_bytes


class Staging:
    """The memory of one save at a time. Only the training thread may use it, since it calls on the device."""

    def __init__(self, host_bytes: int | None, device_bytes: int | None = 0) -> None:
        """Take the caps. That for devices holds for each one."""
        self.uses_devices = device_bytes != 0
        self.device_bytes = device_bytes
        self._host = SlabPool(host_bytes, memory.available_bytes, _host_memory)
        self._devices: dict[SlabDevice, SlabPool] = {}
        self._saved_at, self._period = monotonic(), 0.0  # the seconds from the save before to this one

    def prefers_devices(self, nbytes: int) -> bool:
        """Return True if this save, which takes so much from devices, is to be staged there."""
        if self.device_bytes is not None:
            return self.uses_devices
        return nbytes / _BUS_BYTES_PER_SECOND > self._period * _MOST_STALLED

    def on_host(self, nbytes: int, pinned_for: Accelerator | None = None) -> np.ndarray | None:
        """Return a host buffer, page-locked if it is `pinned_for` a device. None if there is no room."""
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
        """Return a slab on the device and an offset in it, or None if there is no room."""
        if not (nbytes and device.can_stage()):
            return None
        if device not in self._devices:
            self._devices[device] = SlabPool(self.device_bytes, device.spare_bytes, device.allocate)
        return self._devices[device].take(nbytes)

    def recycle(self) -> None:
        """Begin a save. One is in flight at most, so all that the last one took is free."""
        self._host.recycle()
        self.give_back()
        self._saved_at, self._period = (now := monotonic()), now - self._saved_at

    @property
    def holds_device_memory(self) -> bool:
        return bool(self._devices)

    def give_back(self) -> None:
        """Free the memory on devices. No save may be in flight."""
        pools, self._devices = self._devices, {}
        for device, pool in pools.items():
            for slab in pool.slabs:
                device.free(slab.memory)

    def release(self) -> None:
        self._host.slabs = []
        self.give_back()


def _host_memory(nbytes: int) -> np.ndarray | None:
    try:
        return memory.aligned(nbytes, huge_pages=True)
    except (OSError, MemoryError):
        return None
