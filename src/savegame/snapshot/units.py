"""The pieces that a save is planned in.

A *unit* is one file of whole arrays, or one large array that is cut into *parts*, a file for each. A unit of whole
arrays counts as having one part. A *track* is what the previous commit holds of a unit, for the next save to compare
with. A *detector* is a way to tell which parts have changed since.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import Leaf
from savegame.format.specs import FileSpec
from savegame.snapshot.audit import Audit
from savegame.snapshot.axes import Probe
from savegame.snapshot.boundaries import Landmark
from savegame.snapshot.sources import Array
from savegame.store.blobs import Blob, Layout
from savegame.store.draft import BlobPlace

CUT_FROM_BYTES = 1 << 20  # smaller arrays share a file
MIN_PART_BYTES = 512 << 10
PARTS_PER_ITEM = 512  # aimed at, within the bounds on a part's size
SHARD_FROM_BYTES = 64 << 20  # a larger group is several files


class Partition(NamedTuple):
    """How an array is cut into parts."""

    dtype: str
    shape: tuple[int, ...]  # with the axis of the cut first
    part_bytes: int
    axis: int


@dataclass(frozen=True)
class DetectorState:
    """What a detector remembers of a unit from one save to the next."""

    detector: str
    audit: Audit
    seen: Any

    def broken(self) -> DetectorState:
        return replace(self, audit=replace(self.audit, broken=True))


@dataclass
class Track:
    """What the previous commit holds of a unit."""

    files: list[FileSpec | None]  # None for a part that is all zero
    layout: Layout | None = None
    cut: Partition | None = None
    hot: bool = False  # it changed wholly last time, so copying it beats hashing it
    watch: DetectorState | None = None
    probe: Probe = field(default_factory=Probe)
    by_content: bool = False
    landmark: Landmark | None = None


@dataclass(eq=False)
class Unit:
    """One file of whole arrays, which has a `layout`, or one array in parts, which has `part_bytes`."""

    key: tuple[str, str]  # finds this unit's track at the next save
    path: str  # of the file; for parts, without number and suffix
    members: list[int]  # indexes into the item's arrays
    arrays: list[Array]
    previous: Track | None
    layout: Layout | None = None
    part_bytes: int = 0
    axis: int = 0
    by_content: bool = False  # content chose its cuts, so the previous commit may have its files in any place
    bounds: list[int] | None = None  # of parts that differ in size: where each begins, and the last one ends
    landmark: Landmark | None = None
    folders: tuple[int, int] | None = None  # the subfolder of its first file, and how many there are
    index_path: str | None = None  # of the index that lists this file among a group's several
    expect_change: bool = False
    # What the snapshot found, by part. A part in none of the three is as in the previous commit.
    staged: dict[int, np.ndarray | Blob] = field(default_factory=dict)
    done: dict[int, FileSpec | None] = field(default_factory=dict)
    moved: dict[int, FileSpec] = field(default_factory=dict)  # the previous commit has these in another place
    audited: list[int] = field(default_factory=list)  # parts that are stored to see that they are unchanged
    fully_read: bool = False  # no part is taken on trust
    watch: DetectorState | None = None
    probe: Probe | None = None

    @cached_property
    def source(self) -> Leaf:
        """The array whose bytes are cut into parts."""
        leaf = self.arrays[0].leaf
        return leaf.moved(self.axis) if self.axis else leaf

    @property
    def count(self) -> int:
        """The number of its parts."""
        if self.bounds:
            return len(self.bounds) - 1
        return -(-self.source.nbytes // self.part_bytes) if self.part_bytes else 1

    @property
    def cut(self) -> Partition | None:
        if self.bounds or not self.part_bytes:
            return None
        return Partition(self.source.dtype, self.source.shape, self.part_bytes, self.axis)

    def span(self, index: int) -> tuple[int, int]:
        """Return the bytes of `source` that a part holds."""
        if self.bounds:
            return self.bounds[index], self.bounds[index + 1]
        return index * self.part_bytes, min((index + 1) * self.part_bytes, self.source.nbytes)

    def blob(self, index: int) -> Blob:
        """Return the content of a part's file, which still reads from the live arrays."""
        if self.layout is None:
            return Blob.part(self.source, *self.span(index))
        return Blob(self.layout, [self.arrays[member].leaf for member in self.layout.order])

    def place(self, index: int) -> BlobPlace:
        """Return where a part's file goes in the checkpoint."""
        path = f"{self.path}-{index:05d}.safetensors" if self.part_bytes else self.path
        if self.folders:
            (first, count), (parent, _, name) = self.folders, path.rpartition("/")
            path = f"{parent}/{(first + index) % count:02d}/{name}"
        check_health = self.arrays[0].group.health is not None
        return BlobPlace(path, is_part=bool(self.part_bytes), check_health=check_health, hash_each=not self.by_content)

    def unchanged(self, index: int) -> FileSpec | None:
        """Return the previous commit's file for a part that the snapshot did not copy."""
        if index in self.moved:
            return self.moved[index]
        assert self.previous
        return self.previous.files[index]

    def watched(self, detector: str) -> DetectorState | None:
        """Return what this detector remembered at the previous commit, if it was the one that followed the unit."""
        watch = self.previous.watch if self.previous else None
        return watch if watch and watch.detector == detector else None

    def has_past(self, index: int) -> bool:
        """Return True if the previous commit has a file in this place to compare with."""
        previous, cut = self.previous, self.cut
        if previous is None or self.by_content or index >= len(previous.files):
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
