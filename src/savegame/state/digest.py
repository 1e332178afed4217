"""A short fingerprint of what a node holds, which is the same for a capture and for the checkpoint made of it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import xxhash

from savegame.arrays import Leaf
from savegame.format.nodes import Node
from savegame.store import blobs

_NOT_CONTENT = {"id", "to", "item", "info", "new", "origins", "links"}


def digest(
    node: Node, leaf_at: Callable[[int], Leaf], omits: Callable[[Any, Collection[Any]], bool] = lambda key, keys: False
) -> str:
    """References are not followed. `omits(key, keys)` leaves entries of dicts and records out."""
    state = xxhash.xxh3_64()
    stack = [node]
    while stack:
        node = stack.pop()
        if type(node) is list:
            state.update(b"[%d" % len(node))
            stack += node
        elif type(node) is not dict:
            state.update(ascii(node).encode())
        elif node["t"] == "array":
            leaf = leaf_at(node["i"])
            state.update(ascii((leaf.dtype, leaf.shape)).encode())
            for chunk in blobs.chunks_of(leaf, 0, leaf.nbytes) if leaf.nbytes else ():
                state.update(chunk.data)
        elif node["t"] in ("set", "frozenset") and type(node["v"]) is list:  # its order differs between processes
            stack.append(sorted(digest(inner, leaf_at, omits) for inner in node["v"]))
        else:
            if type(node.get("k")) is type(node.get("v")) is list:
                kept = [None if omits(key, node["k"]) else one for key, one in zip(node["k"], node["v"], strict=True)]
                node = {**node, "v": kept}
            stack += (node[field] for field in sorted(node.keys() - _NOT_CONTENT))
    return state.hexdigest()
