"""Finds the settings of one item that the script has edited since the run's first start.

Three values tell: that of the first start, which every checkpoint carries, the saved one, and that of this start.

A *spot* is a place in an item (`plain_values.py`).
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from savegame.format.graph import NOT_PLAIN
from savegame.format.paths import above, matches, top_of
from savegame.saved.source import Source
from savegame.state.objects import territory
from savegame.state.start import plain_values
from savegame.state.start.givens import Since
from savegame.state.start.merge import Change, merge
from savegame.state.start.plain_values import ABSENT, DATA, DICT, LIST, LIVE, NAMESPACE, TUPLE, Spot, text_of

Texts = dict[str, str]  # the `text_of` each value, by path
_SCHEDULED = {"lr": ("initial_lr",), "momentum": ("base_momentum",), "betas": ("base_momentum",)}


class Edit(NamedTuple):
    path: str
    live: Any
    saved: Any
    first: str
    is_certain: bool = True  # if not, a set-up that is random or skipped would look the same, so it never holds


@dataclass
class Edits:
    """What one restore finds."""

    replaced: list[Edit] = field(default_factory=list)  # the checkpoint has another value for these
    others: set[str] = field(default_factory=set)  # the paths of the edits that it has the script's value for, or none
    firsts: dict[str, Texts] = field(default_factory=dict)  # by item: those that no longer are the script's
    had: set[str] = field(default_factory=set)  # the paths at which the first start had a value
    kept: frozenset[str] = frozenset()  # the paths of those that hold
    dropped: frozenset[str] = frozenset()  # and of those that hold by being absent


@dataclass
class Comparison:
    """Adds the edits of one item to `edits`."""

    name: str
    source: Source
    first: Texts
    live: Mapping[str, Any]  # the plain values and outlines of this start
    classes: Mapping[str, type]
    is_ahead: bool  # the live objects have trained past the checkpoint
    always_scripts: tuple[str, ...]
    edits: Edits
    since: Since
    is_forced: bool  # the user has asked for the script's settings

    def __post_init__(self) -> None:
        self._now = {path: text_of(value) for path, value in self.live.items()}
        self._has_firsts = self.source.items[self.name].firsts is not None
        self._spots = plain_values.spots(self.source.graph.root(self.name), self.source, self.name)
        self._firsts = self.edits.firsts.setdefault(self.name, {})

    def run(self) -> None:
        reshaped = self._compare_outlines() if self._has_firsts else set()
        paths = [path for path, text in self._now.items() if not _is_outline(text)]
        plain = {path for path, spot in self._spots.items() if spot.outline is None}
        roles = {path: self._role(path) for path in plain.intersection(paths)}
        # Where the starts differ in their state, random draws may have made other values differ too.
        alike = [self.first.get(path) == self._now[path] for path, role in roles.items() if role == "state"]
        is_repeated = bool(alike) and all(alike)
        for path in paths:
            is_known = self.first.get(path, self._now[path]) != self._now[path] and not _is_outline(self.first[path])
            if not (is_known or not self._has_firsts) or plain_values.tells_time(path, repr(self.live[path])):
                continue
            if self._is_always_scripts(path) or top_of(path, reshaped):
                continue
            if path not in roles:
                self.edits.others |= {path} if is_known else set()
            elif roles[path] != "state":
                self._compare_value(path, roles[path], is_known=is_known, is_repeated=is_repeated)
            elif is_known:
                self._name_trained(path)

    def _role(self, path: str) -> str:
        return plain_values.role_of(path, self._spots[path], self.classes)

    def _is_always_scripts(self, path: str) -> bool:
        return any(matches(path, pattern) for pattern in self.always_scripts)

    def _compare_value(self, path: str, role: str, *, is_known: bool, is_repeated: bool) -> None:
        """Compare one value of this start with the first start's and the saved one.

        Without `is_known` the checkpoint has no first values.
        """
        spot, text, first = self._spots[path], self._now[path], self.first.get(path)
        is_constant = _is_unscheduled(path, self._spots)
        if not is_known and (role != "setting" or not is_constant or plain_values.may_be_trained(spot, self.classes)):
            return
        value = plain_values.value_of(spot.node, spot.source)
        saved = text_of(value)
        is_trained = Change.TRAINED in merge(first, saved, text)
        if first is not None and not is_repeated and all(map(plain_values.looks_drawn, (text, first))):
            # Such as the first observation in `Runner(env, obs)`.
            if role == "unknown" or (is_trained and not plain_values.is_hyperparameter(path)):
                return self._name_trained(path) if self.since.has_typed(self.live[path]) else None
        if saved == text:
            if first is not None:  # the objects may have been loaded or trained before this start, so the first stands
                self.edits.others.add(path)
                self._firsts[path] = first
        elif self.is_ahead and (is_trained or not is_constant):
            self._firsts[path] = first or text
        elif is_trained and not (role == "setting" and (self.is_forced or _is_of_optimizer(path, spot))):
            self._name_trained(path)
        elif value is not NOT_PLAIN:
            self._firsts[path] = first or saved
            is_drawn = self.since.is_noisy or (plain_values.looks_drawn(text) and not is_repeated)
            holds = self._holds(path, role, is_drawn=is_drawn) if is_known else self.is_forced  # or training made it so
            edit = Edit(path, self.live[path], value, first or saved, holds)
            self.edits.replaced += [edit] if edit.is_certain or self.since.is_edited or not is_drawn else []
        return None

    def _holds(self, path: str, role: str, *, is_drawn: bool) -> bool:
        """Return True if a value that differs from the first start's was edited, and not drawn."""
        since, value = self.since, self.live[path]
        if self.is_forced:
            return True
        is_rate = _is_of_optimizer(path, self._spots[path])
        is_passed = role == "setting" and (since.is_revised or self._is_trained)
        if not (is_rate or is_passed or ((since.is_revised or self._is_of_env(path)) and not _is_blank(value))):
            return False
        if since.has_typed(value):
            return True
        if since.is_edited:
            return not is_drawn or (is_rate and not plain_values.looks_drawn(self._now[path]))
        may_be_from_a_file = is_rate or (role == "setting" and type(value) is float)  # one that is not seen
        return may_be_from_a_file and not is_drawn

    @cached_property
    def _is_trained(self) -> bool:
        """False if the item may have been saved just as it was made, so that all in it is data."""
        saved = plain_values.values_in({path: spot for path, spot in self._spots.items() if path in self.first})
        return any(text_of(value) != self.first[path] for path, value in saved.items())

    def _is_of_env(self, path: str) -> bool:
        nodes = (self._spots[one].node for one in above(path) if one in self._spots)
        return any(node.type == "object" and node.kind == "env" for node in nodes)

    def _name_trained(self, path: str) -> None:
        """Name the edit of a value that training has changed since, and that therefore cannot hold."""
        since, spot, text = self.since, self._spots[path], self._now[path]
        is_drawn = since.is_noisy or plain_values.looks_drawn(text)
        is_edited = since.is_revised or (since.is_edited and self._role(path) == "setting")
        if self.is_ahead or not is_edited or (is_drawn and not since.has_typed(self.live[path])):
            return
        if spot.attribute.startswith("_") and not territory.is_users(spot.owner.partition(":")[0]):
            return  # a library has derived it
        value = plain_values.value_of(spot.node, spot.source)
        if path in self.first and value is not NOT_PLAIN and text_of(value) != text:
            self.edits.replaced.append(Edit(path, self.live[path], value, self.first[path], is_certain=False))

    def _compare_outlines(self) -> set[str]:
        """Find entries that came or went, and values of another kind. Return the paths of those edits."""
        first, now, edited = self.first, self._now, set[str]()
        pairs = ((path, first.get(path, ABSENT), now.get(path, ABSENT)) for path in first.keys() | now.keys())
        differing = {path for path, then, text in pairs if then != text and (_is_outline(then) or _is_outline(text))}
        for top in (path for path in differing if top_of(path, differing) == path):
            paths = self._below(top)
            if (edit := self._reshaping(top)) is not None:
                if self.since.is_edited or self.is_forced:
                    may_hold = self.since.is_revised or self.is_forced
                    self.edits.replaced.append(edit._replace(is_certain=edit.is_certain and may_hold))
                edited.add(top)
                self._firsts.update((path, first.get(path, ABSENT)) for path in paths)
            elif top in self._spots or self.is_ahead:  # training may have made the difference, so the first stands
                self._firsts.update((path, first.get(path, ABSENT)) for path in paths if path in differing)
        return edited

    @cached_property
    def _paths(self) -> list[str]:
        return sorted({*self.first, *self._now, *self._spots})

    def _below(self, top: str) -> list[str]:
        """Return the paths at and below this one, at either start or in the checkpoint."""
        low, high = (bisect_left(self._paths, top + mark) for mark in "./")  # "/" is the character after "."
        return [top, *self._paths[low:high]]

    def _saved(self, path: str) -> Any:
        found = {path: self._spots[path]} if path in self._spots else {}
        return plain_values.values_in(found).get(path, ABSENT)

    def _is_config(self, top: str) -> bool:
        """Return True if all below `top` at the first start could have been typed, and training has left it alone."""
        texts = ((self.first.get(path, ABSENT), path) for path in self._below(top))
        return all(
            then != DATA and not plain_values.looks_drawn(then) and then == text_of(self._saved(path))
            for then, path in texts
        )

    def _reshaping(self, top: str) -> Edit | None:
        """Return the edit at `top`, or None if the change there is no edit."""
        then, text = self.first.get(top, ABSENT), self._now.get(top, ABSENT)
        parent = next((path for path in above(top) if path in self.first), "")
        if self.is_ahead or self._is_always_scripts(top) or parent not in self._spots:
            return None
        if self._role(top if top in self._spots else parent) == "state" or Change.TRAINED in merge(
            then, text_of(saved := self._saved(top)), text
        ):
            return None
        if any(LIVE in (self.first.get(path), self._now.get(path)) for path in self._below(top)):
            return None  # a restore refuses these, with its own advice
        edit = Edit(top, self.live.get(top, ABSENT), saved, then)
        if ABSENT in (then, text):
            return self._of_entry(edit, parent, then if text == ABSENT else text)
        if self._is_config(top):
            return edit
        return edit._replace(is_certain=False) if _is_instance(then) and _is_instance(text) else None

    def _of_entry(self, edit: Edit, parent: str, text: str) -> Edit | None:
        """Return the edit, if it is one, for an entry with this text that only one of the starts has."""
        outline = self.first[parent]
        if outline not in (DICT, NAMESPACE, LIST, TUPLE) or self._spots[parent].outline != outline:
            return None  # the attributes of an object are its class's
        if self._is_config(parent):
            return edit
        if outline in (LIST, TUPLE):  # a population, and not episodes
            return edit._replace(is_certain=False) if _is_instance(text) else None
        if edit.first == ABSENT and edit.path[len(parent) + 1 :].isidentifier():
            has_all_firsts = all(path in self._now for path in self._below(parent) if path in self.first)
            return edit._replace(is_certain=has_all_firsts)
        return None


def _is_of_optimizer(path: str, spot: Spot) -> bool:
    return plain_values.is_hyperparameter(path) or spot.owner.startswith("torch.optim.")


def _is_blank(value: Any) -> bool:
    """Return True for an empty container or an array of zeros, which only waits to be filled."""
    return isinstance(value, list | tuple | set) and all(one == 0 or _is_blank(one) for one in value)


def _is_instance(text: str) -> bool:
    return _is_outline(text) and text.endswith(" instance>")


def _is_outline(text: str) -> bool:
    return text.startswith("<")


def _is_unscheduled(path: str, spots: Mapping[str, Spot]) -> bool:
    """Return True if no scheduler changes the value at this path."""
    group, _, key = path.rpartition(".")
    return not any(f"{group}.{other}" in spots for other in _SCHEDULED.get(key, ()))
