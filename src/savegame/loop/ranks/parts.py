"""Divides the items of a save among the ranks, and puts what they wrote together again.

An item is a rank's own, or is sharded (it holds DTensors), or is replicated. Of the last two, whatever several ranks
hold is written by one and hashed by all, so that a difference is never lost.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from savegame.arrays import Leaf, memory
from savegame.errors import SavegameError
from savegame.format import manifest, tables
from savegame.format.graph import Node
from savegame.format.manifest import FILES_ITEM, META_ITEM, RANDOM_ITEM, TRAINING_ITEM, Item
from savegame.format.paths import join
from savegame.format.specs import ArraySpec, FileSpec, shards_fill
from savegame.loop.peers import RanksDisagreeError
from savegame.saved.digest import digest as digest_of
from savegame.saved.source import Source
from savegame.snapshot.sources import Array, Encoded
from savegame.snapshot.taking import Snapshot, threads_for
from savegame.state.capturing.capture import Capture
from savegame.state.objects.sharded import ShardPlacement
from savegame.store import blobs, parallel


@dataclass
class RankPart:
    """What one rank tells rank 0 about a save. It travels as JSON."""

    step: int
    score: float | None = None
    error: str | None = None
    fatal: bool = False  # the error lies in the script
    written: dict[str, Any] = field(default_factory=dict)  # its own items, and its share of sharded ones
    # For each item that is not its own: the tree, and [name, dtype, whole shape, offset, hash] for each array.
    prints: dict[str, Any] = field(default_factory=dict)
    indexes: dict[str, list[int]] = field(default_factory=dict)  # which arrays of a sharded item it wrote
    unhealthy: list[str] = field(default_factory=list)
    missed: dict[str, tuple[str, int]] = field(default_factory=dict)
    alerts: list[tuple[str, str]] = field(default_factory=list)
    bytes_written: int = 0
    stall_seconds: float = 0.0


class Share:
    """One rank's share of the work of a save."""

    def __init__(self, encoded: Mapping[str, Encoded], capture: Capture, rank: int) -> None:
        capture.check_separate()
        self.top: dict[str, Encoded] = {}  # rank 0 writes these at the top of the checkpoint
        self.own: dict[str, Encoded] = {}  # these go into the rank's folder
        self.indexes: dict[str, list[int]] = {}
        self._common: dict[str, Encoded] = {}
        self._shards = capture.shards
        self._hashes: dict[int, str] = {}  # by the id of an Array's leaf
        self._staged: dict[int, Any] = {}
        for name, item in encoded.items():
            if name in (RANDOM_ITEM, TRAINING_ITEM, FILES_ITEM) or (name in capture.own and name != META_ITEM):
                self.own[name] = item
                continue
            if name != META_ITEM:
                self._common[name] = item
            if (shards := capture.shards.get(name)) is not None:
                mine = [i for i in range(len(item.arrays)) if (shards[i].writes if i in shards else rank == 0)]
                self.indexes[name] = mine
                self.own[name] = Encoded(lambda: tables.NOTHING, [replace(item.arrays[at], same=None) for at in mine])
            elif rank == 0:
                self.top[name] = item

    def hash_live(self, plans: Iterable[Snapshot]) -> None:
        """Hash the live arrays that another rank holds too, as part of the stall.

        Those that the snapshots hold whole are left for `prints`, in the background.
        """
        for unit in (unit for plan in plans for unit in plan.units()):
            if (layout := unit.layout) is not None and 0 in unit.staged:
                for position, member in enumerate(layout.order):
                    low, high = layout.bounds[position : position + 2]
                    self._staged[id(unit.arrays[member].leaf)] = unit.staged[0], low, high
        leaves = [
            array.leaf
            for name, item in self._common.items()
            for index, array in enumerate(item.arrays)
            if self._is_copied(name, index) and id(array.leaf) not in self._staged
        ]
        threads = threads_for(sum(leaf.nbytes for leaf in leaves))
        self._hashes = dict(zip(map(id, leaves), parallel.run(_hash, leaves, threads), strict=True))

    def _is_copied(self, name: str, index: int) -> bool:
        """Return whether another rank holds the same values."""
        placement = self._shards.get(name, {}).get(index)
        return placement is None or not placement.unique

    def prints(self) -> dict[str, Any]:
        def row(name: str, index: int, array: Array) -> list[Any]:
            placement, key, digest = self._shards.get(name, {}).get(index), id(array.leaf), None
            if self._is_copied(name, index):
                digest = self._hashes.get(key) or _hash_staged(*self._staged[key])
            shape, offset = (placement.whole, list(placement.offset)) if placement else (array.leaf.shape, None)
            return [array.name, array.leaf.dtype, list(shape), offset, digest]

        return {
            name: [
                item.graph,
                [row(name, *pair) for pair in enumerate(item.arrays)],
            ]
            for name, item in self._common.items()
        }

    def merge(self, parts: Sequence[RankPart]) -> tuple[dict[str, Item], list[dict[str, Item]]]:
        """Return the sharded items, and each rank's own. Rank 0 calls this once `compare` has passed."""
        written = [manifest.parse_items(json.loads(manifest.to_json(parts[0].written)))]
        written += (manifest.parse_items(part.written) for part in parts[1:])
        sharded = {
            name: _assemble(name, self._common[name], self._shards[name], parts, [its.pop(name) for its in written])
            for name in self.indexes
        }
        return sharded, written


