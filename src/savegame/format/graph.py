"""Saved values in memory: a graph whose nodes are kept in tables.

Every value is a *node*, with a number. A *table* holds nodes of one type, numbered in a row. A container's node has a
*cell* for each of its children, which holds that child's number. For `{"rows": [(0.5, None), (1.5, None)]}`:

    table   nodes   data        cells
    dict    0                   [2, 1]         the tuple of its keys, and then its values
    list    1                   [3, 4]
    tuple   2 3 4               [5] [6, 8] [7, 9]
    str     5       "rows"
    float   6 7     0.5 1.5
    none    8 9

An object that is held in two places is one node, whose number is in two cells. So cycles and deep chains need nothing
special, and whole tables are read and written at once. `Node` is a view for looking at one value at a time.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from savegame.format.paths import join

SCALARS = frozenset(("none", "bool", "int", "bigint", "float", "str", "bytes", "scalar"))
LEAVES = SCALARS | {"bytearray", "array", "keep", "mapped", "part"}
SEQUENCES = frozenset(("list", "tuple", "deque", "set", "frozenset", "objects"))
PARENTS = SEQUENCES | {"dict", "record", "enum", "value", "object", "pointer", "extras"}

LONGEST_PATH = 400  # characters; a node that lies deeper is named by its number
NOT_PLAIN: Any = type("NotPlain", (), {"__repr__": lambda self: "NOT_PLAIN"})()

_MOST_NESTED = 16  # objects, each of which is the state of the one before
_MOST_IN_A_KEY = 64


@dataclass(eq=False)
class Table:
    """Nodes of one type in one item. `head` has what they share, such as their class."""

    type: str
    item: str
    head: dict[str, Any] = field(default_factory=dict)
    size: int = 0
    start: int = 0  # the number of its first node
    read: Callable[[], Any] = list

    @cached_property
    def data(self) -> Any:
        """A value for each row, as an array or a list. It is read at first use."""
        return self.read()

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    @cached_property
    def ranks(self) -> np.ndarray:
        """For a table of arrays: how many earlier rows have the same index, which is the row's place in a stack."""
        order = np.argsort(self.data, kind="stable")
        ordered = self.data[order]
        ranks = np.empty(self.size, np.int64)
        ranks[order] = np.arange(self.size) - np.searchsorted(ordered, ordered)
        return ranks


class Address(NamedTuple):
    """Where an array is described: in an item's `arrays`, or at `~index` in its `views` if the index is negative."""

    item: str
    index: int  # type: ignore[assignment]
    row: int | None = None  # of a stack, or of a view that stands for several


