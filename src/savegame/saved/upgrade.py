"""Translates the JSON trees of formats 1 and 2 into the tables of today, once, as an item is read.

Two things are left for the restore, since they need live objects. An item of format 1 is matched by path alone, and
its envs get the kind OLD_ENV, which `old_envs.py` reads.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from savegame.arrays import Leaf
from savegame.format import limits, trees
from savegame.format.manifest import TRAINING_ITEM, Gap, Item
from savegame.format.paths import above, join
from savegame.format.sharing import Link
from savegame.format.tables import Section
from savegame.format.trees import Tree, tag_of
from savegame.saved.translation import Translation, old_tree
from savegame.store import blobs

_NOT_CONTENT = {"id", "to", "item", "info", "new", "origins", "links"}


def translate(
    name: str, items: Mapping[str, Item], read: Callable[[int], Leaf], spend: Callable[[int], None]
) -> tuple[Section, Item]:
    """Return the nodes of an item, and the item with its origins and links in today's form."""
    item = items[name]
    old = old_tree(item)
    nodes = Translation(name, item, read, spend)
    columns = (node for node in trees.walk([old.tree, old.far], parts=False) if node["t"] == "columns")
    spend(sum(node["n"] for node in columns) * limits.NODE_BYTES)
    gaps = list(item.gaps)
    if name == TRAINING_ITEM and tag_of(old.tree) == "object":
        gaps += _Training(nodes, items).translate(old.tree)
        root = nodes.add("none")
    else:
        root = nodes.node(old.tree)
    for tree in old.far:
        nodes.node(tree)
    section = nodes.section(root)
    marks = {home: mark for home, mark in (old.origins or {}).items() if type(mark) is not int}
    ids = {home: mark for home, mark in (old.origins or {}).items() if type(mark) is int}
    marks.update(zip(ids, section.numbers(np.array(list(ids.values()), np.int64)).tolist(), strict=True))
    return section, replace(item, gaps=gaps, origins=marks, links=list(_links(name, items)))


def _links(name: str, items: Mapping[str, Item]) -> Iterator[Link]:
    """Yield an item's links in today's form, which names arrays by index and row, and not by id."""
    found: dict[str, list[tuple[int, int, int | None]]] = {}

    def locate(item: str, number: int) -> tuple[int, int | None]:
        """Return the index and the row of the array that had this id."""
        if item not in found:
            old = old_tree(items[item])
            nodes = (node for node in trees.walk([old.tree, old.far], parts=False) if "id" in node)
            arrays = (node for node in nodes if node["t"] == "array" or node.get("of") == "arrays")
            found[item] = sorted((node["id"], node.get("v", node)["i"], node.get("n", 0)) for node in arrays)
        first, index, rows = found[item][bisect_right(found[item], (number + 1,)) - 1]
        if not first <= number < first + (rows or 1):
            raise ValueError("a link points to an array that is not there")
        return index, number - first if rows else None

    for number, item, leader, *layout in old_tree(items[name]).links:
        if item is None or item in items:
            yield Link(*locate(name, number), item, *locate(name if item is None else item, leader), *layout)


