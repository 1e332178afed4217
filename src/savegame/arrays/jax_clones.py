"""Copies of JAX's arrays. Donation deletes an array whoever holds it, so what changed is copied on its device.

All work is done shard by shard. An operation on the whole array could make the compiler gather it on every device.
"""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import jax_versions, memory
from savegame.arrays.jax_shards import Box, held_shards, overlap, within
from savegame.arrays.leaf import Leaf, blocks
from savegame.errors import is_out_of_memory

_WHOLE_SHARD_BYTES = 1 << 20  # a smaller shard is copied whole, which needs no compilation for each size of piece
_SIZE_BITS = 3  # the size of a piece is rounded up to so many significant bits, for the same reason


@contextmanager
def plain_settings() -> Iterator[None]:
    """Suspend the script's settings that would reject our own small computations."""
    jax = sys.modules["jax"]
    with jax_versions.without_mesh(), jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        yield


def kernels() -> Any:
    from savegame.arrays import jax_kernels

    return jax_kernels


@dataclass
class Piece:
    """A box of some array's elements. `data` holds it, on a device or on the host."""

    box: Box
    data: Any


def shards_of(array: Any) -> list[Piece]:
    """Return the shards that this process holds: one of each, where there are replicas."""
    if len(array.sharding.device_set) == 1:
        return [Piece(tuple((0, size) for size in array.shape), array)]
    return [Piece(held.box, data) for held, data in held_shards(array)]


def _boxes(shape: Sequence[int], axis: int, start: int, stop: int) -> Iterator[Box]:
    """Yield boxes that cover elements `start` to `stop` of an array whose `axis` was moved to the front.

    The boxes go by the array's own axes.
    """
    for index in blocks(shape, start, stop):
        spans = [(one.start, one.stop) if isinstance(one, slice) else (one, one + 1) for one in index if shape]
        spans += ((0, size) for size in shape[len(spans) :])
        yield (*spans[1 : axis + 1], *spans[:1], *spans[axis + 1 :])


def volume(box: Box) -> int:
    return math.prod(high - low for low, high in box)


