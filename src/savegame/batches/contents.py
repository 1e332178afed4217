"""All that some parts of a loader hold at one moment, found with the survey of a census.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *spot* is the number of an
object in a census (`state/census/register.py`). A *lens* shows what an object holds (`state/census/lenses.py`).
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

from savegame.arrays import bulk
from savegame.batches import gaps
from savegame.batches.generators import Generators, is_generator
from savegame.state.census import lenses
from savegame.state.census.handles import is_handle
from savegame.state.census.register import Mode
from savegame.state.census.survey import Survey
from savegame.state.census.watch import Watch
from savegame.state.census.wiring import Wiring
from savegame.state.kinds.base import MISSING
from savegame.state.objects import records
from savegame.state.restoring.containers import refill

_REFILLED = (lenses.DICT, lenses.ORDERED, lenses.SEQUENCE, lenses.OBJECTS)


class ObjectChange(NamedTuple):
    spot: int  # of an object in the survey
    name: str | None = None  # of its slot. With None, its entries or its memory have changed.


def survey_of(parts: Mapping[str, Any], stops: Iterable[Any] = ()) -> Survey:
    survey = Survey((), Wiring((), (), ()), (), {})
    for value in stops:
        survey.enter("$stop", value, Mode.NAMED, None)
    for label, value in parts.items():
        survey.add(label, value, Mode.VOUCHED)
    survey.run()
    return survey


class Contents:
    """Tells what has changed since it was made. It knows the earlier slots and entries, and of arrays only a hash.

    The *row* of a change is a flat list: a slot's value or nothing, a container's entries, or a dict's keys and values
    in turn.
    """

    def __init__(self, parts: Mapping[str, Any], stops: Iterable[Any] = ()) -> None:
        self.parts, self.stops = parts, stops
        self.survey = survey = survey_of(parts, stops)
        self.register, self._words = survey.register, survey.words
        self.objects = bulk.boxed(survey.objects, len(survey.objects))
        self._watch = Watch(self.register)
        self._watch.add(survey, self.objects, set())

    def changes(self, in_worker: Generators | None = None) -> list[ObjectChange]:
        """Leave out libraries' own variables, handles that were opened, and generators that are saved by their states.

        In a worker, those generators are the given ones, and the cache of a function counts too.
        """
        found = self._watch.changes(self.objects, anew=True)
        slots = (ObjectChange(spot, name) for spot, changed in sorted(found.slots.items()) for name in changed)
        return [one for one in (*slots, *map(ObjectChange, sorted(found.whole))) if self._counts(one, in_worker)]

    def _counts(self, change: ObjectChange, in_worker: Generators | None) -> bool:
        spot, name = change
        lens, is_followed = self.register.lenses[spot], in_worker.has if in_worker else is_generator
        if Mode.LIBRARY in self.register.modes[spot] or (lens is lenses.CACHE and not in_worker):
            return False
        if name is None:
            return not is_followed(self.objects[spot]) and not is_handle(self.objects[spot], self._words)
        (then,), (now,) = self.row_then(change) or [None], self.row_now(change) or [MISSING]
        if lens is None or type(name) is not str or not lens.counts(name, now, self._words):
            return False
        if is_followed(now):
            return not (in_worker or is_generator(then))
        return not (is_handle(now, self._words) and (then is None or is_handle(then, self._words)))

    def label(self, change: ObjectChange) -> str:
        return self.register.slot_label(change.spot, change.name) if change.name else self.register.label(change.spot)

    def gap_name(self, change: ObjectChange) -> str:
        """Return the name of a change's gap. The changes in the entries of one container share a name."""
        unit = self.register.units[change.spot]
        return gaps.name_of(self.label(change if unit < 0 else ObjectChange(unit)))

    def row_then(self, change: ObjectChange) -> list[Any] | None:
        """Return None if it is not known."""
        return self._flat(change, self._watch.first_row(change.spot, self.objects.__getitem__))

    def row_now(self, change: ObjectChange) -> list[Any] | None:
        lens = self.register.lenses[change.spot]
        return self._flat(change, lens and lens.one(self.objects[change.spot]))

    def _flat(self, change: ObjectChange, shown: Any) -> list[Any] | None:
        value, lens = self.objects[change.spot], self.register.lenses[change.spot]
        if change.name is not None:
            return [shown[change.name]] if change.name in shown else []
        if lens in _REFILLED:
            return list(chain.from_iterable(shown.items()) if isinstance(shown, dict) else shown)
        if lens is lenses.CONTAINER and isinstance(value, dict) and not records.dict_of(value):
            return list(shown[:-2] if isinstance(value, collections.defaultdict) else shown)  # less its factory
        return None

    def put(self, change: ObjectChange, row: list[Any]) -> None:
        value, lens = self.objects[change.spot], self.register.lenses[change.spot]
        if change.name is None:
            refill(value, dict(zip(row[::2], row[1::2], strict=True)) if isinstance(value, dict) else row)
        elif lens is not None and lens.put is not None:
            lens.put(value, change.name, row[0] if row else MISSING)
