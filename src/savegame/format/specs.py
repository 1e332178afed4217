"""How a manifest describes files and arrays, and the checks on those descriptions."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from savegame.format import dtypes, limits, names

_HASH = re.compile(r"[0-9a-f]{32}")
_DEVICE = re.compile(r"[a-z_]{1,32}(:[0-9]{1,3})?")


@dataclass(slots=True)
class FileSpec:
    """One file of a checkpoint, as its manifest describes it."""

    path: str
    size: int
    hash: str
    content: str | None = None  # the hash after decompression, for a compressed file
    tensors: dict[str, str] | None = None  # hashes by key, so that one tensor can be read alone
    nonfinite: list[str] | None = None  # keys of tensors that hold NaN or infinity
    counts: dict[str, list[int]] | None = None  # of other arrays than weights, by key: numbers not finite, and NaN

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
    steps: list[int] | None = None  # how a view skipped or reversed memory, by dimension. Of a stack, by a row's.
    same: int | None = None
    rows: bool | None = None
    steady: bool | None = None  # it has had this shape since the loop started
    traits: dict[str, Any] | None = None  # of a JAX array: what it has beside its elements
    mapped: dict[str, Any] | None = None  # of a memory map: its `file`, and the `offset`, `size` and `mark` of that
    file: int | None = None
    key: str | None = None
    part_bytes: int | None = None
    part_sizes: list[int] | None = None  # in place of `part_bytes`, for parts that differ in size
    parts: list[int | None] | None = None  # None stands for a part that is all zero
    axis: int | None = None  # the parts are of the array with this axis moved to the front
    shards: list[ArraySpec] | None = None  # in place of a file or parts: the boxes that ranks wrote of it
    offset: list[int] | None = None  # of a shard in its array
    shared: int | None = None  # in place of a file or parts: it has the shards of this array in rank 0's own item

    def renumbered(self, new: Callable[[int], int]) -> ArraySpec:
        """Return a copy for another list of files. `new` gives a file's number there."""
        parts = self.parts and [None if number is None else new(number) for number in self.parts]
        return replace(self, file=None if self.file is None else new(self.file), parts=parts)

    @property
    def pieces(self) -> list[ArraySpec]:
        """The arrays that lie in files: its shards, or itself."""
        return [self] if self.shards is None else self.shards

    def spans(self) -> list[tuple[int, int]]:
        """Return the `(start, stop)` of the bytes that each part holds."""
        if self.part_sizes is not None:
            return list(pairwise([0, *accumulate(self.part_sizes)]))
        assert self.part_bytes
        return list(pairwise([*range(0, self.nbytes, self.part_bytes), self.nbytes]))

    @property
    def cut_shape(self) -> tuple[int, ...]:
        """Its shape with the axis of the cut first."""
        axis = self.axis
        return (self.shape[axis], *self.shape[:axis], *self.shape[axis + 1 :]) if axis else self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.item_bytes(self.dtype)


def field_of(raw: Any, name: str, expected: Any, *, optional: bool = False) -> Any:
    """Return a field of a JSON object. Raise ValueError unless it is of exactly the expected type."""
    if type(raw) is not dict:
        raise ValueError(f"expected an object with {name!r}")
    value = raw.get(name)
    if type(value) is expected or (value is None and optional) or (type(expected) is tuple and type(value) in expected):
        return value
    raise ValueError(f"{name!r} is missing or of the wrong type")


def list_of(raw: Any, name: str, expected: type, *, optional: bool = False) -> Any:
    """Return a field that is a list. Raise ValueError unless each entry is of exactly the expected type."""
    value = field_of(raw, name, list, optional=optional)
    if any(type(inner) is not expected for inner in value or ()):
        raise ValueError(f"{name!r} holds a value of the wrong type")
    return value


def parse_file(raw: Any) -> FileSpec:
    file = FileSpec(
        field_of(raw, "path", str),
        field_of(raw, "size", int),
        field_of(raw, "hash", str),
        field_of(raw, "content", str, optional=True),
        field_of(raw, "tensors", dict, optional=True),
        list_of(raw, "nonfinite", str, optional=True),
        field_of(raw, "counts", dict, optional=True),
    )
    for key in file.counts or ():
        if [0 <= count <= limits.ARRAY_BYTES for count in list_of(file.counts, key, int)] != [True, True]:
            raise ValueError(f"{file.path!r:.80} has impossible counts")
    if not names.is_safe(file.path):
        raise ValueError(f"the path {file.path!r:.80} could leave the checkpoint's folder")
    if not 0 <= file.size <= limits.ARRAY_BYTES or not (
        _HASH.fullmatch(file.hash) and _HASH.fullmatch(file.content_hash)
    ):
        raise ValueError(f"{file.path} has an impossible size or hash")
    return file


def parse_arrays(raws: list[Any], files: list[FileSpec]) -> list[ArraySpec]:
    arrays: list[ArraySpec] = []
    model: dict[str, Any] = {}
    for raw in raws:
        # Of thousands of arrays, most differ from the one before only in their names.
        if model and type(raw) is dict and raw == {**model, "name": raw.get("name"), "key": raw.get("key")}:
            spec = _renamed(arrays[-1], field_of(raw, "name", str), field_of(raw, "key", str))
        else:
            spec = _array(raw, files, arrays)
            model = raw if raw.keys() <= _SIMPLE else {}
        arrays.append(spec)
    return arrays


_SIMPLE = {"name", "kind", "dtype", "shape", "device", "steady", "traits", "file", "key"}


