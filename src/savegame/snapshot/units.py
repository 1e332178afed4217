"""Decides which files an item's arrays go into. A unit is one file of whole arrays, or one array cut into parts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import Leaf, Rows
from savegame.format import limits
from savegame.format.manifest import ROOT_ITEM, File
from savegame.format.names import Names, Stems
from savegame.snapshot.audit import Audit
from savegame.snapshot.axes import Probe, can_turn
from savegame.snapshot.sources import Array, Encoded, Group
from savegame.store.blobs import Blob, Layout, Signature
from savegame.store.draft import Place

CUT_FROM_BYTES = 1 << 20  # smaller arrays share a file
MIN_PART_BYTES = 512 << 10
PARTS_PER_ITEM = 512  # aimed at, within the bounds on a part's size
SHARD_FROM_BYTES = 64 << 20  # a larger group is several files
_MIN_SHARD_BYTES, _MAX_SHARD_BYTES, _SHARDS_PER_GROUP = 16 << 20, 256 << 20, 32


class Cut(NamedTuple):
    """How an array is cut into parts."""

    dtype: str
    shape: tuple[int, ...]  # with the axis of the cut first
    part_bytes: int
    axis: int


@dataclass(frozen=True)
class Watch:
    """What a detector remembers of a unit from one save to the next."""

    detector: str
    audit: Audit
    seen: Any

    def broken(self) -> Watch:
        return replace(self, audit=replace(self.audit, broken=True))


@dataclass
class Track:
    """What the previous commit holds of a unit."""

    files: list[File | None]  # None for a part that is all zero
    layout: Layout | None = None
    cut: Cut | None = None
    hot: bool = False  # it changed wholly last time, so copying it beats hashing it
    watch: Watch | None = None
    probe: Probe = field(default_factory=Probe)


@dataclass(eq=False)
class Unit:
    key: tuple[str, str]  # finds this unit's track at the next save
    path: str  # of the file; for parts, without number and suffix
    members: list[int]  # indexes into the item's arrays
    arrays: list[Array]
    previous: Track | None
    layout: Layout | None = None
    part_bytes: int = 0
    axis: int = 0
    index_path: str | None = None  # of the index that lists this file among a group's several
    expect_change: bool = False
    # What the snapshot found, by part. A part in neither is as in the previous commit.
    staged: dict[int, np.ndarray | Blob] = field(default_factory=dict)
    done: dict[int, File | None] = field(default_factory=dict)
    audited: list[int] = field(default_factory=list)  # parts that are stored to see that they are unchanged
    fully_read: bool = False  # no part is taken on trust
    watch: Watch | None = None
    probe: Probe | None = None

    @cached_property
    def source(self) -> Leaf:
        """The array whose bytes are cut into parts."""
        leaf = self.arrays[0].leaf
        return leaf.moved(self.axis) if self.axis else leaf

    @property
    def count(self) -> int:
        return -(-self.source.nbytes // self.part_bytes) if self.part_bytes else 1

    @property
    def cut(self) -> Cut | None:
        return Cut(self.source.dtype, self.source.shape, self.part_bytes, self.axis) if self.part_bytes else None

    def blob(self, index: int) -> Blob:
        if self.layout is None:
            return Blob.part(self.source, self.part_bytes, index)
        return Blob(self.layout, [self.arrays[member].leaf for member in self.layout.order])

    def place(self, index: int) -> Place:
        path = f"{self.path}-{index:05d}.safetensors" if self.part_bytes else self.path
        return Place(path, is_part=bool(self.part_bytes), check_health=self.arrays[0].group.health is not None)

    def watched(self, detector: str) -> Watch | None:
        watch = self.previous.watch if self.previous else None
        return watch if watch and watch.detector == detector else None

    def has_past(self, index: int) -> bool:
        """Whether the previous commit has a file in this place to compare with."""
        previous, cut = self.previous, self.cut
        if previous is None or index >= len(previous.files):
            return False
        if cut is None or previous.cut is None:
            return previous.files[0] is not None
        # Of an array that grew or shrank, only the parts that were and are whole.
        alike = (cut.part_bytes, cut.axis) == (previous.cut.part_bytes, previous.cut.axis)
        return cut == previous.cut or (alike and index < min(self.count, len(previous.files)) - 1)


def cut_key(item: str, array_name: str) -> tuple[str, str]:
    return item, f"array:{array_name}"


def file_key(item: str, first_array_name: str) -> tuple[str, str]:
    return item, f"file:{first_array_name}"


def plan(item: str, encoded: Encoded, tracks: dict[tuple[str, str], Track], names: Names) -> list[Unit]:
    groups: dict[Group, list[int]] = {}
    large = []
    for index, array in enumerate(encoded.arrays):
        if array.leaf.nbytes >= CUT_FROM_BYTES and not array.group.whole and array.leaf.grain <= MIN_PART_BYTES:
            large.append(index)
        else:
            groups.setdefault(array.group, []).append(index)
    units = []
    for group, members in groups.items():
        stem = names.prefix + names.files.take(group.name or "data")
        shards = list(_shards(group, members, encoded.arrays))
        keys = _keys(group, members, encoded.arrays)
        for number, (changing, shard) in enumerate(shards, 1):
            arrays = [encoded.arrays[index] for index in shard]
            key = file_key(item, arrays[0].name)
            unit = Unit(key, f"{stem}.safetensors", shard, arrays, tracks.get(key), expect_change=changing)
            if len(shards) > 1:
                unit.path = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
                unit.index_path = f"{stem}.safetensors.index.json"
            signature: Signature = tuple(
                [(keys[index], array.leaf.dtype, array.leaf.shape) for index, array in zip(shard, arrays, strict=True)]
            )
            known = unit.previous.layout if unit.previous else None
            unit.layout = known if known is not None and known.signature == signature else Layout(signature)
            units.append(unit)
    if large:
        folder, inner = names.prefix + names.folders.take("data" if item == ROOT_ITEM else item), Stems()
        target = _part_target(sum(encoded.arrays[index].leaf.nbytes for index in large))
        for index in large:
            array = encoded.arrays[index]
            key = cut_key(item, array.name)
            unit = Unit(key, f"{folder}/{inner.take(_below(array.name, item))}", [index], [array], tracks.get(key))
            _choose_axis(unit)
            unit.part_bytes = _part_bytes(unit, target)
            units.append(unit)
    return units


def _below(name: str, parent: str) -> str:
    return name[len(parent) + 1 :] if parent and name.startswith(parent + ".") else name


def _keys(group: Group, members: list[int], arrays: list[Array]) -> dict[int, str]:
    """Keys that differ from each other and that the stock reader takes."""
    keys, taken, skip = {}, {"__metadata__"}, len(group.name) + 1 if group.name else 0
    for index in members:
        key = arrays[index].name[skip:] or group.name or "data"
        if not key.isascii():
            key = key.encode(errors="replace").decode()
        while key in taken:
            key += f"~{index}"
        taken.add(key)
        keys[index] = key
    return keys


def _shards(group: Group, members: list[int], arrays: list[Array]) -> Iterator[tuple[bool, list[int]]]:
    """Runs of members for one file each, and whether that file is expected to change at every save."""
    total = sum(arrays[index].leaf.nbytes for index in members)
    if total < SHARD_FROM_BYTES:
        yield True, members
        return
    limit = min(max(total // _SHARDS_PER_GROUP, min(_MIN_SHARD_BYTES, SHARD_FROM_BYTES)), _MAX_SHARD_BYTES)
    classify = group.classify() if group.classify else lambda leaf: 0
    classes: dict[int, list[int]] = {}
    for index in members:
        classes.setdefault(classify(arrays[index].leaf), []).append(index)
    for kind, alike in classes.items():
        changing, size = kind == 0 and group.health is not None, 0
        shard: list[int] = []
        for index in alike:
            nbytes = arrays[index].leaf.nbytes
            if size > limit // 8 and size + nbytes > limit + limit // 8:  # the slack keeps a bias with its weight
                yield changing, shard
                shard, size = [], 0
            shard.append(index)
            size += nbytes
        yield changing, shard


def _part_target(item_bytes: int) -> int:
    return min(max(1 << (item_bytes // PARTS_PER_ITEM - 1).bit_length(), MIN_PART_BYTES), limits.PART_BYTES)


def _choose_axis(unit: Unit) -> None:
    array = unit.arrays[0]
    if array.ring is not None:
        unit.axis = 0 if isinstance(array.leaf, Rows) else array.ring.axis
    elif can_turn(array.leaf):
        unit.probe = unit.previous.probe.successor() if unit.previous else Probe()
        unit.axis = unit.probe.axis


def _part_bytes(unit: Unit, target: int) -> int:
    """Whole rows where a row fits. The boundaries of a growing array stay put until it has grown eightfold."""
    leaf, previous = unit.source, unit.previous
    if previous and previous.cut:
        dtype, shape, part_bytes, axis = previous.cut
        if (dtype, shape[1:], axis) == (leaf.dtype, leaf.shape[1:], unit.axis) and part_bytes * 8 > target:
            if part_bytes % leaf.grain == 0:
                return part_bytes
    row = leaf.nbytes // leaf.shape[0] if leaf.shape else leaf.nbytes
    step = row if row <= target else leaf.grain
    return max(1, target // step) * step
