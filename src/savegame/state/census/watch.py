"""The census once it is taken: it tells which of its objects and slots training has changed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from savegame.arrays import bulk, is_array, leaf_of
from savegame.state.census import lenses, probes
from savegame.state.census.lenses import Lens
from savegame.state.census.register import Mode, Register
from savegame.state.census.shelves import GONE, Shelf
from savegame.state.census.survey import Survey
from savegame.state.kinds import tensors
from savegame.state.objects import generators


class Keeper(Protocol):
    """Holds the objects of a census. It is their only holder in savegame, so that it can tell when to let go."""

    def outside_objects(self) -> np.ndarray:
        """Return the object of each spot, or None if it is gone."""

    def outside_object(self, spot: int) -> Any: ...

    def is_member(self, value: Any) -> bool: ...


@dataclass
class Changes:
    whole: set[int] = field(default_factory=set)  # the spots whose contents or memory differ from the start
    slots: dict[int, dict[str, Any]] = field(default_factory=dict)  # by spot: the present values of those that differ


class Watch:
    """Compares the objects of a survey with how they were then.

    Args:
        survey: One that has run.
        objects: The object of each of its spots.
        stored: The `identity` of the arrays that a save stores anyway. They count as changed, which spares hashing.
    """

    def __init__(self, survey: Survey, objects: np.ndarray, stored: set[Any]) -> None:
        self.register: Register = survey.register
        self.units = np.array(self.register.units, np.int64)
        self.is_changed = np.zeros(len(objects), bool)  # for good, so that they need no further look
        self.is_changed[[spot for spot in survey.natives if self.is_used(spot)]] = True
        self.is_changed[[spot for spot in survey.probed if self._is_always_saved(spot, objects[spot], stored)]] = True
        self._always = self.is_changed.copy()
        self._ids, self._is_alive = bulk.ids_of(objects).copy(), np.ones(len(objects), bool)
        self.probed = np.array(survey.probed, np.int64)
        self.probed = self.probed[self._still_open()[self.probed]]
        self.probes = _probes_of(objects[self.probed])
        spots: dict[Lens, list[int]] = {}
        for lens, picks in bulk.group(self.register.lenses) if len(objects) else ():
            if lens is not None and not lens.is_fixed:
                every = range(len(objects)) if picks is None else map(int, picks)
                spots[lens] = [spot for spot in every if Mode.NAMED not in self.register.modes[spot]]
        self._shelves = {lens: Shelf(lens, some, objects, self.register) for lens, some in spots.items() if some}

    def is_used(self, spot: int) -> bool:
        """Return True if the loop's code leads to it, and it is no library's own."""
        return self.register.modes[spot] & (Mode.USED | Mode.LIBRARY | Mode.NAMED) == Mode.USED

    def _is_always_saved(self, spot: int, value: Any, stored: set[Any]) -> bool:
        """A generator that was not seeded begins otherwise at each start, whether or not it has been drawn from."""
        if generators.kind_of(value):
            return self.is_used(spot)
        is_declared = Mode.DECLARED in self.register.modes[spot]
        return is_declared and is_array(value) and leaf_of(value).identity() in stored

    def _still_open(self) -> np.ndarray:
        """Return for each spot whether it can tell anything new."""
        is_settled = np.zeros(len(self.units) + 1, bool)  # the last stands for no unit
        is_settled[self.units[self.is_changed]] = True
        is_settled[-1] = False
        is_open: np.ndarray = self._is_alive & ~self.is_changed & ~is_settled[self.units]
        return is_open

    def changes(self, objects: np.ndarray, *, anew: bool = False) -> Changes:
        """With `anew`, look again at those that had changed before."""
        is_alive = bulk.ids_of(objects) != id(None)
        if (have_gone := self._is_alive & ~is_alive).any():
            for shelf in self._shelves.values():
                shelf.forget(self._ids[have_gone])
        self._is_alive = is_alive
        if anew:
            self.is_changed = self._always.copy()
        is_open, found = self._still_open(), Changes()
        for lens, shelf in self._shelves.items():
            for spot, slots in shelf.changes(objects, is_alive if lens is lenses.TENSOR else is_open):
                if slots is not None:
                    found.slots[spot] = slots
                else:
                    self.is_changed[spot] = True
        places = np.flatnonzero(is_open[self.probed])
        self.is_changed[self.probed[places]] |= _probes_of(objects[self.probed[places]]) != self.probes[places]
        found.whole.update(np.flatnonzero(self.is_changed & is_alive).tolist())
        return found

    def texts(self) -> Iterator[tuple[Callable[[], str], str]]:
        """Yield each text that the user's objects held at the start, after what gives its label."""
        for spot, name, text in (found for shelf in self._shelves.values() for found in shelf.texts()):
            if Mode.LIBRARY not in self.register.modes[spot] and type(name) in (int, str):
                yield partial(self.register.slot_label, spot, str(name)), text

    def is_always_saved(self, spot: int) -> bool:
        return bool(self._always[spot])

    def first_row(self, spot: int, object_at: Callable[[int], Any]) -> Any:
        """Return what a spot's lens showed at the start, with GONE for what has been dropped. None if it has none."""

        def object_of(number: int) -> Any:
            found = object_at(self.register.index[number]) if number in self.register.index else None
            return GONE if found is None else found

        shelf = self._shelves.get(self.register.lenses[spot])  # type: ignore[arg-type]
        return shelf and shelf.first_row(spot, object_of)


def _probes_of(objects: np.ndarray) -> np.ndarray:
    values = objects.tolist()
    return probes.probes_of(list(map(tensors.elements_of, values)) if "torch" in sys.modules else values)
