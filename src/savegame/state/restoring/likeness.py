"""Compares one saved node with one live value, and names both for a message."""

from __future__ import annotations

import collections
import enum
from collections.abc import Container
from typing import Any

import numpy as np

from savegame.arrays import is_tensor
from savegame.format.graph import Node
from savegame.state import items, kinds
from savegame.state.kinds.base import MISSING, Place
from savegame.state.objects.lineage import inherits, member
from savegame.state.objects.records import CONTAINERS, DICTS
from savegame.state.restoring.plan import At

PLAIN_CLASSES = frozenset(map(id, (type(None), bool, int, float, str, bytes)))


def base_of(live: Any) -> Any:
    """Return the built-in class of a container, whose methods do no more than they say."""
    return next((base for base in CONTAINERS.values() if issubclass(type(live), base)), type(live))


def is_data(live: Any) -> bool:
    return kinds.kind_of_class(type(live)).form in ("sequence", "dict", "record")


def entries_of(live: Any, replaceable: Container[int] | None) -> dict[Any, tuple[Any, Any]]:
    """Return the key and the value of each live entry by its label. With `replaceable`, only those worth a look."""
    if (base := base_of(live)) is dict:
        is_ordered = issubclass(type(live), collections.OrderedDict)
        pairs: Any = list(collections.OrderedDict.items(live) if is_ordered else dict.items(live))
    else:
        pairs = enumerate(list(base.__iter__(live)))
    return {
        key if type(key) in (str, int) else _label_of(key, position): (key, value)
        for position, (key, value) in enumerate(pairs)
        if replaceable is None or not (id(type(value)) in PLAIN_CLASSES or id(value) in replaceable)
    }


def is_like(live: Any, node: Node, cls: Any) -> bool:
    """Return True if the entries of `live` may be lined up with those of the node."""
    if node.type == "objects":
        return type(live) is np.ndarray and live.dtype == object and live.shape == tuple(node.head["shape"])
    if node.type in ("record", "bytearray"):
        return type(live) is (bytearray if node.type == "bytearray" else cls)
    return inherits(type(live), [CONTAINERS[node.type]])


def can_fill(live: Any, node: Node, cls: Any, at: At) -> bool:
    """Return True if `live` can be filled with the node."""
    if not is_like(live, node, cls):
        return False
    if node.type == "dict":
        return type(live) is cls or at.place is Place.FIXED
    return type(live) is cls or ("class" not in node.head and member(type(live), "_fields") is None)


def _label_of(key: Any, position: int) -> Any:
    """Return what `Node.label` gives for this key once it is saved."""
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}.{key.name}"
    unchecked, count = [key], 0
    while unchecked:
        inner = unchecked.pop()
        if type(inner) is tuple and (count := count + len(inner)) <= 64:
            unchecked += inner
        elif id(type(inner)) not in PLAIN_CLASSES and not issubclass(type(inner), np.generic):
            return f"#{position}"
    return key


def needs_grad(live: Any) -> bool:
    """Return True for a tensor that an optimizer may hold."""
    return is_tensor(live) and (type(live).__name__ == "Parameter" or (live.requires_grad and live.is_leaf))


def live_name(live: Any) -> str:
    return "attrs(...)" if isinstance(live, items.Attrs) else "nothing" if live is MISSING else type(live).__name__


def saved_name(node: Node) -> str:
    if node.kind in ("attrs", "generator"):
        return "attrs(...)" if node.kind == "attrs" else f"generator {node.class_name}"
    if node.type in ("object", "record") or (node.type in CONTAINERS and ":" in node.class_name):
        return node.class_name.partition(":")[2]
    if node.type == "dict" and node.class_name in DICTS:
        return str(DICTS[node.class_name].__name__)
    return {"none": "NoneType", "bigint": "int"}.get(node.type, node.type)
