"""Makes the nodes of a graph from the JSON tree of one item of format 1 or 2."""

from __future__ import annotations

import base64
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from savegame.arrays import Leaf
from savegame.format import dtypes, trees
from savegame.format.graph import Table
from savegame.format.manifest import Item, OldTree
from savegame.format.tables import Section
from savegame.format.trees import Tree

OLD_ENV = "env of format 1"
_ROW_BITS = 32  # until the nodes are numbered, each is known by its table and its row
_NUMBERS = {"bool": np.bool_, "int": np.int64, "float": np.float64}
_IN_WORKER = re.compile(r"^.*?\.\$workers\.\d+")


def old_tree(item: Item) -> OldTree:
    if not isinstance(item.graph, OldTree):
        raise ValueError("items of different formats refer to each other")
    return item.graph


@dataclass
class _Rows:
    """A table that is being filled."""

    table: Table
    data: list[Any] = field(default_factory=list)
    children: list[Any] = field(default_factory=list)  # a list or an array for each row, or one array for all rows
    counts: list[int] = field(default_factory=list)


class Translation:
    """The nodes that one item's tree has given so far.

    Each method that makes nodes returns *handles*: a table and a row, or `~n` for the n-th reference.
    """

    def __init__(self, name: str, item: Item, read: Callable[[int], Leaf], spend: Callable[[int], None]) -> None:
        self._name, self._item, self.read, self._spend = name, item, read, spend
        self._tables: list[_Rows] = []
        self._by_head: dict[str, int] = {}
        self._ids: dict[int, tuple[int, int]] = {}  # by the first id: the first handle, and how many follow
        self._references: list[tuple[str, np.ndarray]] = []
        self._referred = 0
        self.in_workers = False

    def add(self, kind: str, head: dict[str, Any] | None = None, data: Any = None, children: Any = ()) -> int:
        """Add one node, and return its handle."""
        number = self._by_head.setdefault(repr((kind, head)), len(self._tables))
        if number == len(self._tables):
            self._tables.append(_Rows(Table(kind, self._name, head or {})))
        rows = self._tables[number]
        rows.data.append(data)
        rows.children.append(children)
        rows.counts.append(len(children))
        rows.table.size += 1
        return number << _ROW_BITS | rows.table.size - 1

    def _add_column(self, kind: str, head: Any, size: int, read: Callable[[], Any] = list, fields: Any = ()) -> Any:
        """Add a whole table, and return its handles. `fields` has an array of handles for each child."""
        children = [np.stack(fields, 1).ravel()] if len(fields) else []
        self._tables.append(_Rows(Table(kind, self._name, head, size, 0, read), [], children, [len(fields)] * size))
        return (len(self._tables) - 1 << _ROW_BITS) + np.arange(size)

    def refer(self, item: str, ids: Any) -> Any:
        """Return handles for the objects that had these ids in an item."""
        self._references.append((item, np.array(ids, np.int64, ndmin=1)))
        self._referred += np.size(ids)
        return ~np.arange(self._referred - np.size(ids), self._referred)

    def named_dict(self, entries: Mapping[str, int]) -> int:
        return self.add("dict", {"named": True}, None, [self._names(list(entries)), *entries.values()])

    def _names(self, keys: list[Any]) -> int:
        return self.add("tuple", None, None, [self.node(key) for key in keys])

    def node(self, tree: Tree) -> int:
        """Translate a tree, and return the handle of its root."""
        if type(tree) is list:
            return self.add("list", None, None, self._values(tree))
        if type(tree) is not dict:
            return self._scalar(tree)
        handle = self._tagged(tree, tree["t"])
        if "id" in tree:
            self._ids.setdefault(tree["id"], (handle, 1))
        return handle

    def _scalar(self, value: Any) -> int:
        is_big = type(value) is int and not -(1 << 63) <= value < 1 << 63
        return self.add("none" if value is None else "bigint" if is_big else type(value).__name__, None, value)

    def _tagged(self, tree: Tree, tag: str) -> int:
        inner = tree.get("v")
        if tag in _DECODERS:
            return self._scalar(_DECODERS[tag](inner))
        if tag in ("bytes", "bytearray") and type(inner) is str:
            return self.add(tag, None, base64.b64decode(inner))
        if tag in ("bytes", "bytearray"):
            self._spend(self._item.arrays[inner["i"]].nbytes)
            return int(self._add_column(tag, {}, 1, lambda: [self.read(inner["i"]).tobytes().tobytes()])[0])
        if tag == "scalar":
            value = np.frombuffer(bytearray.fromhex(inner), dtypes.numpy_dtype(tree["dtype"])).reshape(1)
            return self.add("scalar", {"dtype": tree["dtype"]}, value)
        if tag == "array":
            return self.add("array", None, tree["i"])
        if tag == "ref":
            return int(self.refer(tree.get("item", self._name), tree["to"])[0])
        if tag == "keep":
            info = {name: tree[name] for name in ("code", "output", "new") if name in tree}
            return (
                self.add("pointer", {"kind": "method"}, info, [self.node(inner)])
                if inner
                else self.add("keep", None, info)
            )
        return self._compound(tree, tag, inner)

    def _compound(self, tree: Tree, tag: str, inner: Any) -> int:
        if tag == "record":
            head = {"class": tree["class"], "kind": tree["kind"], "keys": list(map(str, tree["k"]))}
            return self.add("record", head, None, self._values(inner))
        if tag == "enum":
            return self.add("enum", {"class": tree["class"]}, {"name": tree["name"]}, [self.node(inner)])
        if tag == "value":
            is_many = tree["class"] in trees.VALUES_OF_MANY and type(inner) is list
            return self.add("value", {"class": tree["class"]}, None, self._values(inner if is_many else [inner]))
        if tag == "generator":
            return self.add("object", {"kind": "generator", "class": tree["kind"]}, None, [self.node(inner)])
        if tag == "object":
            return self._object(tree)
        if tag == "part":
            return self._part(tree)
        if tag == "columns":
            return self.add("list", None, None, self._values(tree))
        return self._container(tree, tag)

    def _object(self, tree: Tree) -> int:
        is_old_env = tree["kind"] == "env" and old_tree(self._item).origins is None
        outer, self.in_workers = self.in_workers, tree["kind"] == "workers"
        state, self.in_workers = self.node(tree["v"]), outer
        head = {"kind": OLD_ENV if is_old_env else tree["kind"], "class": tree["class"]}
        return self.add("object", head, tree.get("info"), [state])

    def _part(self, tree: Tree) -> int:
        indexes = sorted(trees.arrays_in(tree))
        new = {old: index for index, old in enumerate(indexes)}
        tree = _copied(tree)
        for array in [node for node in trees.walk(tree) if node["t"] == "array"]:
            array["i"] = new[array["i"]]
        origins = {
            _IN_WORKER.sub("env", home) if self.in_workers else home: mark for home, mark in tree["origins"].items()
        }
        return self.add(
            "part", None, {"old": OldTree(tree["v"], tree["far"], origins, tree["links"]), "indexes": indexes}
        )

    def _container(self, tree: Tree, tag: str) -> int:
        head = {
            name: tree[name] for name in ("class", "maxlen", "factory", "self", "shape") if tree.get(name) is not None
        }
        children = self._values(tree["v"])
        if tag == "dict":
            children = np.stack([self._values(tree["k"]), children], 1).ravel()
        attributes = {key: self.node(child) for key, child in trees.children(tree.get("attrs")) or ()}
        if tree.get("code"):
            attributes["default_factory"] = self.add("keep", None, {"code": tree["code"]})
        if attributes:
            head["attrs"], children = True, [*children, self.named_dict(attributes)]
        return self.add(tag, head, None, children)

    def _values(self, tree: Tree) -> Any:
        """Return the handles of a sequence."""
        if type(tree) is list:
            return [self.node(child) for child in tree]
        handles = self._column(tree, tree["of"], tree["n"], tree["v"])
        if "id" in tree and len(handles):
            self._ids.setdefault(tree["id"], (int(handles[0]), len(handles)))
        return handles

    def _column(self, tree: Tree, form: str, size: int, inner: Any) -> Any:
        if form == "nodes" or not size:
            return self._values(inner if size else [])
        if form == "none":
            return self._add_column("none", {}, size)
        if form == "arrays":
            return self._add_column("array", {}, size, lambda: np.full(size, inner["i"]))
        if form in ("numbers", "scalars"):
            dtype = self._item.arrays[inner["i"]].dtype
            kind = "scalar" if form == "scalars" else {"bool": "bool", "int64": "int", "float64": "float"}[dtype]
            head = {"dtype": dtype} if form == "scalars" else {}
            return self._add_column(kind, head, size, lambda: self.read(inner["i"]).value)
        if form == "refs":
            return self.refer(tree.get("item", self._name), self.read(inner["i"]).value)
        fields = [self._values(child) for child in inner]
        if form == "union":
            tags, handles = self.read(tree["k"]["i"]).value, np.full(size, -1 << 62)
            for tag, variant in enumerate(fields):
                handles[tags == tag] = variant
            return handles
        if form == "dict":
            return self._add_column(
                "dict", {"named": True}, size, list, [np.full(size, self._names(tree["k"])), *fields]
            )
        head = (
            {"class": tree["class"], "kind": tree["kind"], "keys": list(map(str, tree["k"]))}
            if form == "record"
            else {}
        )
        return self._add_column(form, head, size, list, fields)

    def section(self, root: int) -> Section:
        """Number the nodes, and resolve the references within the item."""
        size = 0
        for rows in self._tables:
            rows.table.start, size = size, size + rows.table.size
            if rows.data:
                rows.table.read = _reader(rows)
        self._starts = np.array([rows.table.start for rows in self._tables], np.int64)
        pieces = (np.asarray(group, np.int64) for rows in self._tables for group in rows.children if len(group))
        handles = np.concatenate([[root], *pieces])
        targets, references = [np.zeros(0, np.int64)], list[tuple[str, np.ndarray]]()
        for item, ids in self._references:
            if item == self._name:
                targets.append(self.numbers(ids))
            else:
                targets.append(size + sum(len(group) for _, group in references) + np.arange(len(ids)))
                references.append((item, ids))
        cells, is_reference = self._numbered(np.maximum(handles, 0)), handles < 0
        cells[is_reference] = np.concatenate(targets)[~handles[is_reference]]
        counts = np.array([count for rows in self._tables for count in rows.counts], np.int64)
        return Section([rows.table for rows in self._tables], counts, cells, references, self.numbers)

    def _numbered(self, handles: np.ndarray) -> np.ndarray:
        numbers: np.ndarray = self._starts[handles >> _ROW_BITS] + (handles & (1 << _ROW_BITS) - 1)
        return numbers

    @cached_property
    def _known_ids(self) -> np.ndarray:
        return np.array([(first, *self._ids[first]) for first in sorted(self._ids)], np.int64).reshape(-1, 3)

    def numbers(self, ids: np.ndarray) -> np.ndarray:
        """Return the nodes that had these ids."""
        places = np.searchsorted(self._known_ids[:, 0], ids, "right") - 1
        if len(ids) and (places.min() < 0 or (ids >= self._known_ids[places, 0] + self._known_ids[places, 2]).any()):
            raise ValueError("a reference points to an object that is not there")
        return self._numbered(self._known_ids[places, 1] + ids - self._known_ids[places, 0])


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack("<d", bytes.fromhex(text))[0],
    "str": lambda text: bytes.fromhex(text).decode("utf-32-le", "surrogatepass"),
}


def _reader(rows: _Rows) -> Callable[[], Any]:
    kind, data = rows.table.type, rows.data
    if kind == "scalar":
        return lambda: np.concatenate(data).astype(data[0].dtype)
    return (lambda: np.array(data, _NUMBERS.get(kind, np.int64))) if kind in (*_NUMBERS, "array") else lambda: data


def _copied(tree: Tree) -> Tree:
    if type(tree) is dict:
        return {name: _copied(inner) for name, inner in tree.items()}
    return [_copied(inner) for inner in tree] if type(tree) is list else tree
