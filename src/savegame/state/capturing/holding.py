"""Finds the objects of a walk that something outside it holds. Only those can tell being filled from being replaced.

An object's reference count is compared with the number of cells that hold it. A count that is too high does no harm:
it only makes a restore follow that object's identity.

A *facet* is one side of a live object, saved on its own (`state/kinds/base.py`).
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from savegame.arrays import Leaf, bulk, is_immutable, is_tensor
from savegame.format.graph import Graph, Table
from savegame.state.capturing.walk import Walk
from savegame.state.capturing.walked import Walked
from savegame.state.kinds.base import Facet, Scope

MUTABLE = frozenset(("list", "deque", "set", "dict", "record", "objects", "bytearray", "array", "object"))
_LARGE_BYTES = 256 << 10


def is_immutable_table(table: Table) -> bool:
    return table.type in ("tuple", "frozenset") or table.head.get("kind") == "namedtuple"


class Holding:
    """Make it, drop the walk, and then call `count`."""

    def __init__(self, walked: Walked) -> None:
        self.graph, made_up = walked.graph, walked.notes.made_up
        self.objects = np.empty(self.graph.size, object)  # by node
        self.is_counted = np.zeros(self.graph.size, bool)
        for rows in walked.rows:
            table = rows.table
            if table.type in MUTABLE or is_immutable_table(table):
                self.objects[table.span] = bulk.boxed(rows.values, table.size)
                self.is_counted[table.span] = True
            if table.type in ("object", "array"):
                is_real = [not (isinstance(one, Facet) or is_immutable(one)) for one in _samples(rows.values)]
                self.is_counted[table.span] = is_real if len(is_real) > 1 else is_real[0]
        stand_ins = walked.nodes_of(list(made_up))
        self.is_counted[stand_ins[stand_ins >= 0]] = False
        self.objects[~self.is_counted] = None
        self._references = walked.references(np.flatnonzero(self.is_counted), private=True)

    def count(self, our_own: Callable[[np.ndarray], Any] = lambda ids: 0) -> np.ndarray:
        """Return for each node whether it is held from outside. `our_own` gives the references that savegame has."""
        nodes = np.flatnonzero(self.is_counted)
        objects = self.objects[nodes]
        holders = bulk.count_holders(objects) - 1 - our_own(bulk.ids_of(objects))
        outside = np.zeros(self.graph.size, bool)
        outside[nodes] = holders > self._references
        return outside

    def in_held_tuples(self, outside: np.ndarray) -> np.ndarray:
        """Return for each node whether it can be changed, and the outside holds it only through tuples."""
        constant, reached = _mask(self.graph, is_immutable_table), np.zeros(self.graph.size, bool)
        self.graph.spread(np.flatnonzero(outside & constant), reached, ~constant)
        found: np.ndarray = reached & self.is_counted & ~constant & ~outside
        return found

    def weakly_held(self) -> np.ndarray:
        """Return the nodes whose objects a weak reference points to."""
        nodes = np.flatnonzero(self.is_counted & self.graph.mask(("record", "deque", "set", "objects", "array")))
        held: np.ndarray = nodes[np.fromiter(map(weakref.getweakrefcount, self.objects[nodes]), bool, len(nodes))]
        return held

    def viewing_outside(self, nodes: np.ndarray) -> np.ndarray:
        """Return those of these arrays whose base something holds that is none of them and is not in the walk."""
        arrays = self.objects[nodes].tolist()
        bases = bulk.boxed(map(attrgetter("_base" if is_tensor(arrays[0]) else "base"), arrays), len(arrays))
        ids, firsts, which, views = np.unique(bulk.ids_of(bases), True, True, True)
        bases = bases[firsts]
        is_outside = (
            (bulk.count_holders(bases) > views)
            & (ids != id(None))
            & ~bulk.are_among(ids, np.sort(bulk.ids_of(self.objects)))
        )
        viewing: np.ndarray = nodes[is_outside[which]]
        return viewing


def _samples(values: list[Any]) -> list[Any]:
    """Return the values, or only one if they are all of its class."""
    return values[:1] if len(bulk.by_class(values)) == 1 else values


class Replaceable:
    """The live objects that a restore may replace without looking at them, as far as `survey` has been shown.

    Nothing outside holds such an object, and nothing in it needs its live value: no code, no object with a handler, no
    large array, and nothing of a class or with fields for which `is_known` is false.
    """

    def __init__(self, is_known: Callable[[Table], bool], our_own: Callable[[np.ndarray], Any]) -> None:
        self.ids: set[int] = set()
        self.others: set[int] = set()  # the `id` of each surveyed object that has to be looked at
        self._is_known, self._our_own = is_known, our_own
        self._alive: list[np.ndarray] = []  # so that no other object gets one of these ids

    def survey(self, container: Any) -> None:
        """Sort all that lies below a container."""
        walk = Walk({"": container}, shallow=True)
        walk.add("", Scope())
        walk.follow_pointers()
        walked = walk.finish()
        graph, holding, needed = walked.graph, Holding(walked), _needing_live_values(walked, self._is_known)
        del walk, walked
        outside = holding.count(self._our_own)
        outside[graph.roots[""]] = False
        needed |= outside & ~_mask(graph, is_immutable_table)
        needed[holding.weakly_held()] = True
        for node in np.flatnonzero(needed).tolist():  # so that some path leads to each
            holder = graph.parent(node)
            while holder is not None and not needed[holder]:
                needed[holder], holder = True, graph.parent(holder)
        ids, is_container = bulk.ids_of(holding.objects), holding.is_counted & ~graph.mask(("array",))
        rows = np.array(graph.children(graph.roots[""]), np.int64)
        is_container[rows] = holding.is_counted[rows]  # of a long list of arrays, each is asked about
        self.ids.update(ids[is_container & ~needed].tolist())
        self.others.update(ids[holding.is_counted & needed].tolist())
        self._alive.append(holding.objects)


def _needing_live_values(walked: Walked, is_known: Callable[[Table], bool]) -> np.ndarray:
    graph = walked.graph
    needed: np.ndarray = graph.mask(("object", "keep", "pointer", "mapped", "part")) | ~_mask(graph, is_known)
    for rows in walked.rows:
        start = rows.table.start
        for leaves, size, _, shard in rows.data if rows.table.type == "array" else ():
            needed[start : start + size] = [bool(shard) or _is_worth_filling(leaf) for leaf in leaves]
            start += size
    return needed


def _is_worth_filling(leaf: Leaf) -> bool:
    """Return True if an array is better filled in place than replaced.

    A second copy of a large array would cost memory. An optimizer may hold one, and JAX's tell where they belong.
    """
    return leaf.nbytes > _LARGE_BYTES or leaf.grad or leaf.immutable or type(leaf.value) is np.memmap


def _mask(graph: Graph, chooses: Callable[[Table], bool]) -> np.ndarray:
    return np.repeat(np.array(list(map(chooses, graph.tables)), bool), [table.size for table in graph.tables])
