"""The backend for NumPy."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from savegame.arrays import bulk, torch_tensors
from savegame.arrays.leaf import Leaf, Memory
from savegame.errors import UnsupportedValueError
from savegame.format import dtypes

KINDS = ("numpy",)


def owns(value: Any) -> bool:
    """Return True for any NumPy array, also one of a subclass."""
    return issubclass(type(value), np.ndarray)


def is_plain(value: Any) -> bool:
    """Return True for an array or memory map of no subclass that holds no Python objects."""
    cls = type(value)
    return (cls is np.ndarray or cls is np.memmap) and not value.dtype.hasobject


def allocate(dtype: str, shape: Sequence[int], permutation: Sequence[int] | None, device: Any) -> Any:
    try:
        array = np.zeros(shape, dtypes.numpy_dtype(dtype))
    except TypeError:
        raise UnsupportedValueError(f"NumPy arrays of dtype {dtype} need `import ml_dtypes` first") from None
    return array.transpose(permutation) if permutation else array


def group_by_layout(arrays: list[Any]) -> list[bulk.Picks]:
    """Return the positions of the arrays of each dtype, shape and strides, read from NumPy's C structure."""
    ids = bulk.ids_in(arrays)
    word = ids.itemsize
    counts, shapes, strides, dtype = (bulk.words_at(arrays, ids, object.__basicsize__ + n * word) for n in (1, 2, 3, 5))
    counts = counts.view(np.intc)[:: word // np.dtype(np.intc).itemsize]  # the rest of that word is padding
    _, firsts, dtype = np.unique(dtype, True, True) if (dtype != dtype[0]).any() else (0, [0], dtype * 0)
    numbers: dict[Any, int] = {}  # equal dtypes may be different objects
    columns = [counts, np.array([numbers.setdefault(arrays[at].dtype, len(numbers)) for at in firsts])[dtype]]
    for axis in range(int(counts.max())):
        has_axis = slice(None) if axis < counts.min() else counts > axis
        for pointers in (shapes, strides):
            columns.append(np.zeros(len(arrays), np.intp))
            columns[-1][has_axis] = bulk.words_at(arrays, pointers[has_axis], axis * word)
    return bulk.group_rows(columns)


def _address_of(array: np.ndarray) -> int:
    """Return that of its first element. NumPy's C interface fixes it as the first field, and is quicker than asking."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class NumpyLeaf(Leaf):
    """The `Leaf` of a NumPy array."""

    __slots__ = ()

    def __init__(self, value: np.ndarray) -> None:
        self.value, self.kind, self.device, self.grad = value, "numpy", "cpu", False
        self.dtype, self.shape = dtypes.numpy_name(value.dtype), value.shape
        self.itemsize, self.nbytes = value.itemsize, value.nbytes
        self.address = _address_of(value) if value.flags.c_contiguous else 0

    def layout(self) -> tuple[int, tuple[int, ...]]:
        return _address_of(self.value), self.value.strides

    def owner(self) -> Any:
        array = self.value
        while isinstance(array.base, np.ndarray):
            array = array.base
        return array

    def moved(self, axis: int) -> Leaf:
        return NumpyLeaf(np.moveaxis(self.value, axis, 0))

    def held(self) -> Leaf:
        return NumpyLeaf(self.value)

    def is_read_only(self) -> bool:
        return not self.value.flags.writeable

    def has_other_viewers(self) -> bool:
        holder = np.empty(1, object)  # no variable holds the base, so that only the array above it should
        holder[0] = self.value.base
        while holder[0] is not None:
            if bulk.count_holders(holder)[0] > 1:
                return True
            if torch_tensors.is_plain(holder[0]):
                return torch_tensors.leaf_of(holder[0]).has_other_viewers()
            holder[0] = getattr(holder[0], "base", None)
        return False

    def whole_memory(self) -> Leaf:
        root = NumpyLeaf(self.owner())
        low, high = root.extent()
        return NumpyLeaf(np.asarray(Memory(root.value, low, (high - low,), 1)))

    def on(self, memory: Leaf, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return np.ndarray(shape, self.value.dtype, memory.view(0, memory.nbytes), offset, strides)

    def addresses(self, rows: list[Any], ids: np.ndarray) -> np.ndarray:
        return bulk.words_at(rows, ids, object.__basicsize__)  # see `_address_of`

    def stack(self, rows: list[Any], out: np.ndarray) -> None:
        elements = out.view(self.value.dtype)
        if self.shape:
            np.concatenate(rows, out=elements.reshape(-1, *self.shape[1:]))
        else:
            np.concatenate(rows, axis=None, out=elements)

    def unstack(self, data: np.ndarray) -> Iterable[Any]:
        stack = data.view(self.value.dtype).reshape(-1, *self.shape)
        # Iterating over one dimension gives scalars, which have lost byte order and string width.
        return map(np.array, stack if self.shape else (stack[index, ...] for index in range(len(stack))))
