"""Saved items as a graph, whichever format they were written in, and the arrays that the graph refers to.

A *part* is a capture that was made on its own, such as in a worker process, and lies in an item as one node.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from savegame.arrays import Leaf, leaf_of
from savegame.errors import CorruptCheckpointError, SavegameError, raise_if_out_of_memory
from savegame.format import dtypes, limits, tables
from savegame.format.graph import LONGEST_PATH, Address, Graph, Node
from savegame.format.manifest import ROOT_ITEM, Item, OldTree, parse_graph
from savegame.format.paths import join
from savegame.format.specs import ArraySpec, field_of
from savegame.saved import memory, upgrade
from savegame.saved.parts import Part
from savegame.store import reader

PART = ""  # the name of the one item in the source of a part


class Source:
    """Items whose arrays lie in a checkpoint's folder, or in memory as `leaves`. `open` gives their graph."""

    def __init__(
        self,
        folder: reader.Folder | None,
        items: Mapping[str, Item],
        leaves: Mapping[str, Sequence[Leaf]] | None = None,
        graph: Graph | None = None,
    ) -> None:
        self.folder, self.items = folder, dict(items)
        self._stored = dict(items)  # `items` has the links and origins of format 3
        self._leaves = leaves
        # For a capture: the item and index of each array that health is judged by.
        self.weights: set[tuple[str, int]] = set()
        self._room = limits.memory_bytes()
        self._inner: dict[Graph, Source] = {}  # of the parts that `enter` has opened
        self._stacks: dict[tuple[str, int], Leaf] = {}
        if graph is not None:
            self.graph = graph

    @classmethod
    def of_part(cls, part: Part, name: str) -> Source:
        specs = [replace(spec, name=f"{name}.{spec.name}".rstrip(".")) for spec in part.item.arrays]
        return cls(None, {name: replace(part.item, arrays=specs)}, {name: part.leaves()})

    def __str__(self) -> str:
        return str(self.folder or "The saved state")

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Take any error in the block for damage. Well-formed nodes with senseless contents can raise anything."""
        try:
            yield
        except SavegameError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error, f"{self}: {what}")
            problem = f"{type(error).__name__}: {error!s:.400}"
            raise CorruptCheckpointError(f"{self}: {what} is malformed: {problem}") from error

    def open(self, names: Iterable[str]) -> Graph:
        """Read the structure of these items, and of those that they refer to. The result is also `graph`."""
        unread, sections = list(names), dict[str, tables.Section]()
        with self.blamed(", ".join(unread)):
            for name in unread:
                if name not in sections and name in self.items:
                    sections[name] = self._section(name)
                    unread += (other for other, _ in sections[name].references)
            self.graph = tables.assemble(sections)
        return self.graph

    def _section(self, name: str) -> tables.Section:
        item, read = self._stored[name], partial(self._column, name)
        if not isinstance(item.graph, OldTree):
            return tables.decode(item.graph, name, read, self.spend)
        section, self.items[name] = upgrade.translate(name, self._stored, partial(self.array, name), self.spend)
        return section

    def find(self, path: str) -> Node | None:
        """Return the node at a dotted path, having opened the item that the path begins with."""
        for name in sorted(self.items, key=lambda name: name != path):
            rest = path if name == ROOT_ITEM else path[len(name) + 1 :] if path.startswith(f"{name}.") else None
            if name == path or rest is not None:
                root = self.open([name]).root(name)
                with self.blamed(name):
                    if found := root if name == path else root.find(rest or "", self.enter):
                        return found
        return None

    def enter(self, node: Node) -> Node:
        """Return the state of an object, the value in a part, or else the node. `of` gives the source of that."""
        for _ in range(limits.DEPTH):  # a state may be another object, and a forged one may be itself
            if node.type == "part":
                inner = self.of(node).inside(node)
                node = self._inner.setdefault(inner.graph, inner).graph.root(PART)
            elif node.type == "object":
                node = node.state
        return node

    def of(self, node: Node) -> Source:
        """Return the source of a node: this one, or that of the part that `enter` found it in."""
        return self._inner.get(node.graph, self)

    def below(self, top: Node, path: str, *, widest: int | None = None) -> Iterator[tuple[str, Node]]:
        """Yield each node at and below `top` with its path, objects and parts as their states, and in order.

        A container is entered at the first place that holds it, unless it has more than `widest` entries and no names.
        """
        unvisited, seen = [(path, top)], set[tuple[Graph, int]]()
        while unvisited:
            path, node = unvisited.pop()
            node = self.enter(node)
            yield path, node
            is_wide = widest is not None and node.type in ("list", "tuple", "deque", "dict") and len(node) > widest
            is_wide = is_wide and not node.head.get("named")
            if (node.graph, node.number) not in seen and not is_wide and len(path) <= LONGEST_PATH:
                seen.add((node.graph, node.number))
                unvisited += ((join(path, key), child) for key, child in reversed(node.entries() or ()))

    def is_old(self, item: str) -> bool:
        return isinstance(self._stored[item].graph, OldTree)

    def is_matched_by_path(self, item: str) -> bool:
        """Return True for an item of format 1, which says nothing of which objects were one."""
        old = self._stored[item].graph
        return isinstance(old, OldTree) and old.origins is None

    def spend(self, nbytes: int) -> None:
        """Count memory that is out of proportion to the size of the files."""
        self._room -= nbytes
        if self._room < 0:
            raise MemoryError("it declares more values than this machine's memory can hold")

    def address(self, node: Node) -> Address:
        """Return where the array of this node is described."""
        index, item = int(node.data), self.items[node.table.item]
        if index >= 0 and not item.arrays[index].rows:
            return Address(node.table.item, index)
        return Address(node.table.item, index, int(node.table.ranks[node.number - node.table.start]))

    def spec(self, node: Node) -> ArraySpec:
        """Describe the array of this node. For a row of a stack, that is the row."""
        index, item = int(node.data), self.items[node.table.item]
        if index < 0:
            return item.views[~index].spec()
        spec = item.arrays[index]
        return replace(spec, shape=spec.shape[1:], rows=None) if spec.rows else spec

    def leaf(self, node: Node) -> Leaf:
        """Read the array of this node at once."""
        item, index, row = self.address(node)
        if index >= 0:
            return self._row(item, index, row)
        view = self.items[item].views[~index]
        base = self._row(item if view.base_item is None else view.base_item, view.base, view.base_row)
        return leaf_of(memory.views_of(base, view, [view.offsets[row or 0]])[0])

    def elements(self, nodes: Sequence[Node]) -> list[np.ndarray]:
        """Return the arrays of these nodes as NumPy arrays of raw elements, which needs no other library."""
        addresses = [self.address(node) for node in nodes]
        views = [self.items[item].views[~index] if index < 0 else None for item, index, _ in addresses]
        stored = [
            address if view is None else Address(view.base_item or address.item, view.base, view.base_row)
            for address, view in zip(addresses, views, strict=True)
        ]
        arrays = self.raw({(item, index) for item, index, _ in stored})
        found = [arrays[item, index] if row is None else arrays[item, index][row, ...] for item, index, row in stored]
        for at, view in enumerate(views):
            if view is not None:
                dtype, offset = f"V{dtypes.item_bytes(view.dtype)}", view.offsets[addresses[at].row or 0]
                found[at] = np.ndarray(view.shape, dtype, found[at], offset, view.strides).copy()
        return found

    def raw(self, wanted: Iterable[tuple[str, int]]) -> dict[tuple[str, int], np.ndarray]:
        """Read stored arrays, given by item and index, as raw elements."""
        indexes: dict[str, list[int]] = {}
        for item, index in wanted:
            indexes.setdefault(item, []).append(index)
        self.check(indexes, indexes)
        specs = {
            (item, index): self.items[item].arrays[index] for item, numbers in indexes.items() for index in numbers
        }
        arrays = {key: np.zeros(spec.shape, f"V{dtypes.item_bytes(spec.dtype)}") for key, spec in specs.items()}
        targets = {
            item: {index: leaf_of(arrays[item, index]) for index in numbers} for item, numbers in indexes.items()
        }
        self.read(targets, are_new=True)
        return arrays

    def _row(self, item: str, index: int, row: int | None) -> Leaf:
        if row is None:
            return self.array(item, index)
        if (item, index) not in self._stacks:
            self._stacks[item, index] = self.array(item, index)
        return leaf_of(self._stacks[item, index].value[row])

    def array(self, item: str, index: int) -> Leaf:
        """Return a stored array, read into new host memory unless it is in memory already."""
        if self._leaves is not None:
            return self._leaves[item][index]
        self.check({item: [index]}, {item: [index]})
        leaf = memory.new_leaf(self.items[item].arrays[index], "cpu")
        self.read({item: {index: leaf}}, are_new=True)
        return leaf

    def _column(self, item: str, index: int) -> np.ndarray:
        column: np.ndarray = self.array(item, index).value
        return column

    def check(self, indexes: Mapping[str, Any], on_host: Mapping[str, Any]) -> None:
        """Raise unless the files of these arrays are there, and those which need new memory on the host fit."""
        if self.folder is not None:
            reader.check_sizes(self.folder, self.items, indexes)
            reader.check_memory(self.folder, self.items, on_host)

    def read(self, targets: Mapping[str, Mapping[int, Leaf]], *, are_new: bool = False) -> None:
        """Fill the targets, which are given by item and index."""
        if self.folder is not None:
            return reader.read(self.folder, self.items, targets, are_new=are_new)
        assert self._leaves is not None
        for name, leaves in targets.items():
            for index, leaf in leaves.items():
                leaf.write(0, self._leaves[name][index].tobytes())

    def holds(self, item: str, spec: ArraySpec, leaf: Leaf) -> bool:
        """Return True if an array that was read in parts still has the saved bytes."""
        return self.folder is None or spec.parts is None or reader.holds(self.items[item], spec, leaf)

    def inside(self, node: Node) -> Source:
        """Return the opened source of a part, whose one item is named PART."""
        outer, info = self.items[node.table.item], node.info
        with self.blamed(node.table.item):
            indexes = self.arrays_of_part(node)
            new = {old: index for index, old in enumerate(indexes)}
            specs = [replace(outer.arrays[old], same=new.get(outer.arrays[old].same)) for old in indexes]  # type: ignore[arg-type]
            item = Item(info["old"], specs, outer.files) if "old" in info else parse_graph(info, specs, outer.files)
        leaves = self._leaves and {PART: [self._leaves[node.table.item][index] for index in indexes]}
        source = Source(self.folder, {PART: item}, leaves)
        source.open([PART])
        return source

    def arrays_of_part(self, node: Node) -> Sequence[int]:
        """Return the indexes that its arrays have in the item that it lies in."""
        if isinstance(node.info.get("old"), OldTree):
            return list(node.info["indexes"])
        first, count = (field_of(node.info, name, int) for name in ("first", "count"))
        if "old" in node.info or not 0 <= first <= first + count <= len(self.items[node.table.item].arrays):
            raise ValueError("a part has arrays that are not there")
        return range(first, first + count)

    def as_part(self) -> Part:
        """Read the whole of a source from `inside`. The result is in today's format."""
        item = self.items[PART]
        targets = {index: memory.new_leaf(spec, "cpu") for index, spec in enumerate(item.arrays)}
        self.check({PART: targets}, {PART: targets})
        self.read({PART: targets}, are_new=True)
        part = Part(replace(item, arrays=list(item.arrays), files=[]), [leaf.value for leaf in targets.values()])
        if isinstance(item.graph, OldTree):
            with self.blamed("a part"):
                part.item.graph = tables.encode(self.graph, PART, partial(_add_column, part))
        return part


def _add_column(part: Part, name: str, column: np.ndarray) -> int:
    leaf = leaf_of(column)
    part.item.arrays.append(ArraySpec(f"graph.{name}~{len(part.values)}", "numpy", leaf.dtype, leaf.shape))
    part.values.append(column)
    return len(part.values) - 1
