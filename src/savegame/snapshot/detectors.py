"""Three ways to tell which parts have changed since the previous commit: a `Ring`, a fingerprint, and hashing.

`units.py` explains units and parts.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from savegame.arrays import Rows
from savegame.arrays.leaf import BLOCK_BYTES
from savegame.snapshot.audit import Audit, Occasion
from savegame.snapshot.sources import Array
from savegame.snapshot.units import DetectorState, Unit

_ALWAYS_COPY_BYTES = 256 << 10  # a smaller file is compared in the background
FINGERPRINT_FROM_BYTES = 16 << 20  # a smaller file of whole arrays is copied sooner than it is fingerprinted
_FILE_AUDIT_EVERY = 16  # saves; such a file can only be audited whole


@dataclass(frozen=True)
class Finding:
    """A detector's answer for one unit. A part that it does not name is unchanged."""

    copy: Iterable[int]
    compare: Iterable[int] = ()  # to hash in the stall, and to copy if they differ
    promised: bool = False  # none of `compare` should differ


def scan(unit: Unit, occasion: Occasion) -> Finding:
    """Ask each detector in turn. One that follows the unit from save to save sets its `watch`."""
    return _by_ring(unit, occasion) or _by_fingerprint(unit, occasion) or _by_hash(unit, occasion)


def _by_hash(unit: Unit, occasion: Occasion) -> Finding:
    """Compare the parts that have a previous file, unless copying is cheaper. This works for any unit."""
    everything = range(unit.count)
    small = unit.layout is not None and unit.layout.size < _ALWAYS_COPY_BYTES
    # Hashing a device's memory means copying it to the host anyway.
    if (unit.previous and unit.previous.hot) or small or unit.arrays[0].leaf.device != "cpu":
        return Finding(everything)
    if unit.by_content and occasion.has_base:
        return Finding((), everything)
    compare = [index for index in everything if unit.has_past(index)]
    return Finding(everything[len(compare) :], compare)


def _by_ring(unit: Unit, occasion: Occasion) -> Finding | None:
    """Copy the rows that a `Ring` says were written. Return None where there is no such promise to trust."""
    hint, leaf = unit.arrays[0].ring, unit.arrays[0].leaf
    if hint is None or not unit.part_bytes or not leaf.shape or isinstance(leaf, Rows):
        return None
    if leaf.immutable and leaf.accelerator() is not None:  # fingerprints need no promise, and no audit in the stall
        return None
    before = unit.watched("ring")
    # An address alone may be reused by a new array. An immutable array is a new one after each write.
    owner, identity = (type(leaf), None) if leaf.immutable else (leaf.owner(), leaf.identity())
    audit = Audit.begun(occasion.commit, before.audit if before else None)
    unit.watch = DetectorState("ring", audit, (weakref.ref(owner), identity, hint.written))
    if before is None or before.audit.broken or unit.previous is None or unit.cut != unit.previous.cut:
        return None
    old_owner, old_identity, written = before.seen
    if old_owner() is not owner or old_identity != identity or hint.written < written:
        return None
    audit, audited = before.audit.advanced(occasion, leaf.nbytes, unit.count)
    unit.watch = replace(unit.watch, audit=audit)
    dirty = _parts_of_rows(unit, [(written - hint.margin, hint.written + hint.margin)])
    return Finding(sorted(dirty), [index for index in audited if index not in dirty], promised=True)