def _hash(leaf: Leaf) -> str:
    return _digest(blobs.chunks_of(leaf, 0, leaf.nbytes))


def _hash_staged(staged: np.ndarray | blobs.Blob, start: int, stop: int) -> str:
    if not isinstance(staged, blobs.Blob):
        return _digest([staged[start:stop]])
    with memory.scratch() as buffer:
        return _digest(staged.copies(buffer, start, stop))


def _digest(chunks: Iterable[np.ndarray]) -> str:
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk.data)
    return state.hexdigest()


def _assemble(
    name: str,
    encoded: Encoded,
    placements: Mapping[int, ShardPlacement],
    parts: Sequence[RankPart],
    written: Sequence[Item],
) -> Item:
    files: list[FileSpec] = []
    pieces: dict[int, dict[Any, ArraySpec]] = {}  # by array and offset
    for part, item in zip(parts, written, strict=True):
        for index, spec in zip(part.indexes[name], item.arrays, strict=True):
            spec.file = None if spec.file is None else spec.file + len(files)
            spec.parts = spec.parts and [None if one is None else one + len(files) for one in spec.parts]
            spec.offset = part.prints[name][1][index][3]
            pieces.setdefault(index, {}).setdefault(tuple(spec.offset or ()), spec)
        files += item.files
    specs = []
    for index, array in enumerate(encoded.arrays):
        leaf, same = array.leaf, array.same if (array.same in placements) == (index in placements) else None
        if index not in placements:
            specs.append(replace(pieces[index][()], same=same))
            continue
        spec = ArraySpec(array.name, leaf.kind, leaf.dtype, placements[index].whole, grad=leaf.grad or None, same=same)
        spec.device = None if leaf.device == "cpu" else leaf.device
        spec.shards = [replace(piece, device=None, grad=None, order=None) for piece in pieces.get(index, {}).values()]
        if not shards_fill(spec):
            raise RanksDisagreeError(f"The ranks' shards of {array.name} do not make up one tensor of {spec.shape}.")
        specs.append(spec)
    return encoded.item(specs, files)


def compare(parts: Sequence[RankPart]) -> None:
    """Raise unless the ranks agree on the step, and on everything that is written only once."""
    for rank, part in enumerate(parts):
        if part.step != parts[0].step:
            raise RanksDisagreeError(
                f"Rank 0 saved step {parts[0].step} while rank {rank} saved step {part.step}. All ranks must make "
                "the same calls to step() and save(), with the same steps."
            )
    names = dict.fromkeys(name for part in parts for name in part.prints)
    found = {name: difference for name in names if (difference := _difference(name, parts))}
    if found:
        marks = ", ".join(f'"{name}": savegame.per_rank(...)' for name in found)
        raise RanksDisagreeError(
            f"{'; '.join(found.values())}. Only one copy of an unmarked item is saved. If each rank has its own, "
            f"write {marks} in `state` on every rank; otherwise the ranks have drifted apart."
        )


def _difference(name: str, parts: Sequence[RankPart]) -> str | None:
    holders = [name in part.prints for part in parts]
    if not all(holders):
        return f"{name} is unmarked on rank {holders.index(True)}, and missing or per rank on {holders.index(False)}"
    tree, rows = parts[0].prints[name]
    text, seen = json.dumps(tree), dict[Any, tuple[int, str]]()
    for rank, part in enumerate(parts):
        other_tree, other_rows = part.prints[name]
        if rank and json.dumps(other_tree) != text and (path := _first_difference(parts[0], part, name)):
            return f"{path} differs between ranks 0 and {rank}"
        for index, (row, other) in enumerate(zip(rows, other_rows, strict=True)):
            if row[1:3] != other[1:3] or (row[3] is None) != (other[3] is None):
                return f"{row[0]} differs between ranks 0 and {rank}"
            if other[4] is not None:
                first, digest = seen.setdefault((index, *(other[3] or ())), (rank, other[4]))
                if digest != other[4]:
                    return f"{row[0]} differs between ranks {first} and {rank}"
    return None


def _first_difference(one: RankPart, other: RankPart, name: str) -> str | None:
    """Return the path of a value that differs. Equal sets of strings have another order in every process."""
    sources = [
        Source(None, {item: Item(its[0], [], []) for item, its in part.prints.items()}, {}) for part in (one, other)
    ]
    try:
        pair, path = [source.open([name]).root(name) for source in sources], name
        while _differ(pair, sources):
            entries = zip(*(node.entries() or () for node in pair), strict=False)
            alike = ((key, [ours, theirs]) for (key, ours), (other_key, theirs) in entries if key == other_key)
            if (found := next((entry for entry in alike if _differ(entry[1], sources)), None)) is None:
                return path
            path, pair = join(path, found[0]), found[1]
    except (SavegameError, LookupError):  # its columns lie in arrays, which the ranks have not exchanged
        return name
    return None


def _differ(pair: list[Node], sources: list[Source]) -> bool:
    return len({digest_of(node, source, of_array=None) for node, source in zip(pair, sources, strict=True)}) > 1
