"""Saves the JAX arrays that span processes, in whichever item they lie.

They belong to all ranks even inside an item that each rank has for itself, such as the variables of a loop. So they are
taken out of their items before those are divided. Each box of one is written by the first process that holds it, and
is hashed by all that do. Rank 0 then lists the boxes as the array's `shards`, and other ranks' items refer to those.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from savegame.arrays import Leaf, jax_arrays
from savegame.arrays.jax_shards import HeldBox
from savegame.errors import unsupported
from savegame.format import manifest, tables
from savegame.format.manifest import TRAINING_ITEM, Item, Manifest
from savegame.format.specs import ArraySpec, shards_fill
from savegame.loop.peers import RanksDisagreeError
from savegame.saved.digest import digest_of_leaf
from savegame.snapshot.sources import Array, Encoded, RingHint
from savegame.snapshot.taking import threads_for
from savegame.state.capturing.capture import Capture
from savegame.store import parallel

_COPIED_BELOW_BYTES = 4096  # in a rank's own item, a smaller replica takes less room than its comparison would
_REMEDY = "Keep such an array under the same name in every process."


def shards_item(name: str) -> str:
    """Return the name under which a rank writes its boxes of an item's arrays."""
    return f"{name}.shards"


class _Row(NamedTuple):
    """What a rank says about one box that it holds."""

    offset: list[int]
    digest: str | None  # None if no other rank holds it
    written: int | None  # its index among the arrays that this rank wrote for the item


@dataclass
class _Taken:
    """An array that was taken out of its item."""

    index: int
    array: Array
    rows: list[_Row] = field(default_factory=list)

    def described(self) -> list[Any]:
        return [self.index, self.array.name, self.array.leaf.dtype, self.array.leaf.shape, self.rows]


class Spanning:
    """One rank's work on those arrays in one save.

    Attributes:
        rest: The items without them.
        shards: The boxes that this rank writes, as items.
    """

    def __init__(self, encoded: Mapping[str, Encoded], capture: Capture) -> None:
        self.rest, self.shards = dict(encoded), dict[str, Encoded]()
        self._taken: dict[str, list[_Taken]] = {}
        self._array_names: dict[str, str] = {}  # by the name of a box
        self._unhashed: list[tuple[list[_Row], int, Leaf]] = []
        self._unwritten: list[Leaf] = []
        for name, item in encoded.items():
            is_own = name in capture.own or name == TRAINING_ITEM
            indexes = [index for index, array in enumerate(item.arrays) if _is_taken(array, is_own=is_own)]
            if indexes and name in capture.shards:
                raise unsupported(name, "holds both DTensors and sharded JAX arrays. Make them separate items.")
            if indexes:
                self._take(name, item, indexes)

    def _take(self, name: str, item: Encoded, indexes: list[int]) -> None:
        boxes, uses = list[Array](), Counter[str]()
        self._taken[name] = [_Taken(index, item.arrays[index]) for index in indexes]
        for taken in self._taken[name]:
            self._add_boxes(taken, boxes, uses)
        if boxes:
            self.shards[shards_item(name)] = Encoded(lambda: tables.NOTHING, boxes)
        kept = _kept(len(item.arrays), indexes)
        moved = {old: new for new, old in enumerate(kept)}
        arrays = [item.arrays[index] for index in kept]
        arrays = [one if one.same is None else replace(one, same=moved.get(one.same)) for one in arrays]
        self.rest[name] = replace(item, arrays=arrays, encode=lambda: item.graph)

    def _add_boxes(self, taken: _Taken, boxes: list[Array], uses: Counter[str]) -> None:
        """Note each box that this rank holds of an array. Those that it writes go into `boxes`, under unique names."""
        array = taken.array
        if isinstance(array.leaf, jax_arrays.SplitLeaf):
            self._unwritten.append(array.leaf)
        for held, leaf in jax_arrays.held_leaves(array.leaf):
            if not held.unique:
                self._unhashed.append((taken.rows, len(taken.rows), leaf))
            taken.rows.append(_Row([low for low, _ in held.box], None, len(boxes) if held.writes else None))
            if not held.writes:
                self._unwritten.append(leaf)
                continue
            box_name = f"{array.name}~{uses[array.name]}" if uses[array.name] else array.name
            uses[array.name] += 1
            self._array_names[box_name] = array.name
            boxes.append(Array(leaf, box_name, array.group, ring=_ring_of(array, held)))

    def hash_live(self) -> None:
        """Hash the boxes that other ranks hold too. Call it before the snapshot, which lets go of them."""
        leaves = [leaf for _, _, leaf in self._unhashed]
        digests = parallel.run(digest_of_leaf, leaves, threads_for(sum(leaf.nbytes for leaf in leaves)))
        for (rows, at, _), digest in zip(self._unhashed, digests, strict=True):
            rows[at] = rows[at]._replace(digest=digest)
        for leaf in self._unwritten:  # or else the write would keep alive what training has replaced
            leaf.release()
        self._unhashed, self._unwritten = [], []

    def array_name(self, name: str) -> str:
        """Return the name of the array that a box belongs to. Any other name stays as it is."""
        return self._array_names.get(name, name)

    def put_back(self, written: dict[str, Item]) -> None:
        """Give the written items all their arrays again. Those that were taken out refer to nothing until `join`."""
        for name in written.keys() & self._taken.keys():
            arrays, taken = written[name].arrays, self._taken[name]
            kept = _kept(len(arrays) + len(taken), [one.index for one in taken])
            specs = {one.index: replace(one.array.spec(), shared=0) for one in taken}
            for index, spec in zip(kept, arrays, strict=True):
                specs[index] = spec if spec.same is None else replace(spec, same=kept[spec.same])
            written[name].arrays = [specs[index] for index in range(len(specs))]

    def report(self, written: dict[str, Item]) -> dict[str, Any]:
        """Move `shards` out of the written items, into what this rank tells rank 0. It travels as JSON."""
        return {
            name: {
                "written": written.pop(shards_item(name), None),
                "arrays": [one.described() for one in taken],
            }
            for name, taken in self._taken.items()
        }


