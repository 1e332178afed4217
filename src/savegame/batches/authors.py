"""Tells what a stream in the main process has changed in its dataset from what training has.

A replay repeats the stream's own changes, but not training's. Looking at the whole dataset twice a batch would be too
slow. So this takes a *glance* at what the stream changed for its first batch, and puts all else down to training.

A *spot* is the number of an object in a census (`state/census/register.py`). A *lens* shows what an object holds
(`state/census/lenses.py`).
"""

from __future__ import annotations

import collections
from typing import Any

from savegame.batches.contents import Contents, ObjectChange

_SIZED = (list, dict, set, collections.deque)


class Authors:
    """Make it when only the stream has run since `start`."""

    def __init__(self, start: Contents) -> None:
        self._start = start
        dataset = start.register.index.get(id(start.parts["dataset"]))
        self._spots = {change.spot for change in start.changes()} | ({dataset} if dataset is not None else set())
        self._by_training: set[ObjectChange] = set()
        self._left = self._glance()

    def _glance(self) -> dict[ObjectChange, tuple[Any, int]]:
        """Return the value of each slot and each container, with its length."""
        seen, start = {}, self._start
        for spot in self._spots:
            value, lens = start.objects[spot], start.register.lenses[spot]
            if lens is None or lens.put is None:
                seen[ObjectChange(spot)] = value
            else:
                names, slots = start.register.names.get(spot), lens.one(value)
                seen.update(
                    (ObjectChange(spot, name), one) for name, one in (names.pick(slots) if names else slots).items()
                )
        return {change: (one, len(one) if isinstance(one, _SIZED) else 0) for change, one in seen.items()}

    def before_batch(self) -> None:
        left, now = self._left, self._glance()
        self._by_training.update(left.keys() ^ now.keys())
        for change in left.keys() & now.keys():
            if left[change][0] is not now[change][0] or left[change][1] != now[change][1]:
                self._by_training.add(change)

    def after_batch(self) -> None:
        self._left = self._glance()

    def sort(self, changes: list[ObjectChange]) -> tuple[list[ObjectChange], list[ObjectChange]]:
        """Return the stream's own changes, and the others."""
        self.before_batch()
        own = [one for one in changes if one.spot in self._spots and one not in self._by_training]
        return own, sorted(set(changes).difference(own), key=self._start.label)
