"""manifest.json: everything about a checkpoint but the bytes of its arrays. docs/format.md is the specification."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from savegame.errors import CorruptCheckpointError, FormatVersionError, UnsupportedValueError
from savegame.format import envelope, limits, names, sharing, tables, trees
from savegame.format.sharing import Link, View
from savegame.format.specs import ArraySpec, FileSpec, field_of, list_of, parse_arrays, parse_file

VERSION = 3
RANDOM_ITEM = "savegame.random"  # the global generators
META_ITEM = "savegame.meta"
ROOT_ITEM = "savegame.tree"  # what `savegame.save` was given, if that was not a dict of items
TRAINING_ITEM = "savegame.training"  # what training did to objects that their own states do not show
FILES_ITEM = "savegame.files"  # the logs that the loop writes, and the data that it only reads
RESERVED_ITEMS = (RANDOM_ITEM, META_ITEM, ROOT_ITEM, TRAINING_ITEM, FILES_ITEM)
_LISTED = re.compile(rb'\{"path":"([\w./~-]+)","size":')  # cannot match inside a string, where quotes are escaped
_NUMBER = (int, float)
_STATS = {"stall_seconds", "write_seconds", "bytes_written", "bytes_total"}
_YEAR_3000 = 32_503_680_000


@dataclass(frozen=True, slots=True)
class Gap:
    """Something that the saved run had and a restore does not bring back. It makes a resume inexact."""

    path: str
    reason: str  # completes a sentence that begins with the path
    declared: bool = False  # by `savegame.inexact`
    rank: int | None = None  # set in a report, unless every rank has this gap

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}" if self.declared else f"{self.path} {self.reason}".lstrip()


@dataclass(frozen=True, slots=True)
class Fallback:
    """An earlier checkpoint that is kept, because it holds something that this one has lost."""

    commit: int
    cause: str  # "nonfinite", "nan", "skip" or "phase"
    paths: dict[str, int]  # each array with its count of such elements in that checkpoint, or each pattern with 0


@dataclass(slots=True)
class ProgramPosition:
    """Where a program was, beyond its step."""

    phase: int = 0  # how many loops had ended before this one
    first: int = 0  # the step at which this one began
    within: list[dict[str, Any]] = field(default_factory=list)  # the mark of each frame, if a pass was under way


@dataclass
class OldTree:
    """An item's value in format 1 or 2."""

    tree: Any
    far: list[Any] = field(default_factory=list)
    origins: dict[str, int | str] | None = None  # None in format 1, which knows nothing of sharing
    links: list[list[Any]] = field(default_factory=list)


@dataclass
class Item:
    """One named entry of the state: its graph, its arrays, and the files that they lie in."""

    graph: tables.Stored | OldTree
    arrays: list[ArraySpec]
    files: list[FileSpec]
    gaps: list[Gap] = field(default_factory=list)
    origins: dict[str, int | str] = field(default_factory=dict)  # what became of the objects of the loop's start
    links: list[Link] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    firsts: str | None = None  # its plain values at the run's first start, packed


@dataclass
class Manifest:
    """The contents of one manifest.json."""

    run_id: str
    commit: int
    step: int
    time: float
    items: dict[str, Item]
    ranks: list[dict[str, Item]] = field(default_factory=list)  # each rank's own items; empty for one process
    score: float | None = None
    final: bool = False
    hold: bool = False
    milestone: bool = False
    position: ProgramPosition = field(default_factory=ProgramPosition)
    unhealthy: list[str] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    retention: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    givens: dict[str, str] = field(default_factory=dict)  # digests of what its start was given
    stats: dict[str, Any] = field(default_factory=dict)
    hash: str = ""

    def items_of(self, rank: int = 0) -> dict[str, Item]:
        """Return the items as one rank sees them."""
        own = self.ranks[rank] if rank < len(self.ranks) else {}
        return {**self.items, **{name: self._with_shared(name, item) for name, item in own.items()}}

    def _with_shared(self, name: str, item: Item) -> Item:
        """Return a rank's item with the shards and the files of the arrays that it shares with rank 0."""
        if all(spec.shared is None for spec in item.arrays):
            return item
        first, arrays, count = self.ranks[0][name], list(item.arrays), len(item.files)
        for index, spec in enumerate(arrays):
            if spec.shared is not None:
                shards = [shard.renumbered(lambda number: count + number) for shard in first.arrays[spec.shared].pieces]
                arrays[index] = replace(spec, shared=None, shards=shards)
        return replace(item, arrays=arrays, files=item.files + first.files)

    def files(self) -> Iterator[tuple[str, FileSpec]]:
        """Yield every file, with the name of its item."""
        for items in (self.items, *self.ranks):
            for name, item in items.items():
                yield from ((name, file) for file in item.files)


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, Item):
        return _as_it_was(value, value.graph) if isinstance(value.graph, OldTree) else vars(value)
    return {name: inner for name in value.__slots__ if (inner := getattr(value, name)) is not None}


