"""The objects that `state` reached when the loop started. A restarted script builds their twins.

Each has a home, the path at which it began. A save records what has become of those that something outside `state`
still holds, since a restore must fill the twin of each with its own value or leave it alone. For any other object
it makes no difference which twin is filled, and the twin takes whatever lies at its home.
"""

from __future__ import annotations

import collections
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import is_array, leaf_of
from savegame.format.nodes import GONE, HELD, join
from savegame.snapshot.sources import Encoded
from savegame.state import pytrees, records
from savegame.state.handlers.base import Facet, Scope
from savegame.state.known_code import KnownCode
from savegame.state.visits import Visit, Visits, split

_WEAK_FROM_BYTES = 1 << 20  # a larger array is not kept alive until the next save
_ROW_HOLDERS = 3  # its container, the capture's list, and the argument of `getrefcount`


@dataclass(slots=True, eq=False)
class Origin:
    held: Any  # the object, or a weak reference to it
    home: str | None
    item: str
    is_weak: bool = False
    is_live: bool = False  # it cannot be built anew
    is_member: bool = False  # a handler's object holds it, out of a capture's sight
    is_view: bool = False  # of memory that something else keeps alive
    landmark: str | None = None

    @property
    def value(self) -> Any:
        return self.held() if self.is_weak else self.held

    def holders(self) -> int:
        """How many references to it there are, apart from this one."""
        if not self.is_weak:
            return sys.getrefcount(self.held) - 2
        return 0 if self.held() is None else sys.getrefcount(self.held()) - 1


