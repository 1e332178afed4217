"""What one save has worked out about an item's arrays, for the next save to use again.

While an item keeps its *shape*, which is its graph without the numbers in it, its arrays keep their paths. If none of
them has been rebound either, its whole *plan* holds: the order, names and files of its arrays, and which of them are
the same memory. Both are told from the new walk. Nothing here holds a live object, or says that its contents are
unchanged.

*Extras* are what training has done to an object beyond its own state (`extras.py`).
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import Leaf
from savegame.format.graph import Graph, Table
from savegame.snapshot.sources import Array, Group
from savegame.state.kinds.base import Scope
from savegame.state.objects import overlaps

# In any other item, comparing shapes costs more than it saves. So many arrays are stacked, and have no names.
_LEAST_ARRAYS, _MOST_ARRAYS, _MOST_NODES_EACH = 8, 100_000, 64

_TRAITS = attrgetter("address", "dtype", "shape", "device", "kind", "grad")


class Live(NamedTuple):
    """An item's arrays at this save, by their rows in its table."""

    leaves: list[Leaf]
    scopes: list[Scope]

    def describe(self) -> Any:
        """Return all that a plan depends on, beside the item's shape."""
        elsewhere = [leaf.layout() for leaf in self.leaves if not leaf.address and leaf.nbytes]
        files = [(scope.opaque, scope.group and scope.group.whole) for scope in self.scopes]
        return list(map(_TRAITS, self.leaves)), [type(leaf.value) for leaf in self.leaves], elsewhere, files


class Plan:
    """How an item's arrays were stored. They were in no stack, and shared memory with no other item.

    Args:
        live: The arrays.
        arrays: The item's list of them.
        indexes: The data of its table.
    """

    def __init__(self, live: Live, arrays: list[Array], indexes: np.ndarray) -> None:
        self.description, self.indexes = live.describe(), indexes
        row_of = {id(leaf): row for row, leaf in enumerate(live.leaves)}
        self._entries: list[tuple[int, str, Group | None, int | None, Any, bool, Any]] = []
        for one in arrays:
            row = row_of[id(one.leaf)]
            group = None if one.group is live.scopes[row].group else one.group  # a handler's may hold its object
            self._entries.append((row, one.name, group, one.same, one.order, one.steady, one.steps))
        self.memory = overlaps.Ranges([one.leaf for one in arrays if one.same is None and one.leaf.nbytes])

    def arrays(self, live: Live) -> list[Array]:
        leaves, scopes = live
        return [
            Array(leaves[row], name, group or scopes[row].group, same, order, steady=steady, steps=steps)  # type: ignore[arg-type]
            for row, name, group, same, order, steady, steps in self._entries
        ]


@dataclass
class Known:
    """What is known of an item of one shape."""

    shape: Any
    nodes: range
    paths: dict[int, str] = field(default_factory=dict)  # by node, counted from the item's first
    plan: Plan | None = None
    is_steady: bool = False  # it had this shape at the last capture too


class Plans:
    """Those of the last capture of some items."""

    def __init__(self) -> None:
        self.known: dict[str, Known] = {}  # by item

    def follow(self, graph: Graph) -> None:
        """Begin a capture. Forget what is known of each item that has another shape in this graph."""
        by_item: dict[str, list[Table]] = {}
        for table in graph.tables:
            by_item.setdefault(table.item, []).append(table)
        before, self.known = self.known, {}
        for item, tables in by_item.items():
            nodes = range(tables[0].start, tables[-1].span.stop)
            if (shape := _shape_of(graph, tables, nodes)) is not None:
                self.known[item] = known = Known(shape, nodes)
                if item in before and before[item].shape == shape:
                    known.paths, known.plan, known.is_steady = before[item].paths, before[item].plan, True

    def recall_paths(self, graph: Graph, items: Iterable[str]) -> None:
        for known in filter(None, map(self.known.get, items)):
            graph.paths.update(zip(map(known.nodes.start.__add__, known.paths), known.paths.values(), strict=True))

    def keep_paths(self, graph: Graph) -> None:
        """Call it once the arrays of that graph have been named."""
        for known in (known for known in self.known.values() if known.is_steady and not known.paths):
            own = ((node, path) for node, path in graph.paths.items() if node in known.nodes and ".$far." not in path)
            known.paths = {node - known.nodes.start: path for node, path in own}


def _shape_of(graph: Graph, tables: list[Table], nodes: range) -> Any:
    """Return all that the paths in an item depend on, or None if they are not worth keeping or depend on more."""
    arrays = sum(table.size for table in tables if table.type == "array")
    if not _LEAST_ARRAYS <= arrays < _MOST_ARRAYS or len(nodes) > arrays * _MOST_NODES_EACH:
        return None
    keys = [_keys_of(graph, table) for table in tables if table.type == "dict" and not table.head.get("named")]
    if None in keys or any(table.type == "extras" for table in tables):
        return None
    first = graph.first[nodes.start : nodes.stop + 1]
    cells = graph.cells[first[0] : first[-1]] - nodes.start
    texts = [list(table.data) for table in tables if table.type == "str"]
    heads = [(table.type, table.size, dict(table.head)) for table in tables]
    return graph.roots[tables[0].item] - nodes.start, heads, (first - first[0]).tobytes(), cells.tobytes(), texts, keys


def _keys_of(graph: Graph, table: Table) -> bytes | None:
    """Return those of some dicts whose keys are all integers, as an optimizer's are."""
    keys = graph.cells[graph.first[table.start] : graph.first[table.span.stop] : 2]
    if not len(keys):
        return b""
    numbers = graph.table_of(int(keys.min()))
    if "attrs" in table.head or numbers.type != "int" or keys.max() >= numbers.span.stop:
        return None
    return np.asarray(numbers.data[keys - numbers.start]).tobytes()
