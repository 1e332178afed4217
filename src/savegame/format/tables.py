"""The stored form of one item's share of a graph. docs/format.md is the specification.

It is JSON whose long columns lie in arrays. The cells are stored as two columns that stay alike when a buffer shifts,
and that compress well: `codes` names the table of each cell, and `steps` has the differences between the cells once
they are sorted by table. Those are 1 wherever a value is met for the first time.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from savegame.format import dtypes, graph_checks, limits, sharing
from savegame.format.graph import LEAVES, PARENTS, Graph, Table
from savegame.format.specs import ArraySpec, field_of, list_of

Stored = dict[str, Any]  # an item's `graph` in the manifest
Store = Callable[[str, np.ndarray], int]  # adds a named array to the item, and returns its index
Read = Callable[[int], np.ndarray]  # gives the item's array of this index

NOTHING: Stored = {"tables": [{"t": "none", "n": 1}], "codes": [0], "steps": [1], "counts": []}  # the graph of None

_INLINE_VALUES, _INLINE_BYTES = 4096, 32 << 10  # a longer column lies in an array
_TABLE_BYTES = 64  # of a set's hash table, for each byte of its layout
_MOST_DIMENSIONS = 64  # of an array of objects; it is NumPy's limit
_NUMBERS = {"bool": np.bool_, "int": np.int64, "float": np.float64}
_LISTED: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {float, int}}  # by NumPy's kind
_TEXTS = ("str", "bigint", "bytes", "bytearray")
_SETS = ("set", "frozenset")  # their data are layouts, which are stored as bytes are
_WITH_INFO = ("object", "enum", "pointer", "extras", "keep", "mapped", "part")
_HEAD = {
    **dict.fromkeys(("class", "label", "kind", "dtype", "factory"), str),
    **dict.fromkeys(("named", "attrs", "self"), bool),
    **{"keys": list, "shape": list, "maxlen": int},
}
_NEEDED = {"record": ("class", "kind", "keys"), "object": ("class", "kind"), "objects": ("shape",)}
_NEEDED |= {"enum": ("class",), "value": ("class",), "scalar": ("dtype",), "pointer": ("kind",), "extras": ("kind",)}


def encode(graph: Graph, item: str, store: Store) -> Stored:
    """Return the stored form of the nodes of one item."""
    tables = [table for table in graph.tables if table.item == item]
    low, high = (tables[0].start, tables[-1].start + tables[-1].size) if tables else (0, 0)
    cells = np.concatenate([[graph.roots[item]], graph.cells[graph.first[low] : graph.first[high]]], dtype=np.int32)
    cells -= low
    stored = [{"t": table.type, "n": table.size, **_head(table), **_data(table, store)} for table in tables]
    if cells.min() < 0 or cells.max() >= high - low:
        stored += _references(graph, cells, low, high, store)
    codes = np.repeat(_narrowed(np.arange(len(stored))), [table["n"] for table in stored])[cells]
    steps = np.diff(cells[np.argsort(codes, kind="stable")], prepend=np.int32(-1))
    parents = (table for table in tables if table.type in PARENTS)
    widths = (np.diff(graph.first[parent.start : parent.span.stop + 1]) for parent in parents)
    counts = np.concatenate([steps[:0], *widths])
    columns = {"codes": codes, "steps": _narrowed(steps), "counts": _narrowed(counts)}
    return {"tables": stored, **{name: _column(name, column, store) for name, column in columns.items()}}


def is_inline(graph: Graph, item: str) -> bool:
    """Return True if `encode` is sure to need no array."""
    most = _INLINE_VALUES // 4  # a character takes up to 4 bytes
    tables = [table for table in graph.tables if table.item == item]
    cells = graph.first[tables[-1].span.stop] - graph.first[tables[0].start] if tables else 0
    if cells + sum(table.size for table in tables) > most:
        return False
    texts = (table.data for table in tables if table.type in ("str", "bytes", "bytearray", *_SETS))
    is_narrow = all(
        table.type != "bigint" and (table.type != "scalar" or table.data.nbytes <= _INLINE_BYTES) for table in tables
    )
    return is_narrow and all(sum(map(len, values)) <= most for values in texts)


def _head(table: Table) -> Stored:
    return {name: list(value) if type(value) is tuple else value for name, value in table.head.items()}


def _references(graph: Graph, cells: np.ndarray, low: int, high: int, store: Store) -> Iterator[Stored]:
    """Yield a table for each other item that `cells` lead to, and point those cells at its rows."""
    outside = np.flatnonzero((cells < 0) | (cells >= high - low))
    targets, start = cells[outside] + low, high - low
    for item, (first, stop) in spans_of(graph.tables).items():
        chosen = (first <= targets) & (targets < stop)
        if count := int(chosen.sum()):
            cells[outside[chosen]] = np.arange(start, start + count)
            start += count
            steps = _narrowed(np.diff(targets[chosen] - first, prepend=0))
            yield {"t": "ref", "n": count, "item": item, "v": _column("ref", steps, store)}


def spans_of(tables: Sequence[Table]) -> dict[str, tuple[int, int]]:
    """Return the first node of each item, and the one after its last."""
    spans: dict[str, tuple[int, int]] = {}
    for table in tables:
        spans[table.item] = spans.get(table.item, (table.start,))[0], table.start + table.size
    return spans


def _narrowed(column: np.ndarray) -> np.ndarray:
    """Return a column of integers in the narrowest type that holds them."""
    largest = max(int(column.max()), -int(column.min())) if len(column) else 0
    return column.astype(np.int8 if largest < 1 << 7 else np.int16 if largest < 1 << 15 else np.int32)


def _data(table: Table, store: Store) -> Stored:
    if table.type in _WITH_INFO:
        return {"v": table.data} if any(table.data) else {}
    if table.type == "array":
        return {"v": _column("array", _narrowed(table.data), store)}
    if table.type in _NUMBERS or table.type == "scalar":
        return {"v": _column(table.head.get("dtype", table.type), table.data, store)}
    has_texts = table.type in _TEXTS or (table.type in _SETS and any(table.data))
    return _texts(table.type, table.data, store) if has_texts else {}


def _column(name: str, column: np.ndarray, store: Store) -> Any:
    """Return the stored form of a column: a list, base64, or if it is long the index of an array."""
    if len(column) > _INLINE_VALUES or column.nbytes > _INLINE_BYTES:
        return {"array": store(name, column)}
    if column.dtype.kind in "bi" or (column.dtype == np.float64 and np.isfinite(column).all()):
        return column.tolist()
    return {"base64": base64.b64encode(column.tobytes()).decode()}


def _texts(kind: str, values: list[Any], store: Store) -> Stored:
    """Return the stored form of texts or bytes, joined into one column unless they are short.

    `sizes` counts characters for text, so that it is decoded in one call.
    """
    values = list(map(hex, values)) if kind == "bigint" else values
    if kind in ("str", "bigint"):
        text = "".join(values)
        if len(values) <= _INLINE_VALUES and len(text) <= _INLINE_BYTES and text.isascii():
            return {"v": values}
        joined = text.encode("utf-8", "surrogatepass")
    else:
        joined = b"".join(values)
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    sizes = _narrowed(sizes) if len(joined) < 1 << 31 else sizes
    return {"v": _column(kind, np.frombuffer(joined, np.uint8), store), "sizes": _column(f"{kind}.sizes", sizes, store)}


def check(stored: Any, arrays: Sequence[ArraySpec]) -> None:
    """Raise ValueError unless this is well-formed, as far as that shows without reading an array."""
    tables = list_of(stored, "tables", dict)
    for table in tables:
        _check_table(table)
    for column in columns_of(stored):
        _check_column(column, arrays)
    cells = _length(stored["codes"], arrays)
    if (total := max(cells, sum(table["n"] for table in tables))) > limits.VALUES:
        raise ValueError(f"an item declares {total!s:.40} values, and the limit is {limits.VALUES:,}")
    if _length(stored["counts"], arrays) != sum(table["n"] for table in tables if table["t"] in PARENTS):
        raise ValueError("an item's counts do not fit its tables")
    if _length(stored["steps"], arrays) != cells:
        raise ValueError("an item has more codes than steps, or fewer")
    for table in tables:
        rows = table.get("sizes", table.get("v"))
        if _is_measured(rows) and _length(rows, arrays) != table["n"]:
            raise ValueError("a table has the wrong number of rows")


def _check_table(table: Stored) -> None:
    kind = field_of(table, "t", str)
    if kind not in LEAVES | PARENTS | {"ref"}:
        raise ValueError(f"unknown table {kind!r:.40}")
    for name in table.keys() & _HEAD.keys() | {*_NEEDED.get(kind, ())}:
        field_of(table, name, _HEAD[name])
    list_of(table, "keys", str, optional=True)
    shape = list_of(table, "shape", int, optional=True) or ()
    if len(shape) > _MOST_DIMENSIONS or any(not 0 <= size <= limits.ARRAY_BYTES for size in shape):
        raise ValueError("an array of objects has an impossible shape")
    if field_of(table, "n", int) < 1:
        raise ValueError("a table is empty")
    if kind == "ref":
        field_of(table, "item", str)
    if kind in (*_NUMBERS, *_TEXTS, "scalar", "array", "ref") or "sizes" in table:
        field_of(table, "v", (list, dict))
    if "sizes" in table and kind not in (*_TEXTS, *_SETS):
        raise ValueError(f"a table of {kind} has the sizes of texts")
    if kind in _WITH_INFO:
        _check_infos(kind, field_of(table, "v", list, optional=kind != "mapped") or [])


def _check_infos(kind: str, infos: list[Any]) -> None:
    for info in infos:
        if info is not None and type(info) is not dict:
            raise ValueError("a row's info is no object")
        if kind == "mapped":
            sharing.check_mapped(info)


def _check_column(column: Any, arrays: Sequence[ArraySpec]) -> None:
    if type(column) is list:
        return
    if not _is_measured(column):
        field_of(column, "base64", str)
        return
    spec = arrays[column["array"]] if 0 <= field_of(column, "array", int) < len(arrays) else None
    if spec is None or spec.kind != "numpy" or len(spec.shape) != 1 or spec.rows:
        raise ValueError("a column lies in no array, or in one of another shape")


def _is_measured(column: Any) -> bool:
    """Return True if the length of this column shows without decoding it."""
    return type(column) is list or (type(column) is dict and "array" in column)


def _length(column: Any, arrays: Sequence[ArraySpec]) -> int:
    if not _is_measured(column):
        raise ValueError("a column of integers holds something else")
    return len(column) if type(column) is list else arrays[column["array"]].shape[0]


def size_of(stored: Stored) -> int:
    """Return how many nodes the item has of its own."""
    return sum(table["n"] for table in stored["tables"] if table["t"] != "ref")


def columns_of(stored: Stored) -> Iterator[Any]:
    """Yield each column of an item's stored graph."""
    yield from (stored.get(name) for name in ("codes", "steps", "counts"))
    for table in stored["tables"]:
        if table["t"] not in _WITH_INFO:
            yield from (table[name] for name in ("v", "sizes") if name in table)


