"""A checkpoint as a flat list of values, and its arrays as NumPy numbers. Needs neither torch nor users' classes.

An item is stored as a graph of nodes. Its *extras* are what a resume needs beside the item's own tree, such as the
attributes that a `state_dict` leaves out.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from savegame.errors import CheckpointNotFoundError, SavegameError
from savegame.format import dtypes, narrow
from savegame.format.graph import SCALARS, Node
from savegame.format.manifest import FILES_ITEM, META_ITEM, RANDOM_ITEM, ROOT_ITEM, TRAINING_ITEM
from savegame.format.paths import join, matches
from savegame.format.specs import ArraySpec
from savegame.run import Checkpoint, source_of, stored
from savegame.saved.digest import digest
from savegame.saved.source import Source

_TITLES = {ROOT_ITEM: "tree", META_ITEM: "(meta)", RANDOM_ITEM: "(generators)", TRAINING_ITEM: "(training)"}
_EMPTY = {"list": "[]", "tuple": "()", "dict": "{}"}
_NNX_BOOKKEEPING = ("_pytree__nodes", "_pytree__state")  # in every layer, and longer than the layer
_WIDEST = 255  # a longer container without names is shown by its length and a digest, and its arrays as stacks
_MOST_DIGESTED = 20_000
_CHUNK = 1 << 16  # elements that are widened at a time, which then fit in the cache
_BATCH_BYTES = 256 << 20


@dataclass(frozen=True)
class Value:
    """One line of a listing: an array that has not been read, or a plain value."""

    path: str
    item: str
    rank: int | None = None  # for an item that each rank has its own of
    index: int | None = None  # among the item's arrays, unless it is a view or a row
    spec: ArraySpec | None = None
    plain: Any = None  # if it is no array: itself where JSON has it, and otherwise as text
    node: tuple[Source, Node] | None = None  # of an array


def values(checkpoint: Checkpoint, patterns: Iterable[str] = (), *, generators: bool = False) -> list[Value]:
    """Return the values whose paths match any pattern, or all of them. `generators` adds the global generators."""
    contents, patterns = stored(checkpoint).manifest, tuple(patterns)
    found: list[Value] = []
    for rank, items in ((None, contents.items), *enumerate(contents.ranks)):
        for name in items:
            if name == FILES_ITEM or (name == RANDOM_ITEM and not generators):
                continue
            source = source_of(checkpoint, rank or 0)
            with source.blamed(name):
                found += _values_of(source, name, rank)
    for pattern in patterns:
        if not any(matches(value.path, pattern) for value in found):
            shown = (name for name in stored(checkpoint).items if name not in (RANDOM_ITEM, FILES_ITEM))
            items_are = ", ".join(_TITLES.get(name, name) for name in shown)
            raise CheckpointNotFoundError(f"{checkpoint.path} has no {pattern!r}. Its items are: {items_are}.")
    return [value for value in found if not patterns or any(matches(value.path, pattern) for pattern in patterns)]


def _values_of(source: Source, name: str, rank: int | None) -> Iterator[Value]:
    """Yield the values of one item and of its extras. A long container gives its length, a digest and its arrays."""
    graph = source.open([name])
    title = _TITLES.get(name, name) + ("" if rank is None else f".rank{rank}")
    tops = [] if name == TRAINING_ITEM else [(title, graph.root(name))]
    for extra in graph.nodes_of("extras", item=name):
        if extra.head["kind"] != "blueprint":
            tops.append((f"{title}.{extra.head['kind']}.{extra.path}", graph[graph.children(extra.number)[1]]))
    shown: set[int] = set()  # indexes into the item's arrays
    containers: set[Any] = set()
    has_long = False
    for path, node in (pair for top, start in tops for pair in source.below(start, top, widest=_WIDEST)):
        inner = source.of(node)
        if any(f".{key}." in f"{path}." for key in _NNX_BOOKKEEPING) or node.type in ("keep", "pointer"):
            continue
        if node.type == "array":
            item, index, row = inner.address(node)
            is_stored = inner is source and item == name and row is None
            if is_stored:
                shown.add(index)
            yield Value(path, name, rank, index if is_stored else None, inner.spec(node), node=(inner, node))
        elif node.type not in ("list", "tuple", "deque", "dict", "record") or not len(node):
            yield Value(path, name, rank, plain=_plain(inner, node))
        elif (node.graph, node.number) in containers:
            yield Value(path, name, rank, plain="(shared with an earlier value)")
        elif len(node) > _WIDEST and node.type != "record" and not node.head.get("named"):
            has_long = True
            yield Value(f"{path}.length", name, rank, plain=len(node))
            found = digest(node, inner, of_array=None, most=_MOST_DIGESTED).partition(":")[2]
            # A larger one has no digest. Its long columns are listed below, and its short ones lie in the item's graph.
            found = found or xxhash.xxh3_64_hexdigest(ascii(source.items[name].graph).encode())
            yield Value(join(path, "digest"), name, rank, plain=found)
        containers.add((node.graph, node.number))
    if not has_long:
        return
    for index, spec in enumerate(source.items[name].arrays):
        if index not in shown:
            yield Value(title + spec.name.removeprefix("tree" if name == ROOT_ITEM else name), name, rank, index, spec)


def _plain(source: Source, node: Node) -> Any:
    """Return a value that is no array: as itself where JSON has its type, and otherwise as text."""
    if node.type in _EMPTY:
        return _EMPTY[node.type]
    if node.type == "record":
        return f"{node.class_name.rpartition(':')[2]}()"
    if node.type == "value" and node.class_name.startswith("torch."):
        arguments = [node.graph[child].plain() for child in node.values()]
        return f"{node.class_name}({arguments if node.class_name == 'torch.Size' else arguments[0]})"
    if node.type == "mapped":
        return f"(a map of {node.info.get('file')})"
    if node.type in SCALARS:
        value = node.plain()
    else:
        from savegame.state.restoring import restore  # most checkpoints are shown sooner without it

        try:
            (value,) = restore.load(source, [node])
        except SavegameError:
            return f"({node.type})"
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if value is None or type(value) in (bool, int, float, str) else repr(value)


def read(checkpoint: Checkpoint, wanted: list[Value]) -> Iterator[np.ndarray]:
    """Yield the bytes of each of these arrays, verified. They are read in batches, since many may share a file."""
    start = 0
    while start < len(wanted):
        first, batch, size = wanted[start], list[Value](), 0
        for value in wanted[start : start + 10_000]:
            assert value.spec
            size += value.spec.nbytes
            if batch and (_origin(value) != _origin(first) or size > _BATCH_BYTES):
                break
            batch.append(value)
        if first.node is not None:
            with first.node[0].blamed(first.item):
                arrays = first.node[0].elements([value.node[1] for value in batch if value.node])
        else:
            keys = [(value.item, value.index or 0) for value in batch]
            arrays = list(map(source_of(checkpoint, first.rank or 0).raw(keys).__getitem__, keys))
        yield from (array.reshape(-1).view(np.uint8) if array.nbytes else np.zeros(0, np.uint8) for array in arrays)
        start += len(batch)


def _origin(value: Value) -> tuple[Any, ...]:
    """Return a key that is equal for arrays that can be read in one batch."""
    return value.item, value.rank, value.node and value.node[0]


def numbers(data: np.ndarray, dtype: str) -> Iterator[np.ndarray]:
    """Yield an array's elements as float64, a chunk at a time. Yield nothing if they are not real numbers."""
    step = _CHUNK * max(1, dtypes.item_bytes(dtype))
    for start in range(0, data.size, step):
        chunk = as_numpy(data[start : start + step], dtype)
        if chunk is None or chunk.dtype.kind not in "biuf":
            return
        with np.errstate(invalid="ignore"):
            yield chunk.astype(np.float64)


def as_numpy(data: np.ndarray, dtype: str) -> np.ndarray | None:
    """View bytes as their NumPy type. One that NumPy lacks is widened without loss if it can be, or else gives None."""
    if dtype in narrow.DTYPES:
        return narrow.as_numpy(data, dtype)
    try:
        return data.view(dtypes.numpy_dtype(dtype))
    except (TypeError, ValueError):
        return None


def is_key(spec: ArraySpec) -> bool:
    """Return True for a random key of JAX."""
    return "key" in (spec.traits or {})


def describe(spec: ArraySpec) -> str:
    """Return an array's type and shape, as in "float32[8, 4]"."""
    key = (spec.traits or {}).get("key")
    name, shape = (f"key<{key}>", spec.shape[:-1]) if key else (spec.dtype, spec.shape)
    return f"{name}[{', '.join(map(str, shape))}]"
