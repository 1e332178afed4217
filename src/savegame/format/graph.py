"""Finds the nodes that references point to. An object that is held in several places has one node, with an `id`."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import Any

from savegame.format import nodes
from savegame.format.manifest import Item
from savegame.format.nodes import Node


class Index:
    """The nodes of one item by their ids. A column's `id` is that of its first row, and the other rows follow."""

    def __init__(self, tree: Node, far: list[Node]) -> None:
        self._nodes: dict[int, Node] = {}
        for node in nodes.walk([tree, far], parts=False):
            if "id" in node:
                self._nodes.setdefault(node["id"], node)
        self.starts = sorted(self._nodes)

    def locate(self, number: int) -> tuple[Node, int | None]:
        """The node with this id, and the row if it is a column. Raises ValueError if there is none."""
        position = bisect.bisect_right(self.starts, number) - 1
        node: Node = self._nodes[self.starts[position]] if position >= 0 else {"t": "", "id": -1}
        if node["t"] == "columns" and number < node["id"] + node["n"]:
            return node, number - node["id"]
        if position < 0 or node["id"] != number:
            raise ValueError(f"a reference points to the object {number}, which is not there")
        return node, None


def follow(items: Mapping[str, Item], name: str, node: Node) -> tuple[str, Node]:
    """The item and node that `node`, of item `name`, stands for. Itself unless it refers to a node of its own."""
    if nodes.tag_of(node) != "ref" or (item := items.get(node.get("item", name))) is None:
        return name, node
    for found in nodes.walk([item.far, item.tree], parts=False):
        if found.get("id") == node["to"] and found["t"] != "columns":
            return node.get("item", name), found
    return name, node


def find(items: Mapping[str, Item], name: str, node: Node, path: str) -> tuple[str, Node] | None:
    """The item and node at a dotted path below `node`. Keys may hold dots themselves."""
    name, node = follow(items, name, node)
    for key, child in nodes.children(node) or ():
        if str(key) == path:
            found: tuple[str, Any] | None = name, child
        else:
            found = find(items, name, child, path[len(str(key)) + 1 :]) if path.startswith(f"{key}.") else None
        if found:
            # The references inside a part mean something only within it.
            inside = nodes.tag_of(node) == "part" and found[0] == name
            return (name, {**node, "v": found[1], "far": [node["v"], *node["far"]]}) if inside else found
    return None
