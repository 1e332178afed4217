"""Decides which files an item's arrays go into.

A *column* is an array whose rows may shift towards its start. A *pack* is a file of some arrays of a long list. Both
are cut by their content, so that their files stay the same after a shift. `units.py` explains units and tracks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise

from savegame.arrays import Leaf, Rows
from savegame.format import limits
from savegame.format.manifest import ROOT_ITEM
from savegame.format.names import Stems, TakenNames
from savegame.snapshot import boundaries, shifting, units
from savegame.snapshot.axes import Probe, can_turn
from savegame.snapshot.boundaries import Landmark
from savegame.snapshot.sources import Array, Group
from savegame.snapshot.units import Track, Unit, cut_key, file_key
from savegame.store.blobs import Layout, Signature

_MIN_SHARD_BYTES, _MAX_SHARD_BYTES, _SHARDS_PER_GROUP = 16 << 20, 256 << 20, 32
FILES_IN_ONE_FOLDER = 32

Tracks = dict[tuple[str, str], Track]  # by the keys of their units


class Planner:
    """The planner of one item's files at one save. `arrays` are those to plan, by their indexes in the item."""

    def __init__(self, item: str, arrays: dict[int, Array], tracks: Tracks, names: TakenNames) -> None:
        self._item = item
        self._arrays = arrays
        self._tracks = tracks
        self._names = names
        self._title = ("data" if item == ROOT_ITEM else item) + (".graph" if _are_columns(arrays) else "")
        self._stems = Stems()

    def plan(self, size: shifting.PieceSize) -> list[Unit]:
        """Return the item's units. Large arrays are cut into parts, and the others share files by their group."""
        arrays = self._arrays
        listed, columns = shifting.listed(arrays), self._columns()
        piece_bytes = size.choose(self._bytes(listed | columns), len(columns))
        groups: dict[Group, list[int]] = {}
        large = []
        for index, array in arrays.items():
            least = min(piece_bytes, units.CUT_FROM_BYTES) if index in columns else units.CUT_FROM_BYTES
            if array.leaf.nbytes >= least and _can_cut(array):
                large.append(index)
            else:
                groups.setdefault(array.group, []).append(index)

        at_top: list[Unit] = []
        in_folder: list[Unit] = []
        for group, members in groups.items():
            entries = [index for index in members if index in listed]
            if self._bytes(entries) >= units.CUT_FROM_BYTES:
                in_folder += self._packs(group, entries, piece_bytes)
                members = [index for index in members if index not in listed]
            if members:
                at_top += self._files(group, members)
        target = _part_target(self._bytes(large))
        for index in large:
            unit = self._unit_in_parts(index)
            if index in columns:
                unit.part_bytes, unit.bounds = piece_bytes, boundaries.of_rows(unit.source, piece_bytes)
                unit.by_content = True
            elif index in listed:  # it must be cut alike at every index
                unit.part_bytes = _whole_rows(unit.source, max(piece_bytes, units.MIN_PART_BYTES))
            else:
                unit.part_bytes = _part_bytes(unit, target)
            in_folder.append(unit)
        _spread(in_folder)
        return at_top + in_folder

    def _bytes(self, indexes: Iterable[int]) -> int:
        return sum(self._arrays[index].leaf.nbytes for index in indexes)

    @cached_property
    def _folder(self) -> str:
        return self._names.prefix + self._names.folders.take(self._title)

    def _columns(self) -> set[int]:
        """Return the arrays to cut by content: stacked rows, a graph's columns, and numbers that were seen to shift."""

        def is_column(array: Array) -> bool:
            if isinstance(array.leaf, Rows):
                return True
            if not shifting.may_be_column(array) or array.leaf.grain > shifting.least_piece_bytes():
                return False
            if array.is_column:
                return True
            previous = self._tracks.get(cut_key(self._item, array.name))
            if previous is None:
                return False
            return previous.by_content or (previous.landmark is not None and previous.landmark.has_moved(array.leaf))

        least = shifting.least_piece_bytes()
        return {
            index
            for index, array in self._arrays.items()
            if array.leaf.nbytes >= least and _can_cut(array) and is_column(array)
        }

    def _unit_in_parts(self, index: int) -> Unit:
        array = self._arrays[index]
        key, stem = cut_key(self._item, array.name), self._stems.take(_below(array.name, self._item))
        unit = Unit(key, f"{self._folder}/{stem}", [index], [array], self._tracks.get(key))
        _choose_axis(unit)
        if shifting.may_be_column(array):
            unit.landmark = Landmark.of(array.leaf)
        return unit

    def _files(self, group: Group, members: list[int]) -> Iterator[Unit]:
        """Yield the files of whole arrays under their own names."""
        stem = self._names.prefix + self._names.files.take(group.name or "data")
        shards = list(_shards(group, members, self._arrays))
        keys = _keys(group, members, self._arrays)
        for number, (changing, shard) in enumerate(shards, 1):
            key = file_key(self._item, self._arrays[shard[0]].name)
            unit = self._file(key, f"{stem}.safetensors", {index: keys[index] for index in shard})
            unit.expect_change = changing
            if len(shards) > 1:
                unit.path = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
                unit.index_path = f"{stem}.safetensors.index.json"
            yield unit

    def _packs(self, group: Group, members: list[int], piece_bytes: int) -> Iterator[Unit]:
        """Yield the packs of a list's arrays. The keys count within a file, so that it is the same after a shift."""
        stem = f"{self._folder}/{self._stems.take('entries')}"
        cuts = boundaries.of_arrays([self._arrays[index].leaf for index in members], piece_bytes)
        for number, (start, stop) in enumerate(pairwise(cuts)):
            keys = {index: str(position) for position, index in enumerate(members[start:stop])}
            unit = self._file((self._item, f"pack:{number}:{group.name}"), f"{stem}-{number:05d}.safetensors", keys)
            unit.by_content = True
            yield unit

    def _file(self, key: tuple[str, str], path: str, keys: dict[int, str]) -> Unit:
        arrays = [self._arrays[index] for index in keys]
        unit = Unit(key, path, list(keys), arrays, self._tracks.get(key))
        signature: Signature = tuple(
            [(name, array.leaf.dtype, array.leaf.shape) for name, array in zip(keys.values(), arrays, strict=True)]
        )
        known = unit.previous.layout if unit.previous else None
        unit.layout = known if known is not None and known.signature == signature else Layout(signature)
        return unit