@dataclass
class Section:
    """One item's nodes, numbered from 0. A cell past the last node stands for one of `references`."""

    tables: list[Table]
    counts: np.ndarray  # of the cells of each node
    cells: np.ndarray  # the root, and then those of each node
    references: list[tuple[str, np.ndarray]] = field(default_factory=list)  # other items, and ids in them
    numbers: Callable[[np.ndarray], np.ndarray] = lambda ids: ids  # of the nodes that others know by these ids


def decode(stored: Stored, item: str, read: Read, spend: Callable[[int], None]) -> Section:
    """Read an item's structure. The tables read their data at first use. `spend` is told before memory is taken."""
    own = [table for table in stored["tables"] if table["t"] != "ref"]
    size, total = size_of(stored), sum(table["n"] for table in stored["tables"])
    spend(total * limits.NODE_BYTES)
    tables, start = [], 0
    for table in own:
        head = {name: table[name] for name in table.keys() & _HEAD.keys()}
        tables.append(Table(table["t"], item, head, table["n"], start, partial(_read_data, table, read, spend)))
        start += table["n"]
    codes, steps, listed = (_integers(stored[name], read) for name in ("codes", "steps", "counts"))
    spend(len(codes) * limits.CELL_BYTES)
    counts, parents = np.zeros(size, np.int32), [table for table in tables if table.type in PARENTS]
    if listed.min(initial=0) < 0 or listed.max(initial=0) > len(codes):  # so that their sum cannot overflow
        raise ValueError("its cells do not fit its counts")
    for table, at in zip(parents, accumulate((table.size for table in parents), initial=0), strict=False):
        counts[table.span] = listed[at : at + table.size]
    if len(codes) != int(listed.sum(dtype=np.int64)) + 1:
        raise ValueError("its cells do not fit its counts")
    cells = np.empty(len(codes), np.int32)
    cells[np.argsort(codes, kind="stable")] = np.cumsum(steps, dtype=np.int32)
    cells -= 1
    if cells.min() < 0 or cells.max() >= total:
        raise ValueError("a cell points to a node that is not there")
    foreign = (table for table in stored["tables"] if table["t"] == "ref")
    references = [
        (ref["item"], np.cumsum(_sized(_integers(ref["v"], read), ref["n"]), dtype=np.int64)) for ref in foreign
    ]
    return Section(tables, counts, cells, references)


