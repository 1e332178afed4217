"""manifest.json: everything about a checkpoint but the bytes of its arrays. docs/format.md is the specification."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import xxhash

from savegame.errors import CorruptCheckpointError, FormatVersionError, UnsupportedValueError
from savegame.format import dtypes, limits, names, nodes
from savegame.format.nodes import Node

VERSION = 2
RANDOM_ITEM = "savegame.random"  # the global generators
META_ITEM = "savegame.meta"
ROOT_ITEM = "savegame.tree"  # what `savegame.save` was given, if that was not a dict of items
TRAINING_ITEM = "savegame.training"  # what training left in modules and parameters outside their state dicts
RESERVED_ITEMS = (RANDOM_ITEM, META_ITEM, ROOT_ITEM, TRAINING_ITEM)
# The same in every version, so that a newer manifest can be told from a damaged one.
_ENVELOPE = re.compile(rb'\{"hash":"([0-9a-f]{32})",')
_LISTED = re.compile(rb'\{"path":"([\w./~-]+)","size":')  # cannot match inside a string, where quotes are escaped
_HASH = re.compile(r"[0-9a-f]{32}")
_NUMBER = (int, float)
_DEVICE = re.compile(r"[a-z_]{1,32}(:[0-9]{1,3})?")
_STATS = {"stall_seconds", "write_seconds", "bytes_written", "bytes_total"}
_YEAR_3000 = 32_503_680_000


@dataclass(slots=True)
class File:
    path: str
    size: int
    hash: str
    content: str | None = None  # the hash after decompression, for a compressed file
    tensors: dict[str, str] | None = None  # hashes by key, so that one tensor can be read alone
    nonfinite: list[str] | None = None  # keys of tensors that hold NaN or infinity

    @property
    def content_hash(self) -> str:
        return self.content or self.hash


@dataclass(slots=True)
class ArraySpec:
    """An array and where it lies: under `key` in one `file`, or in `parts`. Both index the item's files."""

    name: str
    kind: str
    dtype: str
    shape: tuple[int, ...]
    device: str | None = None
    grad: bool | None = None
    order: list[int] | None = None
    same: int | None = None
    rows: bool | None = None
    steady: bool | None = None  # it has had this shape since the loop started
    file: int | None = None
    key: str | None = None
    part_bytes: int | None = None
    part_sizes: list[int] | None = None  # in place of `part_bytes`, for parts that differ in size
    parts: list[int | None] | None = None  # None stands for a part that is all zero
    axis: int | None = None  # the parts are of the array with this axis moved to the front
    shards: list[ArraySpec] | None = None  # in place of a file or parts: the boxes that ranks wrote of it
    offset: list[int] | None = None  # of a shard in its array

    @property
    def pieces(self) -> list[ArraySpec]:
        """What lies in files: its shards, or itself."""
        return [self] if self.shards is None else self.shards

    def spans(self) -> list[tuple[int, int]]:
        """The bytes that each part holds."""
        if self.part_sizes is not None:
            return list(pairwise([0, *accumulate(self.part_sizes)]))
        assert self.part_bytes
        return list(pairwise([*range(0, self.nbytes, self.part_bytes), self.nbytes]))

    @property
    def cut_shape(self) -> tuple[int, ...]:
        axis = self.axis
        return (self.shape[axis], *self.shape[:axis], *self.shape[axis + 1 :]) if axis else self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.item_bytes(self.dtype)


@dataclass(frozen=True, slots=True)
class Gap:
    """Something that the saved run had and a restore does not bring back. It makes a resume inexact."""

    path: str
    reason: str  # completes a sentence that begins with the path
    declared: bool = False  # by `savegame.inexact`
    rank: int | None = None  # set in a report, unless every rank has this gap

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}" if self.declared else f"{self.path} {self.reason}".lstrip()


@dataclass
class Item:
    tree: Node
    arrays: list[ArraySpec]
    files: list[File]
    gaps: list[Gap] = field(default_factory=list)
    far: list[Node] = field(default_factory=list)  # objects that lie too deep to nest, and are referred to
    origins: dict[str, int | str] | None = None  # None in version 1, which knows nothing of sharing
    links: list[list[Any]] = field(default_factory=list)  # between arrays that share memory


