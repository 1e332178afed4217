"""The JSON form of a tree: its grammar, and ways to look into it without reading any array."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Sequence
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


def matches(path: str, pattern: str) -> bool:
    """Whether the pattern names this path or one above it. Only `*` and `?` are special."""
    pattern = pattern.replace("[", "[[]")
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*")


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


def check(node: Node, arrays: Sequence[Any], depth: int = 0) -> None:
    """Raise ValueError unless `node` follows the grammar. `arrays` are the specs of its item's arrays."""
    if depth > 2 * limits.DEPTH + 4:  # a level of a tree takes at most two of JSON
        raise ValueError(f"the tree nests deeper than {limits.DEPTH} levels")
    if type(node) is list:
        for child in node:
            if type(child) in _SEQUENCE:
                check(child, arrays, depth + 1)
    elif type(node) is dict:
        tag = node.get("t")
        if type(tag) is not str or tag not in _GRAMMAR:
            raise ValueError(f"unknown node {tag!r:.40}")
        for field, expected in _GRAMMAR[tag].items():
            if field not in node or not isinstance(node[field], expected):
                raise ValueError(f"a {tag} node has no valid {field!r}")
        for field in ("k", "v", "attrs"):
            if field in node:
                check(node[field], arrays, depth + 1)
        if not _is_consistent(tag, node, arrays):
            raise ValueError(f"a {tag} node contradicts itself, or an array that it refers to")


def _is_consistent(tag: str, node: Node, arrays: Sequence[Any]) -> bool:
    """For a node whose children have been checked."""
    if tag == "array":
        return type(node["i"]) is int and 0 <= node["i"] < len(arrays)
    if tag == "columns":
        if not 0 <= node["n"] <= limits.ROWS:
            raise ValueError(f"a sequence declares {node['n']!s:.40} rows, and the limit is {limits.ROWS:,}")
        return _is_column(node, arrays)
    if tag == "dict":
        return (
            _length(node["k"]) == _length(node["v"]) >= 0
            and type(node.get("class", "")) is str
            and ("attrs" not in node or tag_of(node["attrs"]) == "dict")
        )
    if tag == "record":
        return _are_names(node["k"], len(node["v"]))
    if tag == "object":
        return type(node.get("info", {})) is dict
    if tag in ("bytes", "bytearray"):
        return type(node["v"]) is str or tag_of(node["v"]) == "array"
    return _GRAMMAR[tag].get("v") is not _SEQUENCE or _length(node["v"]) >= 0


def _length(node: Node) -> int:
    """Of a list of nodes or of columns; -1 for anything else."""
    return len(node) if type(node) is list else node["n"] if tag_of(node) == "columns" else -1


def _are_names(keys: Any, count: int) -> bool:
    return type(keys) is list and len(keys) == count and not any(type(key) in _SEQUENCE for key in keys)


def _is_column(node: Node, arrays: Sequence[Any]) -> bool:
    of, count, inner = node["of"], _length(node), node["v"]

    def is_array(child: Node, *, rows: bool) -> bool:
        spec = arrays[child["i"]] if tag_of(child) == "array" else None
        return spec is not None and bool(spec.rows) == rows and (spec.shape[:1] if rows else spec.shape) == (count,)

    if of == "none":
        return inner is None
    if of in ("numbers", "scalars", "arrays"):
        return is_array(inner, rows=of == "arrays")
    if type(inner) is not list:
        return False
    if of == "nodes":
        return len(inner) == count
    if any(tag_of(field) != "columns" for field in inner):
        return False
    if of == "union":
        return is_array(node.get("k"), rows=False) and sum(map(_length, inner)) == count
    if of == "record" and not (type(node.get("class")) is type(node.get("kind")) is str):
        return False
    named = of in ("dict", "record") and _are_names(node.get("k"), len(inner))
    return (named or of in ("tuple", "list")) and all(field["n"] == count for field in inner)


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
