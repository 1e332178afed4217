"""Arrays and tensors seen as ranges of bytes in C order, whatever their strides or device."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from savegame.errors import UnsupportedValueError
from savegame.format import dtypes

_TORCH_NAMES: dict[Any, str] = {}


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UnsupportedValueError("This holds torch values, but torch is not installed: pip install torch") from None
    return torch


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    """Whether `leaf_of` takes this: a dense NumPy array, tensor or parameter of no further subclass."""
    cls = type(value)
    if cls is np.ndarray or cls is np.memmap:
        return not value.dtype.hasobject
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and (cls is torch.Tensor or cls is torch.nn.Parameter)
        and value.layout is torch.strided
        and not value.is_nested
    )


class _Memory:
    """Lets NumPy view memory by address. `Tensor.numpy()` would forbid resizing that tensor ever after."""

    def __init__(self, owner: Any, address: int, shape: Sequence[int], itemsize: int, strides: Any = None) -> None:
        self.owner = owner
        typestr = f"<u{itemsize}" if itemsize in (1, 2, 4, 8) else f"|V{itemsize}"
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(shape),
            "typestr": typestr,
            "strides": strides,
        }


def blocks(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Any, ...]]:
    """Indexes of the rectangular blocks that make up elements `start` to `stop` in C order."""
    if not shape:
        yield (None,)
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        whole = 0 if within else (stop - start) // row
        if whole:
            yield (slice(index, index + whole),)
            start += whole * row
        else:
            end = min(row, within + stop - start)
            yield from ((index, *inner) for inner in blocks(shape[1:], within, end))
            start += end - within


class Leaf:
    """An array in host memory. `address` is 0 unless its bytes lie there in one piece and in order."""

    __slots__ = ("address", "device", "dtype", "grad", "itemsize", "kind", "nbytes", "shape", "value")
    value: Any
    kind: str  # "numpy", "tensor" or "parameter"
    dtype: str
    shape: tuple[int, ...]
    itemsize: int
    nbytes: int
    address: int
    device: str
    grad: bool

    @property
    def grain(self) -> int:
        """`write` takes multiples of this many bytes."""
        return max(1, self.itemsize)

    def layout(self) -> tuple[int, tuple[int, ...]]:
        """The address of the first element, and the strides in bytes."""
        if self.kind == "numpy":
            return self.value.__array_interface__["data"][0], self.value.strides
        return self.value.data_ptr(), tuple(stride * self.itemsize for stride in self.value.stride())

    def identity(self) -> Any:
        """Equal for two leaves exactly when they are the same view of the same memory."""
        if not self.nbytes:
            return id(self.value)
        return self.address or (self.device, self.layout()), self.kind, self.dtype, self.shape

    def order(self) -> list[int] | None:
        """The dimensions from slowest to fastest, if that is not C order. Kernels round differently by layout."""
        if self.address or not self.nbytes:
            return None
        strides = self.layout()[1]
        order = sorted(range(len(strides)), key=lambda dim: -abs(strides[dim]))
        return None if 0 in strides or order == sorted(order) else order

    def writable(self) -> bool:
        if self.kind == "numpy":
            if not self.value.flags.writeable:
                return False
        elif self.value.is_conj() or self.value.is_neg():
            return False
        if self.address or not self.nbytes:
            return True
        reach = self.itemsize
        for stride, size in sorted(zip(map(abs, self.layout()[1]), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return False  # elements share memory, as in a broadcast
            reach += stride * (size - 1)
        return True

    def elements(self) -> np.ndarray:
        """A NumPy view of the raw elements. For a device's memory it is only good for address arithmetic."""
        address, strides = self.layout()
        return np.asarray(_Memory(self.value, address, self.shape, self.itemsize, strides))

    def view(self, start: int, stop: int) -> np.ndarray:
        """These bytes without a copy. Needs an `address`."""
        return np.asarray(_Memory(self.value, self.address + start, (stop - start,), 1))

    def read(self, start: int, out: np.ndarray) -> None:
        """Fill the byte array `out` from byte `start` on."""
        stop, grain = start + out.size, self.grain
        if self.address:
            out[:] = self.view(start, stop)
        elif start % grain or stop % grain:
            first = start - start % grain
            whole = np.empty(stop + -stop % grain - first, np.uint8)
            self._transfer(first, whole, store=False)
            out[:] = whole[start - first : stop - first]
        elif out.size:
            self._transfer(start, out, store=False)

    def write(self, start: int, data: np.ndarray) -> None:
        if self.address:
            self.view(start, start + data.size)[:] = data
        elif data.size:
            self._transfer(start, data, store=True)

    def tobytes(self) -> np.ndarray:
        out = np.empty(self.nbytes, np.uint8)
        self.read(0, out)
        return out

    def _transfer(self, start: int, data: np.ndarray, *, store: bool) -> None:
        elements = self.elements()
        for block, flat in self._pairs(elements, start, data.view(elements.dtype)):
            np.copyto(*((block, flat) if store else (flat, block)))

    def _pairs(self, whole: Any, start: int, flat: Any) -> Iterator[tuple[Any, Any]]:
        first, at = start // self.itemsize, 0
        for index in blocks(self.shape, first, first + len(flat)):
            block = whole[index]
            count = math.prod(block.shape)
            yield block, flat[at : at + count].reshape(block.shape)
            at += count