@dataclass
class Manifest:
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
    unhealthy: list[str] = field(default_factory=list)
    retention: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    stats: dict[str, Any] = field(default_factory=dict)
    hash: str = ""

    def items_of(self, rank: int = 0) -> dict[str, Item]:
        """The items as one rank sees them."""
        return {**self.items, **(self.ranks[rank] if rank < len(self.ranks) else {})}

    def files(self) -> Iterator[tuple[str, File]]:
        """Every file, with the name of its item."""
        for items in (self.items, *self.ranks):
            for name, item in items.items():
                yield from ((name, file) for file in item.files)


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, Item):
        if value.origins is None:  # a copy of a checkpoint of version 1 stays one
            return {
                "tree": value.tree,
                "arrays": value.arrays,
                "files": value.files,
                "inexact": [*map(str, value.gaps)],
            }
        return vars(value)
    return {name: inner for name in value.__slots__ if (inner := getattr(value, name)) is not None}


def to_json(value: Any) -> bytes:
    """JSON text of anything made of the classes above."""
    return json.dumps(value, separators=(",", ":"), default=_plain, allow_nan=False).encode()


def dumps(manifest: Manifest) -> bytes:
    """The file's bytes. Sets `manifest.hash`."""
    fields = {name: value for name, value in vars(manifest).items() if name not in ("hash", "items", "ranks")}
    body = to_json(
        {"format": "savegame", "version": VERSION, **fields, "items": manifest.items, "ranks": manifest.ranks}
    )[1:]
    digest = xxhash.xxh3_128_hexdigest(body)
    data = b'{"hash":"%s",%s' % (digest.encode(), body)
    if len(data) > limits.MANIFEST_BYTES or limits.too_many_tokens(data):
        largest = max(manifest.items_of().items(), key=lambda pair: len(to_json(pair[1])))[0]
        raise UnsupportedValueError(
            f"{largest}: too many separate values; the manifest would pass {limits.MANIFEST_BYTES >> 20} MiB or "
            f"{limits.JSON_TOKENS:,} values. Keep bulk data in arrays, or in sequences of like records."
        )
    if max(manifest.step, manifest.commit) > limits.COUNTER:
        raise UnsupportedValueError(f"a step or commit number must be at most {limits.COUNTER}.")
    manifest.hash = digest
    return data


def loads(data: bytes, where: str, *, with_items: bool = True) -> Manifest:
    """Parse and validate a manifest. Without items it is enough for listing a run, and much quicker."""
    try:
        digest = _verified_hash(data)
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
    if raw.get("format") != "savegame" or _get(raw, "version", int) < 1:
        raise ValueError("it is not a savegame manifest")
    if raw["version"] > VERSION:
        raise FormatVersionError(
            f"{where} has format version {raw['version']}, and this savegame reads up to {VERSION}. Upgrade savegame."
        )
    return _manifest(raw, with_items)


def _verified_hash(data: bytes) -> str | None:
    envelope = _ENVELOPE.match(data)
    digest = envelope[1].decode() if envelope else None
    return digest if envelope and xxhash.xxh3_128_hexdigest(memoryview(data)[envelope.end() :]) == digest else None


def paths_in(data: bytes) -> set[str] | None:
    """The files that a manifest from `dumps` lists, or None if it is damaged. Far quicker than parsing it."""
    return {path.decode() for path in _LISTED.findall(data)} if _verified_hash(data) else None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _get(raw: Any, name: str, expected: Any, *, optional: bool = False) -> Any:
    if type(raw) is not dict:
        raise ValueError(f"expected an object with {name!r}")
    value = raw.get(name)
    if type(value) is expected or (value is None and optional) or (type(expected) is tuple and type(value) in expected):
        return value
    raise ValueError(f"{name!r} is missing or of the wrong type")


def _list_of(raw: Any, name: str, expected: type, *, optional: bool = False) -> Any:
    value = _get(raw, name, list, optional=optional)
    if any(type(inner) is not expected for inner in value or ()):
        raise ValueError(f"{name!r} holds a value of the wrong type")
    return value


