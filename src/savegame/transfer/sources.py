"""Finds the weights that a user means in a run, a checkpoint, another tool's file or a dict.

A *candidate* is the dotted path of a state dict in the source, which `item=` could name.
"""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from savegame.arrays import bulk, is_immutable, is_tensor
from savegame.errors import CheckpointNotFoundError
from savegame.format import dtypes, limits
from savegame.format.graph import Node
from savegame.format.manifest import ROOT_ITEM
from savegame.format.paths import join
from savegame.run import Checkpoint, Run, open_checkpoint, open_source, replaced_copy, source_of, stored
from savegame.saved.source import Source
from savegame.state.kinds.modules import is_lazy
from savegame.state.objects.records import Record
from savegame.store import durable, search
from savegame.transfer import naming
from savegame.transfer.foreign import containers, orbax_folders, read_path
from savegame.transfer.foreign.reading import LeftOut

log = logging.getLogger("savegame")

DEFAULT_ITEM = "policy"
EXTRA_STATE = "_extra_state"
# Where Hugging Face and LeRobot folders keep the weights. The optimizer beside them is twice as large.
_MODEL_FILES = ("pretrained_model", "model", "pytorch_model")
_LEROBOT_MODEL = "pretrained_model.model"
_MOST_FILES = 12
_MOST_UNNAMED = 256
MOST_LISTED = 30


@dataclass(frozen=True)
class _Stub:
    """What is known of an array without reading it."""

    tensor: bool
    floating: bool
    shape: tuple[int, ...]


@dataclass
class Weights:
    """The weights that were chosen from a source."""

    origin: str
    item: str  # "" for the whole source
    values: dict[str, Any]
    candidates: list[str]
    hint: str = ""
    outside: dict[str, Any] = field(default_factory=dict)  # the other candidates' arrays or stubs, by their whole paths


@dataclass
class LoadedSource:
    """A source that is no savegame checkpoint, read whole."""

    origin: str
    tree: Any
    hint: str = ""  # sentences on what else is there, each with a space in front
    remedies: str = ""  # lines on how to convert the files that were not read


def open_any(source: Any, item: str | None) -> Checkpoint | LoadedSource:
    """Open any source of a warm start.

    A run stands for its newest healthy checkpoint. Of another tool's folder, only what `item` needs is read.
    """
    if isinstance(source, LoadedSource):
        return source
    if is_module(source):
        source = source.state_dict()
    if isinstance(source, Mapping | Record):
        return LoadedSource("the given state", source)
    if not isinstance(source, str | os.PathLike | Run | Checkpoint):
        raise TypeError(f"source must be a run, a checkpoint, a path or a state dict, not {type(source).__name__}")
    if isinstance(source, Run | Checkpoint) or "://" in os.fspath(source):
        return _newest_healthy(source)
    path, left_out = durable.absolute(source), LeftOut()
    if containers.is_savegame(path) or replaced_copy(path).is_dir():
        return _newest_healthy(source)
    if not path.is_dir():
        tree, runs = read_path(path, left_out), ""
    else:
        tree, runs = containers.read_folder(path, left_out, _files_for(path, item)), search.runs_hint(path)
    hint = runs or "".join(f" {sentence}" for sentence in left_out.sentences())
    return LoadedSource(str(path), tree, hint, left_out.remedies())


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def find_weights(source: Any, item: str | None, wanted: Callable[[str], bool]) -> Weights:
    """Return the weights that `item` means. `wanted` tells whether the module has a weight of some name."""
    opened = open_any(source, item)
    if isinstance(opened, Checkpoint):
        return _in_checkpoint(opened, item, wanted)
    path, candidates = _choose(opened.origin, opened.tree, item, wanted, opened.hint + opened.remedies)
    values = arrays_under(opened.tree, path)
    return Weights(opened.origin, path, values, candidates, opened.hint, _outside(opened.tree, path, candidates))


def _outside(tree: Any, item: str, candidates: list[str]) -> dict[str, Any]:
    """Return the candidates' arrays that are not below `item`, by their whole paths."""
    if not item:
        return {}
    arrays = {}
    for path in candidates:
        for name, array in arrays_under(tree, path).items():
            arrays[f"{path}.{name}" if path else name] = array
    return {name: array for name, array in arrays.items() if not name.startswith(f"{item}.")}


