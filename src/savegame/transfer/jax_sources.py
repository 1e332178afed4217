"""Finds the weights for a JAX model. A pytree has no mark of where a model begins, so that is told from the names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from savegame.arrays import leaf_of
from savegame.errors import CheckpointNotFoundError
from savegame.format import dtypes, graph, narrow, nodes
from savegame.format.manifest import ROOT_ITEM
from savegame.run import Checkpoint, stored
from savegame.store import reader
from savegame.transfer import naming, sources

# These repeat a model's names, and are taken only if `item` asks for them.
_COPIES = re.compile(r"(?:^|[._])(?:opt_state|optimizer|target)(?:[._]|$)")
_GENERATORS = re.compile(r"(?:^|\.)rngs\.")
_MOST_LINES = 30


def find_weights(source: Any, item: str | None, live: Collection[str], rename: naming.Rename | None) -> sources.Weights:
    """`live` has the model's names. Of a checkpoint, only the weights that are chosen are read."""
    opened = sources.open_any(source, item)
    if isinstance(opened, Checkpoint):
        origin, hint, arrays = str(stored(opened).folder), "", dict(_in_checkpoint(opened))
    else:
        origin, hint, arrays = opened.origin, opened.hint, sources.arrays_under(opened.tree, "")
    arrays = {name: array for name, array in arrays.items() if not _GENERATORS.search(name)}
    if not arrays:
        raise CheckpointNotFoundError(f"{origin} holds no weights.{hint}")
    places = _places(arrays, live, rename)
    path = _choose(origin, arrays, places, item)
    chosen = _below(arrays, path)
    if all(name.endswith(".value") for name in chosen) and not chosen.keys() & live:  # Orbax on nnx's variables
        chosen = {name.removesuffix(".value"): array for name, array in chosen.items()}
    values = _read(opened, chosen) if isinstance(opened, Checkpoint) else chosen
    return sources.Weights(origin, path, values, list(places), hint)


def _below(arrays: dict[str, Any], path: str) -> dict[str, Any]:
    start = f"{path}." if path else ""
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def _places(names: Collection[str], live: Collection[str], rename: naming.Rename | None) -> Counter[str]:
    """The paths below which the source has some of the model's names, and how many."""
    renamer = naming.Renamer(None if callable(rename) else rename)  # a function expects only the chosen names
    found = Counter[str]()
    for name in names:
        parts = name.split(".")
        for cut in range(len(parts)):
            rest = ".".join(parts[cut:])
            rest = renamer(rest) or rest
            if rest in live or rest.removesuffix(".value") in live:
                found[".".join(parts[:cut])] += 1
    return found


def _choose(origin: str, arrays: dict[str, Any], places: Counter[str], item: str | None) -> str:
    if not item:
        return ""
    if item in places:
        return item
    fitting = [path for path in places if f".{item}." in f".{path}."]
    if not fitting and item == sources.DEFAULT_ITEM:
        fitting = list(places)
    fitting = [path for path in fitting if not _COPIES.search(path.rpartition(item)[2])] or fitting
    if len(fitting) == 1:
        return fitting[0]
    if not fitting and _below(arrays, item):
        return item  # no name is the model's, and the report will suggest a renaming
    if not places and item == sources.DEFAULT_ITEM and len({name.partition(".")[0] for name in arrays}) == 1:
        return ""
    listed = fitting or list(places) or ["", *dict.fromkeys(_owner(name) for name in arrays if "." in name)]
    lines = [
        f"  item={path or None!r}  {len(_below(arrays, path))} arrays, {places[path]} named as in the module"
        for path in listed[:_MOST_LINES]
    ]
    problem = "has several candidates for" if fitting else "has no weights under"
    raise CheckpointNotFoundError("\n".join([f"{origin} {problem} {item!r}. Pass one of:", *lines]))


def _owner(name: str) -> str:
    """A guess at the path of the model that a weight belongs to."""
    found = re.match(r"(.*?params)\.", name)
    return found[1] if found else name.partition(".")[0]


def _in_checkpoint(checkpoint: Checkpoint) -> Iterator[tuple[str, tuple[str, int]]]:
    """Each array's path, with its item and its index there. One that is shared comes under each of its paths."""
    items = stored(checkpoint).items

    def walk(name: str, node: nodes.Node, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, tuple[str, int]]]:
        name, node = graph.follow(items, name, node)
        tag = nodes.tag_of(node)
        if id(node) in above or tag == "part":
            return
        if tag == "object":
            yield from walk(name, node["v"], path, (*above, id(node)))
        elif tag == "array":
            spec = items[name].arrays[node["i"]]
            if dtypes.is_known(spec.dtype) and "key" not in (spec.traits or {}):
                yield path, (name, node["i"])
        else:
            for key, child in nodes.children(node) or ():
                yield from walk(name, child, nodes.join(path, key), (*above, id(node)))

    for name in [ROOT_ITEM] if ROOT_ITEM in items else checkpoint.items:
        yield from walk(name, items[name].tree, "" if name == ROOT_ITEM else name, ())


def _read(checkpoint: Checkpoint, wanted: dict[str, tuple[str, int]]) -> dict[str, np.ndarray]:
    """Into host memory, since a device may have no room for a second model."""
    folder, items = stored(checkpoint).folder, stored(checkpoint).items
    specs: dict[str, dict[int, Any]] = {}
    for name, index in wanted.values():
        specs.setdefault(name, {})[index] = items[name].arrays[index]
    reader.check_sizes(folder, items, specs)
    reader.check_memory(folder, items, specs)
    leaves = {
        name: {index: leaf_of(np.zeros(spec.shape, f"V{dtypes.item_bytes(spec.dtype)}")) for index, spec in own.items()}
        for name, own in specs.items()
    }
    reader.read(folder, items, leaves)
    return {
        path: narrow.as_numpy(leaves[name][index].value, specs[name][index].dtype)
        for path, (name, index) in wanted.items()
    }