def _manifest(raw: dict[str, Any], with_items: bool) -> Manifest:
    score = _get(raw, "score", _NUMBER, optional=True)
    manifest = Manifest(
        run_id=_get(raw, "run_id", str),
        commit=_get(raw, "commit", int),
        step=_get(raw, "step", int),
        time=float(_get(raw, "time", _NUMBER)),
        items={},
        score=None if score is None else float(score),
        final=_get(raw, "final", bool),
        hold=_get(raw, "hold", bool),
        milestone=_get(raw, "milestone", bool),
        unhealthy=_list_of(raw, "unhealthy", str),
        retention=_get(raw, "retention", dict),
        environment=_get(raw, "environment", dict),
        stats=_get(raw, "stats", dict),
        hash=raw["hash"],
    )
    counters = (manifest.commit, manifest.step)
    if min(counters) < 0 or max(counters) > limits.COUNTER or not math.isfinite(manifest.score or 0):
        raise ValueError("its commit, step or score is out of range")
    if not 0 <= manifest.time < _YEAR_3000:
        raise ValueError("its time is out of range")
    if not all(math.isfinite(_get(manifest.stats, name, _NUMBER)) for name in manifest.stats.keys() & _STATS):
        raise ValueError("its stats are out of range")
    if with_items:
        manifest.items = parse_items(_get(raw, "items", dict))
        manifest.ranks = [parse_items(items) for items in _list_of(raw, "ranks", dict)]
        paths = [names.MANIFEST, *(file.path.lower() for _, file in manifest.files())]
        if len(set(paths)) != len(paths):
            raise ValueError("it lists a file twice")
    return manifest


def parse_items(raw: dict[str, Any]) -> dict[str, Item]:
    """Validate items in their JSON form. Raises ValueError or TypeError."""
    items = {}
    for name, entry in raw.items():
        files = [_file(inner) for inner in _get(entry, "files", list)]
        arrays: list[ArraySpec] = []
        for inner in _get(entry, "arrays", list):
            arrays.append(_array(inner, files, arrays))
        nodes.check(entry.get("tree"), arrays)
        item = items[name] = Item(entry.get("tree"), arrays, files)
        if "origins" not in entry:
            item.gaps = [_gap_of_version_1(text) for text in _list_of(entry, "inexact", str)]
            continue
        item.gaps = [
            Gap(_get(gap, "path", str), _get(gap, "reason", str), _get(gap, "declared", bool))
            for gap in _get(entry, "gaps", list)
        ]
        item.far, item.links = _get(entry, "far", list), _get(entry, "links", list)
        item.origins = _get(entry, "origins", dict)
        for node in item.far:
            nodes.check(node, arrays)
        nodes.check_sharing(entry["origins"], item.links)
    return items


def _gap_of_version_1(text: str) -> Gap:
    """It was a sentence that begins with the path."""
    path, declared, _ = text.rpartition(": declared inexact")
    return Gap(path, "declared inexact", True) if declared else Gap(*text.partition(" ")[::2])


def _file(raw: Any) -> File:
    file = File(
        _get(raw, "path", str),
        _get(raw, "size", int),
        _get(raw, "hash", str),
        _get(raw, "content", str, optional=True),
        _get(raw, "tensors", dict, optional=True),
        _list_of(raw, "nonfinite", str, optional=True),
    )
    if not names.is_safe(file.path):
        raise ValueError(f"the path {file.path!r:.80} could leave the checkpoint's folder")
    if not 0 <= file.size <= limits.ARRAY_BYTES or not (
        _HASH.fullmatch(file.hash) and _HASH.fullmatch(file.content_hash)
    ):
        raise ValueError(f"{file.path} has an impossible size or hash")
    return file


def _array(raw: Any, files: list[File], earlier: list[ArraySpec], *, is_shard: bool = False) -> ArraySpec:
    spec = ArraySpec(
        _get(raw, "name", str), _get(raw, "kind", str), _get(raw, "dtype", str), tuple(_list_of(raw, "shape", int))
    )
    for name in raw.keys() & _OPTIONAL.keys():
        setattr(spec, name, _get(raw, name, _OPTIONAL[name]))
    if is_shard:
        spec.offset = _list_of(raw, "offset", int)
    elif "shards" in raw:
        spec.shards = [_array(inner, files, [], is_shard=True) for inner in _get(raw, "shards", list)]
    problem = _array_problem(spec, files, earlier)
    if problem:
        raise ValueError(f"array {spec.name!r:.80} {problem}")
    return spec


