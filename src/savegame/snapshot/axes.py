"""Finds the arrays that are written along their second axis, as `[envs, time, ...]` buffers are.

Cut along the first axis, such an array changes in nearly every part. So while its parts are written, three of its
rows are hashed in stretches. If all three change in the same few stretches, the array is cut along the second axis.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import xxhash

from savegame.arrays import Leaf, Rows
from savegame.store.blobs import is_zero

_STRETCHES = 512
_LEAST_LENGTH = 8
_GAIN = 2  # the new cut must promise to write so many times less, since it first writes everything once
_REST_SAVES = 16  # without looking, after a cut along the second axis has proved useless

_Hashes = dict[tuple[int, int], int]  # by row and stretch; one that is all zero is left out


@dataclass
class Probe:
    """What one save has learnt about an array's axis."""

    axis: int = 0
    hashes: dict[int, _Hashes] = field(default_factory=dict)  # by part
    rest: int = 0
    hot_saves: int = 0  # in a row that changed every part of a cut along the second axis

    def successor(self) -> Probe:
        """Return the probe that the next save starts from."""
        return Probe(self.axis, dict(self.hashes), max(0, self.rest - 1), self.hot_saves)

    def watches(self, leaf: Leaf) -> bool:
        """Return True if this save should hash the array's rows."""
        return not (self.axis or self.rest) and can_turn(leaf)

    def see(self, leaf: Leaf, index: int, start: int, data: np.ndarray) -> None:
        """Note part `index`, which is `data` from byte `start` of the array on."""
        row_bytes, length = leaf.nbytes // leaf.shape[0], leaf.shape[1]
        stretch = -(-length // _STRETCHES) * (row_bytes // length)
        found: _Hashes = {}
        for row in _rows(leaf):
            base = row * row_bytes - start
            low, high = max(0, base), min(data.size, base + row_bytes)
            for number in range((low - base) // stretch, -(-(high - base) // stretch)) if low < high else ():
                piece = data[max(low, base + number * stretch) : min(high, base + (number + 1) * stretch)]
                if not is_zero(piece):
                    found[row, number] = xxhash.xxh3_64_intdigest(piece.data)
        self.hashes[index] = found

    def decide(self, before: Probe, leaf: Leaf, changed_parts: int, count: int) -> None:
        """Set the axis for the next save, now that `changed_parts` of `count` have turned out new."""
        if self.axis:
            self.hot_saves = self.hot_saves + 1 if changed_parts == count else 0
            if self.hot_saves > 2:  # the first may be the turn itself
                self.axis, self.rest, self.hot_saves = 0, _REST_SAVES, 0
            return
        if not self.watches(leaf):
            return
        changed = {
            place
            for index, found in self.hashes.items()
            if found is not before.hashes.get(index)
            for place, _ in found.items() ^ before.hashes.get(index, {}).items()
        }
        stretches = -(-leaf.shape[1] // -(-leaf.shape[1] // _STRETCHES))
        expected_parts = len({number for _, number in changed}) / stretches * count + 1
        if {row for row, _ in changed} == _rows(leaf) and expected_parts * _GAIN <= changed_parts:
            self.axis, self.hashes = 1, {}


def can_turn(leaf: Leaf) -> bool:
    """Return True if the array could be cut along its second axis."""
    return len(leaf.shape) > 1 and leaf.shape[0] > 1 and leaf.shape[1] >= _LEAST_LENGTH and not isinstance(leaf, Rows)


def _rows(leaf: Leaf) -> set[int]:
    """Return the three rows that are hashed."""
    return {0, leaf.shape[0] // 2, leaf.shape[0] - 1}
