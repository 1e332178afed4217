"""A *blob* is the future content of one safetensors file, read on demand from live arrays.

It holds either several whole arrays or one *part*, which is a range of the bytes of one large array.
"""

from __future__ import annotations

import bisect
import ctypes
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import xxhash

from savegame.arrays import Leaf
from savegame.format import dtypes, safetensors

Signature = tuple[tuple[str, str, tuple[int, ...]], ...]  # the key, dtype and shape of each array in a file

_CHUNK_BYTES = 4 << 20  # stays in the cache between passes; each pass has to win the GIL back afterwards
_TENSOR_HASHES_FROM_BYTES = 256 << 10
# Giving up the GIL costs more than a short copy takes.
_SHORT_COPY_BYTES = 64 << 10
_move_short = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


class Layout:
    """The header of a file, and where each array lies in it. Wider types come first, so that all are aligned."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        sizes = {dtype: dtypes.item_bytes(dtype) for dtype in {dtype for _, dtype, _ in signature}}
        rank = {dtype: (-(size & -size), dtype) for dtype, size in sizes.items()}
        self.order = sorted(range(len(signature)), key=lambda index: rank[signature[index][1]])
        self.keys = [signature[index][0] for index in self.order]
        self.dtypes = [signature[index][1] for index in self.order]
        tensors, at = [], 0
        for key, dtype, shape in map(signature.__getitem__, self.order):
            stop = at + math.prod(shape) * sizes[dtype]
            tensors.append(safetensors.Tensor(key, *safetensors.stored_as(dtype, shape), at, stop))
            at = stop
        self.header = np.frombuffer(safetensors.header(tensors), np.uint8)
        self.bounds = [self.header.size + tensor.start for tensor in tensors] + [self.header.size + at]
        self.size = self.bounds[-1]

    def overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield `(position, start, stop)` for each array's share of these bytes of the file.

        `position` counts the arrays in the file's order.
        """
        bounds = self.bounds
        for position in range(max(0, bisect.bisect_right(bounds, start) - 1), len(self.keys)):
            low, high = bounds[position], bounds[position + 1]
            if low >= stop:
                return
            if low < high:
                yield position, low if low > start else start, high if high < stop else stop


