"""Takes the parts of a loader back to an earlier moment, in another process.

A run's census restores them as they were at the save. But the workers, the stream and the sampler began from an earlier
state, and going back to a batch needs that one. A *rewind* has a step for each thing that has changed since:

    label, name  the object, as it is found at the save, and its slot or None
    kept         how much of its row's beginning is still the same
    copies       the rest of the earlier row
    labels       the places in `copies` that stand for objects which the parts still hold

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *spot* is the number of an
object in a census (`state/census/register.py`).
"""

from __future__ import annotations

import operator
from itertools import takewhile
from typing import Any

from savegame.batches.attributes import OTHER, plain_copy
from savegame.batches.contents import Contents, ObjectChange, survey_of
from savegame.state.census.ordering import outline
from savegame.state.census.register import Register
from savegame.state.census.sorts import Role, sort_of

Step = dict[str, Any]


def steps_back(start: Contents, changes: list[ObjectChange]) -> tuple[list[Step], list[ObjectChange]]:
    """Return the steps that undo these changes, and the changes for which there are none."""
    if not changes:
        return [], []
    now = survey_of(start.parts, start.stops)
    steps = {change: _step(start, change, now.register) for change in changes}
    return [step for step in steps.values() if step], [change for change, step in steps.items() if not step]


def _step(start: Contents, change: ObjectChange, now: Register) -> Step | None:
    spot, row = now.index.get(id(start.objects[change.spot])), start.row_then(change)
    if spot is None or row is None:
        return None
    is_ordered = not isinstance(start.objects[change.spot], set)
    kept = sum(takewhile(bool, map(operator.is_, row, start.row_now(change) or ()))) if is_ordered else 0
    copies, labels = row[kept:], []
    constants = {cls for cls, one in dict(zip(map(type, copies), copies, strict=True)).items() if _is_constant(one)}
    for at, one in enumerate(copies):
        if type(one) in constants:
            continue
        if id(one) in now.index:
            labels.append([at, now.label(now.index[id(one)])])
            copies[at] = None
        elif (copy := plain_copy(one)) is OTHER:
            return None
        else:
            copies[at] = copy
    return {"label": now.label(spot), "name": change.name, "kept": kept, "copies": copies, "labels": labels}


def _is_constant(value: Any) -> bool:
    return sort_of(type(value), value).role is Role.CONSTANT


class Rewind:
    """Some steps, ready to be taken. `restored` has the parts as they were at the save."""

    def __init__(self, restored: Contents, steps: list[Step]) -> None:
        self._restored = restored
        self._rows: list[tuple[ObjectChange, list[Any]]] = []
        self.not_found: list[str] = []  # the labels of the steps that do not fit
        for step in steps:
            self._resolve(step)

    def _resolve(self, step: Step) -> None:
        restored = self._restored
        spot = restored.register.find(step["label"])
        held = {at: restored.register.find(label) for at, label in step["labels"]}
        row = None if spot is None else restored.row_now(ObjectChange(spot, step["name"]))
        if spot is None or row is None or len(row) < step["kept"] or None in held.values():
            self.not_found.append(step["label"])
            return
        rest = [one if _is_constant(one) else plain_copy(one) for one in step["copies"]]
        for at, its in held.items():
            rest[at] = restored.objects[its]
        self._rows.append((ObjectChange(spot, step["name"]), row[: step["kept"]] + rest))

    def apply(self) -> None:
        for change, row in self._rows:
            self._restored.put(change, row)

    def undo(self) -> list[str]:
        """Put back what has changed since the restore. Returns the labels of what cannot be."""
        restored, lost = self._restored, []
        for change in restored.changes():
            if (row := restored.row_then(change)) is None:
                lost.append(restored.label(change))
            else:
                restored.put(change, row)
        return lost

    def differences(self) -> list[str]:
        """Return the labels of the containers and objects that hold other values than they were restored with."""
        return [self._restored.label(change) for change in self._restored.changes() if self._differs(change)]

    def _differs(self, change: ObjectChange) -> bool:
        then, now = self._restored.row_then(change), self._restored.row_now(change)
        if then is None or now is None:
            return True
        if change.name is not None and not (
            then and now and type(then[0]) is type(now[0]) and not _is_constant(now[0])
        ):
            return False  # every batch has shown who assigns it, and it may be a time or a process id
        if isinstance(self._restored.objects[change.spot], set):
            then, now = [set(then)], [set(now)]
        return len(then) != len(now) or not all(map(_is_alike, then, now))


def _is_alike(one: Any, other: Any) -> bool:
    if isinstance(one, set) and isinstance(other, set):
        return sorted(map(outline, one)) == sorted(map(outline, other))
    return one is other or outline(one) == outline(other)
