"""The grammar of formats 1 and 2, which stored an item as a JSON tree. `saved/upgrade.py` translates those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from savegame.format import limits
from savegame.format.sharing import check_origins

Tree = Any  # None, bool, int, float, str, a list of nodes, or {"t": tag, ...}

VALUES_OF_MANY = ("complex", "range", "slice", "timedelta", "fraction", "torch.Size", "torch.sparse")

_SEQUENCE = (list, dict)  # a list of nodes, or a "columns" node
_ANY = object
_CHILD_FIELDS = ("k", "v", "attrs", "far")
# tag -> the fields that it must have. Child nodes are always under one of _CHILD_FIELDS.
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
    "ref": {"to": int},
    "part": {"v": _ANY, "far": list, "origins": dict, "links": list},
    "columns": {"n": int, "of": str, "v": _ANY},
}


def tag_of(node: Tree) -> str:
    if type(node) is dict:
        return str(node["t"])
    return "list" if type(node) is list else "plain"


def walk(node: Tree, *, parts: bool = True) -> Iterator[dict[str, Any]]:
    """Yield every tagged node at or below `node`. References are not followed."""
    stack = [node]
    while stack:
        node = stack.pop()
        if type(node) is list:
            stack += node
        elif type(node) is dict:
            yield node
            if parts or node["t"] != "part":
                stack += (node[field] for field in _CHILD_FIELDS if field in node)


def arrays_in(node: Tree) -> set[int]:
    return {found["i"] for found in walk(node) if found["t"] == "array"}


def check(node: Tree, arrays: Sequence[Any], depth: int = 0) -> None:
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
        for field in _CHILD_FIELDS:
            if field in node:
                check(node[field], arrays, depth + 1)
        if type(node.get("id", 0)) is not int or type(node.get("item", "")) is not str:
            raise ValueError(f"a {tag} node has an impossible id or item")
        if tag == "part":
            check_sharing(node["origins"], node["links"])
        if not _is_consistent(tag, node, arrays):
            raise ValueError(f"a {tag} node contradicts itself, or an array that it refers to")


def check_sharing(origins: dict[str, Any], links: list[Any]) -> None:
    """Raise ValueError unless these tables of an item or a part are well-formed."""
    check_origins(origins)
    for link in links:
        kinds = list(map(type, link)) if type(link) is list else []
        if kinds not in ([int, str, int, int, list, list], [int, type(None), int, int, list, list]):
            raise ValueError("a link between arrays is malformed")
        if not all(
            type(measure) is int and abs(measure) <= limits.ARRAY_BYTES for measure in (link[3], *link[4], *link[5])
        ):
            raise ValueError("a link between arrays has an impossible offset or stride")


def _is_consistent(tag: str, node: Tree, arrays: Sequence[Any]) -> bool:
    """Return True if a node's fields fit each other and the arrays. Its children must have been checked."""
    if tag == "array":
        return type(node["i"]) is int and 0 <= node["i"] < len(arrays)
    if tag == "columns":
        if not 0 <= node["n"] <= limits.ROWS:
            raise ValueError(f"a sequence declares {node['n']!s:.40} rows, and the limit is {limits.ROWS:,}")
        return _is_column(node, arrays)
    if type(node.get("class", "")) is not str or ("attrs" in node and tag_of(node["attrs"]) != "dict"):
        return False
    if tag == "dict":
        return _length(node["k"]) == _length(node["v"]) >= 0
    if tag == "record":
        return _are_names(node["k"], len(node["v"]))
    if tag == "object":
        return type(node.get("info", {})) is dict
    if tag in ("bytes", "bytearray"):
        return type(node["v"]) is str or tag_of(node["v"]) == "array"
    return _GRAMMAR[tag].get("v") is not _SEQUENCE or _length(node["v"]) >= 0


def _length(node: Tree) -> int:
    """Return the length of a list of nodes or of columns, and -1 for anything else."""
    return len(node) if type(node) is list else node["n"] if tag_of(node) == "columns" else -1


def _are_names(keys: Any, count: int) -> bool:
    return type(keys) is list and len(keys) == count and not any(type(key) in _SEQUENCE for key in keys)


def _is_column(node: Tree, arrays: Sequence[Any]) -> bool:
    of, count, inner = node["of"], _length(node), node["v"]

    def is_array(child: Tree, *, rows: bool) -> bool:
        spec = arrays[child["i"]] if tag_of(child) == "array" else None
        return spec is not None and bool(spec.rows) == rows and (spec.shape[:1] if rows else spec.shape) == (count,)

    if of == "none":
        return inner is None
    if of in ("numbers", "scalars", "arrays", "refs"):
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


def children(node: Tree) -> list[tuple[Any, Tree]] | None:
    """Return the (key node, value node) pairs of a container, or None if it is no container or is stored as columns."""
    tag = tag_of(node)
    if tag in ("object", "part"):
        return children(node["v"])
    if tag in ("list", "tuple", "deque"):
        values = node if type(node) is list else node["v"]
        return list(enumerate(values)) if type(values) is list else None
    if tag in ("dict", "record") and type(node["k"]) is type(node["v"]) is list:
        return list(zip(node["k"], node["v"], strict=True))
    return None
