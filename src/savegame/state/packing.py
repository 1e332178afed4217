"""Long sequences of like values, stored as one array per field and not as one node per value."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from savegame.arrays import Leaf, Rows, is_array, leaf_of
from savegame.errors import UnsupportedValueError
from savegame.format import limits
from savegame.format.nodes import Node
from savegame.snapshot.sources import Array
from savegame.state import records
from savegame.state.encoder import Encoder
from savegame.state.visits import ID_BITS, RowVisit, Span, path_in

Label = Callable[[int], str]  # the path that a row would have in a short sequence

_MAX_FIELDS = 128
_MAX_VARIANTS = 32
_MAX_ROW_BYTES = 256 << 10
_SPANS_SEARCHED = 8  # rows that an earlier column has are referred to; any others are linked as shared memory
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}
_NUMPY_LAYOUT = operator.attrgetter("shape", "dtype", "strides")
_TORCH_LAYOUT = operator.attrgetter("shape", "dtype", "device", "requires_grad", "layout")


def pack(encoder: Encoder, rows: list[Any], path: str, label: Label) -> Node:
    """None if the rows hold live objects, or something that the row-by-row pass will refuse by its exact path."""
    if len(rows) > limits.ROWS:
        raise ValueError(f"{path}: a sequence of more than {limits.ROWS:,} values cannot be stored. Use arrays.")
    mark, scope = encoder.mark(), encoder.scope._replace(in_columns=True)
    try:
        return encoder.within(scope, lambda _, at: _Packer(encoder).column(rows, at, label), None, path)
    except UnsupportedValueError:
        encoder.rewind(mark)
        return None


class _Packer:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._visits = encoder.visits

    def column(self, rows: list[Any], path: str, label: Label) -> Node:
        return _node(rows, self._encoder.nested(lambda _, at: self._sorted(rows, at, label), None, path))

    def _sorted(self, rows: list[Any], path: str, label: Label) -> dict[str, Any]:
        """Rows that differ in type, and then in layout, are split into one column for each variant."""
        for variant in (type, self._layout_of(rows[0])):
            # Comparing is quicker than hashing, and most columns have one variant.
            if variant is not None and operator.countOf(map(variant, rows), variant(rows[0])) < len(rows):
                found = list(map(variant, rows))  # once, since another thread may change the rows
                variants = dict.fromkeys(found)
                if len(variants) > _MAX_VARIANTS:
                    return self._one_by_one(rows, label)
                number = {key: index for index, key in enumerate(variants)}
                tags = np.fromiter(map(number.__getitem__, found), np.uint8, len(rows))
                parts = [_chosen(rows, tags == tag, label) for tag in range(len(variants))]
                inner = [self.column(part, f"{path}.variant{tag}", its) for tag, (part, its) in enumerate(parts)]
                return self._union(tags, inner, path)
        return self._alike(rows, path, label)

    def _layout_of(self, first: Any) -> Callable[[Any], Any] | None:
        cls = type(first)
        if cls is np.ndarray or cls is np.memmap:
            return _NUMPY_LAYOUT
        if (torch := sys.modules.get("torch")) and cls is torch.Tensor:
            return _TORCH_LAYOUT
        if cls is tuple or cls is list:
            return len
        if cls is dict:
            return tuple
        if not isinstance(first, tuple) and self._encoder.is_plain_class(first):
            return lambda row: tuple(records.fields_of(row))
        return None

    def _union(self, tags: np.ndarray, columns: list[Node], path: str) -> dict[str, Any]:
        return {"of": "union", "k": self._encoder.anonymous(tags, f"{path}.variant"), "v": columns}

    def _alike(self, rows: list[Any], path: str, label: Label) -> dict[str, Any]:
        first, encoder = rows[0], self._encoder
        cls = type(first)
        if first is None:
            return {"of": "none", "v": None}
        if cls in _NUMBERS:
            try:
                return {"of": "numbers", "v": encoder.anonymous(np.array(rows, _NUMBERS[cls]), path)}
            except OverflowError:
                return self._one_by_one(rows, label)
        if isinstance(first, np.number | np.bool_) and not isinstance(first, np.timedelta64):
            return {"of": "scalars", "v": encoder.anonymous(np.array(rows, first.dtype), path)}
        if is_array(first):
            return self._arrays(rows, path, label) if _stackable(first) else self._one_by_one(rows, label)
        if cls in (tuple, list, dict):
            narrow = len(first) <= _MAX_FIELDS and (cls is not dict or set(map(type, first)) <= {str})
        else:
            narrow = encoder.is_plain_class(first)
        if not narrow:
            return self._one_by_one(rows, label)
        return self._fields(rows, path, label) if isinstance(first, tuple) else self._mutable(rows, path, label)

    def _one_by_one(self, rows: list[Any], label: Label) -> dict[str, Any]:
        return {"of": "nodes", "v": [self._encoder.encode(row, label(index)) for index, row in enumerate(rows)]}

    def _fields(self, rows: list[Any], path: str, label: Label) -> dict[str, Any]:
        cls = type(rows[0])
        node: dict[str, Any] = {"of": cls.__name__}
        copies: Sequence[Any] = rows
        keys: Sequence[Any]
        names: Sequence[Any]
        if issubclass(cls, tuple | list):
            copies = list(map(tuple, rows)) if cls is list else rows
            keys = names = range(len(copies[0]))
        else:
            copies = list(map(dict.copy if cls is dict else records.fields_of, rows))
            keys = names = node["k"] = list(copies[0])
        if cls not in (tuple, list, dict):
            self._visits.classes.add(cls)
            names = list(getattr(cls, "_fields", names))
            node.update(of="record", kind=records.record_kind(cls) or "object", k=names)
            node["class"] = records.class_name(cls)
        try:
            if copies is not rows and len(set(map(len, copies))) > 1:
                raise KeyError
            fields = [list(map(operator.itemgetter(key), copies)) for key in keys]
        except KeyError:  # then each row is stored by itself
            raise UnsupportedValueError(f"{path} was changed by another thread during the save.") from None
        del copies
        tuples = rows if issubclass(cls, tuple) else None
        node["v"] = [
            self.column(field, f"{path}.{name}", _below(label, name, tuples))
            for field, name in zip(fields, names, strict=True)
        ]
        return node

    def _mutable(self, rows: list[Any], path: str, label: Label) -> dict[str, Any]:
        if self._encoder.scope.anonymous:
            return self._fields(rows, path, label)
        known, ids, first = self._visits.numbers, list(map(id, rows)), self._encoder.next_number
        size = len(known)
        if known.keys().isdisjoint(ids):
            known.update(zip(ids, itertools.count(first)))
        if len(known) == size + len(rows):
            numbers, is_new = np.arange(first, first + len(rows)), np.ones(len(rows), bool)
        else:
            while len(known) > size:
                known.popitem()
            numbers = np.array([known.setdefault(one, first + len(known) - size) for one in ids])
            is_new = (numbers >= first) & (numbers < first + len(rows))
            is_new &= numbers > np.maximum.accumulate(np.r_[-1, np.where(is_new, numbers, -1)[:-1]])
        return self._identified(rows, np.array(ids), numbers, is_new, path, label, self._fields)

    def _arrays(self, rows: list[Any], path: str, label: Label) -> dict[str, Any]:
        like = leaf_of(rows[0])
        if like.kind != "numpy" and not all(map(type(like.value).is_contiguous, rows)):
            if len(set(map(type(like.value).stride, rows))) > 1:
                return self._one_by_one(rows, label)
        if self._encoder.scope.anonymous:
            return self._stacked(rows, path, label)
        ids = np.fromiter(map(id, rows), np.int64, len(rows))
        addresses = like.addresses(rows, ids)
        ordered = np.sort(addresses)
        numbers = self._known_arrays(like, addresses, ordered)
        is_new = numbers < 0
        if (ordered[1:] == ordered[:-1]).any():
            _, firsts, inverse = np.unique(addresses, return_index=True, return_inverse=True)
            is_new &= firsts[inverse] == np.arange(len(rows))
            numbers[is_new] = self._encoder.next_number + np.arange(is_new.sum())
            numbers = numbers[firsts[inverse]]
        else:
            numbers[is_new] = self._encoder.next_number + np.arange(is_new.sum())
        new = addresses[is_new]
        span = Span(like, self._encoder.next_number, new, ordered if len(new) == len(rows) else np.sort(new))
        self._visits.spans.append(span)
        return self._identified(rows, ids, numbers, is_new, path, label, self._stacked)

    def _known_arrays(self, like: Leaf, addresses: np.ndarray, ordered: np.ndarray) -> np.ndarray:
        """The number of each row that an earlier column has, and -1 for the others."""
        numbers = np.full(len(addresses), -1)
        for span in self._visits.spans[-_SPANS_SEARCHED:]:
            if len(span.addresses) and _layout(span.like) == _layout(like):
                both = np.sort(np.concatenate([span.ordered, ordered]), kind="stable")  # which merges two runs
                if (both[1:] == both[:-1]).any():
                    order = np.argsort(span.addresses)
                    found = order[np.minimum(np.searchsorted(span.addresses, addresses, sorter=order), len(order) - 1)]
                    numbers = np.where(span.addresses[found] == addresses, span.number + found, numbers)
        return numbers

    def _stacked(self, rows: list[Any], path: str, label: Label) -> dict[str, Any]:
        encoder = self._encoder
        leaf, steady = Rows(rows, leaf_of(rows[0])), not encoder.scope.anonymous and not encoder.group.whole
        encoder.result.arrays.append(Array(leaf, path, encoder.group, steady=steady))
        return {"of": "arrays", "v": {"t": "array", "i": len(encoder.result.arrays) - 1}}

    def _identified(
        self,
        rows: list[Any],
        ids: np.ndarray,
        numbers: np.ndarray,
        is_new: np.ndarray,
        path: str,
        label: Label,
        store: Callable[[list[Any], str, Label], dict[str, Any]],
    ) -> dict[str, Any]:
        """A column of the rows that are met for the first time, and columns of references for the others."""
        encoder, count = self._encoder, int(is_new.sum())
        self._visits.rows.append(RowVisit(rows, ids, numbers, label, encoder.scope))
        first = encoder.take_numbers(count) - encoder.first_number
        if count == len(rows):
            return {**store(rows, path, label), "id": first}
        columns, tags = [], np.zeros(len(rows), np.uint8)
        if count:
            new, its = _chosen(rows, is_new, label)
            columns.append(_node(new, {**store(new, path, its), "id": first}))
        positions = np.where(is_new, -1, numbers >> ID_BITS)
        for position in np.unique(positions[~is_new]).tolist():
            if len(columns) > _MAX_VARIANTS:
                raise UnsupportedValueError("its rows belong to too many items")
            tags[positions == position] = len(columns)
            local = numbers[positions == position] - (position << ID_BITS)
            node = {"of": "refs", "v": encoder.anonymous(local, f"{path}.refs{len(columns)}")}
            if "item" in (reference := encoder.reference(position << ID_BITS)):
                node["item"] = reference["item"]
            columns.append(_node(local, node))
        return self._union(tags, columns, path)


def _node(rows: Any, fields: dict[str, Any]) -> Node:
    return {"t": "columns", "n": len(rows), **fields}


def _layout(leaf: Leaf) -> tuple[Any, ...]:
    return leaf.kind, leaf.dtype, leaf.shape, leaf.device, leaf.layout()[1]


def _below(label: Label, name: Any, tuples: list[Any] | None) -> Label:
    return lambda index: path_in(tuples and tuples[index], label(index), name)


def _chosen(rows: list[Any], mask: np.ndarray, label: Label) -> tuple[list[Any], Label]:
    indexes = np.flatnonzero(mask)
    return list(itertools.compress(rows, mask.tolist())), lambda index: label(int(indexes[index]))


def _stackable(value: Any) -> bool:
    try:
        leaf = leaf_of(value)
    except TypeError:
        return False
    is_plain = leaf.kind in ("numpy", "tensor") and not leaf.grad and not leaf.order()
    return is_plain and 0 < leaf.nbytes <= _MAX_ROW_BYTES