def _parts_of_rows(unit: Unit, spans: Iterable[Sequence[int]]) -> set[int]:
    """Return the parts that hold these rows along the axis of the cut. A span may wrap around."""
    rows = unit.source.shape[0]
    row_bytes = unit.source.nbytes // rows
    parts: set[int] = set()
    for start, stop in spans:
        first, length = start % rows, min(rows, stop - start)
        for low, high in ((first, min(rows, first + length)), (0, first + length - rows)):
            if low < high:
                parts.update(range(low * row_bytes // unit.part_bytes, (high * row_bytes - 1) // unit.part_bytes + 1))
    return parts


def _by_fingerprint(unit: Unit, occasion: Occasion) -> Finding | None:
    """Copy the parts whose fingerprints on the device have changed. Return None where that cannot be told."""
    device, before = unit.arrays[0].leaf.accelerator(), unit.watched("fingerprint")
    if device is None or not occasion.on_device or unit.watch is not None:
        return None
    if before is not None and before.audit.broken:
        unit.watch = before
        return None
    if not _is_worth_a_fingerprint(unit) or not device.can_fingerprint():
        return None
    leaves = [array.leaf for array in unit.arrays]
    in_cut_order = bool(unit.part_bytes) and device.is_contiguous(unit.source)
    if unit.part_bytes and not in_cut_order and not device.is_contiguous(leaves[0]):
        return None
    prints = device.fingerprint([unit.source] if in_cut_order else leaves)
    if prints is None:
        return None
    # Fingerprints of memory that is laid out in another way say nothing about the same elements.
    arrangement = (
        device.name,
        unit.cut,
        unit.layout and unit.layout.signature,
        [_arrangement(member) for member in unit.arrays],
    )
    unit.watch = DetectorState("fingerprint", Audit.begun(occasion.commit, None), (arrangement, prints))
    if before is None or before.seen[0] != arrangement:
        return None
    runs = device.changed_blocks(before.seen[1], prints) * BLOCK_BYTES
    dirty = _parts_of_bytes(unit, runs, in_cut_order) if unit.part_bytes else {0} if len(runs) else set()
    audit, audited = _audit(unit, before.audit, occasion)
    unit.watch = replace(unit.watch, audit=audit)
    unit.audited = [index for index in audited if index not in dirty]
    unit.fully_read = len(dirty) + len(unit.audited) == unit.count
    return Finding([*sorted(dirty), *unit.audited])


def _is_worth_a_fingerprint(unit: Unit) -> bool:
    if unit.layout is None:
        return True
    changing = unit.previous.hot if unit.previous else unit.expect_change
    device = unit.arrays[0].leaf.accelerator()
    return (
        not changing
        and unit.layout.size >= FINGERPRINT_FROM_BYTES
        and all(array.leaf.accelerator() is device for array in unit.arrays)
    )


def _arrangement(array: Array) -> tuple[int, tuple[int, ...]]:
    address, strides = array.leaf.layout()
    return address % 8, strides


def _audit(unit: Unit, before: Audit, occasion: Occasion) -> tuple[Audit, range]:
    """Return the unit's audit after this save, and the parts that this save audits."""
    if unit.layout is None:
        return before.advanced(occasion, unit.source.nbytes, unit.count)
    # A file is audited as if it were the last of several parts.
    audit, turns = before.advanced(replace(occasion, audited_bytes=1 << 62), unit.layout.size, _FILE_AUDIT_EVERY)
    return audit, range(turns.stop == _FILE_AUDIT_EVERY)


def _parts_of_bytes(unit: Unit, runs: np.ndarray, in_cut_order: bool) -> set[int]:
    """Return the parts that hold any of these runs of bytes in the array's memory."""
    leaf = unit.arrays[0].leaf
    step = unit.part_bytes if in_cut_order else math.prod(leaf.shape[unit.axis + 1 :]) * leaf.itemsize
    first, stop = runs[:, 0] // step, (np.minimum(runs[:, 1], leaf.nbytes) - 1) // step + 1
    if in_cut_order:
        return {index for span in _merged(first, stop) for index in range(*span)}
    start = first % leaf.shape[unit.axis]
    return _parts_of_rows(unit, _merged(start, start + stop - first))


def _merged(starts: np.ndarray, stops: np.ndarray) -> list[tuple[int, int]]:
    """Return the union of these spans. Each of thousands of environments has about the same one."""
    if not starts.size:
        return []
    order = np.argsort(starts)
    starts, reach = starts[order], np.maximum.accumulate(stops[order])
    breaks = np.flatnonzero(starts[1:] > reach[:-1])
    return list(zip(starts[np.r_[0, breaks + 1]].tolist(), reach[np.r_[breaks, -1]].tolist(), strict=True))
