"""Takes a snapshot: asks the detectors what changed, and copies that out of the live arrays.

`units.py` explains units and parts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from savegame.arrays import wait_for_devices
from savegame.format.names import TakenNames
from savegame.format.specs import FileSpec
from savegame.snapshot import detectors
from savegame.snapshot.audit import Occasion
from savegame.snapshot.device_copies import CopyBatch
from savegame.snapshot.sources import Encoded
from savegame.snapshot.staging import Staging
from savegame.snapshot.units import Unit
from savegame.store import parallel
from savegame.store.blobs import Blob

Part = tuple[Unit, int]

_THREADS_FROM_BYTES = 2 << 20
# One thread's task. A copy that is larger than the cache bypasses it, which is half as fast again.
_MIN_COPY_BYTES, _MAX_COPY_BYTES = 1 << 20, 256 << 20


@dataclass
class Snapshot:
    """One save between its stall and its commit: each item, with the units that its arrays go into."""

    items: dict[str, tuple[Encoded, list[Unit]]]
    known: Mapping[str, FileSpec]  # the previous commit's files, by the hash of their content
    names: TakenNames
    # Arrays that changed where a detector said they had not: which one, and the last commit known to be right.
    missed: dict[str, tuple[str, int]] = field(default_factory=dict)

    def units(self) -> list[Unit]:
        return [unit for _, units in self.items.values() for unit in units]

    def note_missed(self, unit: Unit) -> None:
        """Record that the unit's detector missed a change, and trust it no more."""
        assert unit.previous and unit.previous.watch and unit.watch
        self.missed[unit.arrays[0].name] = unit.watch.detector, unit.previous.watch.audit.clean_commit
        unit.watch = unit.previous.watch = unit.watch.broken()  # also if this save fails


def take(
    snapshot: Snapshot, staging: Staging, spill: Callable[[list[Part]], None], commit: int, audit_all: bool
) -> None:
    """Stage each part, unless it is found to be zero or unchanged. `spill` writes what staging cannot hold."""
    units = snapshot.units()
    wait_for_devices()
    watched = sum(unit.source.nbytes for unit in units if unit.part_bytes and unit.previous and unit.previous.watch)
    occasion = Occasion(commit, audit_all, watched, staging.uses_devices, bool(snapshot.known))
    findings = {unit: detectors.scan(unit, occasion) for unit in units}
    to_copy = [(unit, index) for unit, found in findings.items() for index in found.copy]
    changed = _changed(snapshot, [(unit, index) for unit, found in findings.items() for index in found.compare])
    for unit in {unit for unit, _ in changed if findings[unit].promised}:
        snapshot.note_missed(unit)
        seen = {*findings[unit].copy, *findings[unit].compare}
        changed += _changed(snapshot, [(unit, index) for index in range(unit.count) if index not in seen])

    overflow = _stage(_without_zeros(changed + to_copy), staging)
    if overflow:
        known = set(changed)
        unsure = [(unit, index) for unit, index in overflow if (unit, index) not in known and unit.has_past(index)]
        unchanged = set(unsure) - set(_changed(snapshot, unsure))
        spill([part for part in overflow if part not in unchanged])
    for unit in units:
        for leaf in (unit.source, *(array.leaf for array in unit.arrays)):
            if leaf.immutable or leaf.device != "cpu":  # or else the write would keep alive what training has replaced
                leaf.release()


def threads_for(nbytes: int) -> int:
    return parallel.CPU_THREADS if nbytes >= _THREADS_FROM_BYTES else 1


def _changed(snapshot: Snapshot, parts: list[Part]) -> list[Part]:
    """Hash these parts, and return those for which the previous commit has no file to link."""

    def differs(part: Part) -> bool:
        unit, index = part
        blob = unit.blob(index)
        if not (unit.previous and unit.has_past(index)):
            return not _note_if_moved(snapshot, unit, index, blob.hash())
        before = unit.previous.files[index]
        if before is None:
            return not blob.is_zero()
        content = blob.hash()
        return content != before.content_hash and not _note_if_moved(snapshot, unit, index, content)

    nbytes = sum(unit.layout.size if unit.layout else unit.part_bytes for unit, _ in parts)
    return [part for part, flag in zip(parts, parallel.run(differs, parts, threads_for(nbytes)), strict=True) if flag]


def _note_if_moved(snapshot: Snapshot, unit: Unit, index: int, content: str) -> bool:
    """Return True, and note it, if the previous commit has a file with this content to link without a copy."""
    file = snapshot.known.get(content)
    # An audit asks about this very place, and NaN is looked for in the copy.
    if file is None or file.nonfinite or unit.watch or unit.arrays[0].group.health:
        return False
    if file.content and unit.layout is not None:  # whole arrays are never compressed
        return False
    unit.moved[index] = file
    return True


def _without_zeros(parts: list[Part]) -> list[Part]:
    """Settle the all-zero parts of host arrays here, so that an empty buffer takes no staging memory."""
    # Most parts give themselves away in their first bytes.
    likely = [(unit, index) for unit, index in parts if unit.part_bytes and _begins_with_zero(unit, index)]
    threads = threads_for(sum(unit.part_bytes for unit, _ in likely) // 32)
    are_zero = parallel.run(lambda part: part[0].blob(part[1]).is_zero(), likely, threads)
    for unit, index in compress(likely, are_zero):
        unit.done[index] = None
        if unit.probe:
            unit.probe.hashes[index] = {}
    return [(unit, index) for unit, index in parts if index not in unit.done]


def _begins_with_zero(unit: Unit, index: int) -> bool:
    if not unit.arrays[0].leaf.address:
        return False
    first = np.empty(unit.source.itemsize, np.uint8)
    unit.source.read(unit.span(index)[0], first)
    return not first.any()


def _stage(parts: list[Part], staging: Staging) -> list[Part]:
    """Copy parts into staging memory, and return those for which there is none."""
    overflow: list[Part] = []
    on_host: list[tuple[Blob, np.ndarray]] = []
    batch, blobs = CopyBatch(staging), [unit.blob(index) for unit, index in parts]
    remotes = [next((leaf for leaf in blob.leaves if leaf.device != "cpu"), None) for blob in blobs]
    on_device = staging.prefers_devices(sum(blob.size for blob in compress(blobs, remotes)))
    for (unit, index), blob, remote in zip(parts, blobs, remotes, strict=True):
        device = remote.accelerator() if remote else None
        if remote and on_device and (copy := batch.add(blob, remote)):
            unit.staged[index] = copy
        elif (buffer := staging.on_host(blob.size, device)) is None:
            overflow.append((unit, index))
        else:
            unit.staged[index] = buffer
            if remote:
                blob.fill(buffer, enqueue=True)
            else:
                on_host.append((blob, buffer))
    batch.queue()
    total = sum(blob.size for blob, _ in on_host)
    span = min(max(total // (4 * parallel.CPU_THREADS), _MIN_COPY_BYTES), _MAX_COPY_BYTES) & ~0xFFF
    tasks = [(blob, buffer[at : at + span], at) for blob, buffer in on_host for at in range(0, blob.size, span)]
    parallel.run(lambda task: task[0].fill(task[1], task[2]), tasks, threads_for(total))
    wait_for_devices()  # any stream may write to the live arrays next
    return overflow
