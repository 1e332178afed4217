"""Compares the elements of arrays, by their bytes and whichever library they are from. A `Leaf` is such an array."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from savegame.arrays import Leaf, leaf_of
from savegame.format import dtypes, narrow

_CHUNK_BYTES = 4 << 20
Index = tuple[np.ndarray, ...]  # an array for each axis


def canonical(leaf: Leaf) -> Leaf:
    """Return the array with each bool as 0 or 1. Unwritten memory holds others, which a copy may turn into 1."""
    return leaf_of((leaf.tobytes() != 0).reshape(leaf.shape)) if leaf.dtype == "bool" else leaf


def are_alike(one: Leaf, other: Leaf) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape)


def unequal(one: Leaf, other: Leaf) -> Iterator[Index]:
    """Yield the indexes at which two arrays of one dtype and shape differ, a chunk at a time.

    An array without axes counts as having one.
    """
    one, other, size = canonical(one), canonical(other), max(1, one.itemsize)
    stride = max(1, _CHUNK_BYTES // size) * size
    for start in range(0, one.nbytes, stride):
        left, right = np.empty((2, min(stride, one.nbytes - start)), np.uint8)
        one.read(start, left)
        other.read(start, right)
        if not np.array_equal(left, right):
            positions = start // size + np.flatnonzero((left != right).reshape(-1, size).any(axis=1))
            yield np.unravel_index(positions, one.shape or (1,))


def text_of(leaf: Leaf, index: list[int]) -> str:
    """Return one element as text: its value, or its bytes if NumPy lacks its type."""
    data = np.empty(leaf.itemsize, np.uint8)
    leaf.read(int(np.ravel_multi_index(index, leaf.shape or (1,))) * leaf.itemsize, data)
    if leaf.dtype == "bfloat16":
        return str(narrow.as_numpy(data, leaf.dtype)[0])
    try:
        return str(data.view(dtypes.numpy_dtype(leaf.dtype))[0])
    except TypeError:  # NumPy has no such type
        return f"0x{data[::-1].tobytes().hex()}"