def _renamed(spec: ArraySpec, name: str, key: str) -> ArraySpec:
    return ArraySpec(
        name,
        spec.kind,
        spec.dtype,
        spec.shape,
        spec.device,
        steady=spec.steady,
        traits=spec.traits,
        file=spec.file,
        key=key,
    )


def _array(raw: Any, files: list[FileSpec], earlier: list[ArraySpec], *, is_shard: bool = False) -> ArraySpec:
    spec = ArraySpec(
        field_of(raw, "name", str),
        field_of(raw, "kind", str),
        field_of(raw, "dtype", str),
        tuple(list_of(raw, "shape", int)),
    )
    for name in raw.keys() & _OPTIONAL.keys():
        setattr(spec, name, field_of(raw, name, _OPTIONAL[name]))
    if is_shard:
        spec.offset = list_of(raw, "offset", int)
    elif "shards" in raw:
        spec.shards = [_array(inner, files, [], is_shard=True) for inner in field_of(raw, "shards", list)]
    problem = _array_problem(spec, files, earlier)
    if problem:
        raise ValueError(f"array {spec.name!r:.80} {problem}")
    return spec


_OPTIONAL = {
    "device": str,
    "grad": bool,
    "order": list,
    "steps": list,
    "same": int,
    "rows": bool,
    "steady": bool,
    "traits": dict,
    "mapped": dict,
    "file": int,
    "key": str,
    "part_bytes": int,
    "part_sizes": list,
    "parts": list,
    "axis": int,
    "shared": int,
}
_TRAITS = {"key": str, "weak": bool, "place": dict, "as_at_start": str, "weights": int}


def description_problem(spec: ArraySpec) -> str | None:
    """Return why no array can be as described, wherever its bytes lie."""
    if spec.kind != "numpy" and (spec.kind not in ("tensor", "parameter", "jax") or not dtypes.is_known(spec.dtype)):
        return "is of an unknown kind or dtype"
    if any(type(value) is not _TRAITS.get(name) for name, value in (spec.traits or {}).items()):
        return "has unknown traits"
    if spec.kind == "jax" and (spec.rows or spec.grad or spec.order or spec.steps):
        return "is laid out as no JAX array is"
    if len(spec.shape) > limits.DIMENSIONS + 1 or any(not 0 <= size <= limits.ARRAY_BYTES for size in spec.shape):
        return "has an impossible shape"
    try:
        nbytes = spec.nbytes
    except Exception:  # NumPy evaluates parts of a description as Python literals
        return "is of an unknown kind or dtype"
    if spec.device is not None and not _DEVICE.fullmatch(spec.device):
        return "is on an impossible device"
    return f"declares {nbytes} bytes" if nbytes > limits.ARRAY_BYTES else None


def _array_problem(spec: ArraySpec, files: list[FileSpec], earlier: list[ArraySpec]) -> str | None:
    if problem := description_problem(spec):
        return problem
    nbytes = spec.nbytes
    if spec.order is not None and (
        any(type(dim) is not int for dim in spec.order) or sorted(spec.order) != list(range(len(spec.shape)))
    ):
        return "has an impossible order of dimensions"
    if spec.steps is not None and not _are_steps(spec, spec.steps):
        return "has impossible steps"
    if spec.axis is not None and (spec.rows or spec.parts is None or not 0 < spec.axis < len(spec.shape)):
        return "is cut along an impossible axis"
    if spec.rows and not (spec.shape and nbytes and spec.shape[0] <= limits.ROWS):
        return "is a column without rows, or with too many"
    if spec.mapped is not None and (spec.kind != "numpy" or spec.rows or not _lies_in_its_file(spec, spec.mapped)):
        return "does not lie within the file that it maps"
    if spec.same is not None:
        first = earlier[spec.same] if 0 <= spec.same < len(earlier) else None
        like = (spec.kind, spec.dtype, spec.shape, spec.rows, None)
        if first is None or (first.kind, first.dtype, first.shape, first.rows, first.same) != like:
            return "is tied to an unlike array"
    if spec.shared is not None:
        is_plain = spec.kind == "jax" and (spec.file, spec.parts, spec.shards, spec.offset) == (None,) * 4
        return None if is_plain else "is both its own and rank 0's"
    if spec.shards is not None:
        plain = spec.kind != "numpy" and not spec.rows and spec.file is None and spec.parts is None
        return None if plain and shards_fill(spec) else "has shards that do not fill it exactly"
    if spec.parts is None:
        if spec.file is None or spec.key is None or not 0 <= spec.file < len(files) or files[spec.file].content:
            return "is in no file"
        return "is larger than its file" if nbytes > files[spec.file].size else None
    return _parts_problem(spec, spec.parts, files)


def _are_steps(spec: ArraySpec, steps: list[int]) -> bool:
    allowed = (1, 2, -1, -2) if spec.kind == "numpy" else (1, 2)
    has_each = len(steps) == len(spec.shape) - bool(spec.rows) and bool(spec.nbytes)
    return has_each and all(type(step) is int and step in allowed for step in steps)


def _lies_in_its_file(spec: ArraySpec, note: dict[str, Any]) -> bool:
    field_of(note, "file", str)
    field_of(note, "mark", str, optional=True)
    offset, size = field_of(note, "offset", int), field_of(note, "size", int)
    return bool(0 <= offset < offset + spec.nbytes <= size)


def _parts_problem(spec: ArraySpec, parts: list[int | None], files: list[FileSpec]) -> str | None:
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
    """Return True if the shards are the cells of a grid over the array, so that each element is in exactly one."""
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
