"""The objects of the loop's start whose identity matters. A restarted script builds a *twin* of each.

They are those that something outside `state` holds, what lies below those, and the objects that have handlers. Each has
a *home*, the path at which it began. A save *marks* what has become of each that is still held from outside: a restore
must fill its twin with its own value, or leave it alone. Any other twin takes whatever lies at its path.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *spot* is the number of an
object in a census (`state/census/register.py`). A *facet* is one side of a live object, saved on its own
(`state/kinds/base.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import numpy as np

from savegame.arrays import bulk, is_array, leaf_of, weak_ref
from savegame.format.graph import Graph
from savegame.format.paths import join
from savegame.format.sharing import GONE, HELD
from savegame.format.tables import spans_of
from savegame.state import kinds
from savegame.state.capturing.capture import Capture
from savegame.state.capturing.holding import MUTABLE, Holding, is_immutable_table
from savegame.state.census.register import Mode, Register
from savegame.state.kinds.base import MISSING, Facet, Handler
from savegame.state.objects.gradients import may_be_trained

# What an origin is. One that is none of these only lies below one that is held.
_HELD = 1 << 0  # by something outside `state`
_LIVE = 1 << 1  # its handler can only fill it
_MEMBER = 1 << 2  # of an object that holds it out of a capture's sight
_VIEW = 1 << 3  # of memory that something outside holds
_CONSTANT = 1 << 4  # of an env's code
_ROOT = 1 << 5  # an item
_DEQUE = 1 << 6
_IN_TUPLE = 1 << 7  # that something outside holds
_CROWD = 1 << 8  # see _MOST_IN_TUPLES
_OUTSIDE = 1 << 9  # of `state`: only the census has it
_FOLLOWED = 1 << 10  # such a one that has a mark whenever a save meets it
_UNWATCHED = 1 << 11
_BORROWS = 1 << 12  # its memory, perhaps from an array of the census
_REMADE = 1 << 13  # by a restore, into an object that training had made
LABEL = "@"  # begins a name that is a label of the census
_WEAK_FROM_BYTES = 1 << 20  # a larger array is not kept alive until the next save
_PRUNING_PASSES = 8  # what is left after these goes at the next save
_MOST_SEARCHED = 1000
# More objects than this in tuples that the script holds are a *crowd*: the rows of a buffer that it filled. A mark for
# each would outweigh a save, so they get none, and a restore replaces them and never writes to them.
_MOST_IN_TUPLES = 1000


class StartSurvey:
    """What a capture of the start says of its objects. `Origins` completes it once the capture has been dropped."""

    def __init__(self, capture: Capture) -> None:
        walked, graph = capture.walked, capture.graph
        self.holding, self.flags = Holding(walked), np.zeros(graph.size, np.uint16)
        self.is_visible = walked.references(np.arange(graph.size), in_extras=True) > 0
        self.is_frozen = np.repeat(
            [rows.kind.frozen for rows in walked.rows], [rows.table.size for rows in walked.rows]
        )
        self.members: list[tuple[Any, str | None, str, int]] = []  # each with its name, its item and its flag
        self.stacks = capture.storage.stacks()
        for node, met in capture.contexts.objects.items():
            if isinstance(met.handler, Facet):
                continue
            self.flags[node] |= 0 if met.handler.builds else _LIVE
            path, item = graph.path(node), graph.table_of(node).item
            self.members += ((one, join(path, name), item, _MEMBER) for name, one in met.handler.members(met.value))
            self.members += ((one, name, item, _CONSTANT) for name, one in met.handler.constants(met.value, path))
        self.singles = [node for leaf, node, scope in capture.storage.leaves() if not (scope.private or leaf.immutable)]
        trainable = walked.nodes_of(list(map(id, filter(may_be_trained, walked.notes.tensors))))
        self.flags[trainable[trainable >= 0]] |= _HELD  # their `First` goes by their `id`
        self.flags[graph.mask(("deque",))] |= _DEQUE  # its `maxlen` is a setting, if it is the one that the script made
        self.flags[list(graph.roots.values())] |= _ROOT


class Origins:
    def __init__(self, survey: StartSurvey | None = None) -> None:
        self._objects = np.empty(0, object)  # None for one that is gone, or that `_weak` has
        self._resting: list[Any] = []
        self._flags, self._nodes = np.empty(0, np.uint16), np.empty(0, np.int64)
        self._index: dict[int, int] = {}  # by `id`
        self._weak: dict[int, Callable[[], Any]] = {}
        self._homes: dict[int, str] = {}
        self._constants: dict[int, str] = {}  # the names that an env's code has for them
        self._by_name: dict[str, int] = {}
        self._items: dict[int, str] = {}
        self._holders = np.empty(0, np.int64)
        self._gone: list[int] = []
        self._ids = np.empty(0, np.intp)
        self._searches = 0
        self._lenders: dict[int, int] = {}  # for one that borrows its memory: the array that has it
        self._register, self._places = Register(), np.empty(0, np.int64)  # of the census: where each spot is here
        self._spots = np.empty(0, np.int64)  # the other way round
        if survey is not None:
            self._graph: Graph = survey.holding.graph
            self._take(survey)

    def _take(self, survey: StartSurvey) -> None:
        holding, flags, graph = survey.holding, survey.flags, self._graph
        outside = holding.count() & survey.is_visible & (flags & _ROOT == 0)
        flags[outside] |= _HELD
        flags[[node for node in survey.singles if leaf_of(holding.objects[node]).has_other_viewers()]] |= _VIEW
        flags[[node for node in survey.singles if leaf_of(holding.objects[node]).hides_its_owner()]] |= _BORROWS
        for nodes in survey.stacks:
            flags[holding.viewing_outside(nodes)] |= _VIEW
        in_tuples = holding.in_held_tuples(outside) & ~survey.is_frozen & (flags == 0)
        flags[in_tuples] = _CROWD if in_tuples.sum() > _MOST_IN_TUPLES else _IN_TUPLE
        # Following a tree that training replaces would keep its first arrays alive.
        stops = survey.is_frozen | (flags & (_ROOT | _CROWD) > 0)
        below = np.zeros(graph.size, bool)
        graph.spread(np.flatnonzero(outside & ~stops), below, stops)
        is_followed = (flags > 0) | (below & ~survey.is_frozen)
        is_followed &= holding.is_counted & (survey.is_visible | (flags & _ROOT > 0))
        for table in filter(is_immutable_table, graph.tables):
            is_followed[table.span] = False
        nodes = np.flatnonzero(is_followed)
        objects, flags = holding.objects[nodes].tolist(), flags[nodes].tolist()
        self._index = dict(zip(map(id, objects), range(len(objects)), strict=True))
        self._nodes = np.concatenate([nodes, np.full(len(survey.members), -1)])
        for at in np.flatnonzero(np.array(flags, np.uint16) & ~np.uint16(_CROWD)).tolist():
            self._home(at)
        for value, name, item, flag in survey.members:
            at = self._index.setdefault(id(value), len(objects))
            if at == len(objects):
                objects.append(value)
                flags.append(0)
                self._items[at] = item
            flags[at] |= flag
            self._name(at, name, is_constant=flag == _CONSTANT)
        self._objects, self._flags = bulk.boxed(objects, len(objects)), np.array(flags, np.uint16)
        self._ids = bulk.ids_of(self._objects).copy()
        for node in survey.singles:
            if (at := self._index.get(id(holding.objects[node]), -1)) >= 0 and _is_held_weakly(objects[at]):
                self._weak[at], self._objects[at] = weak_ref(objects[at]), None

    def in_state(self, survey: StartSurvey) -> set[int]:
        """Return the `id` of each object that a restore of the items brings back, whatever any loader does."""
        nodes = survey.holding.is_counted & (survey.is_visible | (survey.flags & (_ROOT | _LIVE) > 0))
        found = set(bulk.ids_of(survey.holding.objects)[nodes].tolist())
        return found.union(self._ids[self._flags & _MEMBER > 0].tolist())

    def adopt(self, register: Register, objects: np.ndarray) -> None:
        """Keep the objects of the spots that a census has added. `objects` has those of all its spots."""
        first = len(self._places)
        objects = objects[first:]  # a view, which holds none of them
        ids, size = bulk.ids_of(objects).copy(), len(self._objects)
        places = np.fromiter(map(self._index.get, ids.tolist(), repeat(-1)), np.int64, len(ids))
        is_new = places < 0
        places[is_new] = np.arange(size, size + is_new.sum())
        units = np.array(register.units[first:], np.int64)
        is_held = bulk.count_holders(objects) > 1
        is_unwatched = np.array(register.modes[first:], np.int64) & Mode.NAMED > 0
        is_own_unit = (units < 0) | (units == first + np.arange(len(units)))
        has_handler = np.zeros(len(objects), bool)
        for _, picks, alike in bulk.by_class(objects.tolist()) if len(objects) else ():
            has_handler[slice(None) if picks is None else picks] = isinstance(kinds.kind_of(alike[0]), Handler)
        flags = _OUTSIDE | _FOLLOWED * (is_held | is_own_unit | has_handler) | _UNWATCHED * is_unwatched
        self._register, self._places = register, np.concatenate([self._places, places])
        self._index.update(zip(ids[is_new].tolist(), places[is_new].tolist(), strict=True))
        self._spots = np.concatenate(
            [self._spots, np.full(size - len(self._spots), -1), first + np.flatnonzero(is_new)]
        )
        self._objects = np.concatenate([self._objects, objects[is_new]])
        self._flags = np.concatenate([self._flags, flags[is_new].astype(np.uint16)])
        self._nodes = np.concatenate([self._nodes[:size], np.full(is_new.sum(), -1)])
        self._ids = np.concatenate([self._ids, ids[is_new]])
        self._holders = np.pad(self._holders, (0, len(self._objects) - len(self._holders)), constant_values=1)
        self._find_lenders(places[is_new])
        for at in places[is_new & is_own_unit].tolist():
            if is_array(self._objects[at]) and _is_held_weakly(self._objects[at]):
                self._weak[at], self._objects[at] = weak_ref(self._objects[at]), None

    def rest(self) -> None:
        """Keep the objects in a list until `wake`. The garbage collector finds no cycle that leads through an array."""
        self._resting += self._objects.tolist()
        self._objects = np.empty(0, object)

    def wake(self) -> None:
        if self._resting:
            self._objects, self._resting = bulk.boxed(self._resting, len(self._resting)), []

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Interrupt the rest for this block, if there is one."""
        was_resting = bool(self._resting)
        self.wake()
        try:
            yield
        finally:
            if was_resting:
                self.rest()

    def _find_lenders(self, outside: np.ndarray) -> None:
        borrowers = np.flatnonzero(self._flags & _BORROWS).tolist()
        lenders = [at for at in outside.tolist() if type(self._objects[at]) is np.ndarray] if borrowers else []
        lenders = [at for at in lenders if not self._objects[at].dtype.hasobject]
        low, high = np.array([leaf_of(self._objects[at]).extent() for at in lenders], np.int64).reshape(-1, 2).T
        for at in (at for at in borrowers if lenders and self._value(at) is not MISSING):
            start, end = leaf_of(self._value(at)).extent()
            for position in np.flatnonzero((low < end) & (start < high))[:1].tolist():
                self._lenders[at] = lenders[position]

    def outside_objects(self) -> np.ndarray:
        with self._strongly():
            found: np.ndarray = self._objects[self._places]
        return found

    def outside_object(self, spot: int) -> Any:
        at = int(self._places[spot])
        return self._weak[at]() if at in self._weak else self._objects[at]

    def is_outside(self, value: Any) -> bool:
        """Return True for an object of the census that only the saved one with its label may be restored into."""
        return bool((self._flags_of(value) or 0) & _FOLLOWED)

    def _name(self, at: int, name: Any, *, is_constant: bool) -> None:
        self._by_name.setdefault(name, at)
        if is_constant:
            self._constants[at] = name  # the last says most: `TASKS.2` rather than `task`
        else:
            self._homes.setdefault(at, name)

    def _home(self, at: int) -> str | None:
        if at not in self._homes and self._nodes[at] >= 0:
            home = self._graph.path(int(self._nodes[at]))
            while self._by_name.setdefault(home, at) != at:  # an object and its state have the same path
                home += "'"
            self._homes[at] = home
        return self._homes.get(at)

    def _item(self, at: int) -> str:
        return self._items.get(at) or self._graph.table_of(int(self._nodes[at])).item

    def _value(self, at: int) -> Any:
        value = self._weak[at]() if at in self._weak else self._objects[at]
        return MISSING if value is None else value

    def _flags_of(self, value: Any) -> int | None:
        at = self._index.get(id(value))
        return None if at is None or self._value(at) is not value else int(self._flags[at])

    def has(self, value: Any) -> bool:
        flags = self._flags_of(value)
        return flags is not None and not flags & _UNWATCHED

    def remake(self, value: Any) -> None:
        """Say that a restore has turned it into an object that training made, which the next restart will lack."""
        if self._flags_of(value) is not None:
            self._flags[self._index[id(value)]] |= _REMADE

    def is_remade(self, value: Any) -> bool:
        return bool((self._flags_of(value) or 0) & _REMADE)

    def __contains__(self, number: object) -> bool:
        return number in self._index

    def is_member(self, value: Any) -> bool:
        """Return True if an object of the start held it out of a capture's sight, as a module does its parameters."""
        return bool((self._flags_of(value) or 0) & _MEMBER)

    def is_constant(self, value: Any) -> bool:
        """Return True if an env's code has a name for it."""
        return bool((self._flags_of(value) or 0) & _CONSTANT)

    def is_in_crowd(self, value: Any) -> bool:
        return self._flags_of(value) == _CROWD

    def is_root(self, value: Any) -> bool:
        return bool((self._flags_of(value) or 0) & _ROOT)

    def at_home(self) -> Iterator[tuple[str, Any]]:
        """Yield the home and the object of each that is held or has a handler."""
        return ((home, self._value(at)) for at, home in list(self._homes.items()))

    def live_objects(self) -> list[Any]:
        """Return those that have handlers and cannot be built from their state."""
        return [one for one in self._objects[self._flags & _LIVE > 0].tolist() if one is not None]

    def references_to(self, ids: np.ndarray) -> np.ndarray:
        """Return how many references this has to each of these objects."""
        return bulk.are_among(ids, np.sort(bulk.ids_of(self._objects)))

    def is_scripts(self, item: str) -> bool:
        """Return True if anything but `state` holds this item. Ask before a capture, which holds it too."""
        at = self._by_name.get(item)
        return (
            at is not None and self._objects[at] is not None and bulk.count_holders(self._objects[at : at + 1])[0] > 1
        )

    def twin(self, name: str) -> Any:
        """Return the object that has this home or is this constant, or MISSING."""
        if name.startswith(LABEL) and name not in self._by_name:
            spot = self._register.find(name.removeprefix(LABEL))
            return MISSING if spot is None else self._value(int(self._places[spot]))
        if name not in self._by_name and not self._searches:
            for at in np.flatnonzero(self._nodes >= 0).tolist():
                self._home(at)
        if name not in self._by_name and len(self._objects) and self._searches < _MOST_SEARCHED:
            self._searches += 1  # the start that wrote the name may have chosen another of the object's paths
            for item in (item for item in self._graph.roots if name.startswith(f"{item}.")):
                node = self._graph.root(item).find(name[len(item) + 1 :])
                for at in np.flatnonzero(self._nodes == node.number).tolist() if node else ():
                    return self._value(at)
        return self._value(self._by_name[name]) if name in self._by_name else MISSING

    def prune(self) -> Iterator[int]:
        """Let go of the objects that nothing else holds, and yield the `id` that each had."""
        for _ in range(_PRUNING_PASSES):
            with self._strongly():
                self._holders = bulk.count_holders(self._objects)
                is_alive = bulk.ids_of(self._objects) != id(None)
                dead = [
                    at for at in np.flatnonzero(is_alive & (self._holders == 0)).tolist() if not self._is_viewed(at)
                ]
            dead += [at for at, ref in self._weak.items() if ref() is None]
            if not dead:
                return
            self._objects[dead] = None
            self._gone += (at for at in dead if self._flags[at] & _LIVE)
            for at in dead:
                self._weak.pop(at, None)
                del self._index[number := int(self._ids[at])]
                yield number

    def _is_viewed(self, at: int) -> bool:
        if at in self._lenders and self._holders[self._lenders[at]] > 1:  # one is the borrower
            return True
        return (
            int(self._flags[at]) not in (0, _CROWD)
            and not self._flags[at] & _OUTSIDE
            and is_array(self._objects[at])
            and leaf_of(self._objects[at]).has_other_viewers()
        )

    @contextmanager
    def _strongly(self) -> Iterator[None]:
        for at, ref in self._weak.items():
            self._objects[at] = ref()
        try:
            yield
        finally:
            self._objects[list(self._weak)] = None

    def mark(self, capture: Capture) -> None:
        """Fill in the items' `origins`. `prune` must have run just before the capture."""
        with self._strongly():
            is_alive = bulk.ids_of(self._objects) != id(None)
            self._mark_outside(capture, np.flatnonzero(is_alive & (self._flags & _OUTSIDE > 0)))
            alive = np.flatnonzero(is_alive & (self._flags != _CROWD) & (self._flags & _OUTSIDE == 0))
            nodes = capture.walked.nodes_of(self._ids[alive].tolist()) if len(alive) else alive
            self._find_by_memory(capture, alive, nodes)
            flags, is_seen = self._flags[alive], nodes >= 0
            inside = capture.walked.references(nodes)
            is_marked = (self._holders[alive] > inside) | (flags & (_LIVE | _VIEW | _DEQUE | _IN_TUPLE) > 0)
            for position in np.flatnonzero(is_seen & ~is_marked & (flags > 0)).tolist():
                is_marked[position] = self._is_viewed(alive[position]) and self._has_moved(
                    alive[position], capture, nodes[position]
                )
        is_marked &= is_seen & (flags & _ROOT == 0)
        starts = spans_of(capture.graph.tables)
        for at, node in zip(alive[is_marked].tolist(), nodes[is_marked].tolist(), strict=True):
            item = capture.graph.table_of(node).item
            capture.items[item].origins[str(self._constants.get(at) or self._home(at))] = node - starts[item][0]
        left = alive[~is_seen & (flags & (_MEMBER | _ROOT) == 0)].tolist()
        for mark, some in ((HELD, [*left, *self._rebound_buffers(capture, alive[~is_seen])]), (GONE, self._gone)):
            for at in some:
                if (home := self._home(at)) is not None and self._item(at) in capture.items:
                    capture.items[self._item(at)].origins[home] = mark

    def _mark_outside(self, capture: Capture, alive: np.ndarray) -> None:
        """Name the twin of each object of the census that the save has come to hold."""
        nodes = capture.walked.nodes_of(self._ids[alive].tolist())
        alive, nodes = alive[nodes >= 0], nodes[nodes >= 0]
        if not len(nodes):
            return
        is_held = self._holders[alive] > capture.walked.references(nodes, private=True, in_extras=True)
        is_marked, starts = is_held | (self._flags[alive] & _FOLLOWED > 0), spans_of(capture.graph.tables)
        for at, node in zip(alive[is_marked].tolist(), nodes[is_marked].tolist(), strict=True):
            table = capture.graph.table_of(node)
            if table.type in MUTABLE and not is_immutable_table(table) and node not in capture.graph.roots.values():
                name = LABEL + self._register.label(int(self._spots[at]))
                capture.items[table.item].origins[name] = node - starts[table.item][0]

    def _has_moved(self, at: int, capture: Capture, node: int) -> bool:
        return self._home(at) != capture.graph.path(int(node))

    def _find_by_memory(self, capture: Capture, alive: np.ndarray, nodes: np.ndarray) -> None:
        """Find arrays of the start by their memory.

        An array of the start is still there if another view of just the same elements is.
        """
        flags = self._flags[alive]
        unseen = np.flatnonzero((nodes < 0) & (flags > 0) & (flags & _MEMBER == 0)).tolist()
        arrays = ((position, self._objects[alive[position]]) for position in unseen)
        wanted = {leaf_of(array).identity(): position for position, array in arrays if is_array(array)}
        for leaf, node, _ in capture.storage.leaves() if wanted else ():
            if (position := wanted.get(leaf.identity())) is not None:
                nodes[position] = node
                self._holders[alive[position]] = 1 << 30

    def _rebound_buffers(self, capture: Capture, unseen: np.ndarray) -> list[int]:
        """Return the positions of the buffers that their modules no longer hold.

        A module's buffer may begin as a constant of the script, and be rebound by training.
        """
        members = unseen[self._flags[unseen] & _MEMBER > 0]
        buffers = [at for at in members.tolist() if type(self._objects[at]).__name__ == "Tensor"]
        current = {id(buffer) for _, module in capture.modules for buffer in module.buffers()} if buffers else set()
        return [at for at in buffers if id(self._objects[at]) not in current]


def _is_held_weakly(array: Any) -> bool:
    is_large = array.nbytes >= _WEAK_FROM_BYTES and not getattr(array, "requires_grad", False)
    return is_large and type(array).__name__ != "Parameter" and getattr(array, "base", None) is None
