"""Compares the live objects after a restore with the checkpoint, so that `exact` is measured and not assumed.

It captures them anew, and goes through both graphs together, a level at a time.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, compress, islice
from operator import ne
from typing import Any

import numpy as np

from savegame.format.graph import PARENTS, SCALARS, Graph, Table
from savegame.format.manifest import TRAINING_ITEM, Gap
from savegame.format.tables import spans_of
from savegame.saved.digest import digest_of_leaf
from savegame.saved.source import Source
from savegame.state.capturing.capture import Capture
from savegame.state.kinds import outputs
from savegame.state.restoring.pairing_census import LOADED

_UNTIED = "was a view of an array that a loader has copied, and now has memory of its own. Keep an index in its place"
_DIFFERS = "is not as it was at the save, though it was restored. Have load_state_dict() put it back unchanged"
_MOST_GAPS = 5
_LIVE = ("keep", "pointer", "mapped", "part")  # the restore itself reports on these
_NOT_COMPARED = (
    *("module", "workers", "crew", "pool", "journal", "loader position"),
    *("weak", "function", "partial", "cell", "bar", "over bar", "log file", "csv writer"),
    *("log handler", "log file handler"),
)
_NO_PAIRS = np.zeros((2, 0), np.int64)


class Measure:
    """Finds what a restore did not bring back.

    Args:
        saved: The open checkpoint.
        capture: The live objects after the restore.
        is_opaque: Tells the objects whose `state_dict` has more than their attributes, which the census restores.
        is_excused: Tells the paths at which the restore was not to bring the saved values back.
    """

    def __init__(
        self, saved: Source, capture: Capture, is_opaque: Callable[[Any], bool], is_excused: Callable[[str], bool]
    ) -> None:
        self._saved, self._capture, self._is_opaque, self._is_excused = saved, capture, is_opaque, is_excused
        self._then, self._now = saved.graph, capture.graph
        self._is_met = np.zeros(self._then.size, bool)
        self._differing: list[int] = []
        self._untied: list[int] = []
        self._loaded: list[tuple[int, int]] = []

    def gaps(self, names: list[str]) -> list[Gap]:
        spans = spans_of(self._then.tables), spans_of(self._now.tables)
        unlike = [name for name in names if not self._is_identical(name, *spans)]
        self._compare(np.array([[graph.roots[name] for name in unlike] for graph in (self._then, self._now)], np.int64))
        states = [(self._then[then].state.number, self._now[now].state.number) for then, now in self._loaded]
        if states:
            self._live = self._capture.source()
            self._compare(np.array(states, np.int64).T, with_arrays=True)
        paths = (path for path in map(self._then.path, self._differing) if not self._is_excused(path))
        paths = (path for path in paths if set(outputs.CACHES).isdisjoint(path.split(".")))
        untied = (path for path in map(self._then.path, self._untied) if not self._is_excused(path))
        gaps = chain((Gap(path, _DIFFERS) for path in paths), (Gap(path, _UNTIED) for path in untied))
        return list(islice(gaps, _MOST_GAPS))

    def _compare_views(self, then: Table, now: Table, ours: np.ndarray, theirs: np.ndarray) -> None:
        """Note the views that a loader has parted from their array. The rows count from the start of each table."""
        rows = ours[(then.data[ours] < 0) & (now.data[theirs] >= 0)]
        indexes, firsts = np.unique(then.data[rows], return_index=True)
        for index, row in zip(indexes.tolist(), rows[firsts].tolist(), strict=True):
            view = self._saved.items[then.item].views[~index]
            if self._went_to_loader(view.base_item or then.item, view.base):
                self._untied.append(then.start + row)

    def _went_to_loader(self, item: str, index: int) -> bool:
        """Return True if a saved array lies in what a `load_state_dict` was given.

        Any other is restored in place, or is part of a value, such as a table of pandas, that shares only to save room.
        """
        tables = (table for table in self._then.tables if (table.item, table.type) == (item, "array"))
        node = next((table.start + int(row) for table in tables for row in np.flatnonzero(table.data == index)), None)
        while node is not None and self._then.table_of(node).type != "object":
            node = self._then.parent(node)
        return item != TRAINING_ITEM and node is not None and self._then[node].kind in LOADED

    def _is_identical(self, name: str, *spans: dict[str, tuple[int, int]]) -> bool:
        """Return True if the item is laid out as it was, and has the same plain values. That is the usual case."""
        graphs = self._then, self._now
        tables = [[table for table in graph.tables if table.item == name] for graph in graphs]
        if not tables[0] or [(_sort(one), one.size) for one in tables[0]] != [
            (_sort(one), one.size) for one in tables[1]
        ]:
            return False
        layouts = [_layout(graph, *its[name]) for graph, its in zip(graphs, spans, strict=True)]
        if not all(map(np.array_equal, *layouts)):
            return False
        pairs = list(zip(*tables, strict=True))
        if any(_differs(then, now, slice(None), slice(None)).any() for then, now in pairs if then.type in _PLAIN):
            return False
        if any(((then.data < 0) & (now.data >= 0)).any() for then, now in pairs if then.type == "array"):
            return False
        for then, now in (pair for pair in pairs if pair[0].type == "object"):
            self._entered(then, np.arange(then.start, then.span.stop), np.arange(now.start, now.span.stop))
        return True

    def _compare(self, pairs: np.ndarray, *, with_arrays: bool = False) -> None:
        starts = [np.array([table.start for table in graph.tables]) for graph in (self._then, self._now)]
        while pairs.size:
            pairs = pairs[:, ~self._is_met[pairs[0]]]
            pairs = pairs[:, np.unique(pairs[0], return_index=True)[1]]
            self._is_met[pairs[0]] = True
            which = [np.searchsorted(its, nodes, "right") - 1 for its, nodes in zip(starts, pairs, strict=True)]
            codes, below = which[0] * len(starts[1]) + which[1], [_NO_PAIRS]
            for code in np.unique(codes).tolist():
                then, now = divmod(code, len(starts[1]))
                ours, theirs = pairs[:, codes == code]
                below += self._of_tables(self._then.tables[then], self._now.tables[now], ours, theirs, with_arrays)
            pairs = np.concatenate(below, axis=1)

    def _of_tables(
        self, then: Table, now: Table, ours: np.ndarray, theirs: np.ndarray, with_arrays: bool
    ) -> Iterator[np.ndarray]:
        """Compare nodes of two tables, and yield the pairs of their children."""
        if then.type in _LIVE or now.type in _LIVE or ("object" in (then.type, now.type) and _sort(then) != _sort(now)):
            return
        if then.type != now.type or then.head.get("dtype") != now.head.get("dtype"):
            self._differing += ours.tolist()
        elif then.type in _PLAIN:
            self._differing += ours[_differs(then, now, ours - then.start, theirs - now.start)].tolist()
        elif then.type == "array" and with_arrays:
            self._differing += compress(ours.tolist(), map(self._is_other_array, ours.tolist(), theirs.tolist()))
        elif then.type == "array":
            self._compare_views(then, now, ours - then.start, theirs - now.start)
        elif then.type == "object":
            yield from self._children(*self._entered(then, ours, theirs, with_arrays))
        elif then.type in ("dict", "record"):
            is_alike = self._have_same_keys(then, now, ours, theirs)
            yield from self._children(ours[is_alike], theirs[is_alike])
            yield from map(self._by_key, ours[~is_alike].tolist(), theirs[~is_alike].tolist())
        elif then.type in PARENTS and then.type not in (
            "set",
            "frozenset",
        ):  # whose order is checked as they are filled
            yield from self._children(ours, theirs)

    def _entered(self, table: Table, ours: np.ndarray, theirs: np.ndarray, is_in_state: bool = False) -> np.ndarray:
        """Return those of these objects whose states are compared now."""
        if table.head["kind"] in _NOT_COMPARED or (
            table.head["kind"] in LOADED
            and table.head["class"].startswith(_TRUSTED)
            and table.head["kind"] != "declared"
        ):
            return _NO_PAIRS
        if table.head["kind"] not in LOADED or is_in_state:
            return np.array([ours, theirs])
        pairs = zip(ours.tolist(), theirs.tolist(), strict=True)
        self._loaded += (pair for pair in pairs if self._is_opaque(self._capture.walked.value(pair[1])))
        return _NO_PAIRS

    def _children(self, ours: np.ndarray, theirs: np.ndarray) -> Iterator[np.ndarray]:
        counts = [
            graph.first[nodes + 1] - graph.first[nodes] for graph, nodes in ((self._then, ours), (self._now, theirs))
        ]
        is_alike = counts[0] == counts[1]
        self._differing += ours[~is_alike].tolist()
        sizes = counts[0][is_alike]
        offsets = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        sides = ((self._then, ours[is_alike]), (self._now, theirs[is_alike]))
        yield np.array(
            [graph.cells[np.repeat(graph.first[nodes], sizes) + offsets] for graph, nodes in sides], np.int64
        )

    def _have_same_keys(self, then: Table, now: Table, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        if not (then.head.get("named") and now.head.get("named") and _sort(then) == _sort(now)):
            return np.full(len(ours), _sort(then) == _sort(now))
        names = [graph.cells[graph.first[nodes]] for graph, nodes in ((self._then, ours), (self._now, theirs))]
        _, firsts, which = np.unique(names[0].astype(np.int64) * self._now.size + names[1], True, True)
        alike = [self._then[int(ours[at])].keys() == self._now[int(theirs[at])].keys() for at in firsts]
        return np.array(alike)[which]

    def _by_key(self, then: int, now: int) -> np.ndarray:
        """Pair the children of two nodes by their keys.

        The restore has reported on the entries that only one side has.
        """
        ours, theirs = (
            dict(zip(node.keys(), node.values(), strict=True)) for node in (self._then[then], self._now[now])
        )
        return np.array([(node, theirs[key]) for key, node in ours.items() if key in theirs], np.int64).reshape(-1, 2).T

    def _is_other_array(self, then: int, now: int) -> bool:
        return digest_of_leaf(self._saved.leaf(self._then[then])) != digest_of_leaf(self._live.leaf(self._now[now]))


_PLAIN = (SCALARS - {"none"}) | {"bytearray"}
_TRUSTED = ("savegame.", "torch.")


def _sort(table: Table) -> tuple[Any, ...]:
    head = table.head
    return table.type, tuple(head.get("keys", ())), *map(head.get, ("kind", "dtype", "named", "attrs"))


def _layout(graph: Graph, low: int, high: int) -> list[np.ndarray]:
    """Return the sizes and the cells of an item's nodes, with -1 for those of other items."""
    cells = graph.cells[graph.first[low] : graph.first[high]] - low
    return [np.diff(graph.first[low : high + 1]), np.where((cells >= 0) & (cells < high - low), cells, -1)]


def _differs(then: Table, now: Table, ours: Any, theirs: Any) -> np.ndarray:
    """Compare rows of two tables of plain values, bit for bit."""
    if isinstance(then.data, np.ndarray) and then.data.dtype.char in "gG":  # long doubles have bytes of padding
        return np.fromiter(map(ne, map(repr, then.data[ours]), map(repr, now.data[theirs])), bool)
    if isinstance(then.data, np.ndarray):
        rows = [table.data[picks].view(f"V{table.data.itemsize}") for table, picks in ((then, ours), (now, theirs))]
        if then.data.itemsize in (1, 2, 4, 8):
            rows = [one.view(f"u{one.itemsize}") for one in rows]
        differs: np.ndarray = rows[0] != rows[1]
        return differs
    texts = [
        table.data if type(picks) is slice else map(table.data.__getitem__, picks.tolist())
        for table, picks in ((then, ours), (now, theirs))
    ]
    return np.fromiter(map(ne, *texts), bool)
