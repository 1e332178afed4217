"""Finds arrays that share memory, by the ranges of their addresses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from savegame.arrays import Leaf, leaf_of
from savegame.arrays.leaf import Memory, reach

_DEVICE_BITS = 56  # addresses are smaller, so that those of different devices can be sorted as one
_DEVICES = {"cpu": 0}  # a number for each, by its name


def address_of(end: int) -> int:
    """Return the address on its device of the end of a range."""
    return end & (1 << _DEVICE_BITS) - 1


class Ranges:
    """The ranges of some arrays that are not empty, numbered in the order in which they are given."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._repeating: list[int] = []  # those that have elements at the same address, as a broadcast has
        lows, highs = [leaf.address for leaf in leaves], [leaf.address + leaf.nbytes for leaf in leaves]
        for index, leaf in enumerate(leaves):
            if not leaf.address:  # it is on a device, or not in one piece
                lows[index], highs[index] = (end + self._base(leaf) for end in leaf.extent())
                if highs[index] - lows[index] < leaf.nbytes:
                    self._repeating.append(index)
        self._lows, self._highs = [np.array(lows, np.int64)], [np.array(highs, np.int64)]

    def _base(self, leaf: Leaf) -> int:
        return _DEVICES.setdefault(leaf.device, len(_DEVICES)) << _DEVICE_BITS

    def add(self, like: Leaf, addresses: np.ndarray) -> None:
        """Add arrays of one layout, whose first elements lie at these addresses."""
        low, high = reach(like.shape, like.layout()[1], like.itemsize)
        self._lows.append(addresses + (low + self._base(like)))
        self._highs.append(addresses + (high + self._base(like)))

    def meet(self, others: Sequence[Ranges]) -> bool:
        """Return True if one of these overlaps one of the others."""
        lows = np.sort(np.concatenate([some for one in others for some in one._lows]))
        highs = np.sort(np.concatenate([some for one in others for some in one._highs]))
        begun = np.searchsorted(lows, np.concatenate(self._highs))
        return bool((begun > np.searchsorted(highs, np.concatenate(self._lows), "right")).any())

    def chains(self) -> Iterator[list[tuple[int, int, int]]]:
        """Yield the number and the two ends of arrays that overlap, and of each that only overlaps itself."""
        lows, highs = np.concatenate(self._lows), np.concatenate(self._highs)
        found = list(chains(lows, highs))
        chained = {index for chain in found for index in chain} if self._repeating else set()
        for chain in (*found, *([index] for index in self._repeating if index not in chained)):
            yield list(zip(chain, lows[chain].tolist(), highs[chain].tolist(), strict=True))


def chains(lows: np.ndarray, highs: np.ndarray) -> Iterator[list[int]]:
    """Yield the indexes of ranges that overlap, directly or through others."""
    apart = np.sort(lows)[1:] >= np.sort(highs)[:-1]
    if apart.all():
        return
    order, edges = np.argsort(lows), np.r_[0, np.flatnonzero(apart) + 1, len(lows)]
    for index in np.flatnonzero(np.diff(edges) > 1).tolist():
        yield order[edges[index] : edges[index + 1]].tolist()


def memory_between(owners: list[Any], like: Leaf, address: int, nbytes: int) -> Leaf | None:
    """Return these bytes, in which the arrays `owners` lie, as an array of the library of `like`."""
    if like.kind == "numpy":
        return leaf_of(np.asarray(Memory(owners, address, (nbytes,), 1)))
    whole = like.whole_memory()
    start = address - whole.layout()[0]
    return leaf_of(whole.value[start : start + nbytes]) if 0 <= start <= whole.nbytes - nbytes else None