def _files_for(folder: Path, item: str | None) -> list[str] | None:
    """Return the keys of another tool's folder that are worth reading, or None for all."""
    if orbax_folders.is_tree(folder):
        return None
    files = containers.listing(folder, LeftOut())
    if named := [key for key in files if f"{item}.".startswith(f"{key}.")]:
        return named
    if item == DEFAULT_ITEM and (usual := [key for key in _MODEL_FILES if key in files]):
        return usual[:1]
    large = [path.name for key, path in files.items() if path.is_dir() or (key != path.name and path.suffix != ".json")]
    if len(large) > _MOST_FILES:  # another tool's whole run, which may not fit into memory
        raise CheckpointNotFoundError(
            f"{folder} holds {len(large)} checkpoints, from {large[0]} to {large[-1]}. Pass the path of one."
            + search.runs_hint(folder)
        )
    return None


def _newest_healthy(source: Any) -> Checkpoint:
    opened = open_source(source)
    newest = open_checkpoint(opened)
    if newest.healthy:
        return newest
    checkpoints = opened.checkpoints if isinstance(opened, Run) else []
    healthy = [checkpoint for checkpoint in checkpoints if checkpoint.healthy]
    instead = f"Taking step {healthy[-1].step}." if healthy else "It is used all the same."
    log.warning("%s holds NaN or infinity. %s", stored(newest).folder, instead)
    return healthy[-1] if healthy else newest


def _in_checkpoint(checkpoint: Checkpoint, item: str | None, wanted: Callable[[str], bool]) -> Weights:
    """Choose the weights from the manifest, and then read nothing but the choice."""
    source = source_of(checkpoint)
    origin, names = str(source), [ROOT_ITEM] if ROOT_ITEM in source.items else checkpoint.items
    with source.blamed("its outline"):
        outline = {name: _outline(source, source.open([name]).root(name), set()) for name in names}
    outline = outline.get(ROOT_ITEM, outline)
    path, candidates = _choose(origin, outline, item, wanted)
    holder = path  # the path may end inside a state dict's dotted keys
    while holder and source.find(holder) is None:
        holder = holder.rpartition(".")[0]
    values = arrays_under(checkpoint.load(holder or None), path[len(holder) :].removeprefix("."))
    return Weights(origin, path, values, candidates, outside=_outside(outline, path, candidates))


def _outline(source: Source, node: Node, seen: set[Any], depth: int = 0) -> Any:
    """Return the names and arrays below a node. What is held twice is outlined once, unless it is a module."""
    is_repeated = (node.graph, node.number) in seen and node.kind != "module"
    seen.add((node.graph, node.number))
    node = source.enter(node)
    if node.type == "array":
        spec = source.of(node).spec(node)
        return _Stub(spec.kind != "numpy", "float" in spec.dtype, tuple(spec.shape))
    if is_repeated or depth > limits.DEPTH or is_bulk(node) or (entries := node.entries()) is None:
        return None
    inner = {str(key): _outline(source, child, seen, depth + 1) for key, child in entries}
    return Record(node.class_name, inner) if node.type == "record" else inner


def is_bulk(node: Node) -> bool:
    """Return True for a long container that has no names for its entries, as a replay buffer."""
    return node.type in ("list", "tuple", "deque", "dict") and not node.head.get("named") and len(node) >= _MOST_UNNAMED


def _choose(
    origin: str, tree: Any, item: str | None, wanted: Callable[[str], bool], hint: str = ""
) -> tuple[str, list[str]]:
    """Return the path that `item` means, and all candidates. Raise an error that lists them if it means none."""
    found = dict(_state_dicts(tree, ""))
    # Statistics and generator states look like state dicts too.
    found = {path: stubs for path, stubs in found.items() if any(stub.tensor for stub in stubs)} or found
    found = {path: stubs for path, stubs in found.items() if any(stub.floating for stub in stubs)} or found
    candidates = list(found)
    if not item:
        return "", candidates
    if inside := arrays_under(tree, item):
        whole = arrays_under(tree, "") if item == DEFAULT_ITEM and candidates == [""] else {}
        # In a bare state dict, "policy." may be just a part of the module that is being loaded.
        is_part_of_module = any(map(wanted, whole)) and not any(map(wanted, inside))
        return "" if is_part_of_module else item, candidates
    alike = [path for path in candidates if _stem(item) in (_stem(path), _stem(path.rpartition(".")[2]))]
    if len(alike) == 1:
        return alike[0], candidates
    if item == DEFAULT_ITEM and len(candidates) == 1:
        return candidates[0], candidates
    if item == DEFAULT_ITEM and not alike and _LEROBOT_MODEL in candidates:
        return _LEROBOT_MODEL, candidates
    if not candidates:
        raise CheckpointNotFoundError(f"{origin} holds no weights.{hint}")
    counts = {}
    for path in alike or candidates:
        names = arrays_under(tree, path)
        counts[path] = len(names), sum(map(wanted, names))
    raise item_not_found(origin, item, counts, "tensors", is_ambiguous=bool(alike))


