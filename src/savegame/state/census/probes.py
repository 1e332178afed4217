"""A *probe* is a number that changes when the memory of an array or of a small native object does."""

from __future__ import annotations

import ctypes
import operator
import os
import pickle
import types
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from savegame.arrays import is_array, is_immutable, is_tensor, leaf_of, wait_for_devices
from savegame.arrays.leaf import GoneError, Leaf
from savegame.state import kinds
from savegame.state.kinds import iterators
from savegame.state.kinds.base import Scope
from savegame.state.objects import mapped
from savegame.store import blobs, parallel

_PIECE_BYTES = 16 << 20  # of an array, for one thread
_SMALL_BYTES = 1 << 20  # below this, the threads would cost more than they save


def probes_of(values: list[Any]) -> np.ndarray:
    if any(type(value) is not np.ndarray for value in values):
        wait_for_devices()
    return np.fromiter(map(probe, values), np.uint64, len(values))


def probe(value: Any) -> int:
    if type(value) is np.ndarray and value.nbytes < _SMALL_BYTES and value.flags.c_contiguous:
        with suppress(ValueError):  # its dtype has no buffer
            return xxhash.xxh3_64_intdigest(value.data)
    if is_tensor(value):  # a dataset may be a list of very many small ones
        with suppress(TypeError):
            if (leaf := leaf_of(value)).address and leaf.nbytes < _SMALL_BYTES:
                return xxhash.xxh3_64_intdigest(ctypes.string_at(leaf.address, leaf.nbytes), hash(leaf.shape))
    if type(value) is bytearray:
        return xxhash.xxh3_64_intdigest(value)
    return xxhash.xxh3_64_intdigest(pickle.dumps(_summary(value)))


def digest(leaf: Leaf) -> str:
    """Return a hash of the elements of an array in host memory, which is the same in any process."""
    return xxhash.xxh3_64_hexdigest(repr(_of_array(leaf)).encode())


def is_probed(array: Any) -> bool:
    """Return False for an array whose elements cannot change, or are no memory of its own."""
    if not is_array(array) or is_immutable(array) or getattr(array, "is_meta", False):
        return False
    return not isinstance(array, np.ndarray) or (not array.dtype.hasobject and mapped.read_only(array) is None)


def is_comparable(array: Any) -> bool:
    """Return True if its probe is the same in any process, wherever that keeps the array."""
    return is_array(array) and _written_file(array) is None and leaf_of(array).accelerator() is None


def _written_file(array: Any) -> Any:
    return array.filename if type(array) is np.memmap and array.mode in ("r+", "w+") else None


def _summary(value: Any) -> Any:
    if file := _written_file(value):  # it may be far larger than memory. A write after the flush renews its time.
        value.flush()
        with suppress(OSError):
            return os.stat(file).st_mtime_ns
    if is_array(value):
        with suppress(GoneError):
            return _of_array(leaf_of(value))
        return None
    if type(value) is types.GeneratorType:
        return value.gi_frame and value.gi_frame.f_lasti
    handler = kinds.handler_of(value)
    if handler is iterators.ITERATOR:
        _, arguments, position = iterators.recipe_of(value) or ("", (), None)
        parts = (*arguments, *(position if type(position) is tuple else [position]))
        return operator.length_hint(value), [one if type(one) in (int, float, bool) else None for one in parts]
    return handler and handler.capture(value, Scope()).state


def _of_array(leaf: Leaf) -> Any:
    device = leaf.accelerator()
    if leaf.nbytes >= _SMALL_BYTES and device is not None and device.can_fingerprint():
        if (prints := device.fingerprint([leaf])) is not None:
            return leaf.shape, leaf_of(prints).tobytes().tobytes()

    def of_piece(start: int) -> int:
        state = xxhash.xxh3_64()
        for chunk in blobs.chunks_of(leaf, start, min(start + piece, leaf.nbytes)):
            state.update(chunk.data)
        return state.intdigest()

    piece = _PIECE_BYTES if leaf.address else max(leaf.nbytes, 1)
    return leaf.dtype, leaf.shape, parallel.run(of_piece, range(0, leaf.nbytes, piece), parallel.CPU_THREADS)
