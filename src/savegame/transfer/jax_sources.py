"""Finds the weights for a JAX model. A pytree has no mark of where a model begins, so that is told from the names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from savegame.errors import CheckpointNotFoundError
from savegame.format import dtypes, limits, narrow
from savegame.format.graph import Node
from savegame.format.manifest import RESERVED_ITEMS, ROOT_ITEM
from savegame.format.paths import join
from savegame.run import Checkpoint, source_of
from savegame.saved.source import Source
from savegame.transfer import naming, sources

_OPTIMIZER = re.compile(r"(?:^|[._])(?:opt_state|optimizer)(?:[._]|$)")
_GENERATORS = re.compile(r"(?:^|\.)rngs\.")


def find_weights(source: Any, item: str | None, live: Collection[str], rename: naming.Rename | None) -> sources.Weights:
    """Return the weights that `item` means. `live` has the model's names.

    Of a checkpoint, only the weights that are chosen are read.
    """
    opened = sources.open_any(source, item)
    if isinstance(opened, Checkpoint):
        saved = source_of(opened)
        origin, hint, remedies = str(saved), "", ""
        arrays = dict(_in_checkpoint(saved))
    else:
        origin, hint, remedies = opened.origin, opened.hint, opened.remedies
        arrays = sources.arrays_under(opened.tree, "")
    arrays = {name: array for name, array in arrays.items() if not _GENERATORS.search(name)}
    if not arrays:
        raise CheckpointNotFoundError(f"{origin} holds no weights.{hint}{remedies}")
    places = _places(arrays, live, rename)
    path = _choose(origin, arrays, places, item)
    chosen = _below(arrays, path)
    if all(name.endswith(".value") for name in chosen) and not chosen.keys() & live:  # Orbax on nnx's variables
        chosen = {name.removesuffix(".value"): array for name, array in chosen.items()}
    values = _read(saved, chosen) if isinstance(opened, Checkpoint) else chosen
    return sources.Weights(origin, path, values, list(places), hint)


def _below(arrays: dict[str, Any], path: str) -> dict[str, Any]:
    start = f"{path}." if path else ""
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def _places(names: Collection[str], live: Collection[str], rename: naming.Rename | None) -> Counter[str]:
    """Count, for each path in the source, how many of the model's names are below it."""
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
    """Return the path that `item` means, or raise an error that lists those that it could."""
    if not item:
        return ""
    if item in places:
        return item
    fitting = [path for path in places if f".{item}." in f".{path}."]
    if not fitting and item == sources.DEFAULT_ITEM:
        fitting = list(places)
    fitting = [path for path in fitting if not _repeats_a_model(path.rpartition(item)[2])] or fitting
    if len(fitting) == 1:
        return fitting[0]
    if not fitting and _below(arrays, item):
        return item  # no name is the model's, and the report will suggest a renaming
    if not places and item == sources.DEFAULT_ITEM and len({name.partition(".")[0] for name in arrays}) == 1:
        return ""
    listed = fitting or list(places) or ["", *dict.fromkeys(_owner(name) for name in arrays if "." in name)]
    counts = {path: (len(_below(arrays, path)), places[path]) for path in listed}
    raise sources.item_not_found(origin, item, counts, "arrays", is_ambiguous=bool(fitting))


def _repeats_a_model(path: str) -> bool:
    """Return True for an optimizer's state or a target network, which are taken only if `item` asks for them."""
    return naming.is_target(path) or bool(_OPTIMIZER.search(path))


def _owner(name: str) -> str:
    """Guess the path of the model that a weight belongs to."""
    found = re.match(r"(.*?params)\.", name)
    return found[1] if found else name.partition(".")[0]


def _in_checkpoint(source: Source) -> Iterator[tuple[str, Node]]:
    """Yield each array's path and node. One that is shared comes under each of its paths."""

    def walk(node: Node, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, Node]]:
        if node.number in above or len(above) > limits.DEPTH or sources.is_bulk(node):
            return
        if node.type == "object":
            yield from walk(node.state, path, (*above, node.number))
        elif node.type == "array":
            spec = source.spec(node)
            if dtypes.is_known(spec.dtype) and "key" not in (spec.traits or {}):
                yield path, node
        for key, child in (node.type != "object" and node.entries()) or ():
            yield from walk(child, join(path, key), (*above, node.number))

    names = [ROOT_ITEM] if ROOT_ITEM in source.items else [name for name in source.items if name not in RESERVED_ITEMS]
    graph = source.open(names)
    for name in names:
        yield from walk(graph.root(name), "" if name == ROOT_ITEM else name, ())


def _read(source: Source, wanted: dict[str, Node]) -> dict[str, np.ndarray]:
    """Read into host memory, since a device may have no room for a second model."""
    elements = source.elements(list(wanted.values()))
    return {
        path: narrow.as_numpy(raw, source.spec(node).dtype)
        for (path, node), raw in zip(wanted.items(), elements, strict=True)
    }
