"""Which tensors of a capture health is judged by, and which of them are not finite."""

from __future__ import annotations

from collections.abc import Mapping

from savegame.arrays import Leaf
from savegame.format import dtypes
from savegame.format.manifest import Item
from savegame.snapshot.sources import Encoded
from savegame.store import blobs


def health_roles(encoded: Mapping[str, Encoded]) -> dict[str, str]:
    """Return the names of the tensors that health is judged by, each with the kind of object that holds it."""
    return {array.name: array.group.health for item in encoded.values() for array in item.arrays if array.group.health}


def nonfinite(encoded: Mapping[str, Encoded]) -> set[str]:
    """Return the names of the tensors that health is judged by and that hold NaN or infinity now."""
    arrays = (array for item in encoded.values() for array in item.arrays if array.group.health)
    return {array.name for array in arrays if not _finite(array.leaf)}


def nonfinite_in(items: Mapping[str, Item]) -> list[str]:
    """Return the names of the tensors that held NaN or infinity when these items were written."""
    found: list[str] = []
    for item in items.values():
        keys = {(number, key) for number, file in enumerate(item.files) for key in file.nonfinite or ()}
        if keys:
            found += (spec.name for spec in item.arrays if any((one.file, one.key) in keys for one in spec.pieces))
    return found


def _finite(leaf: Leaf) -> bool:
    return all(dtypes.all_finite(leaf.dtype, chunk) for chunk in blobs.chunks_of(leaf, 0, leaf.nbytes))
