"""Remembers what the objects of a census held at the start, and finds those that hold something else now.

A *spot* is the number of an object in a census (`register.py`). A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from savegame.arrays import bulk
from savegame.state.census.lenses import ATTRIBUTES, CLASS, FIELDS, Lens
from savegame.state.census.register import Register
from savegame.state.kinds.base import MISSING

GONE: Any = type("Gone", (), {})()  # stands for a value of the start that training has dropped

_BY_VALUE = (bool, int, float, str, bytes)


class Shelf:
    """The spots that have one lens. It keeps no object of the census alive, only its `id`.

    Args:
        lens: Shows what they hold.
        spots: Their numbers.
        objects: Those of all spots.
        register: Says which slots are watched, and which values have spots.
        ids: The `id` of each of `objects`, sorted.
    """

    def __init__(self, lens: Lens, spots: list[int], objects: np.ndarray, register: Register, ids: np.ndarray) -> None:
        self.lens, self.spots = lens, np.array(spots)
        self._names = {at: register.names[spot] for at, spot in enumerate(spots) if spot in register.names}
        self._values, self._counts = self._read(objects, np.arange(len(spots)))
        self._classes = _classes_of(objects[self.spots]) if lens in (ATTRIBUTES, FIELDS) else None
        self._starts = np.concatenate([[0], np.cumsum(self._counts)])
        self._ids = bulk.ids_of(self._values).copy()
        self._values[bulk.are_among(self._ids, ids)] = GONE

    def _read(self, objects: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return all that these hold, one after the other, and how much each does. A mapping's keys come first."""
        rows = list(self.lens.read(objects[self.spots[places]].tolist()))
        if self._names:
            names = map(self._names.get, places.tolist())
            rows = [row if its is None else its.pick(row) for row, its in zip(rows, names, strict=True)]
        counts = np.fromiter(map(len, rows), np.int64, len(rows)) * (1 + self.lens.is_mapping)
        parts = chain.from_iterable(zip(rows, map(dict.values, rows), strict=True)) if self.lens.is_mapping else rows
        return bulk.boxed(chain.from_iterable(parts), int(counts.sum())), counts

    def forget(self, ids: np.ndarray) -> None:
        """Say that these objects are gone, so that another may have the `id` of one."""
        self._ids[bulk.are_among(self._ids, np.sort(ids)) & (bulk.ids_of(self._values) == id(GONE))] = 0

    def changes(self, objects: np.ndarray, is_wanted: np.ndarray) -> Iterator[tuple[int, dict[str, Any] | None]]:
        """Yield each spot that has changed. With one that has slots come those that differ, MISSING if deleted."""
        places = np.flatnonzero(is_wanted[self.spots])
        if not len(places):
            return
        values, counts = self._read(objects, places)
        is_alike = counts == self._counts[places]
        if len(places) == len(self.spots) and is_alike.all():
            differs = np.flatnonzero(bulk.ids_of(values) != self._ids)
        else:
            shifts = np.repeat(self._starts[places] - (np.cumsum(counts) - counts), counts)
            then = np.minimum(np.arange(len(values)) + shifts, len(self._ids) - 1)
            differs = np.flatnonzero(bulk.ids_of(values) != self._ids[then]) if len(self._ids) else np.arange(0)
        recast = self._recast(objects, places)
        is_alike[list(recast)] = False
        if not len(differs) and is_alike.all():
            return
        ends = np.cumsum(counts)
        is_alike[np.searchsorted(ends, differs, "right")] = False
        for at in np.flatnonzero(~is_alike).tolist():
            row, place = values[ends[at] - counts[at] : ends[at]].tolist(), int(places[at])
            if self.lens.put is not None:
                if slots := self._changed_slots(place, row) | recast.get(at, {}):
                    yield int(self.spots[place]), slots
            elif len(row) != self._counts[place] or not all(map(_is_same, self._firsts(place), row)):
                yield int(self.spots[place]), None

    def _recast(self, objects: np.ndarray, places: np.ndarray) -> dict[int, dict[str, Any]]:
        """Return the new class of each that has one, as a slot, by its position among `places`."""
        if self._classes is None:
            return {}
        now = _classes_of(objects[self.spots[places]])
        differ = np.flatnonzero(bulk.ids_of(now) != bulk.ids_of(self._classes)[places])
        return {at: {CLASS: now[at]} for at in differ.tolist()}

    def _firsts(self, place: int) -> list[tuple[int, Any]]:
        span = slice(self._starts[place], self._starts[place + 1])
        return list(zip(self._ids[span].tolist(), self._values[span].tolist(), strict=True))

    def _changed_slots(self, place: int, row: list[Any]) -> dict[str, Any]:
        firsts, now = self._firsts(place), dict(zip(row, row[len(row) // 2 :], strict=False))
        before = {name: first for (_, name), first in zip(firsts, firsts[len(firsts) // 2 :], strict=False)}
        changed = {name: one for name, one in now.items() if name not in before or not _is_same(before[name], one)}
        return {**changed, **dict.fromkeys((name for name in before if name not in now), MISSING)}

    def plain(self, classes: tuple[type, ...]) -> Iterator[tuple[int, Any, Any]]:
        """Yield the spot, the key and the value of each value of these classes that they held at the start."""
        is_wanted = map(set(map(id, classes)).__contains__, map(id, map(type, self._values)))
        positions = np.flatnonzero(np.fromiter(is_wanted, bool, len(self._values)))
        places = np.searchsorted(self._starts, positions, "right") - 1
        keys = positions - self._counts[places] // 2 if self.lens.is_mapping else positions
        for position, place, key in zip(positions.tolist(), places.tolist(), keys.tolist(), strict=True):
            if key >= self._starts[place]:
                name = self._values[key] if self.lens.is_mapping else key - int(self._starts[place])
                yield int(self.spots[place]), name, self._values[position]

    def first_row(self, spot: int, object_of: Callable[[int], Any]) -> Any:
        """Return what the lens showed at the start. `object_of` gives the object of an `id`, or GONE."""
        place = int(np.searchsorted(self.spots, spot))
        row = [object_of(number) if value is GONE else value for number, value in self._firsts(place)]
        own = {} if self._classes is None else {CLASS: self._classes[place]}
        return dict(zip(row, row[len(row) // 2 :], strict=False)) | own if self.lens.is_mapping else row


def _classes_of(objects: np.ndarray) -> np.ndarray:
    return bulk.boxed(map(type, objects.tolist()), len(objects))


def _is_same(first: tuple[int, Any], value: Any) -> bool:
    number, kept = first
    if number == id(value):
        return True
    if type(kept) is not type(value):
        return False
    if type(value) in (types.BuiltinMethodType, int):
        return bool(kept == value)
    return type(value) in _BY_VALUE and repr(kept) == repr(value)