def _as_it_was(item: Item, old: OldTree) -> dict[str, Any]:
    """Return the fields of an item of an earlier format. A copy of a checkpoint keeps its items as they are."""
    if old.origins is None:
        return {"tree": old.tree, "arrays": item.arrays, "files": item.files, "inexact": [*map(str, item.gaps)]}
    return {**vars(old), "arrays": item.arrays, "files": item.files, "gaps": item.gaps, "firsts": item.firsts}


def to_json(value: Any) -> bytes:
    """JSON text of anything made of the classes above."""
    return json.dumps(value, separators=(",", ":"), default=_plain, allow_nan=False).encode()


def dumps(manifest: Manifest) -> bytes:
    """Return the file's bytes, and set `manifest.hash`."""
    fields = {name: value for name, value in vars(manifest).items() if name not in ("hash", "items", "ranks")}
    fields = {"format": "savegame", "version": VERSION, **fields, "items": manifest.items, "ranks": manifest.ranks}
    data, digest = envelope.seal(to_json(fields))
    if len(data) > limits.MANIFEST_BYTES or limits.too_many_tokens(data):
        largest = max(manifest.items_of().items(), key=lambda pair: len(to_json(pair[1])))[0]
        raise UnsupportedValueError(
            f"{largest}: too many separate values; the manifest would pass {limits.MANIFEST_BYTES >> 20} MiB or "
            f"{limits.JSON_TOKENS:,} values. Keep bulk data in arrays and in plain objects."
        )
    if max(manifest.step, manifest.commit) > limits.COUNTER:
        raise UnsupportedValueError(f"a step or commit number must be at most {limits.COUNTER}.")
    manifest.hash = digest
    return data


def loads(data: bytes, where: str, *, with_items: bool = True) -> Manifest:
    """Parse and validate a manifest. Without items it is enough for listing a run, and much quicker."""
    try:
        digest = envelope.verified_hash(data)
        if digest is None:
            raise ValueError("its hash does not match its contents")
        if not with_items and (cut := data.find(b',"items":')) > 0:
            with suppress(ValueError):  # the items come last, unless that was a key further in
                return _parse(data[:cut] + b"}", digest, where, with_items)
        return _parse(data, digest, where, with_items)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise CorruptCheckpointError(f"{where}: {names.MANIFEST} is damaged: {error}", file=names.MANIFEST) from None


def _parse(text: bytes, digest: str, where: str, with_items: bool) -> Manifest:
    if limits.too_many_tokens(text):
        raise ValueError(f"it has more than {limits.JSON_TOKENS:,} values")
    raw = {**json.loads(text, parse_constant=_refuse), "hash": digest}
    if raw.get("format") != "savegame" or field_of(raw, "version", int) < 1:
        raise ValueError("it is not a savegame manifest")
    if raw["version"] > VERSION:
        raise FormatVersionError(
            f"{where} has format version {raw['version']}, and this savegame reads up to {VERSION}. Upgrade savegame."
        )
    return _manifest(raw, with_items)


def paths_in(data: bytes) -> set[str] | None:
    """Return the files that a manifest from `dumps` lists, or None if it is damaged. This does not parse it.

    That makes it far quicker than `loads`.
    """
    return {path.decode() for path in _LISTED.findall(data)} if envelope.verified_hash(data) else None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _manifest(raw: dict[str, Any], with_items: bool) -> Manifest:
    score = field_of(raw, "score", _NUMBER, optional=True)
    manifest = Manifest(
        run_id=field_of(raw, "run_id", str),
        commit=field_of(raw, "commit", int),
        step=field_of(raw, "step", int),
        time=float(field_of(raw, "time", _NUMBER)),
        items={},
        score=None if score is None else float(score),
        final=field_of(raw, "final", bool),
        hold=field_of(raw, "hold", bool),
        milestone=field_of(raw, "milestone", bool),
        position=_position(field_of(raw, "position", dict, optional=True)),
        unhealthy=list_of(raw, "unhealthy", str),
        fallbacks=[_fallback(entry) for entry in list_of(raw, "fallbacks", dict, optional=True) or ()],
        retention=field_of(raw, "retention", dict),
        environment=field_of(raw, "environment", dict),
        givens={name: str(entry) for name, entry in (field_of(raw, "givens", dict, optional=True) or {}).items()},
        stats=field_of(raw, "stats", dict),
        hash=raw["hash"],
    )
    counters = (manifest.commit, manifest.step)
    if min(counters) < 0 or max(counters) > limits.COUNTER or not math.isfinite(manifest.score or 0):
        raise ValueError("its commit, step or score is out of range")
    if not 0 <= manifest.time < _YEAR_3000:
        raise ValueError("its time is out of range")
    if not all(math.isfinite(field_of(manifest.stats, name, _NUMBER)) for name in manifest.stats.keys() & _STATS):
        raise ValueError("its stats are out of range")
    if with_items:
        manifest.items = parse_items(field_of(raw, "items", dict))
        manifest.ranks = [parse_items(items) for items in list_of(raw, "ranks", dict)]
        paths = [names.MANIFEST, *(file.path.lower() for _, file in manifest.files())]
        if len(set(paths)) != len(paths):
            raise ValueError("it lists a file twice")
        for items in (manifest.items, *manifest.ranks):
            _check_across(items, manifest.items)
            _check_shared(items, manifest.ranks[0] if manifest.ranks and items is not manifest.items else {})
    return manifest


