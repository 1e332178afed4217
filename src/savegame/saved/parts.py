"""A capture that was made on its own, such as in another process, as a value inside another capture."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from savegame.arrays import Leaf, Rows, leaf_of
from savegame.format.manifest import Item
from savegame.format.paths import join
from savegame.snapshot.sources import Array, Encoded, Group


@dataclass
class Part:
    """An item with its arrays in memory, which can be pickled. The value of a stack is the list of its rows."""

    item: Item
    values: list[Any]

    @classmethod
    def of(cls, encoded: Encoded, path: str) -> Part:
        """Return a captured item as a part. `path` is what the names of its arrays begin with."""
        encoded.finish()
        specs = [replace(array.spec(), name=array.name.removeprefix(path).lstrip(".")) for array in encoded.arrays]
        return cls(encoded.item(specs, []), [array.leaf.held().value for array in encoded.arrays])

    def leaves(self) -> list[Leaf]:
        pairs = zip(self.item.arrays, self.values, strict=True)
        return [Rows(value, leaf_of(value[0])) if spec.rows else leaf_of(value) for spec, value in pairs]

    def splice(self, arrays: list[Array], group: Group, path: str) -> dict[str, Any]:
        """Add its arrays to those of the item that it lies in, and return the info of its node."""
        item, first = self.item, len(arrays)
        for spec, leaf in zip(item.arrays, self.leaves(), strict=True):
            leaf.kind, leaf.grad = spec.kind, bool(spec.grad)
            same = None if spec.same is None else first + spec.same
            arrays.append(Array(leaf, join(path, spec.name), group, same, spec.order, steady=bool(spec.steady)))
            arrays[-1].steps = spec.steps
        fields = {"graph": item.graph, "origins": item.origins, "links": item.links, "views": item.views}
        return {**fields, "first": first, "count": len(item.arrays)}
