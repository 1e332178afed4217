"""Reads and rebuilds the hash tables of CPython's sets, which decide the order of their members from then on.

A *layout* is the shape of one table, as bytes. Each slot takes two bits, the first slot the highest: 0 is empty, 1 has
a member, and 2 is a *dummy*, which a removed member left. If `pop` has moved its *finger*, seven more bytes hold that.
The layout of `{0, 2}` is 01 00 01 00, 00 00 00 00. An empty layout says nothing.

Python has no call for either job, so this file reads and writes a `PySetObject` itself. Another thread may change a set
meanwhile, so each access to a table is one step in which Python does not switch threads.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import sys
import sysconfig
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, repeat
from operator import add, mul, sub
from typing import Any, NamedTuple

import numpy as np

_WORD, _ENTRY = 8, 16  # bytes. An entry has the address of a member, and its hash.
_FILL, _USED, _MASK, _TABLE, _HASH, _FINGER, _SMALL = range(2, 9)  # the words of a set, after an object's header
_SMALL_SLOTS = 8  # a table of this size lies inside the set
_SET_WORDS = _SMALL + 2 * _SMALL_SLOTS
_FINGER_BYTES = 7
_DUMMY_HASH = -1
_NEIGHBOURS = 10  # a search tries so many slots in a row before it jumps


class _Shape(NamedTuple):
    """A layout, decoded."""

    size: int
    members: list[int]  # their slots, as are the next
    dummies: list[int]
    finger: int


def read(sets: Sequence[Any]) -> list[bytes]:
    """Return the layout of each set or frozenset."""
    memory = _memory()
    return memory.layouts(sets) if memory else [b""] * len(sets)


def arrange(target: Any, members: Sequence[Any], layout: bytes) -> bool:
    """Move the members of a set into the slots of a layout, in this order. The set must hold just these objects.

    Returns False if the layout does not fit them or their hashes. The set must then be dropped or cleared.
    """
    memory = _memory()
    return memory is not None and memory.arrange(target, members, layout)


def in_order(members: Sequence[Any], layout: bytes, most_slots: int) -> bytes:
    """Return a layout that keeps the order of another, for members whose hashes have changed. It may be empty.

    Each member gets a share of a larger table. Its search is led there by a dummy in each slot that it tries before.
    """
    saved, size = _decode(layout), _SMALL_SLOTS
    while saved is not None and len(saved.members) == len(members) and size <= most_slots:
        slots, tried = list[int](), set[int]()
        for number, member in enumerate(members, 1):
            share = range(slots[-1] + 1 if slots else 0, number * size // len(members))
            for slot in _search(hash(member), size):
                tried.add(slot)
                if slot in share or 2 * len(tried) > size:
                    slots.append(slot)
                    break
        if 2 * len(tried) <= size:
            bits = np.zeros((size, 2), bool)
            bits[list(tried.difference(slots)), 0] = bits[slots, 1] = True
            popped = bisect.bisect_left(saved.members, saved.finger % saved.size)
            finger = slots[popped].to_bytes(_FINGER_BYTES, "little") if 0 < popped < len(slots) else b""
            return np.packbits(bits).tobytes() + finger
        size *= 2
    return b""


def slots_in(layout: bytes) -> int:
    return 4 * (len(layout) - _FINGER_BYTES * (len(layout) % 2))


def _search(code: int, size: int) -> Iterator[int]:
    """Yield the slots in which CPython looks for an object with this hash."""
    slot, rest = code % size, code % (1 << 64)
    while True:
        yield from range(slot, slot + (_NEIGHBOURS if slot + _NEIGHBOURS <= size else 1))
        rest >>= 5
        slot = (5 * slot + 1 + rest) % size


def base_of(value: Any) -> Any:
    """Return `set` or `frozenset`, whose methods do no more than they say."""
    return set if issubclass(type(value), set) else frozenset


def _decode(layout: bytes) -> _Shape | None:
    """Return None unless Python could have made this table. In a full one, a search would never end."""
    size = slots_in(layout)
    cut = size // 4
    if size < _SMALL_SLOTS or size & (size - 1):
        return None
    bits = np.unpackbits(np.frombuffer(layout, np.uint8, cut))
    dummies, members = bits[::2].nonzero()[0].tolist(), bits[1::2].nonzero()[0].tolist()
    if (bits[::2] & bits[1::2]).any() or 5 * (len(members) + len(dummies)) > 3 * (size - 1):
        return None
    return _Shape(size, members, dummies, int.from_bytes(layout[cut:], "little"))


_decode_small = functools.lru_cache(maxsize=1024)(_decode)


class _Memory:
    """The memory of this process. `_bytes` and `_words` begin at the address 8, since no view may begin at 0."""

    def __init__(self) -> None:
        self._bytes = memoryview((ctypes.c_char * (1 << 62)).from_address(_WORD)).cast("B")
        self._words = self._bytes.cast("q")
        self._allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
        self._free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))
        self._dummy = 0  # the address of the object that stands in a dummy's slot

    def _at(self, address: int, count: int) -> Any:
        return self._words[address // _WORD - 1 : address // _WORD - 1 + count]

    def _fields(self, places: np.ndarray, field: int) -> Iterator[int]:
        return map(self._words.__getitem__, (places + field).tolist())

    def layouts(self, sets: Sequence[Any]) -> list[bytes]:
        places = np.fromiter(map(id, sets), np.int64, len(sets)) // _WORD - 1
        starts = map(sub, self._fields(places, _TABLE), repeat(_WORD))
        lasts = map(add, self._fields(places, _TABLE), map(mul, self._fields(places, _MASK), repeat(_ENTRY)))
        spans = map(slice, starts, map(add, lasts, repeat(_ENTRY - _WORD)))
        tables = list(map(memoryview.tobytes, map(self._bytes.__getitem__, spans)))  # all of the above runs only now
        entries = np.frombuffer(b"".join(tables), np.int64).reshape(-1, 2)
        bits = np.empty(entries.shape, bool)
        bits[:, 0] = entries[:, 1] == _DUMMY_HASH
        bits[:, 1] = (entries[:, 0] != 0) & ~bits[:, 0]
        edges = [edge // (4 * _ENTRY) for edge in accumulate(map(len, tables), initial=0)]
        found = list(map(np.packbits(bits).tobytes().__getitem__, map(slice, edges, edges[1:])))
        fingers = np.fromiter(self._fields(places, _FINGER), np.int64, len(sets))
        for at in np.flatnonzero(fingers).tolist():
            found[at] += int(fingers[at]).to_bytes(_FINGER_BYTES, "little")
        return found

    def arrange(self, target: Any, members: Sequence[Any], layout: bytes) -> bool:
        shape = _decode_small(layout) if len(layout) < 64 else _decode(layout)
        if shape is None or len(shape.members) != len(members):
            return False
        live = self._at(id(target), _SET_WORDS)[_FILL:]
        before = array("q", live.tobytes())
        table = self._at(before[_TABLE - _FILL], 2 * (before[_MASK - _FILL] + 1))
        copied = array("q", bytes(len(table) * _WORD))
        copy = memoryview(copied)
        if live == before:
            copy[:] = table
        hashes = dict(zip(copied[::2], copied[1::2], strict=True))
        entries = array("q", bytes(shape.size * _ENTRY))
        for slot, address in zip(shape.members, map(id, members), strict=True):
            if address not in hashes:
                return False
            entries[2 * slot], entries[2 * slot + 1] = address, hashes.pop(address)
        if hashes.keys() - {0, self._dummy}:
            return False
        for slot in shape.dummies:
            entries[2 * slot], entries[2 * slot + 1] = self._dummy, _DUMMY_HASH
        if (after := self._fields_with(target, before, shape, entries)) is None:
            return False
        # The same objects lie in both tables, so no reference count changes.
        is_unchanged = live == before and table == copy
        if is_unchanged:
            live[:] = after
        if (spare := (before if is_unchanged else after)[_TABLE - _FILL]) != id(target) + _SMALL * _WORD:
            self._free(spare)
        return is_unchanged and all(map(base_of(target).__contains__, repeat(target), members))

    def _fields_with(self, target: Any, before: array[int], shape: _Shape, entries: array[int]) -> array[int] | None:
        """Return the fields that a set has with these entries as its table, or None if there is no memory for that."""
        if shape.size == _SMALL_SLOTS:
            address, small = id(target) + _SMALL * _WORD, entries
        elif address := self._allocate(shape.size * _ENTRY):
            self._at(address, len(entries))[:] = entries
            small = before[_SMALL - _FILL :]
        else:
            return None
        used = len(shape.members)
        fields = [used + len(shape.dummies), used, shape.size - 1, address, before[_HASH - _FILL], shape.finger]
        return array("q", fields) + small

    def passes_test(self) -> bool:
        """Return True if sets are built as this file expects. Nothing is written before the fields have been found."""
        probe = set(range(1, 4))
        probe.pop()
        words = self._at(id(probe), _SET_WORDS).tolist()
        table = words[_SMALL:]
        if words[_FILL:_SMALL] != [3, 2, 7, id(probe) + _SMALL * _WORD, -1, 2]:
            return False
        self._dummy = table[2]
        if table != [0, 0, self._dummy, _DUMMY_HASH, id(2), 2, id(3), 3, *[0] * 8]:
            return False
        original = set(range(0, 400, 8))
        original -= set(range(0, 400, 24))
        original.pop()
        members = list(original)
        twin = set(members)
        if not self.arrange(twin, members, self.layouts([original])[0]):
            return False
        for one in (original, twin):
            one.update(range(0, 200, 12))
        return [twin.pop() for _ in range(len(twin))] == [original.pop() for _ in range(len(original))]


@functools.cache
def _memory() -> _Memory | None:
    """Return None on an interpreter whose sets are built otherwise."""
    is_usual = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    if not is_usual or sys.maxsize < 1 << 62 or set.__basicsize__ != (_SET_WORDS + 1) * _WORD:
        return None
    try:
        memory = _Memory()
    except (AttributeError, OverflowError, ValueError):  # an embedded Python may not export its functions
        return None
    return memory if memory.passes_test() else None
