"""A *leaf* is an array seen as a range of bytes in C order, whatever its library, strides or device.

The protocols at the end say what a device with memory of its own does for a snapshot.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from savegame.arrays import memory

BLOCK_BYTES = 4096  # each has a fingerprint on an `Accelerator`


class GoneError(TypeError):
    """An array's memory has been donated or overwritten, so that nothing can read it any more."""


class Memory:
    """Memory that NumPy can view by its address. `Tensor.numpy()` would forbid resizing that tensor ever after."""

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


def reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Return the lowest byte of a non-empty array and the one after its highest, counted from its first element."""
    steps = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
    return sum(min(0, step) for step in steps), sum(max(0, step) for step in steps) + itemsize


def blocks(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Any, ...]]:
    """Yield the indexes of the rectangular blocks that make up elements `start` to `stop` in C order.

    For the shape (3, 4), elements 2 to 9 are `[0, 2:4]`, `[1:2]` and `[2, 0:1]`.
    """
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
    """One array. `address` is 0 unless its bytes lie in host memory, in one piece and in order.

    A backend's subclass sets the attributes, and implements the methods that raise NotImplementedError.
    """

    __slots__ = ("address", "device", "dtype", "grad", "itemsize", "kind", "nbytes", "shape", "value")
    value: Any
    kind: str  # "numpy", "tensor", "parameter" or "jax"
    dtype: str
    shape: tuple[int, ...]
    itemsize: int
    nbytes: int
    address: int
    device: str
    grad: bool
    immutable = False  # it is a value: nothing writes to it, and a restore makes a new one
    traits: dict[str, Any]  # of an immutable one: what that takes beside the bytes, as JSON

    @property
    def grain(self) -> int:
        """The number of bytes that `write` takes multiples of."""
        return max(1, self.itemsize)

    def layout(self) -> tuple[int, tuple[int, ...]]:
        """Return the address of the first element, and the strides in bytes."""
        raise NotImplementedError

    def owner(self) -> Any:
        """Return the object whose life is that of the memory. It can be referred to weakly."""
        raise NotImplementedError

    def moved(self, axis: int) -> Leaf:
        """Return a view of the same memory with this axis first."""
        raise NotImplementedError

    def held(self) -> Leaf:
        """Return the array as it is now, in a leaf that keeps its memory alive whatever becomes of `value`."""
        raise NotImplementedError

    def release(self) -> None:
        """Let go of memory that only this leaf keeps on a device. The leaf is not read again."""

    def addresses(self, rows: list[Any], ids: np.ndarray) -> np.ndarray:
        """Return the address of the first element of each of `rows`: arrays like this one, whose `id`s are `ids`."""
        raise NotImplementedError

    def stack(self, rows: list[Any], out: np.ndarray) -> None:
        """Put the bytes of `rows`, arrays like this one, into `out`."""
        raise NotImplementedError

    def unstack(self, data: np.ndarray) -> Iterable[Any]:
        """Return new arrays like this one, from the bytes of several."""
        raise NotImplementedError

    def is_read_only(self) -> bool:
        raise NotImplementedError

    def has_other_viewers(self) -> bool:
        """Return True if anything but `value` keeps its memory alive, such as an array that it is a view of."""
        raise NotImplementedError

    def is_trainable(self) -> bool:
        """Return True if it takes gradients of its own. A result, such as a sum of losses, comes back without them."""
        return self.grad and (self.value is None or bool(self.value.is_leaf))

    def hides_its_owner(self) -> bool:
        """Return True if its memory may be that of an array which `has_other_viewers` cannot see."""
        return False

    def whole_memory(self) -> Leaf:
        """Return all the memory that it is known to lie in, as one row of bytes."""
        raise NotImplementedError

    def on(self, memory: Leaf, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
        """Return an array of this library and dtype that views `memory`, a row of bytes. All measures are in bytes."""
        raise NotImplementedError

    def extent(self) -> tuple[int, int]:
        """Return the lowest address that it touches, and the one after the highest."""
        if self.address:
            return self.address, self.address + self.nbytes
        address, strides = self.layout()
        low, high = reach(self.shape, strides, self.itemsize)
        return address + low, address + high

    def accelerator(self) -> Accelerator | None:
        """Return the device that holds it, if snapshots can be taken there."""
        return None

    def scratch(self) -> AbstractContextManager[np.ndarray]:
        """Lend a buffer that `read` and `write` are quickest with."""
        return memory.scratch()

    def identity(self) -> Any:
        """Return a key that is equal for two leaves exactly when they are the same view of the same memory."""
        if not self.nbytes:
            return id(self.value)
        return self.address or (self.device, self.layout()), self.kind, self.dtype, self.shape

    def order(self) -> list[int] | None:
        """Return the dimensions from slowest to fastest, or None for C order. Kernels round differently by layout."""
        if self.address or not self.nbytes:
            return None
        strides = self.layout()[1]
        order = sorted(range(len(strides)), key=lambda dim: -abs(strides[dim]))
        return None if 0 in strides or order == sorted(order) else order

    def steps(self) -> list[int] | None:
        """Return for each dimension 1, or 2 if it skips memory, negated if it runs backwards. None if all are 1.

        Kernels round differently by these too.
        """
        if self.address or not self.nbytes:
            return None
        if not self._is_apart():  # it is stored as a view of the memory that it repeats
            return None
        strides, covered = self.layout()[1], self.itemsize
        steps = [1] * len(strides)
        for dim in sorted((dim for dim, size in enumerate(self.shape) if size > 1), key=lambda dim: abs(strides[dim])):
            steps[dim] = (1 if abs(strides[dim]) == covered else 2) * (1 if strides[dim] > 0 else -1)
            covered = abs(strides[dim]) * self.shape[dim]
        return steps if set(steps) - {1} else None

    def writable(self) -> bool:
        """Return True if each element can be given a value of its own."""
        return not self.is_read_only() and (bool(self.address) or not self.nbytes or self._is_apart())

    def _is_apart(self) -> bool:
        covered = self.itemsize
        for stride, size in sorted(zip(map(abs, self.layout()[1]), self.shape, strict=True)):
            if size > 1 and stride < covered:
                return False  # elements share memory, as in a broadcast
            covered += stride * (size - 1)
        return True

    def elements(self) -> np.ndarray:
        """Return a NumPy view of the raw elements. For a device's memory it is only good for address arithmetic."""
        address, strides = self.layout()
        return np.asarray(Memory(self.value, address, self.shape, self.itemsize, strides))

    def view(self, start: int, stop: int) -> np.ndarray:
        """Return these bytes without a copy. Needs an `address`."""
        return np.asarray(Memory(self.value, self.address + start, (stop - start,), 1))

    def read(self, start: int, out: np.ndarray) -> None:
        """Fill the byte array `out` from byte `start` on."""
        stop, grain = start + out.size, self.grain
        if self.address:
            out[:] = self.view(start, stop)
        elif start % grain or stop % grain:
            first = start - start % grain
            whole = np.empty(stop + -stop % grain - first, np.uint8)
            self.transfer(first, whole, store=False)
            out[:] = whole[start - first : stop - first]
        elif out.size:
            self.transfer(start, out, store=False)

    def enqueue_read(self, start: int, out: np.ndarray) -> None:
        """Start a `read` of whole elements. `out` is only valid after `wait_for_devices`."""
        self.read(start, out)

    def write(self, start: int, data: np.ndarray) -> None:
        """Copy the byte array `data` into the array, from byte `start` on."""
        if self.address:
            self.view(start, start + data.size)[:] = data
        elif data.size:
            self.transfer(start, data, store=True)

    def tobytes(self) -> np.ndarray:
        out = np.empty(self.nbytes, np.uint8)
        self.read(0, out)
        return out

    def transfer(self, start: int, data: np.ndarray, *, store: bool) -> None:
        """Copy whole elements between `data` and an array without an `address`."""
        elements = self.elements()
        for block, flat in self.pairs(elements, start, data.view(elements.dtype)):
            np.copyto(*((block, flat) if store else (flat, block)))

    def pairs(self, whole: Any, start: int, flat: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the blocks of `whole` from byte `start` on, each with its share of the elements `flat`."""
        first, at = start // self.itemsize, 0
        for index in blocks(self.shape, first, first + len(flat)):
            block = whole[index]
            count = math.prod(block.shape)
            yield block, flat[at : at + count].reshape(block.shape)
            at += count


class Accelerator(Protocol):
    """What a snapshot asks of a device with memory of its own.

    It is a `SlabDevice` or a `CloningDevice`. Only training's thread calls it, unless a method says otherwise.
    """

    name: str

    def can_fingerprint(self) -> bool:
        """Return True if fingerprints have passed their self-test, which the first call runs."""

    def can_stage(self) -> bool:
        """Return True if copies within the device have passed theirs."""

    def pin(self, buffer: np.ndarray) -> Callable[[], object]:
        """Page-lock host memory, and return what undoes it. Where that is refused, copies are only slower."""

    def fingerprint(self, leaves: Sequence[Leaf]) -> Any:
        """Return a value for each block of these arrays' memory, kept on the device. None if they cannot be had.

        For a single array that is contiguous, block `i` is its bytes from `i * BLOCK_BYTES` on.
        """

    def is_contiguous(self, leaf: Leaf) -> bool: ...

    def changed_blocks(self, before: Any, after: Any) -> np.ndarray:
        """Return the runs of blocks whose fingerprints differ, as rows of [start, stop)."""


class SlabDevice(Accelerator, Protocol):
    """An accelerator for mutable arrays.

    They are copied into *slabs*, large blocks of device memory that are freed when the write has ended.
    """

    def scratch(self) -> AbstractContextManager[np.ndarray]:
        """Lend a page-locked host buffer, to any thread."""

    def spare_bytes(self) -> int:
        """Return how much memory is free and has not been needed by training so far."""

    def allocate(self, nbytes: int) -> Any:
        """Return device memory, or None if there is none."""

    def free(self, memory: Any) -> None:
        """Give back what `allocate` returned. Nothing may read it afterwards."""

    def twin(self, memory: Any, offset: int, like: Leaf, shape: Sequence[int]) -> Any:
        """Return a contiguous array in `memory` to copy into, whose elements are as wide as those of `like`."""

    def pieces(self, leaf: Leaf, start: int, stop: int) -> list[Any]:
        """Return views that make up these bytes of an array, in order."""

    def copy(self, twins: list[Any], sources: list[Any]) -> None:
        """Queue all these copies at once."""

    def read(self, memory: Any, offset: int, out: np.ndarray) -> None:
        """Copy bytes of `memory` to the host. Another thread may call it, and does not disturb training."""


class CloningDevice(Accelerator, Protocol):
    """An accelerator for immutable arrays. Each copy is a new array."""

    def cloning(self, cap_bytes: int | None) -> Cloner:
        """Begin a save, whose copies take at most so much of each device."""


class Cloner(Protocol):
    """The copies that one save makes on a `CloningDevice`."""

    def add(self, spans: Sequence[tuple[Leaf, int, int]]) -> list[Leaf] | None:
        """Return for each array one like it, of which any thread can read these bytes. None if there is no room."""

    def queue(self) -> None:
        """Start the copies. They keep the values of now, whatever training does next."""
