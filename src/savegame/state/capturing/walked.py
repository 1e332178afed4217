"""What a walk leaves behind: the graph, and the live object of each node.

A node's *home* is the cell that names it (`format/graph.py`). *Extras* are what training has done to an object beyond
its own state (`extras.py`).
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import bulk
from savegame.format.graph import Graph, Table
from savegame.snapshot.sources import Group
from savegame.state import items
from savegame.state.kinds.base import Captured, Handler, Kind, Scope

Cells = Any  # an `array` of cells


class Met(NamedTuple):
    """An object that a handler has saved."""

    cell: int
    value: Any
    handler: Handler
    captured: Captured
    scope: Scope
    is_part_of_module: bool  # it is a submodule that only extras lead to, and its module has its weights


@dataclass
class Notes:
    """What a walk finds beside the graph."""

    seen: dict[Any, int] = field(default_factory=dict)  # the cell of each object, by `id` or a handler's `identity`
    objects: list[Met] = field(default_factory=list)
    tensors: list[Any] = field(default_factory=list)  # those outside the states of objects, and in no long list
    arrays: list[list[Any]] = field(default_factory=list)  # NumPy's, outside the states of objects
    wrappers: list[tuple[int, items.Wrapper]] = field(default_factory=list)
    groups: list[tuple[int, Group]] = field(default_factory=list)  # with the cell of what each is named after
    made_up: set[int] = field(default_factory=set)  # the `id` of each dict that only stands for attributes
    classes: dict[int, type] = field(default_factory=dict)


@dataclass(eq=False)
class TableRows:
    """One table, while it is being filled."""

    table: Table
    kind: Kind
    values: list[Any] = field(default_factory=list)  # the live objects, unless they are scalars
    cells: Cells = field(default_factory=lambda: array("i"))  # that each row was first met in
    counts: Cells = field(default_factory=lambda: array("i"))
    spans: list[tuple[int, int, bool]] = field(default_factory=list)  # of children: first cell, count, and if private
    data: list[Any] = field(default_factory=list)  # of each batch


class Homes:
    """Gives `Graph.homes` for the few nodes that are asked about, without holding their objects."""

    def __init__(self, found: list[TableRows], spans: list[tuple[int, int, bool]]) -> None:
        self._nodes, self._cells = [rows.table.start for rows in found], [rows.cells for rows in found]
        places = accumulate((length for _, length, _ in spans), initial=0)
        self._spans = sorted((start, length, place) for (start, length, _), place in zip(spans, places, strict=False))

    def __getitem__(self, node: int) -> int:
        table = bisect_right(self._nodes, node) - 1
        cell: int = self._cells[table][node - self._nodes[table]]
        at = bisect_right(self._spans, (cell + 1,)) - 1
        start, length, place = self._spans[at] if at >= 0 else (0, 0, 0)
        return place + cell - start if cell < start + length else -1


@dataclass
class Walked:
    """A finished walk: the graph, and the live object of each node."""

    notes: Notes
    graph: Graph
    rows: list[TableRows]
    node_at: np.ndarray  # by cell
    _spans: tuple[np.ndarray, np.ndarray, np.ndarray]  # of cells: their lengths, if private, and if in extras

    def __post_init__(self) -> None:
        self._rows_of = {rows.table: rows for rows in self.rows}

    def rows_of(self, node: int) -> TableRows:
        return self._rows_of[self.graph.table_of(node)]

    def value(self, node: int) -> Any:
        rows = self.rows_of(node)
        return rows.values[node - rows.table.start]

    def node(self, cell: int) -> int:
        return int(self.node_at[cell])

    def nodes_of(self, ids: Sequence[int]) -> np.ndarray:
        """Return the node of each of these objects, or -1 for one that was not met."""
        cells = np.fromiter(map(self.notes.seen.get, ids, count(-1, 0)), np.int64, len(ids))
        return np.where(cells < 0, -1, self.node_at[cells])

    def has_ids(self, numbers: np.ndarray) -> np.ndarray:
        """Return for each number whether it is the `id` of one of the objects."""
        ids = (bulk.ids_in(rows.values) for rows in self.rows if rows.values)
        return bulk.are_among(numbers, np.sort(np.concatenate([np.zeros(0, np.intp), *ids])))

    def references(self, nodes: np.ndarray, *, private: bool = False, in_extras: bool = False) -> np.ndarray:
        """Return how many cells hold each of these nodes. By default only those count that every restore assigns."""
        lengths, is_private, is_in_extras = self._spans
        counted = np.repeat((private | ~is_private) & (in_extras | ~is_in_extras), lengths)
        is_asked = np.zeros(self.graph.size, bool)
        is_asked[nodes] = True
        counted &= is_asked[self.graph.cells]
        counts: np.ndarray = np.bincount(self.graph.cells[counted], minlength=self.graph.size)[nodes]
        return counts