class Origins:
    def __init__(self) -> None:
        self.by_id: dict[int, Origin] = {}
        self.by_home: dict[str, Origin] = {}
        self.by_landmark: dict[str, Origin] = {}
        self.code = KnownCode()
        self.classes: dict[str, type] = {}  # of the objects that have handlers, by path
        self._gone: dict[str, str] = {}  # the items of live objects that are no more, by home
        self._holders: dict[int, int] = {}
        self._alive: list[Any] = []

    def survey(self, visits: Visits, encoded: Mapping[str, Encoded]) -> None:
        """Take what a capture has met as the start."""
        names = list(encoded)
        for row in visits.rows:
            if not row.scope.private:  # of thousands of rows, only those are followed that have a second holder
                counts = np.fromiter(map(sys.getrefcount, row.rows), np.int64, len(row.rows))
                for index in np.flatnonzero(counts > _ROW_HOLDERS).tolist():
                    self._add(row.rows[index], row.label(index), names[split(int(row.numbers[index]))[0]])
        objects = [visit for visit in visits.singles if visit.handler and visit.defines]
        self.classes = {visit.path: type(visit.value) for visit in visits.singles if visit.handler}
        followed = [visit for visit in visits.singles if _is_followed(visit)]
        for visit in followed:  # holders come before what they hold, so that `prune` needs few passes
            self._add(visit.value, None, "", is_live=visit.handler is not None and not visit.handler.builds)
        for visit in sorted(followed, key=_homeliness):
            self._add(visit.value, visit.path, names[split(visit.number)[0]])
        for visit in objects:
            assert visit.handler
            item = names[split(visit.number)[0]]
            for name, member in visit.handler.members(visit.value):
                self._add(member, join(visit.path, name), item).is_member = True
            for name, landmark in visit.handler.landmarks(visit.value, visit.path):
                origin = self.by_landmark[name] = self._add(landmark, None, item)
                origin.landmark = name  # the last says most: `TASKS.2` rather than `task`
        for path, name, value in visits.code:
            self.code.add(path, name, value)

    def _add(self, value: Any, home: str | None, item: str, *, is_live: bool = False) -> Origin:
        origin = self.by_id.get(id(value))
        if origin is None:
            large = is_array(value) and value.nbytes >= _WEAK_FROM_BYTES and not leaf_of(value).grad
            weak = large and type(value).__name__ != "Parameter" and getattr(value, "base", None) is None
            origin = self.by_id[id(value)] = Origin(weakref.ref(value) if weak else value, None, item, weak, is_live)
            origin.is_view = is_array(value) and leaf_of(value).has_other_viewers()
        if home is not None and origin.home is None:
            while home in self.by_home:
                home += "'"
            origin.home, origin.item, self.by_home[home] = home, item, origin
        return origin

    def is_scripts(self, item: str) -> bool:
        """Whether anything but `state` holds this item. Ask before a capture, which holds it too."""
        origin = self.by_home.get(item)
        return origin is not None and origin.value is not None and origin.holders() > 1

    def twin(self, name: str) -> Origin | None:
        """By its home or landmark."""
        origin = self.by_home.get(name) or self.by_landmark.get(name)
        return origin if origin is not None and origin.value is not None else None

    def prune(self) -> None:
        """Let go of the objects that nothing else holds. Call it before a capture, which holds them too."""
        dropped = True
        while dropped:
            dropped, self._holders = False, {}
            for key, origin in list(self.by_id.items()):
                if holders := origin.holders():
                    self._holders[key] = holders
                elif is_array(origin.value) and leaf_of(origin.value).has_other_viewers():
                    self._holders[key] = 0
                else:
                    self._drop(key, origin)
                    dropped = True
        self._alive = [origin.value for origin in self.by_id.values() if origin.is_weak]

    def _drop(self, key: int, origin: Origin) -> None:
        del self.by_id[key]
        origin.held, origin.is_weak = None, False
        if origin.home is not None and origin.is_live:
            self._gone[origin.home] = origin.item

    def release(self) -> None:
        self._alive = []

    def record(self, visits: Visits, encoded: Mapping[str, Encoded]) -> None:
        """Fill in the items' `origins`."""
        items = list(encoded.values())
        sightings: dict[Origin, list[Visit]] = collections.defaultdict(list)
        for origin, visit in self._sightings(visits):
            sightings[origin].append(visit)
        self._sight_by_memory(visits, sightings)
        for key, origin in self.by_id.items():
            seen = sightings.get(origin)
            if seen is None:
                if origin.home is not None and not origin.is_member and origin.item in encoded:
                    encoded[origin.item].origins[origin.home] = HELD
            elif found := self._followed(origin, self._holders[key], seen):
                position, number = split(found[1])
                items[position].origins[found[0]] = number
        for home, item in self._gone.items():
            if item in encoded:
                encoded[item].origins[home] = GONE

    def record_rebound_buffers(self, modules: list[tuple[str, Any]], encoded: Mapping[str, Encoded]) -> None:
        """A module's buffer may begin as a constant of the script, and be rebound by training."""
        buffers = [one for one in self.by_id.values() if one.is_member and type(one.value).__name__ == "Tensor"]
        current = {id(buffer) for _, module in modules for buffer in module.buffers()} if buffers else set()
        for origin in buffers:
            if id(origin.value) not in current and origin.home is not None and origin.item in encoded:
                encoded[origin.item].origins.setdefault(origin.home, HELD)

    def _sightings(self, visits: Visits) -> Iterator[tuple[Origin, Visit]]:
        for visit in visits.singles:
            if (origin := self.by_id.get(id(visit.value))) is not None:
                yield origin, visit
        ids = np.sort(np.fromiter(self.by_id, np.int64, len(self.by_id))) if visits.rows else np.empty(0)
        for row in visits.rows if len(ids) else ():
            nearest = ids[np.minimum(np.searchsorted(ids, row.ids), len(ids) - 1)]
            for index in np.flatnonzero(nearest == row.ids).tolist():
                yield (
                    self.by_id[int(row.ids[index])],
                    Visit(None, int(row.numbers[index]), row.label(index), row.scope, False),
                )

    def _sight_by_memory(self, visits: Visits, sightings: dict[Origin, list[Visit]]) -> None:
        """An array of the start is still there if another view of just the same elements is."""
        unseen = (one for one in self.by_id.values() if one not in sightings and not one.is_member)
        wanted = {leaf_of(one.value).identity(): one for one in unseen if is_array(one.value)}
        for leaf, number in visits.arrays if wanted else ():
            if (origin := wanted.get(leaf.identity())) is not None:
                sightings[origin].append(Visit(None, number, "", Scope(private=True), False))

    def _followed(self, origin: Origin, holders: int, seen: list[Visit]) -> tuple[str, int] | None:
        """The name under which its twin is to be found, and its number, unless any twin will do."""
        if holders == len(seen) == 1 and seen[0].defines and seen[0].path == origin.home and not origin.is_view:
            if not seen[0].scope.private:  # as most are: it is where it began, and nothing else holds it
                return None
        visible = [visit for visit in seen if not visit.scope.private]
        visit = next((one for one in visible if one.defines), (visible or seen)[0])
        if origin.is_member and not visible:
            return None
        at_home = any(one.defines and one.path == origin.home for one in seen)
        if origin.is_live:
            return None if at_home or origin.home is None else (origin.home, visit.number)
        value = origin.value
        inside = len({getattr(one.path, "slot", index) for index, one in enumerate(visible)})
        is_viewed = origin.is_view or (not at_home and is_array(value) and leaf_of(value).has_other_viewers())
        if holders <= inside and not is_viewed:
            return None
        name = origin.landmark if origin.landmark and visit.scope.in_env else origin.home
        return None if name is None or (at_home and name == origin.item) else (name, visit.number)


def _is_followed(visit: Visit) -> bool:
    """Following an immutable tree would keep its first arrays alive. So what is in one needs a second holder."""
    if visit.scope.private or isinstance(visit.handler, Facet):
        return False
    if not (visit.scope.in_value or pytrees.is_value(type(visit.value))) or (
        visit.handler and not visit.handler.builds
    ):
        return True
    return is_array(visit.value) or sys.getrefcount(visit.value) > _ROW_HOLDERS


def _homeliness(visit: Visit) -> tuple[bool, bool, int]:
    """Of several paths, the home is the one that a script's variable most likely stands for.

    That is the shortest, but for an object that is both listed and chosen, as by `ships[1]` and `active`.
    """
    is_listed = visit.path.rpartition(".")[2].isdigit()
    is_object = visit.handler is None and records.is_pure_python(visit.value.__class__)
    return "." in visit.path, is_object and not is_listed, visit.path.count(".")
