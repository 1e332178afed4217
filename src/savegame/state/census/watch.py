"""The census once it is taken: it tells which of its objects and slots training has changed.

A *spot* is the number of an object in a census (`register.py`). A *lens* shows what an object holds (`lenses.py`). A
*shelf* remembers what the objects with one lens held at the start (`shelves.py`).
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import xxhash

from savegame.arrays import bulk, is_array, is_tensor, leaf_of
from savegame.state.census import lenses, probes
from savegame.state.census.register import Mode, Register
from savegame.state.census.shelves import GONE, Shelf
from savegame.state.census.survey import Survey
from savegame.state.kinds import tensors
from savegame.state.objects import generators, gradients

_LONGEST_IMPORT = 60  # seconds


class ObjectKeeper(Protocol):
    """Holds the objects of a census. It is their only holder in savegame, so that it can tell when to let go."""

    def outside_objects(self) -> np.ndarray:
        """Return the object of each spot, or None if it is gone."""

    def outside_object(self, spot: int) -> Any: ...

    def is_member(self, value: Any) -> bool: ...

    def __contains__(self, number: object) -> bool:
        """Return True if it has the object with this `id`."""

    def adopt(self, register: Register, objects: np.ndarray) -> None:
        """Keep the objects of the spots that are new to it. `objects` has those of all."""

    def awake(self) -> AbstractContextManager[None]:
        """Make the objects available for a block, also while no run is open."""


@dataclass
class Changes:
    whole: set[int] = field(default_factory=set)  # the spots whose contents or memory differ from the start
    slots: dict[int, dict[str, Any]] = field(default_factory=dict)  # by spot: the present values of those that differ


class Watch:
    """Compares the objects of a register with how they were when they were added."""

    def __init__(self, register: Register) -> None:
        self.register = register
        self.units, self.probed, self.probes = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint64)
        self.is_changed = np.empty(0, bool)  # for good, so that they need no further look
        self._always, self._is_alive, self._ids = np.empty(0, bool), np.empty(0, bool), np.empty(0, np.intp)
        self._shelves: list[Shelf] = []
        self._trainable: dict[int, bool] = {}  # whether each parameter required a gradient at its start

    def add(self, survey: Survey, objects: np.ndarray, stored: set[Any]) -> None:
        """Watch the new spots of a survey that has run. `objects` has the object of every spot.

        `stored` has the `identity` of the arrays that a save stores anyway. They count as changed, unhashed.
        """
        first, always = len(self.units), np.zeros(len(objects), bool)
        always[[spot for spot in survey.natives if self.is_used(spot)]] = True
        always[[spot for spot in survey.probed if self._is_always_saved(spot, objects[spot], stored)]] = True
        self.units = np.array(self.register.units, np.int64)
        self._always = np.concatenate([self._always, always[first:]])
        self.is_changed = np.concatenate([self.is_changed, always[first:]])
        self._ids = np.concatenate([self._ids, bulk.ids_of(objects)[first:]])
        self._is_alive = np.concatenate([self._is_alive, np.ones(len(objects) - first, bool)])
        self._trainable |= {spot: objects[spot].requires_grad for spot in survey.probed if _is_trainable(objects[spot])}
        probed = np.array(survey.probed, np.int64)
        probed = probed[self._still_open()[probed]]
        self.probed = np.concatenate([self.probed, probed])
        self.probes = np.concatenate([self.probes, _probes_of(objects[probed])])
        ids = np.sort(bulk.ids_of(objects))
        for lens, picks in bulk.group(self.register.lenses[first:]) if len(objects) > first else ():
            every = range(first, len(objects)) if picks is None else (first + int(at) for at in picks)
            if lens is not None and not lens.is_fixed:
                if spots := [spot for spot in every if Mode.NAMED not in self.register.modes[spot]]:
                    self._shelves.append(Shelf(lens, spots, objects, self.register, ids))

    def is_used(self, spot: int) -> bool:
        """Return True if the loop's code leads to it, and it is no library's own."""
        return self.register.modes[spot] & (Mode.USED | Mode.LIBRARY | Mode.NAMED) == Mode.USED

    def _is_always_saved(self, spot: int, value: Any, stored: set[Any]) -> bool:
        """Return whether a value is saved even if it has not changed.

        A generator that was not seeded begins otherwise at each start, whether or not it has been drawn from.
        """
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
        """Return what has changed since the start. With `anew`, look again at those that had changed before."""
        is_alive = bulk.ids_of(objects) != id(None)
        if (have_gone := self._is_alive & ~is_alive).any():
            for shelf in self._shelves:
                shelf.forget(self._ids[have_gone])
        self._is_alive = is_alive
        if anew:
            self.is_changed = self._always.copy()
        is_open, found = self._still_open(), Changes()
        for shelf in self._shelves:
            for spot, slots in shelf.changes(objects, is_alive if shelf.lens is lenses.TENSOR else is_open):
                if slots is not None:
                    found.slots[spot] = slots
                else:
                    self.is_changed[spot] = True
        places = np.flatnonzero(is_open[self.probed])
        self.is_changed[self.probed[places]] |= _probes_of(objects[self.probed[places]]) != self.probes[places]
        found.whole.update(np.flatnonzero(self.is_changed & is_alive).tolist())
        return found

    def with_gradients(self, objects: np.ndarray) -> Iterator[int]:
        """Yield the parameters that have a gradient, or that have been frozen or thawed. No hash shows that."""
        for spot, required in self._trainable.items():
            if (tensor := objects[spot]) is not None and (tensor.grad is not None or tensor.requires_grad != required):
                yield spot

    def texts(self, first: int = 0) -> Iterator[tuple[Callable[[], str], str]]:
        """Yield each text that the user's objects held at the start, after what gives its label, from a spot on."""
        shelves = (shelf for shelf in self._shelves if shelf.spots[0] >= first)
        for spot, name, text in (found for shelf in shelves for found in shelf.plain((str,))):
            if Mode.LIBRARY not in self.register.modes[spot] and type(name) in (int, str):
                yield partial(self.register.slot_label, spot, str(name)), text

    def digest_of_numbers(self, first: int) -> str:
        """Return one of the numbers that the user's spots held at their start, from a spot on."""
        shelves = (shelf for shelf in self._shelves if shelf.spots[0] >= first)
        found = (number for shelf in shelves for spot, _, number in shelf.plain((int, float)) if self.is_used(spot))
        return xxhash.xxh3_64_hexdigest(" ".join(sorted(repr(one) for one in found if not _tells_time(one))).encode())

    def is_always_saved(self, spot: int) -> bool:
        return bool(self._always[spot])

    def first_row(self, spot: int, object_at: Callable[[int], Any]) -> Any:
        """Return what a spot's lens showed at the start, with GONE for what has been dropped. None if it has none."""

        def object_of(number: int) -> Any:
            found = object_at(self.register.index[number]) if number in self.register.index else None
            return GONE if found is None else found

        alike = (one for one in reversed(self._shelves) if one.lens is self.register.lenses[spot])
        shelf = next((one for one in alike if one.spots[0] <= spot), None)
        return shelf and shelf.first_row(spot, object_of)


def _is_trainable(value: Any) -> bool:
    return is_tensor(value) and value.is_leaf and gradients.may_be_trained(value)


def _tells_time(number: float) -> bool:
    is_recent = (0 <= now - number < _LONGEST_IMPORT for now in (time.time(), time.monotonic()))
    return type(number) is float and len(repr(number)) > 10 and any(is_recent)


def _probes_of(objects: np.ndarray) -> np.ndarray:
    values = objects.tolist()
    return probes.probes_of(list(map(tensors.elements_of, values)) if "torch" in sys.modules else values)