class _Training:
    """The translation of format 2's record of what training did. That had one dict for all extras, by whole paths."""

    def __init__(self, nodes: Translation, items: Mapping[str, Item]) -> None:
        self._nodes, self._items = nodes, items
        self._owners: dict[str, tuple[str, int]] = {}  # the item and id of each module, optimizer and array, by path
        self._extras: dict[tuple[str, str], tuple[dict[str, int], dict[str, Any]]] = {}  # by owner's path and kind
        self._gaps: list[Gap] = []

    def translate(self, tree: Tree) -> list[Gap]:
        """Add the extras, and return a gap for each value whose object cannot be told."""
        saved = {name: dict(trees.children(inner) or ()) for name, inner in trees.children(tree) or ()}
        for name, item in self._items.items():
            roots = (
                [*saved["attributes"].items(), *saved["parameters"].items()]
                if name == TRAINING_ITEM
                else [(name, old_tree(item).tree)]
            )
            self._find_owners(
                name, roots + [(f"{name}.$far.{index}", far) for index, far in enumerate(old_tree(item).far)]
            )
        info, has_far = tree["info"], bool(old_tree(self._items[TRAINING_ITEM]).far)
        for kind, entries in saved.items():
            for path, value in entries.items():
                found, its_info, below = self._place(path, kind)
                found[below] = self._nodes.node(value)
                is_same = kind == "attributes" and path not in info["changed"] and not has_far
                if is_same and self._digest(value) == info["first"].get(path):
                    its_info.setdefault("first", {})[below] = [None, True]
        self._translate_info(info)
        for (path, kind), (entries, its_info) in self._extras.items():
            if path in self._owners:
                owner = int(self._nodes.refer(*self._owners[path])[0])
                self._nodes.add("extras", {"kind": kind}, its_info, [owner, self._nodes.named_dict(entries)])
        return self._gaps

    def _translate_info(self, info: dict[str, Any]) -> None:
        for name, kind, new_name in (
            ("buffers", "attributes", "buffers"),
            ("deleted", "attributes", "deleted"),
            ("no_gradient", "gradients", "unused"),
        ):
            for path in info[name]:
                _, its_info, below = self._place(path, kind)
                its_info.setdefault(new_name, []).append(below)
        for path in info["spent"]:
            self._place(f"{path}.grad", "gradients")[1]["spent"] = True
        for path, name in info["classes"].items():
            _, its_info, below = self._place(path, "attributes")
            its_info.setdefault("classes", {})[below.rpartition(".")[0]] = name

    def _place(self, path: str, kind: str) -> tuple[dict[str, int], dict[str, Any], str]:
        """Return the entries and the info of the extras that a path belongs to, and the path below their object."""
        owner = next((higher for higher in above(path) if higher in self._owners), "")
        if not owner:
            self._gaps.append(Gap(path, "was saved in format 2 for an object that cannot be told"))
        return *self._extras.setdefault((owner, kind), ({}, {})), path[len(owner) + 1 :]

    def _find_owners(self, item: str, unvisited: list[tuple[str, Tree]]) -> None:
        """Note the path of each module, optimizer and array in these trees."""
        for path, tree in unvisited:
            tag = tag_of(tree)
            if tag == "array" or (tag == "object" and tree["kind"] in ("module", "optimizer")):
                if "id" in tree:
                    self._owners.setdefault(path, (item, tree["id"]))
            elif tag != "part":
                pairs = enumerate(trees.children(tree) or ())
                unvisited += ((join(path, _label(key, position)), child) for position, (key, child) in pairs)

    def _digest(self, top: Tree) -> str:
        """Return what format 2 compared an attribute with its start by."""
        state, stack = xxhash.xxh3_64(), [top]
        while stack:
            tree = stack.pop()
            if type(tree) is list:
                state.update(b"[%d" % len(tree))
                stack += tree
            elif type(tree) is not dict:
                state.update(ascii(tree).encode())
            elif tree["t"] == "array":
                leaf = self._nodes.read(tree["i"])
                state.update(ascii((leaf.dtype, leaf.shape)).encode())
                for chunk in blobs.chunks_of(leaf, 0, leaf.nbytes) if leaf.nbytes else ():
                    state.update(chunk.data)
            elif tree["t"] in ("set", "frozenset") and type(tree["v"]) is list:
                stack.append(sorted(map(self._digest, tree["v"])))
            else:
                stack += (tree[name] for name in sorted(tree.keys() - _NOT_CONTENT))
        return state.hexdigest()


def _label(key: Tree, position: int) -> Any:
    if tag_of(key) == "enum":
        return f"{key['class'].rpartition(':')[2].rpartition('.')[2]}.{key['name']}"
    if tag_of(key) == "tuple" and type(key["v"]) is list:
        return tuple(_label(inner, position) for inner in key["v"])
    return key if tag_of(key) == "plain" else f"#{position}"
