"""Fills sets so that they have their saved order, and names those that do not get it back.

A *twin* is what a restarted script builds in place of an object of the start (`state/start/origins.py`). *Extras* are
what training has done to an object beyond its own state (`state/capturing/extras.py`). A *blueprint* has the attributes
from which an object that training made is built anew (`state/kinds/base.py`).
"""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator, Sequence
from itertools import chain, compress, count
from operator import is_, is_not, ne
from typing import Any

import numpy as np

from savegame.arrays import bulk
from savegame.format.graph import Node, Table
from savegame.format.manifest import Gap
from savegame.saved.source import Source
from savegame.state.objects import set_layouts

ORDER_LOST = (
    "is a set whose order did not come back, because its members hash differently in this process%s. Set "
    "PYTHONHASHSEED, or use a dict or a list"
)
_MOST_NAMED = 5
_SPARE_SLOTS = 1 << 18  # in all the tables that are made larger to keep an order. Each later save reads them.
_MOST_ORDERED = 128  # members. Their table grows with the square of their number.
_DEEPEST = 64  # levels of a blueprint
_BUFFER_NAMES = "._non_persistent_buffers_set"  # of every torch module


class Sets:
    """Fills the sets of one restore."""

    def __init__(self, source: Source) -> None:
        self._source, self._graph = source, source.graph
        self._disordered: dict[int, int | None] = {}  # by node: the hash of its members, or None if it has a twin
        self._spare_slots = _SPARE_SLOTS

    def fill_all(self, table: Table, nodes: np.ndarray, shells: list[Any], rows: list[Any]) -> None:
        """Fill new sets. Most small ones have their layout at once."""
        bulk.drain(map(set.update, shells, rows))
        saved = bulk.take(table.data, nodes - table.start) if _has_layouts(table) else [b""] * len(shells)
        differs = np.fromiter(map(ne, set_layouts.read(shells), saved), bool, len(shells))
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        if list(map(set.__len__, shells)) == sizes.tolist():
            moved = map(is_not, chain.from_iterable(map(set.__iter__, shells)), chain.from_iterable(rows))
            differs[np.repeat(np.arange(len(rows)), sizes)[list(compress(count(), moved))]] = True
        for at in np.flatnonzero(differs).tolist():
            if not self._arrange(shells[at], rows[at], saved[at]):
                _refill(shells[at], rows[at])
                self._note(int(nodes[at]), shells[at], rows[at], is_twin=False)

    def fill(self, node: Node, target: Any, members: Sequence[Any], *, is_twin: bool) -> None:
        """Fill a set. One that has its members already stays as it is, unless it can have its layout too."""
        layout = _layout_of(node)
        was_equal = is_twin and set.__len__(target) == len(members) and set.issuperset(target, members)
        is_alike = was_equal and _holds_alike(target, members) and not any(map(_goes_by_address, members))
        if is_alike and not set_layouts.arrange(set(members), members, layout):
            return
        _refill(target, members)
        if not self._arrange(target, members, layout):
            _refill(target, members)
            if not was_equal:
                self._note(node.number, target, members, is_twin=is_twin)

    def frozen(self, node: Node, cls: Any, members: Sequence[Any]) -> Any:
        """Return a new frozenset of this class."""
        made = frozenset.__new__(cls, members)
        if members and not self._arrange(made, members, _layout_of(node)):
            made = frozenset.__new__(cls, members)
            self._note(node.number, made, members, is_twin=False)
        return made

    def _arrange(self, target: Any, members: Sequence[Any], layout: bytes) -> bool:
        """Give a set its saved table. If the hashes are addresses, which no run repeats, the order will do."""
        if set_layouts.arrange(target, members, layout):
            return True
        if not any(map(_goes_by_address, members)):
            return False
        layout = set_layouts.in_order(members, layout, self._spare_slots if len(members) <= _MOST_ORDERED else 0)
        self._spare_slots -= set_layouts.slots_in(layout)
        return set_layouts.arrange(target, members, layout)

    def _note(self, node: int, target: Any, members: Sequence[Any], *, is_twin: bool) -> None:
        if not all(map(is_, set_layouts.base_of(target).__iter__(target), members)):
            self._disordered[node] = None if is_twin else hash(frozenset(target))

    def gaps(self, at_start: Container[int]) -> Iterator[Gap]:
        """Yield a gap for each set that lost its order, up to a few.

        `at_start` has the hash of the members of each set of the start. A new set with the same is taken for its copy.
        """
        changed = (self._graph[node] for node, members in self._disordered.items() if members not in at_start)
        lost = [node for node in changed if not (self._source.is_old(node.table.item) or _is_librarys(node))]
        for number, node in enumerate(lost[:_MOST_NAMED], 1):
            others = len(lost) - number if number == _MOST_NAMED else 0
            yield Gap(node.path, ORDER_LOST % (f", as do those of {others:,} more" if others else ""))


def _goes_by_address(member: Any) -> bool:
    if isinstance(member, tuple | frozenset):
        return any(map(_goes_by_address, member))
    return type(member) not in (str, bytes, int, float) and hash(member) in (object.__hash__(member), id(member))


def _has_layouts(table: Table) -> bool:
    return bool(table.data) and table.data[0] is not None  # as in a table of format 1 or 2


def _layout_of(node: Node) -> bytes:
    return node.data if _has_layouts(node.table) else b""


def _refill(target: Any, members: Sequence[Any]) -> None:
    set.clear(target)
    set.update(target, members)


def _holds_alike(target: Any, members: Sequence[Any]) -> bool:
    live = {one: one for one in set.__iter__(target)}
    return all(_are_alike(live[one], one) for one in members)


def _are_alike(live: Any, saved: Any) -> bool:
    """Return True if one can stand for the other, which is equal to it. 1 cannot stand for 1.0."""
    if live is saved or type(live) is not type(saved):
        return live is saved
    if type(live) is tuple:
        return all(map(_are_alike, live, saved))
    return type(live) in (str, bytes, int) or (type(live) is float and repr(live) == repr(saved))


def _is_librarys(node: Node) -> bool:
    """Return True for a set of names that is an attribute of a library's object which training made."""
    graph = node.graph
    if any(graph.table_of(member).type != "str" for member in node.values()):
        return False
    above = [node]
    while (holder := graph.parent(above[-1].number)) is not None and len(above) < _DEEPEST:
        above.append(graph[holder])
    if above[-1].type != "extras" or above[-1].head["kind"] not in ("blueprint", "members"):
        return False
    owner = above[-1].state if len(above) == 3 else above[1]  # a blueprint has its object's attributes in a dict
    module = sys.modules.get(owner.class_name.partition(":")[0])
    return "-packages" in str(getattr(module, "__file__", "")) or node.path.endswith(_BUFFER_NAMES)
