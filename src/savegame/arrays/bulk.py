"""Operations on long lists of Python objects that run no Python for each object."""

from __future__ import annotations

import ctypes
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from savegame.arrays.leaf import Memory

MANY = 256  # below this length, plain Python is quicker than the calls into NumPy. The results are the same.

_WORD = np.dtype(np.intp).itemsize
_HEADERS_BEGIN_WITH_COUNTS = object.__basicsize__ == 16 == 2 * _WORD  # not so in a Python without the GIL

Picks = list[int] | np.ndarray | None  # ascending positions in a list. None stands for all.


def boxed(values: Iterable[Any], size: int) -> np.ndarray:
    """Return an array of these objects. Unlike `np.array`, it never looks inside them."""
    return np.fromiter(values, object, size)


def are_among(numbers: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Return for each number whether it is one of the sorted ones. `np.isin` takes ten times as long."""
    if not len(ordered):
        return np.zeros(len(numbers), bool)
    found: np.ndarray = ordered.take(np.searchsorted(ordered, numbers), mode="clip") == numbers
    return found


def drain(calls: Iterable[Any]) -> None:
    """Run a `map` for its effects."""
    deque(calls, 0)


def joined(rows: Iterable[Iterable[Any]]) -> list[Any]:
    """Return the members of all these rows. For tuples, `chain` takes twice as long."""
    members: list[Any] = []
    drain(map(members.extend, rows))
    return members


def ids_of(objects: np.ndarray) -> np.ndarray:
    """Return the `id` of each object in a contiguous array, as a view of it."""
    address = objects.__array_interface__["data"][0]
    return np.asarray(Memory(objects, address, objects.shape, objects.itemsize)).view(np.intp)


def ids_in(values: list[Any]) -> np.ndarray:
    """Return the `id` of each object in a list that is not empty, without touching the objects.

    It is a view of the list's own memory, so the list must not change while it is in use.
    """
    address = ctypes.c_size_t.from_address(id(values) + list.__basicsize__ - 2 * _WORD).value  # `PyList_GET_ITEM`'s
    return np.asarray(Memory(values, address, (len(values),), _WORD)).view(np.intp)


def words_at(owner: Any, addresses: np.ndarray, offset: int = 0) -> np.ndarray:
    """Return the machine word at this offset from each address. They must lie in memory that `owner` keeps alive."""
    lowest = int(addresses.min())
    words = np.asarray(Memory(owner, lowest + offset, ((int(addresses.max()) - lowest) // _WORD + 1,), _WORD))
    places = addresses - lowest
    places >>= _WORD.bit_length() - 1
    found: np.ndarray = words.view(np.intp).take(places, out=places, mode="clip")  # new memory would cost as much again
    return found


def classes_in(values: list[Any]) -> np.ndarray:
    """Return the `id` of each object's class, with which its header ends. Asking each takes ten times as long."""
    return words_at(values, ids_in(values), object.__basicsize__ - _WORD)


def are_all(values: list[Any], cls: type) -> bool:
    """Return True if each object is of just this class."""
    if len(values) < MANY:
        return all(type(value) is cls for value in values)
    return bool((classes_in(values) == id(cls)).all())


def has(values: list[Any], wanted: Any) -> bool:
    """Return True if this very object is in the list."""
    return id(wanted) in (map(id, values) if len(values) < MANY else ids_in(values))


def take(values: Sequence[Any], picks: Picks) -> Any:
    """Return the values at these positions."""
    if picks is None:
        return values
    if isinstance(picks, list) or len(picks) < MANY or type(values) is not list:
        return list(map(values.__getitem__, picks if isinstance(picks, list) else picks.tolist()))
    return objects_of(values, ids_in(values).take(picks))


def objects_of(owner: Any, ids: np.ndarray) -> list[Any]:
    """Return the objects with these `id`s, which `owner` keeps alive."""
    memory = Memory((owner, ids), ids.__array_interface__["data"][0], ids.shape, _WORD)
    memory.__array_interface__["typestr"] = "|O"  # NumPy counts no references for memory that it does not own
    found: list[Any] = np.asarray(memory).tolist()
    return found


def group(keys: list[Any]) -> list[tuple[Any, Picks]]:
    """Return each distinct key with its positions, in the order of first occurrence."""
    if keys.count(keys[0]) == len(keys):
        return [(keys[0], None)]
    firsts: dict[Any, Any] = {}
    if len(keys) < MANY:
        for position, key in enumerate(keys):
            firsts.setdefault(key, []).append(position)
        return list(firsts.items())
    codes = np.fromiter(map(firsts.setdefault, keys, count()), np.int64, len(keys))
    return [(keys[picks[0]], picks) for picks in _alike(codes)]


def group_rows(columns: list[np.ndarray]) -> list[Picks]:
    """Return the positions at which all of these columns of integers agree, in the order of first occurrence."""
    varying = [column for column in columns if (column != column[0]).any()]
    if not varying:
        return [None]
    found = _alike(varying[0])
    for column in varying[1:]:
        found = [picks[subset] for picks in found for subset in _alike(column[picks])]
    found.sort(key=lambda picks: int(picks[0]))
    return list(found)


def by_class(values: list[Any]) -> list[tuple[type, Picks, list[Any]]]:
    """Return each class with the positions of its objects, and those objects. No code of a class runs."""
    if len(values) < MANY:
        groups = group(list(map(id, map(type, values))))
        return [(type(values[picks[0] if picks else 0]), picks, take(values, picks)) for _, picks in groups]  # type: ignore[truthy-bool]
    found = _alike(classes_in(values))
    if len(found) == 1:
        return [(type(values[0]), None, values)]
    return [(type(values[picks[0]]), picks, take(values, picks)) for picks in found]


def _alike(codes: np.ndarray) -> list[np.ndarray]:
    """Return the positions of each distinct code. A pass for each code beats sorting while they are few."""
    found: list[np.ndarray] = []
    left = np.ones(len(codes), bool)
    while left[first := int(left.argmax())]:
        if len(found) == 16:
            rest = np.flatnonzero(left)
            rest = rest[np.argsort(codes[rest], kind="stable")]
            return found + sorted(
                np.split(rest, np.flatnonzero(np.diff(codes[rest])) + 1), key=lambda positions: positions[0]
            )
        same = codes == codes[first]
        found.append(np.flatnonzero(same))
        left ^= same
    return found


def count_holders(objects: np.ndarray | list[Any]) -> np.ndarray:
    """Return how many references there are to each object, apart from the one in this array or list.

    This is the only place that reads reference counts. What the counting itself adds differs between versions of
    Python, so that is measured on an object which nothing else holds.
    """
    if len(objects) >= MANY and type(objects) is list and _HEADERS_BEGIN_WITH_COUNTS:
        holders = (words_at(objects, ids_in(objects)) & 0xFFFFFFFF) - 1  # newer Pythons keep flags in the other half
    else:
        holders = _reference_counts(objects) - _own_references()
    return np.asarray(holders)


def _reference_counts(objects: np.ndarray | list[Any]) -> np.ndarray:
    return np.fromiter(map(sys.getrefcount, objects), np.int64, len(objects))


@cache
def _own_references() -> int:
    return int(_reference_counts([[]])[0])
