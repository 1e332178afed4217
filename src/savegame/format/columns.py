"""Long sequences of like values, stored as one array per field and not as one node per value."""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from savegame.arrays import Rows, is_array, leaf_of
from savegame.format import limits, records
from savegame.format.nodes import Node

if TYPE_CHECKING:
    from savegame.format.decode import Decoder
    from savegame.format.encode import Encoder

MIN_ROWS = 256
_MAX_FIELDS = 128
_MAX_VARIANTS = 32
_MAX_ROW_BYTES = 256 << 10
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}
_NUMPY_LAYOUT = operator.attrgetter("shape", "dtype", "flags.fnc")
_TORCH_LAYOUT = operator.attrgetter("shape", "dtype", "device", "requires_grad", "layout")


def encode(encoder: Encoder, rows: Sequence[Any], path: str) -> Node:
    if len(rows) > limits.ROWS:
        raise ValueError(f"{path}: a sequence of more than {limits.ROWS:,} values cannot be stored. Use arrays.")
    return {"t": "columns", "n": len(rows), **encoder.nested(functools.partial(_column, encoder), rows, path)}


def _column(encoder: Encoder, rows: Sequence[Any], path: str) -> dict[str, Any]:
    first = rows[0]
    cls = type(first)
    # Rows that differ in type, and then in layout, are split into one column for each variant.
    for variant in (type, _layout_of(cls)):
        if variant is not None and len(variants := dict.fromkeys(map(variant, rows))) > 1:
            if len(variants) > _MAX_VARIANTS:
                return _one_by_one(encoder, rows, path)
            return _union(encoder, rows, path, variant, list(variants))
    if first is None:
        return {"of": "none", "v": None}
    if cls in _NUMBERS:
        try:
            return {"of": "numbers", "v": encoder.encode(np.array(rows, _NUMBERS[cls]), path)}
        except OverflowError:
            return _one_by_one(encoder, rows, path)
    if isinstance(first, np.number | np.bool_) and not isinstance(first, np.timedelta64):
        return {"of": "scalars", "v": encoder.encode(np.array(rows, first.dtype), path)}
    if is_array(first) and _stackable(first):
        return {"of": "arrays", "v": encoder.array(Rows(list(rows), leaf_of(first)), path)}
    if cls in (tuple, list) and len(first) <= _MAX_FIELDS:
        return {"of": cls.__name__, "v": _fields(encoder, rows, range(len(first)), path)}
    if cls is dict and len(first) <= _MAX_FIELDS and all(type(key) is str for key in first):
        return {"of": "dict", "k": list(first), "v": _fields(encoder, [row.values() for row in rows], first, path)}
    kind = records.record_kind(cls)
    if kind and kind != "enum" and encoder.special(first, path) is NotImplemented:
        encoder.classes.add(cls)
        names = list(records.fields_of(first))
        tuples = rows if kind == "namedtuple" else [records.fields_of(row).values() for row in rows]
        fields = _fields(encoder, tuples, names, path)
        return {"of": "record", "class": records.class_name(cls), "kind": kind, "k": names, "v": fields}
    return _one_by_one(encoder, rows, path)


def _layout_of(cls: type) -> Callable[[Any], Any] | None:
    if cls is np.ndarray or cls is np.memmap:
        return _NUMPY_LAYOUT
    if (torch := sys.modules.get("torch")) and cls is torch.Tensor:
        return _TORCH_LAYOUT
    if cls is tuple or cls is list:
        return len
    if cls is dict:
        return tuple
    if records.record_kind(cls) in ("object", "namespace"):
        return lambda row: tuple(records.fields_of(row))
    return None


def _stackable(value: Any) -> bool:
    try:
        leaf = leaf_of(value)
    except TypeError:
        return False
    return 0 < leaf.nbytes <= _MAX_ROW_BYTES and leaf.kind != "parameter" and not leaf.grad and not leaf.order()


def _fields(encoder: Encoder, rows: Sequence[Any], names: Any, path: str) -> list[Node]:
    if not isinstance(rows[0], tuple | list):
        rows = list(map(tuple, rows))
    return [
        encode(encoder, list(map(operator.itemgetter(index), rows)), f"{path}.{name}")
        for index, name in enumerate(names)
    ]


def _union(encoder: Encoder, rows: Sequence[Any], path: str, variant: Any, variants: list[Any]) -> dict[str, Any]:
    number = {key: index for index, key in enumerate(variants)}
    tags = list(map(number.__getitem__, map(variant, rows)))
    split: list[list[Any]] = [[] for _ in variants]
    for tag, row in zip(tags, rows, strict=True):
        split[tag].append(row)
    return {
        "of": "union",
        "k": encoder.encode(np.array(tags, np.uint8), f"{path}.variant"),
        "v": [encode(encoder, part, f"{path}.variant{index}") for index, part in enumerate(split)],
    }


def _one_by_one(encoder: Encoder, rows: Sequence[Any], path: str) -> dict[str, Any]:
    return {"of": "nodes", "v": [encoder.encode(row, f"{path}.{index}") for index, row in enumerate(rows)]}


def decode(decoder: Decoder, node: Node) -> list[Any]:
    rows = _rows(decoder, node)
    if type(rows) is not list or len(rows) != node["n"]:
        raise ValueError("a column has the wrong length")
    return rows


def _rows(decoder: Decoder, node: Node) -> Any:
    of, count = node["of"], node["n"]
    if of == "none":
        return [None] * count
    if of == "numbers":
        return decoder.decode(node["v"]).tolist()
    if of in ("scalars", "arrays", "nodes"):
        return list(decoder.decode(node["v"]))
    fields = [decode(decoder, inner) for inner in node["v"]]
    if of == "union":
        sources = [collections.deque(field).popleft for field in fields]
        return [sources[tag]() for tag in decoder.decode(node["k"]).tolist()]
    tuples = zip(*fields, strict=True) if fields else [()] * count
    if of == "tuple":
        return list(tuples)
    if of == "list":
        return list(map(list, tuples))
    names = node["k"]
    if of == "dict":
        return [dict(zip(names, row, strict=True)) for row in tuples]
    if of != "record":
        raise ValueError(f"unknown column {of!r:.40}")
    cls = decoder.classes.find(node["class"], node["kind"], names)
    if cls is not None and issubclass(cls, tuple):
        return [tuple.__new__(cls, row) for row in tuples]
    return [decoder.record(node, dict(zip(names, row, strict=True)), cls) for row in tuples]
