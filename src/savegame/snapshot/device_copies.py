"""Files whose bytes were copied within the device, and stay there until the writer reads them out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from savegame.arrays import leaf_of, memory
from savegame.arrays.leaf import Cloner, CloningDevice, Leaf, SlabDevice
from savegame.snapshot.staging import Slab, Staging
from savegame.store.blobs import Blob

_MOST_HOST_BYTES = 1 << 20  # of host arrays in a file of device arrays, such as an optimizer's step counts


class DeviceCopy(Blob):
    """A blob whose body lies in `slab` from `offset` on, but for the arrays that were on the host."""

    def __init__(self, blob: Blob, device: SlabDevice, slab: Slab, offset: int, host: dict[int, np.ndarray]) -> None:
        super().__init__(blob.layout, ())
        self._device = device
        self._slab = slab
        self._start = offset - blob.layout.header.size  # of the file, had its header been copied too
        self._host = host  # by position in the file

    def fill(self, out: np.ndarray, start: int = 0, *, enqueue: bool = False) -> None:
        head = self.layout.header[start : start + out.size]
        out[: head.size] = head
        self._device.read(self._slab.memory, self._start + start + head.size, out[head.size :])
        for position, low, high in self.layout.overlaps(start, start + out.size) if self._host else ():
            if position in self._host:
                first = self.layout.bounds[position]
                out[low - start : high - start] = self._host[position][low - first : high - first]

    def data(self) -> Iterator[np.ndarray]:
        with memory.scratch() as buffer:
            yield from self.copies(buffer, self.layout.header.size)


class CopyBatch:
    """The copies of one save, to be queued with one call for each device."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._pairs: dict[SlabDevice, tuple[list[Any], list[Any]]] = {}
        self._cloners: dict[CloningDevice, Cloner] = {}

    def add(self, blob: Blob, remote: Leaf) -> Blob | None:
        """Plan a copy on the device, and return the blob that will read it. None if the blob has to go to the host.

        `remote` is one of its arrays that lie on a device.
        """
        device = remote.accelerator()
        elsewhere = {at: leaf for at, leaf in enumerate(blob.leaves) if leaf.accelerator() is not device}
        if sum(leaf.nbytes for leaf in elsewhere.values()) > _MOST_HOST_BYTES or device is None:
            return None
        if remote.immutable:
            return self._clone(blob, cast(CloningDevice, device), elsewhere)
        return self._copy(blob, cast(SlabDevice, device), elsewhere)

    def _clone(self, blob: Blob, device: CloningDevice, elsewhere: dict[int, Leaf]) -> Blob | None:
        """Do `add` for immutable arrays, whose copies are new arrays."""
        if not device.can_stage():
            return None
        if device not in self._cloners:
            self._cloners[device] = device.cloning(self._staging.device_bytes)
        spans = [(leaf, 0, leaf.nbytes) for at, leaf in enumerate(blob.leaves) if at not in elsewhere]
        if blob.is_part:
            spans = [(blob.leaves[0], blob.offset, blob.offset + blob.size - blob.layout.header.size)]
        clones = self._cloners[device].add(spans)
        if clones is None:
            return None
        for at, leaf in elsewhere.items():
            clones.insert(at, leaf_of(leaf.tobytes()))
        return Blob(blob.layout, clones, blob.offset, is_part=blob.is_part)

    def _copy(self, blob: Blob, device: SlabDevice, elsewhere: dict[int, Leaf]) -> Blob | None:
        """Do `add` for mutable arrays, whose copies lie in a slab."""
        place = self._staging.on_device(device, blob.size - blob.layout.header.size)
        if place is None:
            return None
        twins, sources = self._pairs.setdefault(device, ([], []))
        if blob.is_part:
            self._add_part(blob, device, *place)
        else:
            here = [at for at, leaf in enumerate(blob.leaves) if leaf.nbytes and at not in elsewhere]
            slab, start = place[0], place[1] - blob.layout.header.size
            for at in here:
                leaf = blob.leaves[at]
                twins.append(device.twin(slab.memory, start + blob.layout.bounds[at], leaf, leaf.shape))
                sources.append(leaf.value)
        return DeviceCopy(blob, device, *place, {at: leaf.tobytes() for at, leaf in elsewhere.items()})

    def _add_part(self, blob: Blob, device: SlabDevice, slab: Slab, offset: int) -> None:
        twins, sources = self._pairs[device]
        leaf = blob.leaves[0]
        for piece in device.pieces(leaf, blob.offset, blob.offset + blob.size - blob.layout.header.size):
            twins.append(device.twin(slab.memory, offset, leaf, piece.shape))
            sources.append(piece)
            offset += piece.nbytes

    def queue(self) -> None:
        """Start all the copies."""
        for device, (twins, sources) in self._pairs.items():
            device.copy(twins, sources)
        for cloner in self._cloners.values():
            cloner.queue()
