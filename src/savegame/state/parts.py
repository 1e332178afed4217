"""A capture that was made on its own, such as in another process, as a value inside another capture."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from savegame.arrays import Leaf, Rows, leaf_of
from savegame.format import nodes
from savegame.format.manifest import Item
from savegame.format.nodes import Node
from savegame.snapshot.sources import Array, Encoded, Group


@dataclass
class Part:
    """An item with its arrays in memory, which can be pickled. A column's array is the list of its rows."""

    item: Item
    values: list[Any]

    @classmethod
    def of(cls, encoded: Encoded, path: str) -> Part:
        """`path` is what the names of its arrays begin with."""
        specs = [replace(one.spec(), name=one.name.removeprefix(path).lstrip(".")) for one in encoded.arrays]
        return cls(encoded.item(specs, []), [one.leaf.held().value for one in encoded.arrays])

    def leaf(self, index: int) -> Leaf:
        value = self.values[index]
        return Rows(value, leaf_of(value[0])) if self.item.arrays[index].rows else leaf_of(value)

    def splice(self, arrays: list[Array], group: Group, path: str) -> Node:
        """Its node in the tree of an item, to whose `arrays` it adds its own."""
        item, first = self.item, len(arrays)
        for index, spec in enumerate(item.arrays):
            leaf, same = self.leaf(index), None if spec.same is None else first + spec.same
            leaf.kind, leaf.grad = spec.kind, bool(spec.grad)
            arrays.append(Array(leaf, nodes.join(path, spec.name).rstrip("."), group, same, spec.order))
            arrays[-1].steady = bool(spec.steady)
        tree, far = _renumbered([item.tree, item.far], lambda index: first + index)
        return {"t": "part", "v": tree, "far": far, "origins": item.origins or {}, "links": item.links}


def cut(node: Node, item: Item) -> tuple[Item, list[int]]:
    """The item that a `part` node of `item` stands for, and the indexes that its arrays have in `item`."""
    indexes = sorted(nodes.arrays_in(node))
    new = {old: index for index, old in enumerate(indexes)}
    tree, far = _renumbered([node["v"], node["far"]], new.__getitem__)
    specs = [replace(item.arrays[old]) for old in indexes]
    for old, spec in zip(indexes, specs, strict=True):
        spec.same = None if (same := item.arrays[old].same) is None else new.get(same)
    return Item(tree, specs, item.files, [], far, node["origins"], node["links"]), indexes


def _renumbered(tree: Node, number: Callable[[int], int]) -> Node:
    def renumber(node: dict[str, Any]) -> dict[str, Any]:
        return {**node, "i": number(node["i"])} if node.get("t") == "array" else node

    return json.loads(json.dumps(tree), object_hook=renumber)
