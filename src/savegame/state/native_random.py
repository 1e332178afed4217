"""The global generators of native libraries: C's `rand`, Numba's two, and OpenCV's.

None has calls that read and set all of its state, so each is copied from where it lies. Those of Numba and OpenCV are
the calling thread's.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_LIBC = ctypes.PyDLL(None)  # whose calls keep the GIL
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")


class NativeGenerator(NamedTuple):
    read: Callable[[], np.ndarray | None]  # its bytes, or None if this process does not have it
    write: Callable[[np.ndarray], object]


def states() -> dict[str, np.ndarray]:
    """Return the bytes of each generator that this process has, by its name."""
    found = ((name, generator.read()) for name, generator in GENERATORS.items())
    return {name: state for name, state in found if state is not None}


def set_states(saved: dict[str, Any]) -> None:
    """Set the generators that `saved` has a state for."""
    for name, generator in GENERATORS.items():
        if name in saved:
            generator.write(saved[name])


def _library(name: str) -> Any:
    """Return a library that the loop had imported by the time of the save, or None if it is no longer installed."""
    is_there = sys.modules[name] is not None if name in sys.modules else importlib.util.find_spec(name)
    return importlib.import_module(name) if is_there else None


# glibc's `rand` shares the state of `random`. Its first word is five times the position, plus the type.
_C_WORDS, _C_TYPE = 32, 3


def _find_c_state() -> Any:
    """Return a pointer to it. `setstate` switches to another state, and returns the one that it gives up."""
    _LIBC.setstate.restype = ctypes.POINTER(ctypes.c_int32 * _C_WORDS)
    spare = (ctypes.c_int32 * _C_WORDS)(_C_TYPE)
    own = _LIBC.setstate(spare)
    _LIBC.setstate(own)
    return own if own.contents[0] % 5 == _C_TYPE else None  # `initstate` may have given it another size


_c_state = _find_c_state() if _IS_GLIBC else None


def _read_c() -> np.ndarray | None:
    if _c_state is None:
        return None
    _LIBC.setstate(_LIBC.setstate(_c_state))  # which stores the position in it
    return np.array(_c_state.contents, np.int32).view(np.uint8)


def _write_c(saved: np.ndarray) -> None:
    words = (ctypes.c_int32 * _C_WORDS).from_buffer_copy(saved.tobytes())
    if words[0] not in range(_C_TYPE, 5 * (_C_WORDS - 1), 5):
        raise ValueError("a generator's position is out of range")
    if _c_state is not None:
        own = _LIBC.setstate(words)  # the state in use cannot be given a position
        _c_state[0] = words
        _LIBC.setstate(own)


# `rnd_state_t` of Numba's _random.c. Its own `rnd_get_state` leaves out the second of a pair of normal draws.
_NUMBA = np.dtype([("index", "i4"), ("words", "u4", 624), ("has_gauss", "i4"), ("gauss", "f8")], align=True)
_NUMBA_UNTOUCHED = np.array([624, 0x80000000], np.uint32).tobytes()  # how it begins once the system has seeded it


def _numba_state(which: str) -> np.ndarray:
    """Return the live bytes of the generator that stands for NumPy's ("np") or for Python's ("py")."""
    address = getattr(sys.modules["numba._helperlib"], f"rnd_get_{which}_state_ptr")()
    return np.frombuffer(memoryview((ctypes.c_char * _NUMBA.itemsize).from_address(address)), np.uint8)


def _read_numba(which: str) -> np.ndarray | None:
    """Return None if the program has neither seeded it nor drawn from it."""
    state = _numba_state(which) if "numba._helperlib" in sys.modules else None
    return None if state is None or state[:8].tobytes() == _NUMBA_UNTOUCHED else state.copy()


def _write_numba(which: str, saved: np.ndarray) -> None:
    if not 0 <= saved.view(_NUMBA)["index"][0] <= 624:
        raise ValueError("a generator's position is out of range")
    if _library("numba") is not None:
        _numba_state(which)[:] = saved


_OPENCV_UNSEEDED = 0xFFFFFFFF
_MARKS = 0x5AFE6A3E, 0x1D0C5EED  # seeds that memory is unlikely to hold by chance
_MOST_KEYS, _MOST_SLOTS = 1024, 64


def _word_at(address: int, pipe: tuple[int, int]) -> int:
    """Return the word at an address, or 0 if nothing is mapped there. The kernel reads it, so nothing can crash."""
    count = _LIBC.write(pipe[1], ctypes.c_void_p(address), ctypes.c_size_t(8))
    return int.from_bytes(os.read(pipe[0], count), sys.byteorder) if count > 0 else 0


def _of_thread(key: int) -> int:
    _LIBC.pthread_getspecific.restype = ctypes.c_void_p
    return int(_LIBC.pthread_getspecific(key) or 0)


@functools.cache
def _opencv_place(seed: Callable[[int], None]) -> tuple[int, int] | None:
    """Return the key under which OpenCV has a vector of pointers for each thread, and which leads to the generator.

    OpenCV exports no address, and a seed sets only half of the state. So a spare thread seeds its own and seeks it.
    """
    found: list[tuple[int, int]] = []

    def search(pipe: tuple[int, int]) -> None:
        seed(_MARKS[0])
        slots: dict[tuple[int, int], int] = {}
        for key in filter(_of_thread, range(_MOST_KEYS)):
            start, end = (_word_at(_of_thread(key) + offset, pipe) for offset in (0, 8))
            slots |= {(key, at): _word_at(one, pipe) for at, one in enumerate(range(start, end, 8)[:_MOST_SLOTS])}
        for mark in _MARKS:
            seed(mark)
            slots = {place: address for place, address in slots.items() if _word_at(address, pipe) == mark}
        found.extend(slots)

    if _IS_GLIBC:  # which answers for a key that nobody has made
        thread = threading.Thread(target=search, args=[ends := os.pipe()], name="savegame-opencv")
        thread.start()
        thread.join()
        for end in ends:
            os.close(end)
    return found[0] if len(found) == 1 else None


def _opencv_state(key: int, slot: int) -> Any:
    """Return this thread's generator as a live number, or None if OpenCV has not made it yet."""
    start, end = (ctypes.c_size_t * 2).from_address(own) if (own := _of_thread(key)) else (0, 0)
    address = start + 8 * slot < end and ctypes.c_size_t.from_address(start + 8 * slot).value
    return ctypes.c_uint64.from_address(address) if address else None


