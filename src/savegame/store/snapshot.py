"""The only part of a save that stalls training: find what changed, and copy it out of the live arrays."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from savegame.format.encode import Encoded
from savegame.format.leaves import Rows, import_torch
from savegame.store import parallel, ring
from savegame.store.blobs import Blob
from savegame.store.staging import Staging
from savegame.store.units import Unit

Part = tuple[Unit, int]

_THREADS_FROM_BYTES = 2 << 20
# One thread's task. A copy that is larger than the cache bypasses it, which is half as fast again.
_MIN_COPY_BYTES, _MAX_COPY_BYTES = 1 << 20, 256 << 20
_ALWAYS_COPY_BYTES = 256 << 10  # a smaller file is compared in the background


@dataclass
class Snapshot:
    items: dict[str, tuple[Encoded, list[Unit]]]
    # Ring arrays whose promise was found broken, each with the last commit that is known to be right.
    broken_rings: dict[str, int] = field(default_factory=dict)

    def units(self) -> list[Unit]:
        return [unit for _, units in self.items.values() for unit in units]


def take(
    snapshot: Snapshot, staging: Staging, spill: Callable[[list[Part]], None], commit: int, audit_all: bool
) -> None:
    """Afterwards every part is staged, done or known to be unchanged. `spill` writes what staging cannot hold."""
    units = snapshot.units()
    devices = {array.leaf.device for unit in units for array in unit.arrays} - {"cpu"}
    rings = [unit for unit in units if _follows_ring(unit)]
    to_copy: list[Part] = []
    to_compare: list[Part] = []
    promised: set[Part] = set()
    for unit in units:
        copy, compare = _sort(unit, commit, audit_all, rings)
        to_copy += ((unit, index) for index in copy)
        to_compare += ((unit, index) for index in compare)
        if unit in rings:
            promised.update((unit, index) for index in compare)

    changed = _changed(to_compare, devices)
    for unit in {unit for unit, index in changed if (unit, index) in promised}:
        assert unit.ring and unit.previous and unit.previous.ring
        snapshot.broken_rings[unit.arrays[0].name] = unit.previous.ring.clean_commit
        unit.ring = replace(unit.ring, broken=True)
        seen = {index for other, index in (*to_copy, *to_compare) if other is unit}
        changed += _changed([(unit, index) for index in range(unit.count) if index not in seen], devices)

    overflow = _stage(_without_zeros(changed + to_copy), staging, devices)
    if overflow:
        known = set(changed)
        unsure = [(unit, index) for unit, index in overflow if (unit, index) not in known and _has_past(unit, index)]
        unchanged = set(unsure) - set(_changed(unsure, devices))
        spill([part for part in overflow if part not in unchanged])


def _has_past(unit: Unit, index: int) -> bool:
    """Whether the previous commit has a file in this place to compare with."""
    previous = unit.previous
    if previous is None or index >= len(previous.files):
        return False
    if unit.cut is None or previous.cut is None:
        return previous.files[0] is not None
    # Of an array that grew or shrank, only the parts that were and are whole.
    return unit.cut == previous.cut or (
        unit.part_bytes == previous.cut[2] and index < min(unit.count, len(previous.files)) - 1
    )


def _follows_ring(unit: Unit) -> bool:
    """Whether this is the very array that the previous commit saw, under a promise that has held so far."""
    array, before = unit.arrays[0], unit.previous.ring if unit.previous else None
    return (
        array.ring is not None
        and before is not None
        and not before.broken
        and unit.previous is not None
        and unit.cut == unit.previous.cut
        and before.identity == array.leaf.identity()
        and before.owner() is ring.owner_of(array.leaf)
        and array.ring.written >= before.written
    )


def _sort(unit: Unit, commit: int, audit_all: bool, rings: list[Unit]) -> tuple[Iterable[int], Iterable[int]]:
    """The parts to copy without asking, and the parts to hash first. Sets the unit's next ring state."""
    array, everything = unit.arrays[0], range(unit.count)
    before = unit.previous.ring if unit.previous else None
    if unit in rings:
        assert array.ring and before
        dirty = ring.dirty_parts(array.leaf, unit.part_bytes, before.written, array.ring)
        state = replace(before, written=array.ring.written, saves=before.saves + 1)
        share = array.leaf.nbytes / sum(other.arrays[0].leaf.nbytes for other in rings)
        amount = max(1, int(ring.AUDIT_BYTES * share) // unit.part_bytes)
        if audit_all or before.saves < ring.FULL_AUDITS or amount >= unit.count:
            audit, state = everything, replace(state, clean_commit=commit, lap_commit=commit, cursor=0)
        else:
            audit = everything[before.cursor : before.cursor + amount]
            state = replace(state, cursor=audit.stop % unit.count)
            if not state.cursor:
                state = replace(state, clean_commit=before.lap_commit, lap_commit=commit)
        unit.ring = state
        return sorted(dirty), [index for index in audit if index not in dirty]
    if array.ring is not None and unit.part_bytes and array.leaf.shape and not isinstance(array.leaf, Rows):
        owner, identity = weakref.ref(ring.owner_of(array.leaf)), array.leaf.identity()
        broken = before is not None and before.broken
        unit.ring = ring.RingState(array.ring.written, owner, identity, commit, lap_commit=commit, broken=broken)
    small = unit.layout is not None and unit.layout.size < _ALWAYS_COPY_BYTES
    # Hashing a device's memory means copying it to the host anyway.
    if unit.previous is None or unit.previous.hot or small or array.leaf.device != "cpu":
        return everything, ()
    compare = [index for index in everything if _has_past(unit, index)]
    return everything[len(compare) :], compare


def threads_for(nbytes: int) -> int:
    return parallel.CPU_THREADS if nbytes >= _THREADS_FROM_BYTES else 1


def _changed(parts: list[Part], devices: set[str]) -> list[Part]:
    def differs(part: Part) -> bool:
        unit, index = part
        assert unit.previous
        before, blob = unit.previous.files[index], unit.blob(index)
        return not blob.is_zero() if before is None else blob.hash() != before.content_hash

    if parts:
        synchronize(devices)  # other threads do not read in the order of this thread's stream
    nbytes = sum(unit.layout.size if unit.layout else unit.part_bytes for unit, _ in parts)
    return [part for part, flag in zip(parts, parallel.run(differs, parts, threads_for(nbytes)), strict=True) if flag]


def _without_zeros(parts: list[Part]) -> list[Part]:
    """Settle the all-zero parts of host arrays here, so that an empty buffer takes no staging memory."""
    cut = [(unit, index) for unit, index in parts if unit.part_bytes and unit.arrays[0].leaf.address]
    # Most parts give themselves away in their first bytes.
    likely = [(u, i) for u, i in cut if not u.arrays[0].leaf.view(i * u.part_bytes, i * u.part_bytes + 1)[0]]
    threads = threads_for(sum(unit.part_bytes for unit, _ in likely) // 32)
    for (unit, index), zero in zip(
        likely, parallel.run(lambda p: p[0].blob(p[1]).is_zero(), likely, threads), strict=True
    ):
        if zero:
            unit.done[index] = None
    return [(unit, index) for unit, index in parts if index not in unit.done]


def _stage(parts: list[Part], staging: Staging, devices: set[str]) -> list[Part]:
    """Copy parts into staging memory, and return those for which there is none."""
    overflow: list[Part] = []
    on_host: list[tuple[Blob, Unit, int]] = []
    for unit, index in parts:
        blob = unit.blob(index)
        remote = blob.devices() if devices else set()
        buffer = staging.take(blob.size, pinned=any(device.startswith("cuda") for device in remote))
        if buffer is None:
            overflow.append((unit, index))
            continue
        unit.staged[index] = buffer
        if remote:
            blob.fill(buffer, enqueue=True)
        else:
            on_host.append((blob, unit, index))
    total = sum(blob.size for blob, _, _ in on_host)
    span = min(max(total // (4 * parallel.CPU_THREADS), _MIN_COPY_BYTES), _MAX_COPY_BYTES) & ~0xFFF
    tasks = [
        (blob, unit.staged[index][start : start + span], start)
        for blob, unit, index in on_host
        for start in range(0, blob.size, span)
    ]
    parallel.run(lambda task: task[0].fill(task[1], task[2]), tasks, threads_for(total))
    synchronize(devices)
    return overflow


def synchronize(devices: set[str]) -> None:
    for name in devices:
        torch = import_torch()
        device = torch.device(name)
        wait = getattr(torch, device.type).synchronize
        wait() if device.type == "mps" else wait(device)