@lru_cache(maxsize=2048)
def part_layout(dtype: str, shape: tuple[int, ...], nbytes: int) -> Layout:
    """Return the layout of a part that holds `nbytes` of an array whose rows have this shape."""
    count, row = nbytes // dtypes.item_bytes(dtype), math.prod(shape)
    return Layout(((safetensors.PART_KEY, dtype, (count,) if count % row else (count // row, *shape)),))


class Blob:
    """The bytes of one file, read from its arrays when they are asked for."""

    def __init__(self, layout: Layout, leaves: Sequence[Leaf], offset: int = 0, *, is_part: bool = False) -> None:
        """Take `leaves` in the file's order. A part is the bytes of its one leaf from `offset` on."""
        self.layout = layout
        self.size = layout.size
        self.leaves = leaves
        self.offset = offset
        self.is_part = is_part

    @classmethod
    def part(cls, leaf: Leaf, start: int, stop: int) -> Blob:
        """Return the blob that holds bytes `start` to `stop` of an array."""
        return cls(part_layout(leaf.dtype, leaf.shape[1:], stop - start), (leaf,), start, is_part=True)

    def fill(self, out: np.ndarray, start: int = 0, *, enqueue: bool = False) -> None:
        """Copy the file's bytes from `start` on. With `enqueue`, copies from a device are only started."""
        layout, base = self.layout, out.ctypes.data - start
        head = layout.header[start : start + out.size]
        out[: head.size] = head
        for position, low, high in layout.overlaps(start, start + out.size):
            leaf, source = self.leaves[position], self.offset + low - layout.bounds[position]
            if leaf.address:
                move = _move_short if high - low < _SHORT_COPY_BYTES else ctypes.memmove
                move(base + low, leaf.address + source, high - low)
            elif enqueue:
                leaf.enqueue_read(source, out[low - start : high - start])
            else:
                leaf.read(source, out[low - start : high - start])

    def copies(self, buffer: np.ndarray, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Yield the whole file, or these bytes of it, in chunks that are copied into `buffer`."""
        stop = self.size if stop is None else stop
        for at in range(start, stop, buffer.size):
            chunk = buffer[: stop - at]
            self.fill(chunk, at)
            yield chunk

    def data(self) -> Iterator[np.ndarray]:
        """Yield the bytes after the header, in chunks."""
        for position, low, high in self.layout.overlaps(0, self.size):
            yield from chunks_of(self.leaves[position], self.offset, self.offset + high - low)

    def hash(self) -> str:
        state = xxhash.xxh3_128(self.layout.header.data)
        for chunk in self.data():
            state.update(chunk.data)
        return state.hexdigest()

    def is_zero(self) -> bool:
        return all(is_zero(chunk) for chunk in self.data())

    def refreshed(self) -> Blob | None:
        """Return the same blob, safe to read while training goes on. None if an array's dtype or shape has changed."""
        leaves = [leaf.held() for leaf in self.leaves]
        if any((new.dtype, new.shape) != (old.dtype, old.shape) for new, old in zip(leaves, self.leaves, strict=True)):
            return None
        return Blob(self.layout, leaves, self.offset, is_part=self.is_part)


def chunks_of(leaf: Leaf, start: int, stop: int) -> Iterator[np.ndarray]:
    """Yield these bytes of an array, without a copy where it allows. Each chunk is only valid until the next."""
    if leaf.address:
        yield leaf.view(start, stop)
        return
    with leaf.scratch() as buffer:
        for at in range(start, stop, _CHUNK_BYTES):
            chunk = buffer[: min(_CHUNK_BYTES, stop - at)]
            leaf.read(at, chunk)
            yield chunk


def is_zero(data: np.ndarray) -> bool:
    return not data.size or not (data[:4096].max() or data.max())


class Digest:
    """The hash of a file and of each tensor in a large one, and its NaN, found in one pass over its chunks."""

    def __init__(self, layout: Layout, *, check_health: bool, hash_each: bool) -> None:
        self._layout = layout
        self._whole = xxhash.xxh3_128()
        self._at = 0
        self._check_health = check_health
        self._each = hash_each and len(layout.keys) > 1 and layout.size >= _TENSOR_HASHES_FROM_BYTES
        self._tensor = xxhash.xxh3_128()
        self.tensors: dict[str, str] = {}
        self._has_floats = any(map(dtypes.can_be_nan, set(layout.dtypes)))
        self.nonfinite: dict[str, None] = {}  # of weights
        self.counts: dict[str, list[int]] = {}  # of any other arrays, as in `FileSpec`

    def update(self, data: np.ndarray) -> None:
        """Take the next chunk. It must end on a multiple of 16 bytes, or at the end of the file."""
        if not (self._each or self._has_floats):
            self._whole.update(data.data)
            return
        for start in range(0, data.size, _CHUNK_BYTES):
            self._chunk(data[start : start + _CHUNK_BYTES])

    def _chunk(self, chunk: np.ndarray) -> None:
        layout, at, view = self._layout, self._at, chunk.data
        self._whole.update(view)
        self._at += chunk.size
        shares = list(layout.overlaps(at, self._at))
        if self._each:
            for position, low, high in shares:
                if layout.bounds[position + 1] - layout.bounds[position] >= layout.size // 2:
                    continue  # a reader takes the whole file for it
                self._tensor.update(view[low - at : high - at])
                if high == layout.bounds[position + 1]:
                    self.tensors[layout.keys[position]] = self._tensor.hexdigest()
                    self._tensor.reset()
        if self._has_floats and shares:
            first, last = shares[0], shares[-1]
            alike = layout.dtypes[first[0]] == layout.dtypes[last[0]]
            if not (alike and dtypes.all_finite(layout.dtypes[first[0]], chunk[first[1] - at : last[2] - at])):
                for position, low, high in shares:
                    self._inspect(layout.keys[position], layout.dtypes[position], chunk[low - at : high - at])

    def _inspect(self, key: str, dtype: str, data: np.ndarray) -> None:
        """Note any NaN or infinity in one array's share of a chunk."""
        if dtypes.all_finite(dtype, data):
            return
        if self._check_health:
            self.nonfinite[key] = None
            return
        (nonfinite, nan), before = dtypes.count_nonfinite(dtype, data), self.counts.get(key, [0, 0])
        self.counts[key] = [before[0] + nonfinite, before[1] + nan]

    def watch(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Pass the chunks on, and digest each on the way."""
        for chunk in chunks:
            self.update(chunk)
            yield chunk

    def hexdigest(self) -> str:
        return self._whole.hexdigest()