def _place_in(cv2: Any) -> tuple[int, int] | None:
    seed = vars(cv2).get("setRNGSeed") if cv2 is not None else None
    return None if seed is None else _opencv_place(seed)


def is_opencv_unreadable() -> bool:
    """Return True if OpenCV is imported, and its generator cannot be found in this build of it."""
    cv2 = sys.modules.get("cv2")
    return cv2 is not None and "setRNGSeed" in vars(cv2) and _place_in(cv2) is None


def _read_opencv() -> np.ndarray | None:
    if (place := _place_in(sys.modules.get("cv2"))) is None:
        return None
    state = _opencv_state(*place)
    return np.array([_OPENCV_UNSEEDED if state is None else state.value], np.uint64).view(np.uint8)


def _write_opencv(saved: np.ndarray) -> None:
    number = saved.view(np.uint64).item()
    cv2: Any = sys.modules.get("cv2") if number == _OPENCV_UNSEEDED else _library("cv2")
    if (place := _place_in(cv2)) is not None:
        cv2.setRNGSeed(0)  # which makes this thread's generator
        _opencv_state(*place).value = number


GENERATORS = {
    "c": NativeGenerator(_read_c, _write_c),
    "numba_numpy": NativeGenerator(functools.partial(_read_numba, "np"), functools.partial(_write_numba, "np")),
    "numba_python": NativeGenerator(functools.partial(_read_numba, "py"), functools.partial(_write_numba, "py")),
    "opencv": NativeGenerator(_read_opencv, _write_opencv),
}
