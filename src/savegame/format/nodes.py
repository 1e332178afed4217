"""The JSON form of a tree: its grammar, and ways to look into it without reading any array."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from savegame.format import limits

Node = Any  # None, bool, int, float, str, a list of nodes, or {"t": tag, ...}

_SEQUENCE = (list, dict)  # a list of nodes, or a "columns" node
_ANY = object
# tag -> the fields that it must have. Child nodes are always under "k", "v" or "attrs".
_GRAMMAR: dict[str, dict[str, Any]] = {
    "int": {"v": str},
    "float": {"v": str},
    "str": {"v": str},
    "bytes": {"v": (str, dict)},
    "bytearray": {"v": (str, dict)},
    "scalar": {"dtype": str, "v": str},
    "array": {"i": int},
    "objects": {"shape": list, "v": _SEQUENCE},
    "list": {"v": _SEQUENCE},
    "tuple": {"v": _SEQUENCE},
    "set": {"v": _SEQUENCE},
    "frozenset": {"v": _SEQUENCE},
    "deque": {"v": _SEQUENCE, "maxlen": (int, type(None))},
    "dict": {"k": _SEQUENCE, "v": _SEQUENCE},
    "record": {"class": str, "kind": str, "k": list, "v": list},
    "enum": {"class": str, "name": (str, type(None)), "v": _ANY},
    "value": {"class": str, "v": _ANY},
    "generator": {"kind": str, "v": dict},
    "object": {"kind": str, "class": str, "v": _ANY},
    "keep": {},
    "columns": {"n": int, "of": str, "v": _ANY},
}


def tag_of(node: Node) -> str:
    if type(node) is dict:
        return str(node["t"])
    return "list" if type(node) is list else "plain"


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def walk(node: Node) -> Iterator[dict[str, Any]]:
    """Every tagged node at or below `node`."""
    stack = [node]
    while stack:
        node = stack.pop()
        if type(node) is list:
            stack += node
        elif type(node) is dict:
            yield node
            stack += (node[field] for field in ("k", "v", "attrs") if field in node)


def arrays_in(node: Node) -> set[int]:
    return {found["i"] for found in walk(node) if found["t"] == "array"}


def check(node: Node, array_count: int, depth: int = 0) -> None:
    """Raise ValueError unless `node` follows the grammar."""
    if depth > 2 * limits.DEPTH + 4:  # a level of a tree takes at most two of JSON
        raise ValueError(f"the tree nests deeper than {limits.DEPTH} levels")
    if type(node) is list:
        for child in node:
            if type(child) in _SEQUENCE:
                check(child, array_count, depth + 1)
    elif type(node) is dict:
        tag = node.get("t")
        if type(tag) is not str or tag not in _GRAMMAR:
            raise ValueError(f"unknown node {tag!r:.40}")
        for field, expected in _GRAMMAR[tag].items():
            if field not in node or not isinstance(node[field], expected):
                raise ValueError(f"a {tag} node has no valid {field!r}")
        if tag == "array" and not 0 <= node["i"] < array_count:
            raise ValueError("a node refers to an array that is not listed")
        if tag in ("dict", "record") and type(node["k"]) is type(node["v"]) is list:
            if len(node["k"]) != len(node["v"]):
                raise ValueError(f"a {tag} node has unlike numbers of keys and values")
        for field in ("k", "v", "attrs"):
            if field in node:
                check(node[field], array_count, depth + 1)


def children(node: Node) -> list[tuple[Any, Node]] | None:
    """The (key node, value node) pairs of a container, or None if it is no container or is stored as columns."""
    tag = tag_of(node)
    if tag == "object":
        return children(node["v"])
    if tag in ("list", "tuple", "deque"):
        values = node if type(node) is list else node["v"]
        return list(enumerate(values)) if type(values) is list else None
    if tag in ("dict", "record") and type(node["k"]) is type(node["v"]) is list:
        return list(zip(node["k"], node["v"], strict=True))
    return None


def find(node: Node, path: str) -> list[Node]:
    """The nodes at a dotted path. Keys may hold dots themselves, so there can be more than one."""
    found = []
    for key, child in children(node) or ():
        if str(key) == path:
            found.append(child)
        elif path.startswith(f"{key}."):
            found += find(child, path[len(str(key)) + 1 :])
    return found
