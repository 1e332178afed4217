"""What a framework's replay buffer needs to be saved cheaply."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_FRESH_PAGES_FROM_BYTES = 64 << 20  # the allocator takes blocks of this size from the system, so they are zero


class Written:
    """The `written` of a `Ring`, for a buffer that only keeps a cursor.

    `measure()` gives the cursor, the capacity and a separate count of writes. When the cursor has not moved by just
    that count, as after a reset or a restore, a whole lap is added, so that every row counts as changed.
    """

    def __init__(self, measure: Callable[[], tuple[int, int, int]]) -> None:
        self._measure = measure
        self._rows = 0
        self._count: int | None = None

    def __call__(self) -> int:
        cursor, capacity, count = map(int, self._measure())
        moved = (cursor - self._rows) % capacity
        self._rows += moved if self._count in (None, count - moved) else moved + capacity
        self._count = count
        return self._rows

    def distrust(self) -> None:
        """Count every row as changed at the next save."""
        self._count = -sys.maxsize


def clear_unwritten(rows: Any, length: int) -> None:
    """Zero what `torch.empty` left in `rows`, a tensor or a TensorDict, from row `length` on. Zeros take no room."""
    torch = sys.modules["torch"]
    for array in [rows] if torch.is_tensor(rows) else rows.values(True, True):
        if torch.is_tensor(array) and not (array.is_cpu and array.nbytes >= _FRESH_PAGES_FROM_BYTES):
            with torch.inference_mode(array.is_inference()):
                array[length:].zero_()
