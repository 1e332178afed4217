"""Which parts of an array a `Ring` says may have changed, and which of the others are audited."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.format.encode import RingHint
from savegame.format.leaves import Leaf

FULL_AUDITS = 3  # the first saves hash everything
AUDIT_BYTES = 16 << 20  # hashed by each later save, shared among the ring arrays; at least one part of each


@dataclass(frozen=True)
class RingState:
    written: int
    owner: weakref.ref[Any]  # of the memory: an address alone may be reused by a new array
    identity: Any
    clean_commit: int  # commits up to this one are known to have kept the promise
    saves: int = 1
    cursor: int = 0  # the next part to audit
    lap_commit: int = 0  # the last commit before this lap of the audit began
    broken: bool = False


def owner_of(leaf: Leaf) -> Any:
    if leaf.kind != "numpy":
        return leaf.value.untyped_storage()
    array = leaf.value
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def dirty_parts(leaf: Leaf, part_bytes: int, before: int, hint: RingHint) -> set[int]:
    """The parts that hold any row written since `before` rows had been, or within the margin of one."""
    rows = leaf.shape[0]
    row_bytes = leaf.nbytes // rows
    length = min(rows, hint.written - before + 2 * hint.margin)
    first = (before - hint.margin) % rows
    parts: set[int] = set()
    for start, stop in ((first, min(rows, first + length)), (0, first + length - rows)):
        if start < stop:
            parts.update(range(start * row_bytes // part_bytes, (stop * row_bytes - 1) // part_bytes + 1))
    return parts
