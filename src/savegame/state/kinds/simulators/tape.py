"""Plain values as bytes, and the *tape* to which a journal appends them. docs/format.md has the layout.

A *journal* records a simulator's calls, for a replay (`journal.py`).
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import zstandard

from savegame.arrays import import_torch, is_tensor

BLOCK_BYTES = 256 << 10  # so many are compressed at a time
_MOST_BYTES = 1 << 31  # of a block that is read
_COUNT, _INT, _FLOAT = struct.Struct("<I"), struct.Struct("<q"), struct.Struct("<d")
_CONSTANTS = {b"N": None, b"T": True, b"F": False}
_BASES: tuple[Any, ...] = (tuple, list, int, float, str)

Substitute = Callable[[Any], Any]  # gives a plain value in place of another, or raises TypeError


def refuse(value: Any) -> Any:
    raise TypeError(f"a {type(value).__name__} is not a plain value")


def likeness(value: Any) -> Any:
    """Return the plain value that acts most like this one, as a dict does for an `OrderedDict`."""
    if isinstance(value, Mapping):
        return dict(value)
    for base in _BASES:
        if isinstance(value, base):
            return base(value)
    if hasattr(type(value), "__array__") and not (array := np.array(value)).dtype.hasobject:
        return array
    return refuse(value)


def likeness_or_none(value: Any) -> Any:
    try:
        return value.tolist() if type(value) is np.ndarray else likeness(value)
    except (TypeError, ValueError):
        return None


def encode(value: Any, substitute: Substitute = refuse) -> bytes:
    cls = type(value)
    if cls is np.ndarray and value.dtype.kind in "biufcSU":
        elements: bytes = value.tobytes()
        return _head(b"a", value.dtype, value.shape) + elements
    if cls is tuple or cls is list:
        parts = [encode(one, substitute) for one in value]
        return (b"(" if cls is tuple else b"[") + _COUNT.pack(len(parts)) + b"".join(parts)
    if value is None or cls is bool:
        return b"N" if value is None else b"T" if value else b"F"
    if cls is float:
        return b"f" + _FLOAT.pack(value)
    if cls is int:
        return b"i" + _INT.pack(value) if -(1 << 63) <= value < 1 << 63 else _sized(b"I", hex(value).encode())
    if cls is str or cls is bytes:
        return _sized(b"s", value.encode(errors="surrogatepass")) if cls is str else _sized(b"b", value)
    if cls is dict:
        return b"{" + encode([part for entry in value.items() for part in entry], substitute)
    if isinstance(value, np.number | np.bool_):
        return _head(b"n", value.dtype, ()) + value.tobytes()
    if is_tensor(value):
        return b"t" + encode((str(value.device), value.detach().cpu().numpy()))
    return encode(substitute(value), substitute)


def _sized(tag: bytes, data: bytes) -> bytes:
    return tag + _COUNT.pack(len(data)) + data


@functools.lru_cache(maxsize=1024)
def _head(tag: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return _sized(tag, " ".join([dtype.str, *map(str, shape)]).encode())


@functools.lru_cache(maxsize=1024)
def _layout(head: bytes) -> tuple[np.dtype[Any], tuple[int, ...]]:
    name, *sizes = head.decode().split()
    if np.dtype(name).kind not in "biufcSU" or not all(map(str.isdecimal, sizes)):
        raise ValueError(f"{head!r} is not the head of an array")
    return np.dtype(name), tuple(map(int, sizes))


class _TapeReader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def is_done(self) -> bool:
        return self._at == len(self._data)

    def take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise ValueError("it ends in the middle of a value")
        return self._data[start : self._at]

    def sized(self) -> bytes:
        return self.take(_COUNT.unpack(self.take(4))[0])

    def value(self) -> Any:
        tag = self.take(1)
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in b"([":
            values = [self.value() for _ in range(_COUNT.unpack(self.take(4))[0])]
            return tuple(values) if tag == b"(" else values
        if tag in b"if":
            return (_INT if tag == b"i" else _FLOAT).unpack(self.take(8))[0]
        if tag in b"an":
            dtype, shape = _layout(self.sized())
            array = np.frombuffer(bytearray(self.take(math.prod(shape) * dtype.itemsize)), dtype).reshape(shape)
            return array if tag == b"a" else array[()]
        if tag in b"sbI":
            data = self.sized()
            return data if tag == b"b" else data.decode(errors="surrogatepass") if tag == b"s" else int(data, 16)
        if tag == b"{":
            parts = self.value()
            return dict(zip(parts[::2], parts[1::2], strict=True))
        if tag == b"t":
            device, array = self.value()
            return import_torch().from_numpy(array).to(device)
        raise ValueError(f"{tag!r} is not a tag")


def decode(data: bytes) -> Any:
    return _TapeReader(data).value()


def as_array(data: bytes | bytearray) -> np.ndarray:
    return np.frombuffer(bytearray(data), np.uint8)


class Tape:
    """Encoded values, in blocks. A block that is full is compressed and never changes, so saves share its bytes."""

    def __init__(self) -> None:
        self._full, self._size = np.zeros(0, np.uint8), 0
        self._open = bytearray()

    def append(self, encoded: bytes) -> None:
        self._open += encoded
        if len(self._open) >= BLOCK_BYTES:
            packed = zstandard.ZstdCompressor(level=1).compress(self._open)
            block, self._open = np.frombuffer(_COUNT.pack(len(packed)) + packed, np.uint8), bytearray()
            end = self._size + len(block)
            if end > len(self._full):
                self._full = np.concatenate([self._full[: self._size], np.zeros(len(block) + end // 2, np.uint8)])
            self._full[self._size : end], self._size = block, end

    def state(self) -> dict[str, np.ndarray]:
        return {"full": self._full[: self._size], "open": as_array(self._open)}


def values_on(state: Mapping[str, np.ndarray]) -> Iterator[Any]:
    """Yield the values of a tape, from its `state`."""
    for block in _blocks(state):
        reader = _TapeReader(block)
        while not reader.is_done():
            yield reader.value()


def _blocks(state: Mapping[str, np.ndarray]) -> Iterator[bytes]:
    full = _TapeReader(state["full"].tobytes())
    while not full.is_done():
        packed = full.sized()
        if not 0 <= zstandard.frame_content_size(packed) <= _MOST_BYTES:
            raise ValueError("a block is too large")
        yield zstandard.ZstdDecompressor().decompress(packed)
    yield state["open"].tobytes()