def _check_shared(items: dict[str, Item], first: dict[str, Item]) -> None:
    """Check the arrays that refer to those of rank 0's own items, which are `first`."""
    for name, item in items.items():
        arrays = first[name].arrays if name in first else []
        for spec in item.arrays:
            if spec.shared is None:
                continue
            other = arrays[spec.shared] if 0 <= spec.shared < len(arrays) else spec
            if not other.shards or (other.kind, other.dtype, other.shape) != (spec.kind, spec.dtype, spec.shape):
                raise ValueError(f"array {spec.name!r:.80} refers to an array that rank 0 does not have")


def _position(raw: dict[str, Any] | None) -> ProgramPosition:
    if raw is None:
        return ProgramPosition()
    return ProgramPosition(
        max(0, field_of(raw, "phase", int)), max(0, field_of(raw, "first", int)), list_of(raw, "within", dict)
    )


def _fallback(raw: dict[str, Any]) -> Fallback:
    paths = field_of(raw, "paths", dict)
    counts = {path: max(0, field_of(paths, path, int)) for path in paths}
    return Fallback(field_of(raw, "commit", int), field_of(raw, "cause", str), counts)


def _check_across(items: dict[str, Item], shared: dict[str, Item]) -> None:
    """Check the links and views that lead from these items to each other, or to those that all ranks share."""
    for item in items.values():
        named = {link.leader_item for link in item.links} | {view.base_item for view in item.views}
        others = {name: items.get(name) or shared.get(name) for name in named if name is not None}
        sharing.check_places(item.links, item.views, {name: other.arrays for name, other in others.items() if other})


def parse_items(raw: dict[str, Any]) -> dict[str, Item]:
    """Validate items in their JSON form. Raises ValueError or TypeError."""
    return {name: _item(entry) for name, entry in raw.items()}


def _item(entry: Any) -> Item:
    files = [parse_file(inner) for inner in field_of(entry, "files", list)]
    arrays = parse_arrays(field_of(entry, "arrays", list), files)
    item = parse_graph(entry, arrays, files) if "graph" in entry else Item(_old_tree(entry, arrays), arrays, files)
    if "origins" not in entry:
        item.gaps = [_gap_of_version_1(text) for text in list_of(entry, "inexact", str)]
        return item
    item.gaps = [
        Gap(field_of(gap, "path", str), field_of(gap, "reason", str), field_of(gap, "declared", bool))
        for gap in field_of(entry, "gaps", list)
    ]
    item.firsts = field_of(entry, "firsts", str, optional=True)
    return item


def parse_graph(entry: Any, arrays: list[ArraySpec], files: list[FileSpec]) -> Item:
    """Validate the fields that an item and a part of one share. Raises ValueError or TypeError."""
    tables.check(field_of(entry, "graph", dict), arrays)
    sharing.check_origins(field_of(entry, "origins", dict))
    sharing.check_marked_nodes(entry["origins"], tables.size_of(entry["graph"]))
    links = [sharing.parse_link(raw) for raw in field_of(entry, "links", list)]
    views = [sharing.parse_view(raw) for raw in field_of(entry, "views", list)]
    sharing.check_places(links, views, {None: arrays})
    return Item(entry["graph"], arrays, files, [], entry["origins"], links, views)


def _old_tree(entry: dict[str, Any], arrays: list[ArraySpec]) -> OldTree:
    old = OldTree(entry.get("tree"))
    if "origins" in entry:
        old.far, old.links = field_of(entry, "far", list), field_of(entry, "links", list)
        old.origins = field_of(entry, "origins", dict)
        trees.check_sharing(entry["origins"], old.links)
    for tree in (old.tree, *old.far):
        trees.check(tree, arrays)
    return old


def _gap_of_version_1(text: str) -> Gap:
    """Parse a gap of format 1, which was a sentence that begins with the path."""
    path, declared, _ = text.rpartition(": declared inexact")
    return Gap(path, "declared inexact", True) if declared else Gap(*text.partition(" ")[::2])
