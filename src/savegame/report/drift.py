"""Measures how far each layer's weights move from checkpoint to checkpoint. Needs no torch, and little memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from savegame.arrays import leaf_of
from savegame.errors import SavegameError
from savegame.format import narrow
from savegame.format.manifest import RESERVED_ITEMS, Item
from savegame.format.specs import ArraySpec
from savegame.report.facts import RunFacts, SaveRecord
from savegame.saved.source import Source
from savegame.state.objects import pytrees
from savegame.store import reader

T = TypeVar("T")

MOST_CHECKPOINTS = 40
_BATCH_BYTES = 64 << 20  # three batches are in memory: the first checkpoint's, the previous one's and this one's
_CHUNK = 1 << 20
_HOLDERS = ("module", "optimizer", "variable")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_NOT_WEIGHTS = re.compile(
    r"replay|buffer|storage|rollout|optim|opt_state|(?<![a-z])(envs?|obs)(?![a-z])", re.IGNORECASE
)


@dataclass
class Drift:
    """How far each layer had moved at each save."""

    layers: list[str]
    saves: list[SaveRecord]
    since_previous: np.ndarray  # layers by saves: the norm of the change over the norm before it. NaN where unknown
    since_first: np.ndarray


@dataclass
class _SavedWeights:
    """Where one checkpoint's weights are stored."""

    save: SaveRecord
    folder: reader.LocalFolder
    items: dict[str, Item]
    weights: dict[str, tuple[str, int]]  # by name: the item, and the index into its arrays

    def spec(self, name: str) -> ArraySpec:
        item, index = self.weights[name]
        return self.items[item].arrays[index]


def spread(things: Sequence[T], most: int) -> list[T]:
    """Pick at most this many things, evenly spaced, with the last among them."""
    places = np.linspace(len(things) - 1, 0, min(most, len(things))).round().astype(int)
    return [things[place] for place in places[::-1]]


def _weights(source: Source) -> dict[str, tuple[str, int]]:
    """Find the float arrays of torch modules and of JAX's parameters, or else all that look like a model's."""
    in_modules, others = {}, {}
    for name, item in source.items.items():
        held = _held_by_objects(source, name)
        for index, spec in enumerate(item.arrays):
            if name in RESERVED_ITEMS or spec.dtype not in _FLOATS or spec.same is not None or not spec.nbytes:
                continue
            kind, cls = held.get(index, ("", ""))
            named = pytrees.weights_at(spec.name) if spec.kind == "jax" and not kind else None
            if kind == "module" or cls.endswith("Param") or (named and named[1] == "module"):
                in_modules[spec.name] = name, index
            elif not (
                kind == "optimizer" or spec.rows or spec.nbytes > 4 * _BATCH_BYTES or _NOT_WEIGHTS.search(spec.name)
            ):
                others[spec.name] = name, index
    return in_modules or others


def _held_by_objects(source: Source, name: str) -> dict[int, tuple[str, str]]:
    """Return the kind and class of the module, optimizer or nnx variable that holds an array, by the array's index."""
    form = source.items[name].graph
    if isinstance(form, dict) and not any(table.get("kind") in _HOLDERS for table in form["tables"]):
        return {}  # a buffer's structure would take long to read
    holders = [node for node in source.open([name]).nodes_of("object", item=name) if node.kind in _HOLDERS]
    below = ((holder, node) for holder in holders for _, node in source.below(holder, ""))
    return {int(node.data): (str(holder.kind), holder.class_name) for holder, node in below if node.type == "array"}


def _batches(source: _SavedWeights) -> Iterator[list[str]]:
    """Yield the weights' names in groups that are small enough to read together."""
    batch: list[str] = []
    nbytes = 0
    for name in source.weights:
        if batch and nbytes + source.spec(name).nbytes > _BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
        batch.append(name)
        nbytes += source.spec(name).nbytes
    if batch:
        yield batch


def _read(source: _SavedWeights, names: list[str], like: _SavedWeights) -> dict[str, np.ndarray]:
    """Read those of the named arrays that have the same shape as in `like`. bfloat16 comes as its bits."""
    found, targets = {}, {}  # type: ignore[var-annotated]
    for name in names:
        if name in source.weights and (spec := source.spec(name)).shape == like.spec(name).shape:
            data = np.zeros(spec.nbytes, np.uint8)
            item, index = source.weights[name]
            targets.setdefault(item, {})[index] = leaf_of(data)
            found[name] = data.view("uint16" if spec.dtype == "bfloat16" else spec.dtype)
    reader.check_sizes(source.folder, source.items, targets)
    reader.read(source.folder, source.items, targets)
    return found


def _as_float64(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint16:
        values = narrow.as_numpy(values, "bfloat16")
    return values.astype(np.float64)


def _squares(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Return the squared norms of the change and of `before`. An infinity that stays, as in a mask, is no change."""
    total = np.zeros(2)
    for at in range(0, before.size, _CHUNK):
        old, new = _as_float64(before[at : at + _CHUNK]), _as_float64(now[at : at + _CHUNK])
        total += np.square(new - old).sum(where=new != old), np.square(old).sum(where=np.isfinite(old))
    return total


def measure(facts: RunFacts, progress: Callable[[float], None]) -> Drift | None:
    """Measure the drift over the kept checkpoints that no rollback has abandoned. Return None if there are too few.

    A checkpoint that cannot be read is left out, and named in `facts.problems`.
    """
    sources = []
    newest_by_step = {save.step: save for save in facts.kept if not save.abandoned}
    for save in spread(list(newest_by_step.values()), MOST_CHECKPOINTS):
        assert save.path
        try:
            items = reader.read_manifest(save.path).items_of()
            folder = reader.LocalFolder(save.path)
            sources.append(_SavedWeights(save, folder, items, _weights(Source(folder, items))))
        except SavegameError as error:
            facts.problems.append(str(error))
    while len(sources) > 1 and sources[-1].weights:
        with np.errstate(all="ignore"):
            result = _compare(sources, progress)
        if isinstance(result, Drift):
            return result
        index, failure = result
        facts.problems.append(str(failure))
        del sources[index]
    return None


def _compare(sources: list[_SavedWeights], progress: Callable[[float], None]) -> Drift | tuple[int, SavegameError]:
    """Return the drift, or the index and the error of the first checkpoint that cannot be read."""
    newest = sources[-1]
    layer_of = {name: re.sub(r"\.(weight|kernel|scale|bias)$", "", name) for name in newest.weights}
    rows = {layer: row for row, layer in enumerate(dict.fromkeys(layer_of.values()))}
    sums = np.zeros((2, len(rows), len(sources), 2))  # since the previous and the first; the change and the norm
    known = np.zeros(sums.shape[:3], bool)
    batches = list(_batches(newest))
    for names in batches:
        first: dict[str, np.ndarray] = {}
        previous: dict[str, np.ndarray] = {}
        for column, source in enumerate(sources):
            try:
                now = _read(source, names, newest)
            except SavegameError as error:
                return column, error
            first = {**now, **first}
            for name, values in now.items():
                for which, before in enumerate((previous, first)):
                    if name in before:
                        sums[which, rows[layer_of[name]], column] += _squares(before[name], values)
                        known[which, rows[layer_of[name]], column] = True
            previous = now
            progress(1 / (len(sources) * len(batches)))
    change, norm = sums[..., 0], sums[..., 1]
    # From all zeros, any change counts as a whole one.
    ratios = np.where(known, np.sqrt(np.where(change == 0, 0, change / np.where(norm > 0, norm, change))), np.nan)
    return Drift(list(rows), [source.save for source in sources], ratios[0], ratios[1])
