"""Keeps the plain values of a run's first start and of this one, which tell an edited setting from state."""

from __future__ import annotations

import base64
import json
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from savegame.arrays import Leaf
from savegame.format import limits
from savegame.format.manifest import RESERVED_ITEMS, Item
from savegame.format.nodes import matches
from savegame.snapshot.sources import Encoded
from savegame.state import plain_values, records
from savegame.state.edits import Comparison, Edits, Texts, top_of
from savegame.state.schedules import Schedule

_ahead: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by `id`: see `note_unsaved_training`


def _packed(texts: Texts) -> str:
    """A thousand envs have a thousand times the same settings."""
    return base64.b64encode(zlib.compress(json.dumps(texts).encode(), 1)).decode() if texts else ""


def _unpacked(packed: str) -> Texts:
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), limits.MANIFEST_BYTES) if packed else b"{}"
    except zlib.error as error:
        raise ValueError(error) from None
    return {path: str(one) for path, one in json.loads(text).items()}


class Settings:
    """The plain values that the items had when the loop started."""

    def __init__(self) -> None:
        self.are_scripts = False  # whether edits hold
        self.always_scripts: tuple[str, ...] = ()  # patterns of the settings that a framework sets anew at every step
        self.firsts: dict[str, str] = {}  # by item, for its checkpoints
        self.schedules: list[Schedule] = []
        self._values: dict[str, dict[str, Any]] = {}  # by item and path
        self._classes: dict[str, type] = {}
        self._learners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._is_ahead = False

    def choose(self, are_scripts: bool, always_scripts: tuple[str, ...]) -> None:
        self.are_scripts, self.always_scripts = are_scripts, always_scripts

    def survey(self, encoded: Mapping[str, Encoded], classes: set[type], schedules: list[Schedule]) -> None:
        self.schedules, self._classes = schedules, {records.class_name(cls): cls for cls in classes}
        for name, item in encoded.items():
            if name not in RESERVED_ITEMS:
                found = self._values[name] = _values_in(item, name)
                found.update(pair for one in schedules if matches(one.path, name) for pair in one.functions.items())
                self.firsts[name] = _packed(self._texts(name))

    def watch(self, learners: Iterable[Any]) -> None:
        """After `survey`: the optimizers and plain objects, by which a later start knows that it has these again."""
        for learner in learners:
            with suppress(TypeError):  # a dict cannot be referred to weakly
                self._learners[id(learner)] = learner
        self._is_ahead = any(key in _ahead for key in self._learners)
        if self._is_ahead:
            self.schedules = []  # they are no longer as the script made them

    def note_unsaved_training(self) -> None:
        """A retry in this process begins with values that training has changed since the checkpoint, and no edits."""
        _ahead.update(self._learners)

    def _texts(self, item: str) -> Texts:
        return {path: plain_values.text_of(value) for path, value in self._values[item].items()}

    def compare(self, saved: Mapping[str, Item], read: Callable[[str, int], Leaf]) -> Edits:
        """`read` gives one array of a saved item."""
        edits = Edits()
        for name in self._values.keys() & saved.keys():
            item, live = saved[name], self._values[name]
            if item.firsts != _packed(self._texts(name)):
                first = _unpacked(item.firsts or "")
                Comparison(
                    name, item, first, live, read, self._classes, self._is_ahead, self.always_scripts, edits
                ).run()
        edits.replaced.sort(key=lambda edit: edit.path)
        return edits

    def carry_on(self, saved: Mapping[str, Item]) -> None:
        """The live objects have been trained since the first start, so its values are those of a checkpoint."""
        self.firsts.update((name, item.firsts) for name, item in saved.items() if item.firsts is not None)

    def restored(self, edits: Edits, holding: set[str]) -> None:
        """An edit that does not hold is still one at the next start."""
        for key in self._learners:
            _ahead.pop(key, None)
        for name in self._values:
            kept = {path: text for path, text in edits.firsts.get(name, {}).items() if not top_of(path, holding)}
            texts = self._texts(name) | kept
            self.firsts[name] = _packed({path: text for path, text in texts.items() if text != plain_values.ABSENT})


def _values_in(item: Encoded, name: str) -> dict[str, Any]:
    def leaf_at(index: int) -> Leaf | None:
        array = item.arrays[index]
        is_weight = array.group.health and not plain_values.is_hyperparameter(array.name)
        is_small = plain_values.is_small(array.leaf.dtype, array.leaf.shape)
        return array.leaf if is_small and not is_weight and not array.leaf.grad else None

    return plain_values.values_in(plain_values.spots(item.tree, name), leaf_at)
