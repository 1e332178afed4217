"""Gives the members of a set an order that is the same in every process, so that each keeps its label.

A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from savegame.state.census import probes
from savegame.state.census.sorts import Role, sort_of
from savegame.state.objects.lineage import class_name

_DEEPEST = 4


def in_stable_order(members: Iterable[Any]) -> list[Any]:
    """Return the members in an order that is the same in every process.

    It looks deeper only at members that it cannot tell apart. Those that stay alike can stand in for each other.
    """
    members = list(members)
    samples = dict(zip(map(type, members), members, strict=True))
    if all(sort_of(cls, one).role is Role.CONSTANT for cls, one in samples.items()):
        return members
    return _sorted(members, 1, {})


def _sorted(members: list[Any], depth: int, known: dict[tuple[int, int], tuple[Any, str]]) -> list[Any]:
    if len(members) < 2 or depth > _DEEPEST:
        return members
    alike: dict[str, list[Any]] = {}
    for one in members:
        alike.setdefault(_outline(one, depth, known), []).append(one)
    return [one for text in sorted(alike) for one in _sorted(alike[text], depth + 1, known)]


def outline(value: Any) -> str:
    """Describe a value in a way that is the same in every process."""
    return _outline(value, _DEEPEST, {})


def _outline(value: Any, depth: int, known: dict[tuple[int, int], tuple[Any, str]]) -> str:
    """Describe a value for some levels down. `known` has those that were described before, by `id` and depth."""
    if type(value) in (bool, int, float, str, bytes) or issubclass(type(value), np.generic):
        return ascii(value) if type(value) is not int else hex(value)
    if (id(value), depth) not in known:
        known[id(value), depth] = value, _outline_of_object(value, depth, known)
    return known[id(value), depth][1]


def _outline_of_object(value: Any, depth: int, known: dict[tuple[int, int], tuple[Any, str]]) -> str:
    role, lens = sort_of(type(value), value)
    if role is Role.SMALL or (role is Role.ARRAY and probes.is_probed(value)):
        return str(probes.probe(value))
    if not depth or lens is None or role is Role.CLASS:
        return class_name(value if role is Role.CLASS else type(value))
    row = lens.one(value)
    parts = list(row.values() if lens.is_mapping else row)
    if type(value) is types.FunctionType:
        parts += (value.__code__.co_firstlineno, *(value.__closure__ or ()))
    inside = ", ".join(_outline(part, depth - 1, known) for part in parts)
    return f"{class_name(type(value))} {xxhash.xxh3_64_hexdigest(inside.encode())}"