_OPTIONAL = {
    "device": str,
    "grad": bool,
    "order": list,
    "same": int,
    "rows": bool,
    "steady": bool,
    "file": int,
    "key": str,
    "part_bytes": int,
    "part_sizes": list,
    "parts": list,
    "axis": int,
}


def _array_problem(spec: ArraySpec, files: list[File], earlier: list[ArraySpec]) -> str | None:
    if spec.kind != "numpy" and (spec.kind not in ("tensor", "parameter") or not dtypes.is_known(spec.dtype)):
        return "is of an unknown kind or dtype"
    if len(spec.shape) > limits.DIMENSIONS + 1 or any(not 0 <= size <= limits.ARRAY_BYTES for size in spec.shape):
        return "has an impossible shape"
    try:
        nbytes = spec.nbytes
    except Exception:  # NumPy evaluates parts of a description as Python literals
        return "is of an unknown kind or dtype"
    if spec.device is not None and not _DEVICE.fullmatch(spec.device):
        return "is on an impossible device"
    if nbytes > limits.ARRAY_BYTES:
        return f"declares {nbytes} bytes"
    if spec.order is not None and (
        any(type(dim) is not int for dim in spec.order) or sorted(spec.order) != list(range(len(spec.shape)))
    ):
        return "has an impossible order of dimensions"
    if spec.axis is not None and (spec.rows or spec.parts is None or not 0 < spec.axis < len(spec.shape)):
        return "is cut along an impossible axis"
    if spec.rows and not (spec.shape and nbytes and spec.shape[0] <= limits.ROWS):
        return "is a column without rows, or with too many"
    if spec.same is not None:
        first = earlier[spec.same] if 0 <= spec.same < len(earlier) else None
        like = (spec.kind, spec.dtype, spec.shape, spec.rows, None)
        if first is None or (first.kind, first.dtype, first.shape, first.rows, first.same) != like:
            return "is tied to an unlike array"
    if spec.shards is not None:
        plain = spec.kind != "numpy" and not spec.rows and spec.file is None and spec.parts is None
        return None if plain and shards_fill(spec) else "has shards that do not fill it exactly"
    if spec.parts is None:
        if spec.file is None or spec.key is None or not 0 <= spec.file < len(files) or files[spec.file].content:
            return "is in no file"
        return "is larger than its file" if nbytes > files[spec.file].size else None
    return _parts_problem(spec, spec.parts, files)


def _parts_problem(spec: ArraySpec, parts: list[int | None], files: list[File]) -> str | None:
    nbytes = spec.nbytes
    grain = nbytes // spec.shape[0] if spec.rows else dtypes.item_bytes(spec.dtype)
    sizes = [spec.part_bytes or 0] if spec.part_sizes is None else spec.part_sizes
    if not grain or any(type(size) is not int or not 0 < size <= limits.PART_BYTES or size % grain for size in sizes):
        return "has an impossible part size"
    if spec.part_sizes is not None and (spec.part_bytes is not None or sum(sizes) != nbytes):
        return "has parts that do not fill it exactly"
    if spec.file is not None or len(parts) != (-(-nbytes // spec.part_bytes) if spec.part_bytes else len(sizes)):
        return "has the wrong number of parts"
    if any(part is not None and (type(part) is not int or not 0 <= part < len(files)) for part in parts):
        return "has a part in no file"
    return None


def shards_fill(spec: ArraySpec) -> bool:
    """Whether the shards are the cells of a grid over the array, so that each element is in exactly one."""
    cells = set()
    for shard in spec.pieces:
        offset = shard.offset or []
        if (shard.kind, shard.dtype, len(shard.shape), len(offset)) != (spec.kind, spec.dtype, *[len(spec.shape)] * 2):
            return False
        if shard.rows or not shard.nbytes:
            return False
        cells.add(tuple(zip(offset, shard.shape, strict=True)))
    if not cells:
        return not spec.nbytes
    count = 1
    for dimension, size in enumerate(spec.shape):
        spans = sorted({cell[dimension] for cell in cells})
        if [0, *(start + length for start, length in spans)] != [*(start for start, _ in spans), size]:
            return False
        count *= len(spans)
    return count == len(cells) == len(spec.pieces)