class Graph:
    """The nodes of some items. Node `n` has the cells from `first[n]` up to `first[n + 1]`."""

    def __init__(self, tables: list[Table], first: np.ndarray, cells: np.ndarray, roots: dict[str, int]) -> None:
        self.tables, self.first, self.cells, self.roots = tables, first, cells, roots
        self.size = len(first) - 1
        self._starts = [table.start for table in tables]
        self._first, self._cells = first.data, cells.data  # they are indexed ten times as fast
        self._labels: dict[int, Any] = {}
        self.set_titles({})

    def set_titles(self, titles: dict[str, str]) -> None:
        """Say what the paths in some items begin with, in place of their names."""
        self.titles = titles
        self.paths = {node: titles.get(name, name) for name, node in reversed(self.roots.items())}  # known so far

    def __getitem__(self, number: int) -> Node:
        return Node(self, number, self.table_of(number))

    def root(self, item: str) -> Node:
        return self[self.roots[item]]

    def table_of(self, number: int) -> Table:
        return self.tables[bisect.bisect_right(self._starts, number) - 1]

    def children(self, number: int) -> list[int]:
        """Return the numbers in a node's cells."""
        return self._cells[self._first[number] : self._first[number + 1]].tolist()

    def count(self, number: int) -> int:
        """Return how many cells a node has."""
        return self._first[number + 1] - self._first[number]

    def nodes_of(self, *types: str, item: str | None = None) -> Iterator[Node]:
        """Yield each node of these types."""
        for table in self.tables:
            if table.type in types and item in (None, table.item):
                yield from (Node(self, number, table) for number in range(table.start, table.start + table.size))

    def mask(self, types: Collection[str]) -> np.ndarray:
        """Return an array that tells for each node whether it is of one of these types."""
        chosen = np.array([table.type in types for table in self.tables], bool)
        return np.repeat(chosen, [table.size for table in self.tables])

    def places_of(self, numbers: np.ndarray) -> tuple[slice | np.ndarray, np.ndarray]:
        """Return where the cells of these ascending nodes lie, and how many each has."""
        low, high = int(numbers[0]), int(numbers[-1]) + 1
        if high - low == len(numbers):
            return slice(self._first[low], self._first[high]), np.diff(self.first[low : high + 1])
        starts = self.first[numbers]
        counts = self.first[numbers + 1] - starts
        ends = np.cumsum(counts)
        return np.repeat(starts - ends + counts, counts) + np.arange(ends[-1]), counts

    def spread(self, seeds: np.ndarray, reached: np.ndarray, stops: np.ndarray | None = None) -> list[int]:
        """Set `reached` for all that lies below the seeds, and return the nodes of `stops` at which that ended."""
        stopped: list[int] = []
        for level in self._levels(seeds, reached, stops):
            if stops is not None:
                stopped += level[stops[level]].tolist()
        return stopped

    def _levels(self, seeds: np.ndarray, reached: np.ndarray, stops: np.ndarray | None) -> Iterator[np.ndarray]:
        """Yield the nodes that are reached for the first time, nearest first."""
        parents = self._has_children if stops is None else self._has_children & ~stops
        frontier = _distinct(seeds)
        while len(frontier):
            below = self.cells[self.places_of(frontier)[0]]
            level = below[~reached[below]]
            reached[level] = True
            yield level
            frontier = _distinct(level[parents[level]])

    @cached_property
    def _has_children(self) -> np.ndarray:
        return self.first[1:] > self.first[:-1]

    def ancestors(self, seeds: Iterable[int]) -> set[int]:
        """Return the seeds, and every node from which one of them is reached."""
        found = set(seeds)
        wanted = self._has_children.copy()
        wanted[list(found)] = True
        places = np.flatnonzero(wanted[self.cells])
        children = self.cells[places]
        holder = np.full(self.size, -1)  # the place of one cell that holds the node; most have only that
        holder[children] = places
        others = np.flatnonzero(holder[children] != places)
        others = others[np.argsort(children[others], kind="stable")]
        shared, shared_places, holders = children[others].data, places[others].data, holder.data
        unvisited = list(found)
        while unvisited:
            node = unvisited.pop()
            more = shared_places[bisect.bisect_left(shared, node) : bisect.bisect_right(shared, node)]
            for place in (holders[node], *more):
                if place >= 0 and (owner := self.owner_of(place)) not in found:
                    found.add(owner)
                    unvisited.append(owner)
        return found

    def owner_of(self, place: int) -> int:
        """Return the node that has the cell at this place."""
        return bisect.bisect_right(self._first, place) - 1

    @cached_property
    def homes(self) -> Any:
        """For each node, the place of the cell that names it: the first one on the way from the roots, or -1."""
        homes, reached = np.full(self.size, -1), np.zeros(self.size, bool)
        for seeds in (list(self.roots.values()), [node.number for node in self.nodes_of("extras")]):
            frontier = np.array(sorted(set(seeds)), np.int64)
            reached[frontier] = True
            while len(frontier):
                places = self.places_of(frontier)[0]
                places = np.arange(places.start, places.stop) if isinstance(places, slice) else places
                places = places[~reached[self.cells[places]]][::-1]
                level = self.cells[places]
                homes[level], reached[level] = places, True
                frontier = _distinct(level[self._has_children[level]])
        return homes

    def parent(self, number: int) -> int | None:
        place = int(self.homes[number])
        return None if place < 0 else self.owner_of(place)

    def path(self, number: int) -> str:
        """Return the dotted path of a node. A node that is held in several places has the path of one."""
        chain: list[tuple[int, int, int]] = []
        while number not in self.paths:
            place = int(self.homes[number])
            owner = self.owner_of(place) if place >= 0 else self._named_after(number, chain)
            if owner is not None:
                chain.append((number, owner, place))
                number = owner
        path = self.paths[number]
        for number, owner, place in reversed(chain):
            if place >= 0:
                path = join(path, self._label(owner, place - self._first[owner]))
            if len(path) > LONGEST_PATH:
                path = f"{self.table_of(number).item}.$far.{number}"
            self.paths[number] = path
        return path

    def _named_after(self, number: int, chain: list[tuple[int, int, int]]) -> int | None:
        """Return the node whose path a node without a holder takes, or else give it a path of its own."""
        table = self.table_of(number)
        if table.head.get("kind") == "census":  # its entries have whole paths as their keys
            self.paths[number] = ""
            return None
        if table.type == "extras" and all(number != seen for seen, _, _ in chain):
            return self._cells[self._first[number]]
        self.paths[number] = table.item
        return None

    def _label(self, owner: int, position: int) -> Any:
        """Return what the cell at this position of a node adds to a path."""
        table = self.table_of(owner)
        if table.type in ("object", "extras") or ("attrs" in table.head and position == self.count(owner) - 1):
            return ""
        if table.type == "pointer":
            return "__self__"
        if table.type != "dict":
            return table.head["keys"][position] if "keys" in table.head else position
        if not table.head.get("named"):
            key = self[self._cells[self._first[owner] + position - position % 2]]
            return key.label(position // 2) if position % 2 else f"keys.{position // 2}"
        if owner not in self._labels:
            self._labels[owner] = ["keys", *self[owner].keys()]
        return self._labels[owner][position]


def _distinct(numbers: np.ndarray) -> np.ndarray:
    """Return these numbers sorted, each once. Mostly they are that already."""
    if len(numbers) < 2 or (numbers[1:] > numbers[:-1]).all():
        return numbers
    ordered = np.sort(numbers)  # `np.unique` hashes, which takes ten times as long
    distinct: np.ndarray = ordered[np.r_[True, ordered[1:] != ordered[:-1]]]
    return distinct


class Node(NamedTuple):
    """One saved value."""

    graph: Graph
    number: int
    table: Table

    @property
    def type(self) -> str:
        return self.table.type

    @property
    def head(self) -> dict[str, Any]:
        return self.table.head

    @property
    def kind(self) -> str | None:
        """The name of the kind that saved an object, such as "module"."""
        return self.table.head["kind"] if self.table.type == "object" else None

    @property
    def class_name(self) -> str:
        return str(self.table.head.get("class", ""))

    @property
    def data(self) -> Any:
        return self.table.data[self.number - self.table.start]

    @property
    def info(self) -> dict[str, Any]:
        """What an object, a pointer or a value that stays live has beside its children."""
        info: dict[str, Any] = (self.table.data and self.data) or {}
        return info

    @property
    def path(self) -> str:
        return self.graph.path(self.number)

    @property
    def state(self) -> Node:
        """The first child, which is the state of an object."""
        return self.graph[self.graph.children(self.number)[0]]

    def __len__(self) -> int:
        """Return how many elements or entries it has."""
        count = self.graph.count(self.number) - ("attrs" in self.table.head)
        if self.table.type != "dict":
            return count
        return count - 1 if self.table.head.get("named") else count // 2

    def __bool__(self) -> bool:
        return True

    def positions(self) -> range:
        """Return which of its cells hold its elements, or the values of a dict."""
        stop = self.graph.count(self.number) - ("attrs" in self.table.head)
        if self.table.type != "dict":
            return range(stop)
        return range(1, stop, 1 if self.table.head.get("named") else 2)

    def values(self) -> list[int]:
        """Return the numbers of its elements, or of the values of a dict."""
        positions = self.positions()
        return self.graph.children(self.number)[positions.start : positions.stop : positions.step]

    def keys(self) -> Any:
        """Return a label for each of its values: an index, a field's name, or a dict's key as `label` gives it."""
        if self.table.type != "dict":
            return self.table.head.get("keys") or range(len(self))
        children = self.graph.children(self.number)
        if not self.table.head.get("named"):
            return [self.graph[key].label(position) for position, key in enumerate(children[: 2 * len(self) : 2])]
        names = self.graph.children(children[0])
        table = self.graph.table_of(min(names, default=0))
        if table.type == "str" and max(names, default=0) < table.start + table.size:
            return [table.data[name - table.start] for name in names]
        return [self.graph[name].plain() for name in names]

    def entries(self) -> list[tuple[Any, Node]] | None:
        """Return the labels and nodes in a container or in an object's state, or None if it is no container."""
        node = self
        for _ in range(_MOST_NESTED):  # a state may be another object, and a forged one may be itself
            node = node.state if node.type == "object" else node
        if node.type not in ("list", "tuple", "deque", "dict", "record"):
            return None
        return list(zip(node.keys(), map(self.graph.__getitem__, node.values()), strict=True))

    def find(self, path: str, enter: Callable[[Node], Node] = lambda node: node) -> Node | None:
        """Return the node at a dotted path below this one. Keys may hold dots. `enter` is applied on the way."""
        unsearched = [(self, path)]
        while unsearched:
            node, rest = unsearched.pop()
            for key, child in enter(node)._starting(rest):
                if len(key) == len(rest):
                    return child
                unsearched.append((child, rest[len(key) + 1 :]))
        return None

    def _starting(self, path: str) -> list[tuple[str, Node]]:
        """Return the entries whose label the path begins with."""
        head = path.partition(".")[0]
        if self.type in ("list", "deque"):
            is_index = head.isascii() and head.isdigit() and len(head) < 20 and int(head) < len(self)
            return [(head, self.graph[self.values()[int(head)]])] if is_index else []
        entries = ((str(key), child) for key, child in self.entries() or ())
        return [(key, child) for key, child in entries if f"{path}.".startswith(f"{key}.")]

    def plain(self) -> Any:
        """Return the value of a scalar, or of a small tuple or list of such values. Otherwise return NOT_PLAIN."""
        return self._plain([_MOST_IN_A_KEY])

    def _plain(self, budget: list[int]) -> Any:
        kind = self.table.type
        if kind in ("bool", "int", "float"):
            return self.data.item()
        if kind in SCALARS:
            return None if kind == "none" else self.data
        if kind not in ("tuple", "list") or len(self) > budget[0]:
            return NOT_PLAIN
        budget[0] -= len(self)
        values = [self.graph[child]._plain(budget) for child in self.values()]
        if any(value is NOT_PLAIN for value in values):
            return NOT_PLAIN
        return tuple(values) if kind == "tuple" else values

    def label(self, position: int) -> Any:
        """Return what this key of a dict is called in paths. An object has no name, so it goes by its position."""
        if self.type == "enum":
            return f"{self.class_name.rpartition(':')[2].rpartition('.')[2]}.{self.info['name']}"
        value = NOT_PLAIN if self.type == "list" else self.plain()
        return f"#{position}" if value is NOT_PLAIN else value
