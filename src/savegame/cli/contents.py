"""A checkpoint as a flat list of values, and its arrays as NumPy numbers. Needs neither torch nor users' classes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import leaf_of
from savegame.errors import CheckpointNotFoundError, SavegameError
from savegame.format import dtypes, narrow, nodes
from savegame.format.manifest import META_ITEM, RANDOM_ITEM, ROOT_ITEM, TRAINING_ITEM
from savegame.format.nodes import Node, matches
from savegame.format.specs import ArraySpec
from savegame.run import Checkpoint, stored
from savegame.store import reader

_TITLES = {ROOT_ITEM: "tree", META_ITEM: "(meta)", RANDOM_ITEM: "(generators)", TRAINING_ITEM: "(training)"}
_EMPTY = {"list": "[]", "tuple": "()", "dict": "{}"}
_NNX_BOOKKEEPING = ("_pytree__nodes", "_pytree__state")  # in every layer, and longer than the layer
_CHUNK = 1 << 16  # elements that are widened at a time, which then fit in the cache
_BATCH_BYTES = 256 << 20


@dataclass(frozen=True)
class Value:
    path: str
    item: str
    rank: int | None = None  # for an item that each rank has its own of
    index: int | None = None  # among the item's arrays
    spec: ArraySpec | None = None
    plain: Any = None  # if it is no array: itself where JSON has it, and otherwise as text


def values(checkpoint: Checkpoint, patterns: Iterable[str] = (), *, generators: bool = False) -> list[Value]:
    contents, patterns = stored(checkpoint).manifest, tuple(patterns)
    found: list[Value] = []
    for rank, items in ((None, contents.items), *enumerate(contents.ranks)):
        for name, item in items.items():
            title = _TITLES.get(name, name) + ("" if rank is None else f".rank{rank}")
            trees = [(item.tree, title), *((node, f"{title}.$far.{index}") for index, node in enumerate(item.far))]
            for path, node in (
                (leaf for tree in trees for leaf in _leaves(*tree)) if generators or name != RANDOM_ITEM else ()
            ):
                if nodes.tag_of(node) == "array":
                    found.append(Value(path, name, rank, node["i"], item.arrays[node["i"]]))
                else:
                    found.append(Value(path, name, rank, plain=_plain(node)))
    for pattern in patterns:
        if not any(matches(value.path, pattern) for value in found):
            items_are = ", ".join(_TITLES.get(name, name) for name in stored(checkpoint).items if name != RANDOM_ITEM)
            raise CheckpointNotFoundError(f"{checkpoint.path} has no {pattern!r}. Its items are: {items_are}.")
    return [value for value in found if not patterns or any(matches(value.path, one) for one in patterns)]


def _leaves(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    tag, pairs = nodes.tag_of(node), nodes.children(node)
    if pairs:
        for key, child in pairs:
            if key not in _NNX_BOOKKEEPING:
                yield from _leaves(child, nodes.join(path, _plain(key)))
    elif tag == "columns":
        yield f"{path}.length", node["n"]
        fields = node["v"] if type(node["v"]) is list else [] if node["v"] is None else None
        keys = node["k"] if type(node.get("k")) is list else range(len(fields or ()))
        if node["of"] == "union":
            yield from _leaves(node.get("k"), f"{path}.variant")
        for key, child in [("", node["v"])] if fields is None else zip(keys, fields, strict=False):
            inner = _leaves(child, nodes.join(path, key) if key != "" else path)
            yield from (pair for pair in inner if node["of"] == "nodes" or not pair[0].endswith(".length"))
    elif tag == "dict" and pairs is None:
        yield from _leaves(node["k"], f"{path}.keys")
        yield from _leaves(node["v"], f"{path}.values")
    elif tag in ("object", "generator", "part") or (type(node) is dict and tag != "array" and nodes.arrays_in(node)):
        yield from _leaves(node["v"], path)
    elif tag != "keep":
        yield path, node


def _plain(node: Node) -> Any:
    if nodes.tag_of(node) == "plain":
        return node
    if nodes.tag_of(node) == "ref":
        return f"(shared with {node.get('item', 'an earlier value')})"
    if nodes.tag_of(node) == "value" and node["class"].startswith("torch."):
        return f"{node['class']}({node['v']})"
    if nodes.tag_of(node) in _EMPTY and nodes.children(node) == []:
        return _EMPTY[nodes.tag_of(node)]
    if nodes.tag_of(node) == "record" and nodes.children(node) == []:
        return f"{node['class'].rpartition(':')[2]}()"
    from savegame.state import loading  # most checkpoints are shown sooner without it

    try:
        value = loading.plain_value(node)
    except SavegameError:
        return f"({nodes.tag_of(node)})"
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if type(value) in (bool, int, float) else repr(value)


def read(checkpoint: Checkpoint, wanted: list[Value]) -> Iterator[np.ndarray]:
    """The bytes of each of these arrays, verified. They are read in batches, since many may share a file."""
    contents, start = stored(checkpoint).manifest, 0
    while start < len(wanted):
        first, batch, size = wanted[start], list[Value](), 0
        for value in wanted[start : start + 10_000]:
            assert value.spec
            size += value.spec.nbytes
            if batch and ((value.item, value.rank) != (first.item, first.rank) or size > _BATCH_BYTES):
                break
            batch.append(value)
        items = contents.items if first.rank is None else contents.ranks[first.rank]
        indexes = {value.index: value.spec for value in batch if value.index is not None and value.spec}
        reader.check_sizes(stored(checkpoint).folder, items, {first.item: indexes})
        reader.check_memory(stored(checkpoint).folder, items, {first.item: indexes})
        raw = {index: np.zeros(spec.shape, f"V{dtypes.item_bytes(spec.dtype)}") for index, spec in indexes.items()}
        reader.read(stored(checkpoint).folder, items, {first.item: {index: leaf_of(one) for index, one in raw.items()}})
        for value in batch:
            assert value.index is not None
            array = raw[value.index].reshape(-1)
            yield array.view(np.uint8) if array.nbytes else np.zeros(0, np.uint8)
        start += len(batch)


def numbers(data: np.ndarray, dtype: str) -> Iterator[np.ndarray]:
    """An array's bytes as float64, a chunk at a time. Nothing, if its elements are not real numbers."""
    step = _CHUNK * max(1, dtypes.item_bytes(dtype))
    for start in range(0, data.size, step):
        chunk = as_numpy(data[start : start + step], dtype)
        if chunk is None or chunk.dtype.kind not in "biuf":
            return
        with np.errstate(invalid="ignore"):
            yield chunk.astype(np.float64)


def as_numpy(data: np.ndarray, dtype: str) -> np.ndarray | None:
    """Bytes as their NumPy type. A type that NumPy lacks is widened to one that holds its values exactly."""
    if dtype in narrow.DTYPES:
        return narrow.as_numpy(data, dtype)
    try:
        return data.view(dtypes.numpy_dtype(dtype))
    except (TypeError, ValueError):
        return None


def is_key(spec: ArraySpec) -> bool:
    return "key" in (spec.traits or {})


def describe(spec: ArraySpec) -> str:
    key = (spec.traits or {}).get("key")
    name, shape = (f"key<{key}>", spec.shape[:-1]) if key else (spec.dtype, spec.shape)
    return f"{name}[{', '.join(map(str, shape))}]"
