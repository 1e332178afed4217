"""The backend for torch."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from savegame.arrays import bulk, cuda, torch_devices
from savegame.arrays.leaf import GoneError, Leaf, SlabDevice
from savegame.arrays.torch_devices import import_torch
from savegame.errors import UnsupportedValueError
from savegame.format import dtypes

KINDS = ("tensor", "parameter")
_NAMES: dict[Any, str] = {}


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.Tensor)


def is_plain(value: Any) -> bool:
    """Return True for a dense tensor or parameter of no subclass."""
    torch, cls = sys.modules.get("torch"), type(value)
    return (
        torch is not None
        and (cls is torch.Tensor or cls is torch.nn.Parameter)
        and value.layout is torch.strided
        and not value.is_nested
    )


def allocate(dtype: str, shape: Sequence[int], permutation: Sequence[int] | None, device: Any) -> Any:
    torch = import_torch()
    if not hasattr(torch, dtype):
        raise UnsupportedValueError(f"torch {torch.__version__} has no dtype {dtype}; a newer torch can load this")
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    return tensor.permute(permutation).detach() if permutation else tensor


def leaf_of(value: Any) -> Leaf:
    device = torch_devices.name_of(value)
    plain = device == "cpu" and not value.is_conj() and not value.is_neg()
    leaf = TensorLeaf() if plain else RemoteTensorLeaf()
    leaf.value, leaf.device, leaf.grad = value, device, value.requires_grad
    leaf.kind = "tensor" if type(value).__name__ == "Tensor" else "parameter"
    leaf.dtype, leaf.shape = _NAMES.get(value.dtype) or _name(value.dtype), tuple(value.shape)
    leaf.itemsize, leaf.nbytes = value.itemsize, value.nbytes
    try:
        leaf.address = value.data_ptr() if plain and value.is_contiguous() else 0
        is_hollow = not leaf.address and leaf.nbytes and (value.is_meta or not value.untyped_storage().nbytes())
    except RuntimeError:
        raise GoneError("a later run of its CUDA graph has overwritten this output. Keep a clone() of it") from None
    if is_hollow:
        raise TypeError("a tensor without data (a meta tensor, or one whose storage was freed) cannot be stored")
    return leaf


def _name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if not dtypes.is_known(name):
        raise TypeError(f"tensors of dtype {dtype} cannot be stored")
    _NAMES[dtype] = name
    return name


def _users(tensor: Any) -> tuple[int, int]:
    """Count the tensors that have this one's storage, and the references to the tensor that it views."""
    storage, base = tensor.untyped_storage(), bulk.boxed([tensor._base], 1)
    return import_torch()._C._storage_Use_Count(storage._cdata), 0 if base[0] is None else bulk.count_holders(base)[0]


class TensorLeaf(Leaf):
    """A tensor whose elements lie in host memory."""

    __slots__ = ()

    def layout(self) -> tuple[int, tuple[int, ...]]:
        return self.value.data_ptr(), tuple(stride * self.itemsize for stride in self.value.stride())

    def owner(self) -> Any:
        return self.value.untyped_storage()

    def moved(self, axis: int) -> Leaf:
        return leaf_of(self.value.detach().movedim(axis, 0))

    def held(self) -> Leaf:
        return leaf_of(self.value.detach())  # keeps the storage alive even if the tensor is given another

    def is_read_only(self) -> bool:
        return bool(self.value.is_conj() or self.value.is_neg())

    def has_other_viewers(self) -> bool:
        if not hasattr(import_torch()._C, "_storage_Use_Count"):  # an old build without CUDA cannot tell
            return True
        sample = import_torch().empty(2, device="cpu")
        sample = sample if self.value._base is None else sample[:1]
        return any(found > least for found, least in zip(_users(self.value), _users(sample), strict=True))

    def hides_its_owner(self) -> bool:
        return self.device == "cpu" and not self.value.untyped_storage().resizable()  # as after `from_numpy`

    def whole_memory(self) -> Leaf:
        torch = import_torch()
        return leaf_of(torch.empty(0, dtype=torch.uint8, device=self.value.device).set_(self.value.untyped_storage()))

    def on(self, memory: Leaf, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
        torch, size = import_torch(), self.itemsize
        raw = memory.value if is_tensor(memory.value) else torch.from_numpy(memory.value)
        elements = raw[offset % size :][: (memory.nbytes - offset % size) // size * size].view(self.value.dtype)
        return elements.as_strided(shape, [stride // size for stride in strides], offset // size).detach()

    def addresses(self, rows: list[Any], ids: np.ndarray) -> np.ndarray:
        return np.fromiter(map(type(self.value).data_ptr, rows), np.int64, len(rows))

    def stack(self, rows: list[Any], out: np.ndarray) -> None:
        torch, host = import_torch(), self._as_rows(out)
        if self.device == "cpu":
            torch.stack(rows, out=host)
        else:
            host.copy_(torch.stack(rows))

    def unstack(self, data: np.ndarray) -> Iterable[Any]:
        rows: Iterable[Any] = import_torch().unbind_copy(self._as_rows(data).to(self.value.device))
        return rows

    def _as_rows(self, data: np.ndarray) -> Any:
        return import_torch().from_numpy(data).view(self.value.dtype).reshape(-1, *self.shape)


class RemoteTensorLeaf(TensorLeaf):
    """A tensor that only torch can read: one on an accelerator, or a lazily conjugated or negated one."""

    __slots__ = ()

    def order(self) -> list[int] | None:
        return None if self.value.is_contiguous() else super().order()

    def release(self) -> None:
        self.grad, self.value = self.is_trainable(), None

    def accelerator(self) -> SlabDevice | None:
        return cuda.device(self.device)

    def scratch(self) -> AbstractContextManager[np.ndarray]:
        device = self.accelerator()
        return device.scratch() if device else super().scratch()

    def enqueue_read(self, start: int, out: np.ndarray) -> None:
        self.transfer(start, out, store=False, wait=False)

    def transfer(self, start: int, data: np.ndarray, *, store: bool, wait: bool = True) -> None:
        torch = import_torch()
        with torch.inference_mode():
            host = torch.from_numpy(data).view(self.value.dtype)
            for block, flat in self.pairs(self.value.detach(), start, host):
                torch_devices.copy(*((block, flat) if store else (flat, block)), wait=wait)
