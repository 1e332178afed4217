"""Chooses where to cut a sequence by its content, so that the cuts move with it when it drops its oldest entries.

Each entry gets a mark, a number that depends on its bytes alone. A piece begins at each entry whose mark is the highest
within half a piece on either side. Marks only choose cuts: whether a piece is unchanged is up to its full hash.
"""

from __future__ import annotations

import ctypes
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from savegame.arrays import Leaf
from savegame.format import limits
from savegame.store import parallel

MOST_PIECE_BYTES = limits.PART_BYTES // 2  # that can be aimed at
_LONGEST_BYTES = limits.PART_BYTES * 7 // 8  # leaves room for the header of a file of many arrays
_LONGEST_PIECES = 4  # a stretch that is longer than this many pieces and has no cut is divided evenly
_CHUNK_BYTES = 1 << 20  # stays in the cache
_WORDS = 256  # of a long row, no more than these go into its mark
_WINDOW_ROWS = 32  # short rows repeat, as actions and rewards do, so a mark also covers the rows before
_SAMPLE_BYTES = 256  # of an array
_REPEATS_WITHIN = 16  # arrays
_LANDMARK_BYTES = 256
_SEARCHED_BYTES = 8 << 20  # for a landmark, and no more than an eighth of the array
_ODD = np.uint64(0x9E3779B97F4A7C15)
_WEIGHTS = np.array([xxhash.xxh3_64_intdigest(bytes([number])) | 1 for number in range(_WORDS)], np.uint64)


def _mixed(sums: np.ndarray) -> np.ndarray:
    mixed: np.ndarray = ((sums ^ sums >> np.uint64(32)) * _ODD) >> np.uint64(32)
    return mixed


_OF_BYTES = _mixed(np.arange(256, dtype=np.uint64) * _WEIGHTS[:1]).astype(np.uint32)  # the marks of one-byte rows


def of_rows(leaf: Leaf, piece_bytes: int) -> list[int]:
    """Return the byte at which each piece of an array begins, and then its size. Pieces are whole rows."""
    if leaf.nbytes <= piece_bytes:
        return [0, leaf.nbytes]
    row_bytes = leaf.nbytes // leaf.shape[0]
    marks = _row_marks(leaf, row_bytes)
    window, earlier = 1, np.empty_like(marks)
    while window < _WINDOW_ROWS and window * row_bytes * 16 <= piece_bytes:
        marks[window:] += np.multiply(marks[:-window], np.uint32(0x85EBCA6B + 2 * window), out=earlier[window:])
        window *= 2
    marks[: window - 1] = 0  # these covered other rows before the shift
    offsets = range(0, leaf.nbytes + 1, row_bytes)
    return [offsets[row] for row in _cuts(marks, offsets, piece_bytes)]


def of_arrays(leaves: Sequence[Leaf], piece_bytes: int) -> list[int]:
    """Return the index at which each run of whole arrays begins, and then their number."""
    own = np.array([_array_mark(leaf) for leaf in leaves], np.uint32)
    marks = own.copy()
    for lag in range(1, _REPEATS_WITHIN):  # a field that is the same in every episode must not outrank all others
        marks[lag:][own[lag:] == own[:-lag]] = 0
    return _cuts(marks, [0, *accumulate(leaf.nbytes for leaf in leaves)], piece_bytes)


def _row_marks(leaf: Leaf, row_bytes: int) -> np.ndarray:
    """Return the mark of each row, as a weighted sum of some of its words."""
    word = min(8, 1 << row_bytes.bit_length() - 1)
    stride = -(-(row_bytes // word) // _WORDS)
    weights = _WEIGHTS[: row_bytes // word // stride]
    marks = np.empty(leaf.shape[0], np.uint32)
    step = max(1, _CHUNK_BYTES // max(8, row_bytes))

    def mark(first: int) -> None:
        count = min(step, marks.size - first)
        with leaf.scratch() as buffer:
            leaf.read(first * row_bytes, buffer[: count * row_bytes])
            words = np.ndarray((count, weights.size), f"<u{word}", buffer.data, strides=(row_bytes, word * stride))
            if row_bytes == 1:
                _OF_BYTES.take(words[:, 0], out=marks[first : first + count], mode="wrap")
            else:
                marks[first : first + count] = _mixed(
                    words @ weights if weights.size > 1 else words[:, 0] * weights[:1]
                )

    # A device is read on the training thread only, and stacking short rows holds the GIL.
    threads = parallel.CPU_THREADS if leaf.device == "cpu" and row_bytes >= 4096 else 1
    parallel.run(mark, range(0, marks.size, step), threads)
    return marks


def _array_mark(leaf: Leaf) -> int:
    """Return an array's mark, from its size and its middle, since episodes begin alike.

    On a device the size alone counts, because a read would wait.
    """
    size = min(leaf.nbytes, _SAMPLE_BYTES) if leaf.device == "cpu" else 0
    start = (leaf.nbytes - size) // 2
    if leaf.address:
        return xxhash.xxh32_intdigest(ctypes.string_at(leaf.address + start, size), leaf.nbytes)
    sample = np.empty(size, np.uint8)
    if size:
        leaf.read(start, sample)
    return xxhash.xxh32_intdigest(sample.data, leaf.nbytes)


def _cuts(marks: np.ndarray, offsets: Sequence[int], piece_bytes: int) -> list[int]:
    """Return the entries that begin a piece, and then their number.

    `offsets` has the start of each entry, and the end of the last.
    """
    count, reach = marks.size, piece_bytes // 2
    peaks, at = [0], 0
    while at < count:
        stop = min(count, bisect_right(offsets, offsets[at] + reach))
        if ahead := int(marks[at:stop].argmax()):
            at += ahead
            continue
        if at and marks[at] > marks[bisect_left(offsets, offsets[at] - reach) : at].max(initial=0):
            peaks.append(at)
        at = stop
    longest = min(_LONGEST_PIECES * piece_bytes, _LONGEST_BYTES)
    cuts = []
    for start, stop in pairwise([*peaks, count]):
        cuts.append(start)
        while offsets[stop] - offsets[start] > longest and start + 1 < stop:
            start = max(start + 1, bisect_right(offsets, offsets[start] + piece_bytes) - 1)
            cuts.append(start)
    return [*cuts, count]


@dataclass(frozen=True)
class Landmark:
    """A few bytes from the middle of a column, by which the next save can tell that it has shifted."""

    offset: int
    data: bytes

    @classmethod
    def of(cls, leaf: Leaf) -> Landmark:
        offset = leaf.nbytes // 2
        return cls(offset, leaf.view(offset, min(leaf.nbytes, offset + _LANDMARK_BYTES)).tobytes())

    def has_moved(self, leaf: Leaf) -> bool:
        """Return True if the bytes have left their place for one that is nearer the start."""
        stop = self.offset + len(self.data)
        if stop > leaf.nbytes or np.array_equal(leaf.view(self.offset, stop), np.frombuffer(self.data, np.uint8)):
            return False
        start = max(0, self.offset - min(leaf.nbytes // 8, _SEARCHED_BYTES))
        return leaf.view(start, stop).tobytes().count(self.data) == 1
