"""Plain values: what a script can set, and savegame can compare by its text.

A *constant* can only change by being replaced: a number, a name, or a tuple of constants. A *plain* value is a constant
or a list of plain values. Either may be long, deep or shared many times over, and a list may hold itself. So they are
read a level at a time, and each container once.
"""

from __future__ import annotations

import copy
import datetime
import enum
from collections.abc import Iterator
from itertools import chain, compress, count
from operator import eq
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash

from savegame.arrays import bulk
from savegame.state.objects.lineage import class_name, inherits, lineage, per_class, short_name

_SCALARS = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum, PurePath, np.number, np.bool_, np.dtype),
    *(datetime.date, datetime.timedelta),
)
# Past these a value is shown by its digest, since `repr` recurses, and writes a shared part out each time it is met.
_DEEPEST_SHOWN, _MOST_REPEATS_SHOWN = 32, 100


@per_class
def is_scalar_class(cls: type) -> bool:
    return inherits(cls, _SCALARS) or not lineage(cls).isdisjoint(("torch.device", "torch.dtype", "torch.Size"))


def _is_frozen(cls: type) -> bool:
    return cls is tuple or cls is frozenset


def _is_list(cls: type) -> bool:
    return cls is list or short_name(cls) == "omegaconf.ListConfig"


def is_constant(value: Any) -> bool:
    cls = type(value)
    return are_constant([value]) if _is_frozen(cls) else is_scalar_class(cls)


def are_constant(values: list[Any]) -> bool:
    return all(_is_frozen(cls) or is_scalar_class(cls) for cls, _, _ in _groups(values))


def is_plain(value: Any) -> bool:
    if not _is_list(type(value)):
        return is_constant(value)
    others = []
    for cls, alike, _ in _groups([value], frozen=False):
        if _is_frozen(cls):
            others += alike
        elif not (_is_list(cls) or is_scalar_class(cls)):
            return False
    return are_constant(others)


def _groups(level: list[Any], *, frozen: bool = True) -> Iterator[tuple[type, list[Any], list[Any]]]:
    """Yield these values and all below them, a class of a level at a time.

    With the class come its objects, less the containers that were met before, and their shape: their positions in the
    level, and for containers a number that identifies each, and the lengths. `frozen` says whether to open tuples.
    """
    numbers, held, meetings = dict[int, int](), list[Any](), 0
    while level:
        held.append(level)  # so that no other object gets the `id` of one of these
        below: list[Any] = []
        for cls, picks, alike in bulk.by_class(level):
            if not (_is_list(cls) or (frozen and _is_frozen(cls))):
                yield cls, alike, [picks]
                continue
            firsts = list(map(numbers.setdefault, map(id, alike), count(meetings)))
            new = list(compress(alike, map(eq, firsts, count(meetings))))
            meetings += len(alike)
            yield cls, new, [picks, firsts, list(map(len, new))]
            below += chain.from_iterable(new)
        level = below


def copy_of(value: Any) -> Any:
    """Return a copy of a plain value that shares no list with it."""
    if type(value) is not list:
        return value if is_constant(value) else copy.deepcopy(value)
    lists = [one for cls, alike, _ in _groups([value], frozen=False) if cls is list for one in alike]
    copies: dict[int, list[Any]] = {id(one): [] for one in lists}
    for one in lists:
        copies[id(one)] += map(copies.get, map(id, one), one)
    return copies[id(value)]


def text_of(value: Any) -> str:
    """Return the `repr` of a plain value, or a digest where that would be out of all proportion."""
    if is_scalar_class(type(value)) or can_be_shown([value]):
        return repr_of(value)
    digest = xxhash.xxh3_64()
    for cls, alike, shape in _groups([value]):
        texts = list(map(repr_of, alike)) if is_scalar_class(cls) else None
        digest.update(ascii((class_name(cls), texts, [np.asarray(one).tolist() for one in shape])).encode())
    return f"<a {type(value).__name__} with the hash {digest.hexdigest()}>"


def can_be_shown(level: list[Any]) -> bool:
    """Return True if the `repr` of each of these plain values is quick to make."""
    cells = sum(sum(map(len, alike)) for cls, alike, _ in _groups(level) if not is_scalar_class(cls))
    left = cells * _MOST_REPEATS_SHOWN
    for _ in range(_DEEPEST_SHOWN):
        if not level:
            return True
        rows = list(chain.from_iterable(alike for cls, _, alike in bulk.by_class(level) if not is_scalar_class(cls)))
        if (left := left - sum(map(len, rows))) < 0:
            return False
        level = list(chain.from_iterable(rows))
    return False


def repr_of(value: Any) -> str:
    try:
        return repr(value)
    except Exception:  # Python refuses to print a huge integer, and a subclass may do anything
        return _text_without_repr(value)


def _text_without_repr(value: Any) -> str:
    cls = type(value)
    if _is_list(cls) or _is_frozen(cls):
        return f"<{short_name(cls)} of {', '.join(map(repr_of, value))}>"
    if inherits(cls, [int]):
        return hex(value)
    base: Any = next((base for base in (float, complex, str, bytes) if inherits(cls, [base])), object)
    return str(base.__repr__(value))