def _is_taken(array: Array, *, is_own: bool) -> bool:
    """Return True if the array is saved here. Rank 0 writes a replica in an unmarked item as it does any array."""
    leaf = array.leaf
    if isinstance(leaf, jax_arrays.SplitLeaf):
        return True
    return is_own and leaf.immutable and leaf.nbytes >= _COPIED_BELOW_BYTES and jax_arrays.is_replica(leaf)


def _kept(count: int, taken: Iterable[int]) -> list[int]:
    return sorted(set(range(count)).difference(taken))


def _ring_of(array: Array, held: HeldBox) -> RingHint | None:
    """Return the array's hint if the box has all its rows. A Ring counts those of the whole array."""
    ring = array.ring
    return ring if ring and held.box[ring.axis] == (0, array.leaf.shape[ring.axis]) else None


def join(contents: Manifest, reports: Sequence[dict[str, Any]]) -> None:
    """Complete the items of the manifest from every rank's report, on rank 0."""
    for name in dict.fromkeys(name for report in reports for name in report):
        first = contents.ranks[0].get(name) or contents.items.get(name)
        indexes = {key: index for key, index, _ in _arrays_in(reports[0].get(name))}
        shards: dict[int, list[ArraySpec]] = defaultdict(list)
        digests: dict[Any, tuple[int, str]] = {}
        for rank, report in enumerate(reports):
            written = _moved_to(first, report[name]["written"]) if first and name in report else []
            for key, index, rows in _arrays_in(report.get(name)):
                if key not in indexes:
                    raise RanksDisagreeError(
                        f"{key[0]} spans processes on rank {rank}, and rank 0 has no such array. {_REMEDY}"
                    )
                if rank and name in contents.ranks[rank]:
                    contents.ranks[rank][name].arrays[index].shared = indexes[key]
                for row in rows:
                    _compare(digests, key, rank, row)
                    if row.written is not None:
                        shards[indexes[key]].append(replace(written[row.written], offset=row.offset))
        assert first
        for index in indexes.values():
            spec = first.arrays[index] = replace(first.arrays[index], shared=None, shards=shards[index])
            if not shards_fill(spec):
                raise RanksDisagreeError(f"The ranks' shards of {spec.name} do not make up one array. {_REMEDY}")


def _arrays_in(report: dict[str, Any] | None) -> Iterable[tuple[tuple[Any, ...], int, list[_Row]]]:
    """Yield for each array a key that is the same on all ranks, its index in this rank's item, and its rows."""
    uses = Counter[str]()
    for index, name, dtype, shape, rows in report["arrays"] if report else ():
        uses[name] += 1
        yield (name, uses[name], dtype, tuple(shape)), index, [_Row(*row) for row in rows]


def _moved_to(item: Item, written: Any) -> list[ArraySpec]:
    """Add the files that a rank wrote to the item. Returns the boxes in them."""
    if written is None:
        return []
    boxes = written if isinstance(written, Item) else manifest.parse_items({"": written})[""]
    first = len(item.files)
    item.files += boxes.files
    return [replace(spec.renumbered(lambda number: first + number), device=None, traits=None) for spec in boxes.arrays]


def _compare(digests: dict[Any, tuple[int, str]], key: tuple[Any, ...], rank: int, row: _Row) -> None:
    if row.digest is not None:
        other, digest = digests.setdefault((key, *row.offset), (rank, row.digest))
        if digest != row.digest:
            raise RanksDisagreeError(
                f"{key[0]} differs between ranks {other} and {rank}, though its sharding says that both hold the same "
                "elements, so only one copy is saved. Give jitted code the same inputs in every process, or shard "
                "what differs."
            )
