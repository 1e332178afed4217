"""Arrays of every library as ranges of bytes. The rest of savegame does not ask which library an array is from.

A restored JAX array has the saved dtype, weak type and key implementation. If it was training that moved it, and the
same devices are there, it returns to where it was at the save. Without jax, `load` widens bfloat16 and the other narrow
types, and gives keys as their data.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from savegame.arrays import jax_arrays, numpy_arrays, torch_tensors
from savegame.arrays.jax_arrays import is_plain as is_immutable
from savegame.arrays.leaf import Leaf
from savegame.arrays.rows import Rows
from savegame.arrays.torch_devices import import_torch, wait_for_devices
from savegame.arrays.torch_tensors import is_tensor

__all__ = [
    "Leaf",
    "Rows",
    "allocate",
    "import_torch",
    "is_array",
    "is_immutable",
    "is_tensor",
    "leaf_of",
    "wait_for_devices",
    "weak_ref",
]

_BACKENDS = (numpy_arrays, torch_tensors)
_BY_KIND = {kind: backend for backend in _BACKENDS for kind in backend.KINDS}


def is_array(value: Any) -> bool:
    """Return True if `leaf_of` takes this: a JAX array, or a dense NumPy array, tensor or parameter of no subclass."""
    return numpy_arrays.is_plain(value) or torch_tensors.is_plain(value) or jax_arrays.is_plain(value)


def leaf_of(value: Any) -> Leaf:
    """Wrap a value for which `is_array` holds. Raises TypeError for one that cannot be stored."""
    if numpy_arrays.owns(value):
        return numpy_arrays.NumpyLeaf(value)
    return torch_tensors.leaf_of(value) if is_tensor(value) else jax_arrays.leaf_of(value)


def weak_ref(array: Any) -> Callable[[], Any]:
    """Return a weak reference to an array of any library.

    Tensors get torch's own kind. An older torch breaks a tensor that only it held, such as a gradient, once a plain
    reference has returned it.
    """
    if not is_tensor(array):
        return weakref.ref(array)
    from torch.utils.weak import TensorWeakRef

    reference: Callable[[], Any] = TensorWeakRef(array)
    return reference


def allocate(
    kind: str, dtype: str, shape: Sequence[int], *, order: Sequence[int] | None = None, device: Any = "cpu"
) -> Any:
    """Return a new array or tensor to restore into. NumPy's is zero and not yet resident; torch's is uninitialised."""
    stored = [shape[dim] for dim in order] if order else shape
    back = [list(order).index(dim) for dim in range(len(order))] if order else None
    return _BY_KIND[kind].allocate(dtype, stored, back, device)