def _rounded(box: Box, outer: Box) -> Box:
    spans = []
    for (low, high), (first, last) in zip(box, outer, strict=True):
        step = 1 << max(0, (high - low).bit_length() - _SIZE_BITS)
        size = min(-(-(high - low) // step) * step, last - first)
        spans.append((min(low, last - size), min(low, last - size) + size))
    return tuple(spans)


class Cut(NamedTuple):
    """A box to copy out of a shard."""

    shard: Piece
    box: Box

    def copy(self) -> Any:
        corner = np.array([low - first for (low, _), (first, _) in zip(self.box, self.shard.box, strict=True)])
        sizes = tuple(high - low for low, high in self.box)
        return kernels().copy_box(self.shard.data, corner.astype(np.uint32), sizes)


def _cuts(leaf: Any, start: int, stop: int) -> list[Cut]:
    """Return the cuts that cover these bytes of a live array."""
    shards = shards_of(leaf.data)
    if stop - start == leaf.nbytes:
        return [Cut(shard, shard.box) for shard in shards]
    boxes = list(_boxes(leaf.shape, leaf.axis, start // leaf.itemsize, stop // leaf.itemsize))
    cuts: list[Cut] = []
    for shard in shards:
        wanted = [found for box in boxes if (found := overlap(box, shard.box)) is not None]
        if wanted and volume(shard.box) * leaf.itemsize < _WHOLE_SHARD_BYTES // len(shards):
            wanted = [shard.box]
        cuts += (Cut(shard, _rounded(box, shard.box)) for box in wanted)
    return cuts


class Clone(Leaf):
    """Some bytes of an array as they were. Any thread may read them."""

    __slots__ = ("_axis", "pieces")

    def __init__(self, like: Any, pieces: list[Piece]) -> None:
        self.value, self.address, self.grad, self.pieces, self._axis = None, 0, False, pieces, like.axis
        self.kind, self.dtype, self.device = like.kind, like.dtype, like.device
        self.shape, self.itemsize, self.nbytes = like.shape, like.itemsize, like.nbytes

    def release(self) -> None:
        self.pieces = []

    def transfer(self, start: int, data: np.ndarray, *, store: bool) -> None:
        element = np.dtype(f"u{self.itemsize}" if self.itemsize <= 8 else f"V{self.itemsize}")
        flat, first, at = data.view(element), start // self.itemsize, 0
        for box in _boxes(self.shape, self._axis, first, first + len(flat)):
            sizes = [high - low for low, high in box]
            block = flat[at : at + volume(box)].reshape(sizes.pop(self._axis), *sizes) if box else flat.reshape(())
            block, at = np.moveaxis(block, 0, self._axis) if box else block, at + volume(box)
            for piece in self.pieces:
                if (common := overlap(box, piece.box)) is not None:
                    with sys.modules["jax"].transfer_guard("allow"):
                        piece.data = np.asarray(piece.data)
                    block[within(common, box)] = piece.data.view(element)[within(common, piece.box)]


def read(leaf: Any, start: int, out: np.ndarray) -> None:
    """Read bytes of a live array into `out`, at once.

    A large array goes through a copy, since JAX keeps what it has fetched.
    """
    if leaf.nbytes < _WHOLE_SHARD_BYTES:
        pieces = shards_of(leaf.data)
    else:
        with plain_settings():
            pieces = [Piece(cut.box, cut.copy()) for cut in _cuts(leaf, start, start + out.size)]
    Clone(leaf, pieces).transfer(start, out, store=False)


class Cloning:
    """The copies of one save. A `Cloner`, whose docstrings hold here."""

    def __init__(self, cap_bytes: int | None) -> None:
        self._cap_bytes = cap_bytes
        self._room: dict[Any, int] = {}  # by device
        self._whole: dict[Any, list[Piece]] = collections.defaultdict(list)

    def add(self, spans: Sequence[tuple[Leaf, int, int]]) -> list[Leaf] | None:
        cuts = [_cuts(*span) if span[0].nbytes else [] for span in spans]
        needed: collections.Counter[Any] = collections.Counter()
        for (leaf, _, _), its in zip(spans, cuts, strict=True):
            for cut in its:
                needed[_device_of(cut.shard.data)] += volume(cut.box) * leaf.itemsize
        for device in needed.keys() - self._room.keys():
            self._room[device] = _spare_bytes(device) // memory.SHARE if self._cap_bytes is None else self._cap_bytes
        if any(nbytes > self._room[device] for device, nbytes in needed.items()):
            return None
        for device, nbytes in needed.items():
            self._room[device] -= nbytes
        with unless_full(), plain_settings():
            return [Clone(span[0], list(map(self._piece, its))) for span, its in zip(spans, cuts, strict=True)]
        self._room = dict.fromkeys(self._room, 0)
        return None

    def _piece(self, cut: Cut) -> Piece:
        if cut.box != cut.shard.box:
            return Piece(cut.box, cut.copy())
        piece = Piece(cut.box, cut.shard.data)
        self._whole[_device_of(piece.data)].append(piece)
        return piece

    def queue(self) -> None:
        with plain_settings():
            for pieces in self._whole.values():
                for batch in _batches(pieces):
                    for piece, clone in zip(batch, _copies([one.data for one in batch]), strict=True):
                        piece.data = clone


def _copies(shards: list[Any]) -> Any:
    with unless_full():
        return kernels().copy_all(shards)
    return list(map(np.array, shards))


@contextmanager
def unless_full() -> Iterator[None]:
    """Leave the block if a device has no memory for it. On a shared one, `bytes_limit` is only a ceiling."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise


def _batches(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Yield the pieces in batches that each have one shape, and a power of two as their length.

    That keeps compilations few, since each list of shapes is compiled once.
    """
    alike = collections.defaultdict(list)
    for piece in pieces:
        alike[piece.data.aval, piece.data.sharding].append(piece)
    for found in alike.values():
        while found:
            count = 1 << min(6, len(found).bit_length() - 1)
            yield found[:count]
            found = found[count:]


def _device_of(shard: Any) -> Any:
    return next(iter(shard.sharding.device_set))


def _spare_bytes(device: Any) -> int:
    """Return how much of a device's memory training has not needed so far."""
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return memory.available_bytes() // len(device.client.devices()) if device.platform == "cpu" else 0
    return max(0, int(stats["bytes_limit"] - stats["peak_bytes_in_use"]))