def _integers(column: Any, read: Read) -> np.ndarray:
    values = read(column["array"]) if type(column) is dict else _listed(column, np.int64)
    if values.dtype.kind != "i" or values.ndim != 1:
        raise ValueError("a column of integers holds something else")
    return values


def _listed(column: list[Any], dtype: Any) -> np.ndarray:
    """Return a column that is written out as JSON. NumPy would convert anything, to elements of any size."""
    kind = np.dtype(dtype).kind
    if kind not in _LISTED or not set(map(type, column)) <= _LISTED[kind]:
        raise ValueError("a column is of the wrong type")
    return np.array(column, dtype)


def _sized(values: Any, size: int) -> Any:
    if len(values) != size:
        raise ValueError("a table has the wrong number of rows")
    return values


def _values(column: Any, dtype: Any, read: Read) -> np.ndarray:
    if type(column) is list:
        values = _listed(column, dtype)
    elif "base64" in column:
        values = np.frombuffer(bytearray(base64.b64decode(column["base64"])), dtype)
    else:
        values = read(column["array"])
    if values.dtype != dtype or values.ndim != 1:
        raise ValueError("a column is of the wrong type")
    return values


def _read_data(table: Stored, read: Read, spend: Callable[[int], None]) -> Any:
    kind, column = table["t"], table.get("v")
    if kind in _WITH_INFO or column is None:
        return column or []
    if kind == "array":
        return _sized(_integers(column, read).astype(np.int64), table["n"])
    if kind not in (*_TEXTS, *_SETS):
        values = _values(column, _NUMBERS.get(kind) or dtypes.numpy_dtype(table["dtype"]), read)
        spend(values.nbytes if kind == "scalar" else 0)  # an element may be of any size
        return _sized(values, table["n"])
    if "sizes" in table:
        joined = _values(column, np.uint8, read)
        spend(joined.nbytes * (_TABLE_BYTES if kind in _SETS else 1))
        column = _cut(kind, joined.tobytes(), _integers(table["sizes"], read))
    elif kind not in ("str", "bigint") or type(column) is not list or set(map(type, column)) != {str}:
        raise ValueError("a column of text holds something else")
    return _sized([int(text, 16) for text in column] if kind == "bigint" else column, table["n"])