def item_not_found(
    origin: str, item: str, counts: Mapping[str, tuple[int, int]], unit: str, *, is_ambiguous: bool
) -> CheckpointNotFoundError:
    """Return the error that lists the values for `item=`, the likeliest first and target networks last.

    `counts` has, for each candidate, how many arrays it holds and how many of them are named as in the module.
    """
    problem = "has several candidates for" if is_ambiguous else "has no weights under"
    lines = [f"{origin} {problem} {item!r}. Pass one of:"]
    for path in sorted(counts, key=lambda path: (naming.is_target(path), -counts[path][1]))[:MOST_LISTED]:
        arrays, named = counts[path]
        note = ", a target network" if naming.is_target(path) else ""
        lines.append(f"  item={path or None!r}  {arrays} {unit}, {named} named as in the module{note}")
    return CheckpointNotFoundError("\n".join(lines))


def _stem(name: str) -> str:
    """Reduce "Actor_state_dict" to "actor"."""
    return re.sub(r"_?(state_dict|state|weights)$", "", name.lower())


def _stub(value: Any) -> _Stub | None:
    if is_tensor(value):
        return _Stub(True, value.is_floating_point(), () if is_lazy(value) else tuple(value.shape))
    if is_numeric(value):
        return _Stub(False, "float" in value.dtype.name, value.shape)
    return value if isinstance(value, _Stub) else None


def is_numeric(value: Any) -> bool:
    """Return True for a NumPy or JAX array of numbers. A random key is not one."""
    if not (isinstance(value, np.ndarray) or is_immutable(value)) or not isinstance(value.dtype, np.dtype):
        return False
    return value.dtype.kind in "biufc" or dtypes.is_known(value.dtype.name)


def _is_saved_module(value: Any) -> bool:
    return isinstance(value, Record) and (value.type_name.startswith("__torch__") or "_modules" in vars(value))


def _children(value: Any) -> dict[str, Any]:
    """Return what a value holds, by name. A pickled module shows the names that its `state_dict` would give."""
    if isinstance(value, Record):
        fields = vars(value)
        if "_modules" not in fields:
            return fields
        groups = [_children(fields.get(group)) for group in ("_parameters", "_buffers", "_modules")]
        return {name: child for group in groups for name, child in group.items()}
    if isinstance(value, np.ndarray) and value.dtype == object and not value.shape:
        return _children(value.item())
    if isinstance(value, Mapping):
        return {str(key): inner for key, inner in value.items()}
    if isinstance(value, list | tuple) and len(value) < bulk.MANY:  # a longer one is experience
        return {str(index): inner for index, inner in enumerate(value)}
    return {}


def _state_dicts(value: Any, path: str) -> Iterator[tuple[str, list[_Stub]]]:
    """Yield the path and the arrays of each innermost dict of arrays, and of each pickled module."""
    children = _children(value)
    if _is_saved_module(value):
        yield path, [stub for inner in arrays_under(value, "").values() if (stub := _stub(inner))]
    elif "param_groups" not in children:
        inner = [
            found
            for key, child in children.items()
            if not key.endswith(EXTRA_STATE) and not _stub(child)
            for found in _state_dicts(child, join(path, key))
        ]
        own = [stub for key, child in children.items() if not key.isdigit() and (stub := _stub(child))]
        # Loose arrays beside a state dict are counters and the like. Beside a target network, they are the online one.
        is_beside_target = all(naming.is_target(inner_path[len(path) :]) for inner_path, _ in inner)
        if own and is_beside_target and not isinstance(value, Record):
            yield path, own
        yield from inner


def arrays_under(value: Any, path: str) -> dict[str, Any]:
    """Return the arrays below a dotted path, by the rest of their paths."""
    found: dict[str, Any] = {}
    for key, child in _children(value).items():
        if path and f"{path}.".startswith(f"{key}."):
            found.update(arrays_under(child, path[len(key) + 1 :]))
        elif not path or key.startswith(f"{path}."):
            name = key[len(path) + 1 :] if path else key
            if _stub(child) or key.endswith(EXTRA_STATE):
                found[name] = child
            elif "param_groups" not in _children(child):  # Stable-Baselines3 has "policy.optimizer" beside "policy"
                found.update((f"{name}.{rest}", inner) for rest, inner in arrays_under(child, "").items())
    return found
