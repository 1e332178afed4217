"""Tells which of an item's arrays may shift, as those of a full `deque(maxlen=)` or of a list of episodes do."""

from __future__ import annotations

import math
import re

from savegame.snapshot import boundaries, units
from savegame.snapshot.sources import Array

_LEAST_LISTED = 16  # arrays; fewer are cheap to write, or large enough to have files of their own
_INDEX = re.compile(r"\.\d+(\.|$)")
_SLACK = 0.6  # in doublings; over a half, so that a buffer whose size wavers keeps its cuts
_RENEWALS, _RENEWED_FROM, _RENEWED_UNTIL = 2, 0.9, 0.7
_FEW_PIECES, _FEW_PIECES_PER_COLUMN = 32, 4


def listed(arrays: dict[int, Array]) -> set[int]:
    """Return the arrays that are named by an index in a list, if they are many. Their names change when it shifts."""
    numbered = {
        index: array
        for index, array in arrays.items()
        if not array.group.whole and _INDEX.search(array.name, len(array.group.name)) and not _is_carried(array)
    }
    # A dict with a copy of a module's weights is numbered by layer. Its file keeps their names, for other readers.
    weights = {array.group for array in numbered.values() if array.name.endswith(".weight")}
    found = {index for index, array in numbered.items() if array.group not in weights}
    return found if len(found) >= _LEAST_LISTED else set()


def _is_carried(array: Array) -> bool:
    """Return True for a JAX array on a device.

    A JAX loop keeps its state in tuples, which never shift, and reading each array to choose cuts would wait for the
    device.
    """
    return array.leaf.immutable and array.leaf.device != "cpu"


class PieceSize:
    """How large one item's pieces are, from save to save. It is a power of two, and every cut moves when it changes.

    Small pieces waste little at the two ends of a buffer. One that is all new at every save gains nothing by them and
    pays for each file, so it gets few pieces, which still show when that ends.
    """

    def __init__(self) -> None:
        self._bytes = 0
        self._changed = True
        self._renewals = 0  # saves in a row that had next to nothing to link

    def choose(self, nbytes: int, columns: int) -> int:
        """Return the size for a save of `nbytes` that can shift, some of them in this many columns."""
        count = units.PARTS_PER_ITEM
        if self._renewals >= _RENEWALS:
            count = min(count, max(_FEW_PIECES, _FEW_PIECES_PER_COLUMN * columns))
        ideal = min(max(nbytes / count, least_piece_bytes()), boundaries.MOST_PIECE_BYTES)
        self._changed = not self._bytes or abs(math.log2(ideal / self._bytes)) > _SLACK
        if self._changed:
            self._bytes = 1 << round(math.log2(ideal))
        return self._bytes

    def note(self, new_share: float) -> None:
        """Note the share of that save's pieces that the commit before it did not have."""
        if self._changed:
            return
        if new_share > _RENEWED_FROM:
            self._renewals += 1
        elif new_share < _RENEWED_UNTIL:
            self._renewals = 0


def least_piece_bytes() -> int:
    return units.MIN_PART_BYTES // 16


def may_be_column(array: Array) -> bool:
    """Return True if it looks like a column of numbers."""
    leaf = array.leaf
    return leaf.kind == "numpy" and len(leaf.shape) == 1 and bool(leaf.address) and array.ring is None
