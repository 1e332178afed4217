"""Puts contents into containers and records, many at a time or one by one."""

from __future__ import annotations

import collections
import copy
import enum
import types
from collections.abc import Iterator
from itertools import chain, islice, repeat
from operator import is_, setitem
from typing import Any

import numpy as np

from savegame.arrays import bulk
from savegame.format.graph import Node
from savegame.state.kinds.base import MISSING
from savegame.state.objects import records
from savegame.state.objects.lineage import inherits, member
from savegame.state.objects.records import CONTAINERS, FACTORIES
from savegame.state.restoring.plan import Fill

REFILLABLE = (dict, list, set, collections.deque)


def rows_of(children: list[Any], counts: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """Cut the children of several nodes into a tuple for each."""
    if len(counts) and 0 < counts[0] <= len(counts) and (counts == counts[0]).all():
        return zip(*[iter(children)] * int(counts[0]), strict=True)
    return map(tuple, map(islice, repeat(iter(children)), counts.tolist()))


def fill_records(shells: list[Any], keys: list[str], children: np.ndarray) -> None:
    cls = type(shells[0])
    has_setter = type(member(cls, "__setattr__")) is not types.WrapperDescriptorType
    for position, key in enumerate(keys):
        found = member(cls, key)
        is_plain = not has_setter and (member(type(found), "__set__") is None or key in records.slots_of(cls))
        assign = setattr if is_plain and cls is not records.Record else records.set_field
        bulk.drain(map(assign, shells, repeat(key), children[position :: len(keys)].tolist()))


def fill_dicts(shells: np.ndarray, head: dict[str, Any], children: np.ndarray, counts: np.ndarray) -> None:
    """Go past the methods of a subclass, which may do more than store."""
    cls = type(shells[0])
    if head.get("named"):
        is_value = np.ones(len(children), bool)
        is_value[np.cumsum(counts) - counts] = False
        keys, found, counts = chain.from_iterable(children[~is_value].tolist()), children[is_value], counts - 1
    else:
        keys, found, counts = iter(children[::2].tolist()), children[1::2], counts // 2
    base: Any = collections.OrderedDict if inherits(cls, [collections.OrderedDict]) else dict
    if len(shells) == 1 and base is dict:
        dict.update(shells[0], zip(keys, found.tolist(), strict=True))
    else:
        bulk.drain(
            map(setitem if cls is base else base.__setitem__, np.repeat(shells, counts).tolist(), keys, found.tolist())
        )
    for shell in shells if "factory" in head else ():
        set_attributes(shell, head, {})


def contents_of(node: Node, children: list[Any], fill: Fill) -> Any:
    """Return the entries of a mapping or a record as a dict, and other children as a list."""
    is_whole = not any(map(is_, children, repeat(MISSING)))
    if node.head.get("kind") == "namedtuple":
        return [None if value is MISSING else value for value in children]
    if node.type not in ("dict", "record"):
        if is_whole:
            return [*children, *fill.added.values()]
        kept = (value for position, value in enumerate(children) if fill.replaced.get(position) is not MISSING)
        return [*(None if value is MISSING else value for value in kept), *fill.added.values()]
    pairs = _pairs(node, children)
    contents = dict(pairs if is_whole else (pair for pair in pairs if not any(part is MISSING for part in pair)))
    contents.update(fill.added)
    return contents


def _pairs(node: Node, children: list[Any]) -> Iterator[tuple[Any, Any]]:
    if node.type == "record":
        return zip(node.head["keys"], children, strict=True)
    rest = iter(children)
    return zip(next(rest), rest, strict=True) if node.head.get("named") else zip(rest, rest, strict=True)


def same_or(live: Any, new: Any) -> Any:
    """Return the live tuple if it holds just what the new one does."""
    if type(live) is not type(new) or not isinstance(new, tuple) or len(live) != len(new):
        return new
    return live if all(one is other for one, other in zip(live, new, strict=True)) else new


def refill(target: Any, contents: Any) -> None:
    """Go past the methods of a subclass, which may do more than store."""
    if isinstance(target, np.ndarray):
        target[...] = bulk.boxed(contents, len(contents)).reshape(target.shape)
    elif not isinstance(target, dict):
        base: Any = next(base for base in (list, collections.deque, set) if isinstance(target, base))
        base.clear(target)
        (set.update if base is set else base.extend)(target, contents)
    elif isinstance(target, collections.OrderedDict):
        collections.OrderedDict.clear(target)
        bulk.drain(map(collections.OrderedDict.__setitem__, repeat(target), contents, contents.values()))
    else:
        dict.clear(target)
        dict.update(target, contents)
    mirror = records.dict_of(target) if isinstance(target, dict) else {}
    for key in mirror.keys() & contents.keys() if mirror and mirror is not target else ():
        mirror[key] = contents[key]  # a dict that mirrors its entries as attributes


def set_attributes(target: Any, head: dict[str, Any], attributes: dict[str, Any]) -> None:
    if issubclass(type(target), collections.defaultdict):
        attributes = dict(attributes)
        factory = attributes.pop("default_factory", None)
        target.default_factory = FACTORIES.get(head.get("factory", "")) or factory or target.default_factory
    if head.get("self") and type(target) is not dict:
        object.__setattr__(target, "__dict__", target)
    for name, value in () if any(type(target) is cls for cls in CONTAINERS.values()) else attributes.items():
        records.set_field(target, name, value)


def enum_member(cls: Any, head: dict[str, Any], name: Any, value: Any) -> Any:
    found = None if cls is None else cls.__members__.get(name)
    if found is None and cls is not None and issubclass(cls, enum.Flag) and type(value) is int:
        return cls(value)
    return records.Record(head["class"], {"name": name, "value": value}, "enum") if found is None else found


def copy_replacing(state: Any, others: dict[int, Any]) -> Any:
    """Return a copy of a state's dicts, lists and tuples, with other objects in the place of some."""
    copies = {key: copy.copy(value) if isinstance(value, REFILLABLE) else value for key, value in others.items()}

    def replaced(value: Any, depth: int) -> Any:
        if id(value) in copies or depth > 16:
            return copies.get(id(value), value)
        if isinstance(value, dict):
            new = copy.copy(value)
            refill(new, {key: replaced(inner, depth + 1) for key, inner in value.items()})
            return new
        return type(value)(replaced(inner, depth + 1) for inner in value) if type(value) in (list, tuple) else value

    return replaced(state, 0)
