"""Lines up the shards that were saved of a tensor with the part of it that is wanted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from savegame.arrays import Leaf, import_torch, leaf_of
from savegame.arrays.leaf import blocks
from savegame.format import dtypes
from savegame.format.manifest import Item
from savegame.format.specs import ArraySpec


class Region(Leaf):
    """A target that takes only a box of the saved tensor: the one at `offset`, of the shape of `value`."""

    __slots__ = ("offset",)

    def __init__(self, value: Any, offset: Sequence[int]) -> None:
        self.value, self.offset = value, tuple(offset)
        self.shape, self.nbytes = tuple(value.shape), value.nbytes


class _Window(Leaf):
    """A target that takes all the bytes of a shard as they stream past, and keeps the box at `offset` in `value`."""

    __slots__ = ("offset",)

    def __init__(self, shape: Sequence[int], value: Any, offset: Sequence[int]) -> None:
        self.value, self.offset, self.address = value, tuple(offset), 0
        self.shape, self.nbytes, self.itemsize = tuple(shape), math.prod(shape) * value.itemsize, value.itemsize

    def moved(self, axis: int) -> Leaf:
        order = [axis, *(dim for dim in range(len(self.shape)) if dim != axis)]
        return _Window(
            [self.shape[dim] for dim in order], self.value.permute(order), [self.offset[dim] for dim in order]
        )

    def transfer(self, start: int, data: np.ndarray, *, store: bool) -> None:
        assert store
        torch = import_torch()
        with torch.inference_mode():
            flat, first = torch.from_numpy(data).view(self.value.dtype), start // self.itemsize
            for *outer, span in blocks(self.shape, first, first + len(flat)):
                corner = [*outer, span.start] + [0] * (len(self.shape) - len(outer) - 1)
                shape = [1] * len(outer) + [span.stop - span.start, *self.shape[len(outer) + 1 :]]
                block, flat = flat[: math.prod(shape)].view(shape), flat[math.prod(shape) :]
                for _, source, target, sizes in _overlaps([(corner, shape)], self.offset, self.value.shape):
                    _box(self.value, target, sizes).copy_(_box(block, source, sizes))


def stored(item: Item, targets: Mapping[int, Leaf]) -> Iterator[tuple[ArraySpec, Leaf]]:
    """Yield what to read in order to fill the targets: arrays that lie in files, each with a leaf of its own shape."""
    for index, leaf in targets.items():
        spec = item.arrays[index]
        if isinstance(leaf, Region):
            yield from _resharded(spec, leaf)
        elif spec.shards is None:
            yield spec, leaf
        elif spec.shards:
            whole = _elements(spec, leaf) if leaf.address else leaf.value.detach()
            yield from ((shard, leaf_of(_box(whole, shard.offset or (), shard.shape))) for shard in spec.shards)


def as_cut(spec: ArraySpec, leaf: Leaf) -> Leaf:
    """Return the view of `leaf` whose bytes are in the order of the array's parts."""
    if not spec.axis:
        return leaf
    return (leaf_of(_elements(spec, leaf)) if leaf.address and leaf.shape != spec.shape else leaf).moved(spec.axis)


def _elements(spec: ArraySpec, leaf: Leaf) -> np.ndarray:
    """Return a leaf's raw elements as a NumPy array, so that the command reads tensors where torch is not installed."""
    size = dtypes.item_bytes(spec.dtype)
    return leaf.view(0, leaf.nbytes).view(f"u{size}" if size in (1, 2, 4, 8) else f"S{size}").reshape(spec.shape)


def _resharded(spec: ArraySpec, region: Region) -> Iterator[tuple[ArraySpec, Leaf]]:
    """Yield each saved shard that overlaps the region, with the target for its bytes."""
    boxes = [(shard.offset or (0,) * len(spec.shape), shard.shape) for shard in spec.pieces]
    for number, source, target, sizes in _overlaps(boxes, region.offset, region.shape):
        shard, box = spec.pieces[number], _box(region.value.detach(), target, sizes)
        yield shard, leaf_of(box) if tuple(sizes) == shard.shape else _Window(shard.shape, box, source)


def _box(tensor: Any, offset: Sequence[int], sizes: Sequence[int]) -> Any:
    return tensor[(*(slice(start, start + size) for start, size in zip(offset, sizes, strict=True)), ...)]


def _overlaps(
    boxes: Sequence[tuple[Sequence[int], Sequence[int]]], offset: Sequence[int], shape: Sequence[int]
) -> Iterator[tuple[int, Sequence[int], Sequence[int], Sequence[int]]]:
    """Yield `(number, offset in it, offset in the wanted box, sizes)` for each box that overlaps the wanted one."""
    size = import_torch().Size
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    saved = TensorStorageMetadata(None, None, [ChunkStorageMetadata(size(at), size(sizes)) for at, sizes in boxes])
    for read in create_read_items_for_chunk_list("", saved, [ChunkStorageMetadata(size(offset), size(shape))]):
        yield read.storage_index.index, read.storage_offsets, read.dest_offsets, read.lengths
