"""A short fingerprint of what a node holds, which is the same for a capture and for the checkpoint made of it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import xxhash

from savegame.arrays import Leaf
from savegame.format.graph import PARENTS, SCALARS, Node
from savegame.saved.source import PART, Source
from savegame.store import blobs

Omits = Callable[[Any, Collection[Any]], bool]

_NOT_CONTENT = ("named", "attrs")


def digest_of_leaf(leaf: Leaf) -> str:
    state = xxhash.xxh3_64(ascii((leaf.dtype, leaf.shape)).encode())
    for chunk in blobs.chunks_of(leaf, 0, leaf.nbytes) if leaf.nbytes else ():
        state.update(chunk.data)
    return state.hexdigest()


def digest(
    top: Node,
    source: Source,
    *,
    of_array: Callable[[Leaf], str] | None = digest_of_leaf,
    omits: Omits | None = None,
    most: int | None = None,
) -> str:
    """Return "SIZE:HASH" of all that lies below a node. Which objects are shared makes no difference.

    Args:
        top: The node.
        source: Gives its arrays.
        of_array: Gives the digest of an array. With None, all arrays count as equal.
        omits: `omits(key, keys)` leaves entries of dicts and records out.
        most: Return "" as soon as the size, which is the number of cells, passes this.
    """
    graph, done, size = top.graph, dict[int, str](), 0
    stack: list[tuple[Node, list[int] | None]] = [(top, None)]
    while stack:
        node, children = stack.pop()
        if children is not None:
            done[node.number] = _of_parent(node, [done[child] for child in children], omits)
        elif node.number in done:
            continue
        elif node.type not in PARENTS:
            done[node.number] = _of_leaf(node, source, of_array, omits)
        elif node.table.item != top.table.item and node.type not in ("tuple", "frozenset", "enum", "value"):
            done[node.number] = "elsewhere"  # another item restores it
        else:
            size += graph.count(node.number) if node.type not in ("tuple", "frozenset", "enum", "value") else 0
            if most is not None and size > most:
                return ""
            done[node.number] = "cycle"
            children = graph.children(node.number)
            stack.append((node, children))
            stack += ((graph[child], None) for child in children if child not in done)
    return f"{size}:{xxhash.xxh3_64_hexdigest(done[top.number].encode())}"


def size_of(found: str | None) -> int | None:
    return int(found.partition(":")[0]) if found else None


def _of_leaf(node: Node, source: Source, of_array: Callable[[Leaf], str] | None, omits: Omits | None) -> str:
    """Return the text that stands for a node without children."""
    if node.type == "array":
        return of_array(source.leaf(node)) if of_array else "array"
    if node.type == "part":
        inner = source.inside(node)
        return digest(inner.graph.root(PART), inner, of_array=of_array, omits=omits)
    if node.type in ("float", "scalar"):
        return f"{node.head.get('dtype')} {node.table.data[node.number - node.table.start :][:1].tobytes().hex()}"
    if node.type in SCALARS or node.type == "bytearray":
        value = node.data if node.type == "bytearray" else node.plain()
        return hex(value) if type(value) is int else ascii(value)
    return ascii([node.info.get(name) for name in ("code", "output", "file", "offset", "shape")])


def _of_parent(node: Node, children: list[str], omits: Omits | None) -> str:
    """Return the hash of a node, from the texts that stand for its children."""
    head = sorted(
        (name, str(list(value) if type(value) is tuple else value))
        for name, value in node.head.items()
        if name not in _NOT_CONTENT
    )
    if node.type in ("set", "frozenset"):  # their order differs between processes
        children.sort()
    elif node.type in ("dict", "record"):
        keys, positions = node.keys(), node.positions()
        values = ["" if omits and omits(key, keys) else children[at] for key, at in zip(keys, positions, strict=True)]
        children = [*map(ascii, keys), *values, *children[positions.stop :]]
    name = node.info.get("name") if node.type == "enum" else None
    return xxhash.xxh3_64_hexdigest(ascii((node.type, head, name, children)).encode())