def _cut(kind: str, joined: bytes, sizes: np.ndarray) -> list[Any]:
    """Return the texts that `_texts` joined."""
    whole = joined if kind in ("bytes", "bytearray", *_SETS) else joined.decode("utf-8", "surrogatepass")
    edges = list(accumulate(sizes.tolist(), initial=0))
    if sizes.min() < 0 or edges[-1] != len(whole):
        raise ValueError("the sizes of its texts do not fit them")
    return [whole[start:stop] for start, stop in pairwise(edges)]


def assemble(sections: Mapping[str, Section]) -> Graph:
    """Join items into one graph. They must include every item that one of them refers to."""
    sizes = (len(section.counts) for section in sections.values())
    starts = dict(zip(sections, accumulate(sizes, initial=0), strict=False))
    if sum(len(section.counts) + len(section.cells) for section in sections.values()) > np.iinfo(np.int32).max:
        raise ValueError(f"its items have more than {limits.VALUES:,} values")
    tables, cells, roots = [], [np.zeros(0, np.int32)], {}
    for name, section in sections.items():
        joined = section.cells + starts[name]
        if section.references:
            targets = np.concatenate([_known(sections, item, ids) + starts[item] for item, ids in section.references])
            outside = np.flatnonzero(section.cells >= len(section.counts))
            joined[outside] = targets[section.cells[outside] - len(section.counts)]
        for table in section.tables:
            tables.append(Table(table.type, name, table.head, table.size, starts[name] + table.start, table.read))
        roots[name] = int(joined[0])
        cells.append(joined[1:])
    first = np.concatenate([[0], *(section.counts for section in sections.values())], dtype=np.int32)
    graph = Graph(tables, np.cumsum(first, out=first), np.concatenate(cells, dtype=np.int32), roots)
    for table in tables:
        graph_checks.check_widths(graph, table)
    graph_checks.check_keys(graph)
    return graph


def _known(sections: Mapping[str, Section], item: str, ids: np.ndarray) -> np.ndarray:
    """Return the nodes of another item that references name by these ids."""
    if item not in sections:
        raise ValueError(f"a reference points into the item {item!r:.40}, which is not there")
    numbers = sections[item].numbers(ids)
    if numbers.min() < 0 or numbers.max() >= len(sections[item].counts):
        raise ValueError(f"a reference points to an object of {item!r:.40} that is not there")
    return numbers