def _are_columns(arrays: dict[int, Array]) -> bool:
    return all(array.is_column for array in arrays.values())


def _can_cut(array: Array) -> bool:
    return not array.group.whole and array.leaf.grain <= units.MIN_PART_BYTES


def _spread(found: list[Unit]) -> None:
    """Deal many files out among subfolders.

    Linux makes one link or deletion in a folder at a time, and on a network filesystem each waits for the server.
    """
    total = sum(unit.count for unit in found)
    if total > FILES_IN_ONE_FOLDER:
        first = 0
        for unit in found:
            unit.folders = first, math.isqrt(total)
            first += unit.count


def _below(name: str, parent: str) -> str:
    return name[len(parent) + 1 :] if parent and name.startswith(parent + ".") else name


def _keys(group: Group, members: list[int], arrays: dict[int, Array]) -> dict[int, str]:
    """Return for each member a key that differs from the others' and that the stock reader takes."""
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


def _shards(group: Group, members: list[int], arrays: dict[int, Array]) -> Iterator[tuple[bool, list[int]]]:
    """Yield `(changing, members)` for each file of a group. `changing` says that it should change at every save."""
    total = sum(arrays[index].leaf.nbytes for index in members)
    if total < units.SHARD_FROM_BYTES:
        yield True, members
        return
    limit = min(max(total // _SHARDS_PER_GROUP, min(_MIN_SHARD_BYTES, units.SHARD_FROM_BYTES)), _MAX_SHARD_BYTES)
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
    """Return the size of part to aim at, as a power of two."""
    return min(max(1 << (item_bytes // units.PARTS_PER_ITEM - 1).bit_length(), units.MIN_PART_BYTES), limits.PART_BYTES)


def _choose_axis(unit: Unit) -> None:
    array = unit.arrays[0]
    if array.ring is not None:
        unit.axis = 0 if isinstance(array.leaf, Rows) else array.ring.axis
    elif can_turn(array.leaf):
        unit.probe = unit.previous.probe.successor() if unit.previous else Probe()
        unit.axis = unit.probe.axis


def _part_bytes(unit: Unit, target: int) -> int:
    """Return the size of a unit's parts: whole rows, where a row fits.

    The boundaries of a growing array stay put until it has grown eightfold.
    """
    leaf, previous = unit.source, unit.previous
    if previous and previous.cut:
        dtype, shape, part_bytes, axis = previous.cut
        if (dtype, shape[1:], axis) == (leaf.dtype, leaf.shape[1:], unit.axis) and part_bytes * 8 > target:
            if part_bytes % leaf.grain == 0:
                return part_bytes
    return _whole_rows(leaf, target)


def _whole_rows(leaf: Leaf, target: int) -> int:
    row = leaf.nbytes // leaf.shape[0] if leaf.shape else leaf.nbytes
    step = row if row <= target else leaf.grain
    return max(1, target // step) * step