class TorchLeaf(Leaf):
    """A tensor that only torch can read: one on an accelerator, or a lazily conjugated or negated one."""

    __slots__ = ()

    def order(self) -> list[int] | None:
        return None if self.value.is_contiguous() else super().order()

    def enqueue_read(self, start: int, out: np.ndarray) -> None:
        """Like `read` for whole elements, but `out` is only valid once the device is synchronised."""
        self._transfer(start, out, store=False, wait=False)

    def _transfer(self, start: int, data: np.ndarray, *, store: bool, wait: bool = True) -> None:
        torch = import_torch()
        with torch.inference_mode():
            host = torch.from_numpy(data).view(self.value.dtype)
            for block, flat in self._pairs(self.value.detach(), start, host):
                if store:
                    block.copy_(flat)
                else:
                    flat.copy_(block, non_blocking=not wait)


class Rows(Leaf):
    """A list of like arrays seen as one stacked array, which is never built whole."""

    __slots__ = ()

    def __init__(self, rows: list[Any], like: Leaf) -> None:
        self.value, self.address, self.grad = rows, 0, False
        self.kind, self.dtype, self.device, self.itemsize = like.kind, like.dtype, like.device, like.itemsize
        self.shape, self.nbytes = (len(rows), *like.shape), len(rows) * like.nbytes

    @property
    def grain(self) -> int:
        return self.nbytes // self.shape[0]

    def identity(self) -> Any:
        return id(self.value)

    def order(self) -> None:
        return None

    def _transfer(self, start: int, data: np.ndarray, *, store: bool) -> None:
        count = data.size // self.grain
        span, shape = slice(start // self.grain, start // self.grain + count), (count, *self.shape[1:])
        if self.kind == "numpy":
            stack = data.view(dtypes.numpy_dtype(self.dtype)).reshape(shape)
            if store:
                # Iterating over one dimension gives scalars, which have lost byte order and string width.
                rows = stack if len(shape) > 1 else (stack[index, ...] for index in range(count))
                self.value[span] = map(np.array, rows)
            elif len(shape) == 1:
                np.concatenate(self.value[span], axis=None, out=stack)
            else:
                np.concatenate(self.value[span], out=stack.reshape(-1, *shape[2:]))
            return
        torch = import_torch()
        tensor = torch.from_numpy(data).view(getattr(torch, self.dtype)).reshape(shape)
        if store:
            self.value[span] = torch.unbind_copy(tensor.to(self.device))
        elif self.device == "cpu":
            torch.stack(self.value[span], out=tensor)
        else:
            tensor.copy_(torch.stack(self.value[span]))


def leaf_of(value: Any) -> Leaf:
    """Wrap a value for which `is_array` holds. Raises TypeError for an element type that cannot be stored."""
    if isinstance(value, np.ndarray):
        leaf = Leaf()
        leaf.kind, leaf.device, leaf.grad = "numpy", "cpu", False
        leaf.dtype, leaf.shape = dtypes.numpy_name(value.dtype), value.shape
        leaf.itemsize, leaf.nbytes = value.itemsize, value.nbytes
        leaf.address = value.__array_interface__["data"][0] if value.flags.c_contiguous else 0
    else:
        plain = value.is_cpu and not value.is_conj() and not value.is_neg()
        leaf = Leaf() if plain else TorchLeaf()
        leaf.kind = "tensor" if type(value).__name__ == "Tensor" else "parameter"
        leaf.device, leaf.grad = "cpu" if plain else str(value.device), value.requires_grad
        leaf.dtype, leaf.shape = _TORCH_NAMES.get(value.dtype) or _torch_name(value.dtype), tuple(value.shape)
        leaf.itemsize, leaf.nbytes = value.itemsize, value.nbytes
        leaf.address = value.data_ptr() if plain and value.is_contiguous() else 0
        if not leaf.address and leaf.nbytes and (value.is_meta or not value.untyped_storage().nbytes()):
            raise TypeError("a tensor without data (a meta tensor, or one whose storage was freed) cannot be stored")
    leaf.value = value
    return leaf


def _torch_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if not dtypes.is_known(name):
        raise TypeError(f"tensors of dtype {dtype} cannot be stored")
    _TORCH_NAMES[dtype] = name
    return name


def allocate(
    kind: str, dtype: str, shape: Sequence[int], *, order: Sequence[int] | None = None, device: Any = "cpu"
) -> Any:
    """A new array or tensor to restore into. NumPy's is zero and not yet resident; torch's is uninitialised."""
    stored = [shape[dim] for dim in order] if order else shape
    back = [list(order).index(dim) for dim in range(len(order))] if order else None
    if kind == "numpy":
        try:
            array = np.zeros(stored, dtypes.numpy_dtype(dtype))
        except TypeError:
            raise UnsupportedValueError(f"NumPy arrays of dtype {dtype} need `import ml_dtypes` first") from None
        return array.transpose(back) if back else array
    torch = import_torch()
    if not hasattr(torch, dtype):
        raise UnsupportedValueError(f"torch {torch.__version__} has no dtype {dtype}; a newer torch can load this")
    tensor = torch.empty(stored, dtype=getattr(torch, dtype), device=device)
    return tensor.permute(back).detach() if back else tensor
