"""Keeps the plain values of a run's first start and of this one, which tell an edited setting from state.

A *spot* is a place in an item (`plain_values.py`).
"""

from __future__ import annotations

import base64
import json
import weakref
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from savegame.format import limits
from savegame.format.manifest import RESERVED_ITEMS, Item
from savegame.format.paths import matches, top_of
from savegame.saved.source import Source
from savegame.state.objects.lineage import class_name
from savegame.state.start import plain_values, schedules
from savegame.state.start.edits import Comparison, Edits, Texts
from savegame.state.start.givens import Since
from savegame.state.start.plain_values import ABSENT, Spot, shown
from savegame.state.start.schedules import Schedule

_ahead: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by `id`: see `note_unsaved_training`


def _packed(texts: Texts) -> str:
    """Compress the texts, since a thousand envs have a thousand times the same settings."""
    return base64.b64encode(zlib.compress(json.dumps(texts).encode(), 1)).decode() if texts else ""


def _unpacked(packed: str) -> Texts:
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), limits.MANIFEST_BYTES) if packed else b"{}"
    except zlib.error as error:
        raise ValueError(error) from None
    return {path: plain_values.veiled(str(one)) for path, one in json.loads(text).items()}


class Settings:
    """The plain values that the items had when the loop started."""

    def __init__(self) -> None:
        self.are_scripts = False  # whether edits hold
        self.is_forced = False  # whether all that differs from the first start counts as edited
        self.always_scripts: tuple[str, ...] = ()  # patterns of the settings that a framework sets anew at every step
        self.firsts: dict[str, str] = {}  # by item, for its checkpoints
        self.schedules: list[Schedule] = []
        self._values: dict[str, dict[str, Any]] = {}  # by item and path
        self._classes: dict[str, type] = {}
        self._learners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._is_ahead = False

    def choose(self, whose: str | None, always_scripts: tuple[str, ...]) -> None:
        """Choose between the script's settings and the saved ones. `whose` is the `settings` of a resume."""
        self.are_scripts, self.is_forced, self.always_scripts = whose != "saved", whose == "script", always_scripts

    def survey(
        self, source: Source, names: Iterable[str], classes: Mapping[int, type], planned: list[Schedule]
    ) -> None:
        """Take the values of these items from a capture of the start."""
        self.schedules, self._classes = planned, {class_name(cls): cls for cls in classes.values()}
        for name in names:
            if name not in RESERVED_ITEMS:
                spots = plain_values.spots(source.graph.root(name), source, name)
                found = self._values[name] = plain_values.values_in(spots, _is_weight)
                found.update(pair for one in planned if matches(one.path, name) for pair in one.functions.items())
                self.firsts[name] = _packed(self._texts(name))

    def watch(self, learners: Iterable[Any]) -> None:
        """Note the optimizers and plain objects, by which a later start knows that it has these again.

        Call it after `survey`.
        """
        for learner in learners:
            with suppress(TypeError):  # a dict cannot be referred to weakly
                self._learners[id(learner)] = learner
        self._is_ahead = any(key in _ahead for key in self._learners)
        if self._is_ahead:
            self.schedules = []  # they are no longer as the script made them

    def note_unsaved_training(self) -> None:
        """Note that training has gone on past the checkpoint.

        A retry in this process begins with values that training has changed since the checkpoint, and no edits.
        """
        _ahead.update(self._learners)

    def _texts(self, item: str) -> Texts:
        return {path: plain_values.text_of(value) for path, value in self._values[item].items()}

    def compare(self, source: Source, names: Iterable[str], since: Since) -> Edits:
        """Find the edits in these items of an open source."""
        edits = Edits()
        for name in self._values.keys() & set(names):
            if source.items[name].firsts == _packed(self._texts(name)):
                edits.had.update(self._values[name])
            else:
                with source.blamed(f"the record of {name}'s settings"):
                    first, live = _unpacked(source.items[name].firsts or ""), self._values[name]
                    edits.had.update(first)
                    known = self._classes, self._is_ahead, self.always_scripts
                    Comparison(name, source, first, live, *known, edits, since, self.is_forced).run()
        edits.replaced.sort(key=lambda edit: edit.path)
        holding = [edit for edit in edits.replaced if self.are_scripts and edit.is_certain]
        edits.dropped = frozenset(edit.path for edit in holding if edit.live is ABSENT)
        edits.kept = frozenset(edit.path for edit in holding) - edits.dropped
        return edits

    def carry_on(self, saved: Mapping[str, Item]) -> None:
        """Take the first start's values from a checkpoint.

        The live objects have been trained since the first start, so its values are those of a checkpoint.
        """
        firsts = ((name, item.firsts) for name, item in saved.items() if item.firsts is not None)
        self.firsts.update((name, _packed(_unpacked(packed))) for name, packed in firsts)

    def restored(self, edits: Edits, left_alone: Iterable[str]) -> tuple[list[Any], dict[str, tuple[Any, Any]]]:
        """Finish a restore, and return the edits that it overwrote and those that hold. See `ResumeReport`."""
        skipped = {edit.path for edit in edits.replaced if any(matches(edit.path, path) for path in left_alone)}
        holding = set(edits.kept | edits.dropped) - skipped
        self._move_on(edits, skipped | holding)
        reported = [(edit.path, shown(edit.live), shown(edit.saved)) for edit in edits.replaced]
        overwritten = [edit for edit in reported if edit[0] not in skipped | holding]
        changed = {path: (saved, live) for path, live, saved in reported if path in holding}
        for path in sorted(path for path in edits.others if path.endswith("()")):
            changed[path.removesuffix("()")] = "as at the last start", "as the script has it now"
        if self.are_scripts:
            factors = {}
            for edit in (edit for edit in edits.replaced if edit.path in holding and edit.path.endswith(".lr")):
                with suppress(TypeError, ValueError, ZeroDivisionError):  # it was None or 0, or is no rate
                    factors[edit.path] = edit.saved / float(edit.first)
            schedules.follow_script(self.schedules, {*holding, *edits.others}, factors)
        return overwritten, changed

    def _move_on(self, edits: Edits, holding: set[str]) -> None:
        """Make the edits that hold a part of the first values.

        An edit that does not hold is still one at the next start.
        """
        for key in self._learners:
            _ahead.pop(key, None)
        for name in self._values:
            kept = {path: text for path, text in edits.firsts.get(name, {}).items() if not top_of(path, holding)}
            texts = self._texts(name) | kept
            self.firsts[name] = _packed({path: text for path, text in texts.items() if text != ABSENT})


def _is_weight(spot: Spot) -> bool:
    if spot.node.type != "array" or not spot.source.weights:
        return False
    address = spot.source.address(spot.node)
    return address[:2] in spot.source.weights and not plain_values.is_hyperparameter(spot.source.spec(spot.node).name)
