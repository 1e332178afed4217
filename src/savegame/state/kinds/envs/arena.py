"""The *arena* of MuJoCo's data: the memory in which each step lays out its contacts and constraints anew.

It is copied as `mj_copyData` copies it: the bytes in use, the counts, and the pointers as offsets. MuJoCo's pickling
would add the whole model with its meshes to every save, and leaves some counts out.

In `mjData`, `energy` is followed by the addresses of the main buffer and of the arena, and then by a pointer for each
array. Python shows each of those as an array, apart from `contact`.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any, NamedTuple

import numpy as np

_FIXED = ("narena", "nbuffer", "nplugin", "nstack")  # the model decides these
_COUNTS = ("n", "flg_", "efm_", "solver_", "maxuse_", "parena")
_ELSEWHERE = -1  # the offset of a pointer that is null, or that leads into the main buffer


class _Layout(NamedTuple):
    pointers: int
    counts: list[str]


_LAYOUTS: dict[type, _Layout] = {}


def _layout(data: Any) -> _Layout:
    if type(data) not in _LAYOUTS:
        found = {name: getattr(data, name) for name in dir(data) if not name.startswith("_")}
        pointers = 1 + sum(isinstance(one, np.ndarray) and not _is_inline(data, one) for one in found.values())
        counts = [name for name, one in found.items() if isinstance(one, int) and name.startswith(_COUNTS)]
        _LAYOUTS[type(data)] = _Layout(pointers, [name for name in counts if name not in _FIXED])
    return _LAYOUTS[type(data)]


def _is_inline(data: Any, array: np.ndarray) -> bool:
    return bool(data._address <= array.ctypes.data <= data.energy.ctypes.data)


def is_lasting(data: Any, array: np.ndarray) -> bool:
    """Return True for an array of the data that no step moves or resizes."""
    return _is_inline(data, array) or 0 <= array.ctypes.data - _Arena(data).buffer < data.nbuffer


class _Arena:
    def __init__(self, data: Any) -> None:
        words = (ctypes.c_int64 * (2 + _layout(data).pointers)).from_address(data.energy.ctypes.data + 16)
        self.buffer, self.start, self.pointers = (
            words[0],
            words[1],
            np.frombuffer(memoryview(words), np.int64, offset=16),
        )
        self.size = data.narena if hasattr(data, "narena") else 8 * data.nstack
        self.offsets = self.pointers - self.start
        self.offsets[self.offsets.view(np.uint64) > self.size] = _ELSEWHERE
        # The first array opens the buffer, and the contacts open the arena.
        self.is_as_expected = self.buffer == words[2] and not self.offsets.all()


def _numbers(data: Any) -> list[int]:
    counts = (getattr(data, name) for name in _layout(data).counts)
    return [sys.modules["mujoco"].mj_version(), *counts]


def capture(data: Any) -> np.ndarray | None:
    """Return the release, the counts, the offsets and the bytes, or None if the data is laid out otherwise."""
    arena = _Arena(data)
    if not arena.is_as_expected:
        return None
    used = (ctypes.c_char * data.parena).from_address(arena.start)
    parts: list[Any] = [np.array(_numbers(data), np.int64), arena.offsets, used]
    return np.frombuffer(bytearray().join(parts), np.uint8)


def restore(data: Any, saved: np.ndarray) -> bool:
    """Return False, and change nothing, if another release saved it or the arena has become too small."""
    arena, names = _Arena(data), _layout(data).counts
    raw, length = saved.tobytes(), 1 + len(names) + len(arena.pointers)
    if not arena.is_as_expected or len(raw) < 8 * length:
        return False
    head, used = np.frombuffer(raw, np.int64, length), raw[8 * length :]
    counts, offsets = dict(zip(names, head[1:].tolist(), strict=False)), head[1 + len(names) :]
    if head[0] != _numbers(data)[0] or not offsets.max() <= counts["parena"] == len(used) <= arena.size:
        return False
    ctypes.memmove(arena.start, used, len(used))
    is_of_arena = (arena.offsets != _ELSEWHERE) | (arena.pointers == 0)
    arena.pointers[is_of_arena] = np.where(offsets < 0, 0, arena.start + offsets)[is_of_arena]
    for name, count in counts.items():
        setattr(data, name, count)
    return True
