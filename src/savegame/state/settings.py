"""Finds the settings that the script has edited since the run's first start.

Three values tell: that of the first start, which every checkpoint carries, the saved one, and that of this start.
"""

from __future__ import annotations

import base64
import json
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from savegame.arrays import Leaf
from savegame.format import limits
from savegame.format.manifest import RESERVED_ITEMS, Item
from savegame.format.nodes import matches
from savegame.snapshot.sources import Encoded
from savegame.state import plain_values, records
from savegame.state.plain_values import NOT_PLAIN, Spot
from savegame.state.schedules import Schedule

Texts = dict[str, str]  # the `repr` of each value, by path
_SCHEDULED = {"lr": ("initial_lr",), "momentum": ("base_momentum",), "betas": ("base_momentum",)}
_ahead: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by `id`: see `note_unsaved_training`


class Edit(NamedTuple):
    path: str
    live: Any
    saved: Any
    first: str


@dataclass
class Edits:
    """What one restore finds."""

    replaced: list[Edit] = field(default_factory=list)  # the checkpoint has another value for these
    others: set[str] = field(default_factory=set)  # the paths of the edits that it has the script's value for, or none
    firsts: dict[str, Texts] = field(default_factory=dict)  # by item: those that no longer are the script's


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
                found = self._values[name] = dict(_values_in(item, name))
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
        return {path: repr(value) for path, value in self._values[item].items()}

    def compare(self, saved: Mapping[str, Item], read: Callable[[str, int], Leaf]) -> Edits:
        """`read` gives one array of a saved item."""
        edits = Edits()
        for name in self._values.keys() & saved.keys():
            item, now = saved[name], self._texts(name)
            if item.firsts != _packed(now):
                self._compare(name, item, now, read, edits)
        edits.replaced.sort()
        return edits

    def _compare(self, name: str, item: Item, now: Texts, read: Callable[[str, int], Leaf], edits: Edits) -> None:
        def leaf_at(index: int) -> Leaf | None:
            spec = item.arrays[index]
            return read(name, index) if plain_values.is_small(spec.dtype, spec.shape) else None

        spots, first = dict(plain_values.spots(item.tree, name)), _unpacked(item.firsts or "")
        # Where the starts differ in their state, random draws may have made other values differ too.
        roles = {path: plain_values.role_of(path, spots[path], self._classes) for path in now.keys() & spots.keys()}
        alike = [first.get(path) == now[path] for path, role in roles.items() if role == "state"]
        is_repeated = bool(alike) and all(alike)
        for path, text in now.items():
            is_known = first.get(path, text) != text
            if not (is_known or item.firsts is None) or plain_values.tells_time(path, text):
                continue
            if any(matches(path, pattern) for pattern in self.always_scripts):
                continue
            if path not in spots:
                edits.others |= {path} if is_known else set()
                continue
            role = roles[path]
            if role == "state" or not (is_known or _was_constant(path, role, spots)):
                continue
            if not is_known and plain_values.may_be_trained(spots[path], self._classes):
                continue
            value = plain_values.value_of(spots[path].node, leaf_at)
            if is_known and not is_repeated and all(map(plain_values.looks_drawn, (text, first[path]))):
                is_trained = repr(value) != first[path] and not plain_values.is_hyperparameter(path)
                if role == "unknown" or is_trained:  # as the first observation in `Runner(env, obs)` is
                    continue
            if repr(value) == text:
                if is_known:  # the objects may have been loaded or trained before this start, so the first value stands
                    edits.others.add(path)
                    edits.firsts.setdefault(name, {})[path] = first[path]
            elif self._is_ahead and (repr(value) != first.get(path) or not _was_constant(path, "setting", spots)):
                edits.firsts.setdefault(name, {})[path] = first.get(path, text)
            elif value is not NOT_PLAIN and (role == "setting" or repr(value) == first[path]):
                edits.replaced.append(Edit(path, self._values[name][path], value, first.get(path, repr(value))))
                edits.firsts.setdefault(name, {})[path] = edits.replaced[-1].first

    def carry_on(self, saved: Mapping[str, Item]) -> None:
        """The live objects have been trained since the first start, so its values are those of a checkpoint."""
        self.firsts.update((name, item.firsts) for name, item in saved.items() if item.firsts is not None)

    def restored(self, edits: Edits, holding: set[str]) -> None:
        """An edit that does not hold is still one at the next start."""
        for key in self._learners:
            _ahead.pop(key, None)
        for name in self._values:
            kept = {path: text for path, text in edits.firsts.get(name, {}).items() if path not in holding}
            self.firsts[name] = _packed(self._texts(name) | kept)


def _values_in(item: Encoded, name: str) -> Iterator[tuple[str, Any]]:
    def leaf_at(index: int) -> Leaf | None:
        array = item.arrays[index]
        is_weight = array.group.health and not plain_values.is_hyperparameter(array.name)
        is_small = plain_values.is_small(array.leaf.dtype, array.leaf.shape)
        return array.leaf if is_small and not is_weight and not array.leaf.grad else None

    for path, spot in plain_values.spots(item.tree, name):
        if (value := plain_values.value_of(spot.node, leaf_at)) is not NOT_PLAIN and not plain_values.is_secret(path):
            yield path, value


def _was_constant(path: str, role: str, spots: Mapping[str, Spot]) -> bool:
    """Whether it is a setting that no scheduler changes."""
    group, _, key = path.rpartition(".")
    return role == "setting" and not any(f"{group}.{other}" in spots for other in _SCHEDULED.get(key, ()))
