"""A breadth-first search through live objects, which takes each level a class at a time.

Nothing recurses, and no code of the objects' classes runs. Python runs only for the objects that the caller picks.
"""

from __future__ import annotations

import bisect
import collections
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, compress, islice, repeat
from typing import Any, NamedTuple

from savegame.arrays import bulk
from savegame.state.objects import records
from savegame.state.objects.lineage import inherits, per_class


@dataclass(eq=False, slots=True)
class Below:
    """The path of what an object holds under `key`."""

    above: Path
    key: Any


@dataclass(eq=False, slots=True)
class _Spot:
    """The path of an object of the search."""

    level: _Level
    position: int


# Few paths are ever needed as text, and the texts of a deep chain would grow with the square of its length.
Path = str | Below | _Spot


def text_of(path: Path) -> str:
    """Return the path as "agent.rows.3.callback"."""
    keys = []
    while not isinstance(path, str):
        if isinstance(path, _Spot):
            path = path.level.path_at(path.position)
        else:
            keys.append(str(path.key))
            path = path.above
    return ".".join([path, *reversed(keys)])


class Picked(NamedTuple):
    """What to do with some objects of one class. Each field has a truth value for each object, or is empty."""

    visited: Iterable[Any] = ()
    opened: Iterable[Any] = ()  # the search goes on to their class, their entries and their attributes


@dataclass(eq=False)
class _Level:
    """The objects at one distance from the roots. They come in rows, one for each object of the level above."""

    values: list[Any]
    lengths: list[int]  # of the rows
    added: dict[int, list[Path]]  # by row: the paths of the values that `Search.add` put at its front
    above: _Level | None = None
    _keys: dict[int, list[Any]] = field(default_factory=dict)  # by row: those of its other values

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    def path_at(self, position: int) -> Path:
        row = bisect.bisect(self._starts, position) - 1
        index, added = position - self._starts[row], self.added.get(row, [])
        if index < len(added):
            return added[index]
        assert self.above
        if row not in self._keys:
            self._keys[row] = _keys_of(self.above.values[row])
        keys, index = self._keys[row], index - len(added)
        return Below(_Spot(self.above, row), keys[index] if index < len(keys) else index)  # another thread may remove


class Search:
    def __init__(self) -> None:
        self._seen: dict[int, int] = {}  # by `id`: a number that tells an object's first meeting from later ones
        self._opened: set[int] = set()  # the `id` of each class
        self._levels: list[_Level] = []  # they hold each object, so that no other gets its `id`
        self._meetings = 0
        self._paths: list[Path] = []
        self._values: list[Any] = []

    def add(self, path: Path, value: Any) -> None:
        """Add a root. During a visit, add something that the visited object leads to."""
        self._paths.append(path)
        self._values.append(value)

    def has_met(self, value: Any) -> bool:
        return id(value) in self._seen

    @property
    def is_done(self) -> bool:
        return not self._values

    def run(
        self,
        is_ignored: Callable[[type], bool],
        pick: Callable[[type, list[Any]], Picked],
        visit: Callable[[Path, Any], None],
    ) -> None:
        """Go through all that the roots lead to, and meet each object once.

        Args:
            is_ignored: Tells the classes whose objects need not even be noted.
            pick: Is given the new objects of one class in a level.
            visit: Is called with the objects that `pick` chose, in the order of the search.
        """
        paths, values = self._take_added()
        level = _Level(values, [len(values)], {0: paths})
        while level.values:
            self._levels.append(level)
            rows, visited, first_of_class = self._open(level.values, is_ignored, pick)
            added = {}
            for position in sorted(visited | first_of_class):
                if position in visited:
                    visit(_Spot(level, position), level.values[position])
                if position in first_of_class:
                    self.add("", type(level.values[position]))
                added[position], values = self._take_added()
                rows[position] = (*values, *rows[position])
            level = _Level(list(chain.from_iterable(rows)), list(map(len, rows)), added, level)

    def _take_added(self) -> tuple[list[Path], list[Any]]:
        taken = self._paths, self._values
        self._paths, self._values = [], []
        return taken

    def _open(
        self, values: list[Any], is_ignored: Callable[[type], bool], pick: Callable[[type, list[Any]], Picked]
    ) -> tuple[list[tuple[Any, ...]], set[int], set[int]]:
        """Return each object's contents, the positions to visit, and those of the first opened object of a class."""
        rows: list[tuple[Any, ...]] = [()] * len(values)
        visited, first_of_class = set[int](), set[int]()
        for cls, picks, alike in bulk.by_class(values):
            if is_ignored(cls):
                continue
            positions = range(len(values)) if picks is None else picks if isinstance(picks, list) else picks.tolist()
            positions, alike = self._new_among(positions, alike)
            picked = pick(cls, alike) if alike else Picked()
            visited.update(compress(positions, picked.visited))
            is_opened = list(islice(picked.opened, len(alike)))
            if any(is_opened):
                if not all(is_opened):
                    positions, alike = list(compress(positions, is_opened)), list(compress(alike, is_opened))
                bulk.drain(map(rows.__setitem__, positions, _contents(cls, alike)))
                if id(cls) not in self._opened:
                    self._opened.add(id(cls))
                    first_of_class.add(positions[0])
        return rows, visited, first_of_class

    def _new_among(self, positions: Sequence[int], values: list[Any]) -> tuple[Sequence[int], list[Any]]:
        known, numbers = len(self._seen), range(self._meetings, self._meetings + len(values))
        self._meetings = numbers.stop
        firsts = list(map(self._seen.setdefault, map(id, values), numbers))
        if len(self._seen) - known == len(values):
            return positions, values
        is_new = list(map(operator.eq, firsts, numbers))
        return list(compress(positions, is_new)), list(compress(values, is_new))


@per_class
def container_of(cls: type) -> Any:
    """Return the built-in class that holds the entries of this one's objects, or None."""
    return next((base for base in (dict, list, tuple, collections.deque) if inherits(cls, [base])), None)


def _contents(cls: type, values: list[Any]) -> Iterable[tuple[Any, ...]]:
    """Return the entries, the slots and the other attributes of each object. One call copies each, under the GIL."""
    parts: list[Iterable[tuple[Any, ...]]] = []
    if (base := container_of(cls)) is not None:
        entries = map(dict.values, values) if base is dict else values if cls is base else map(base.__iter__, values)
        parts.append(map(tuple, entries))
    if cls is not base and base is not tuple:
        if slots := records.slots_of(cls):
            parts.append(zip(*(_column(slot, values) for slot in slots.values()), strict=True))
        parts.append(map(tuple, map(dict.values, map(records.dict_reader(cls), values))))
    return parts[0] if len(parts) == 1 else map(sum, zip(*parts, strict=True), repeat(()))


def _column(slot: Any, values: list[Any]) -> list[Any]:
    """Return what each object has in a slot, and None where that was never assigned."""
    column: list[Any] = []
    read = map(slot.__get__, values)
    while len(column) < len(values):
        with suppress(AttributeError):
            column.extend(read)
            break
        column.append(None)
    return column


def _keys_of(value: Any) -> list[Any]:
    """Return the key of each of its `_contents`. An entry whose key is no text goes by its position."""
    base, keys = container_of(type(value)), list[Any]()
    if base is dict:
        keys += dict.keys(value)
    elif base is not None:
        keys += range(base.__len__(value))
    if base is not tuple:
        keys += (*records.slots_of(type(value)), *records.dict_of(value))
    return [key if type(key) is str else index for index, key in enumerate(keys)]
