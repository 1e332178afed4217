"""Keeps the paths of an item's arrays from one save to the next, for as long as the item keeps its shape.

Working them out is a quarter of a model's capture.

*Extras* are what training has done to an object beyond its own state (`extras.py`).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from savegame.format.graph import Graph, Table

_LEAST_ARRAYS, _MOST_NODES_EACH = 16, 64  # in any other item, comparing shapes costs more than it saves


class KnownPaths:
    def __init__(self) -> None:
        self._known: dict[str, tuple[Any, dict[int, str]]] = {}  # by item: its shape, and the paths by relative node
        self._unknown: dict[str, tuple[Any, range]] = {}

    def recall(self, graph: Graph) -> None:
        """Give a new graph the paths of the items that are as they were."""
        by_item: dict[str, list[Table]] = {}
        for table in graph.tables:
            by_item.setdefault(table.item, []).append(table)
        self._unknown = {}
        for item, tables in by_item.items():
            nodes = range(tables[0].start, tables[-1].span.stop)
            if (shape := _shape_of(graph, tables, nodes)) is None:
                continue
            known_shape, paths = self._known.get(item, (None, {}))
            if shape == known_shape:
                graph.paths.update(zip(map(nodes.start.__add__, paths), paths.values(), strict=True))
            else:
                self._unknown[item] = shape, nodes

    def keep(self, graph: Graph) -> None:
        """Call it once the arrays of that graph have been named."""
        for item, (shape, nodes) in self._unknown.items():
            own = ((node, path) for node, path in graph.paths.items() if node in nodes and ".$far." not in path)
            self._known[item] = shape, {node - nodes.start: path for node, path in own}


def _shape_of(graph: Graph, tables: list[Table], nodes: range) -> Any:
    """Return all that the paths in an item depend on, or None if they are not worth keeping or depend on more."""
    arrays = sum(table.size for table in tables if table.type == "array")
    if arrays < _LEAST_ARRAYS or len(nodes) > arrays * _MOST_NODES_EACH:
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
