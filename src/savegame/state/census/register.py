"""The objects of a census, and their labels.

Each is a *spot*, with a number. Its *label* is the way from a root to it at the start, such as "agent.sample.count". A
restarted script builds an object with the same label. What a script has set up for a later call of a framework's
training function has that call's number in front, as in "call2.Coach.level".

A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from savegame.format.graph import LONGEST_PATH
from savegame.format.paths import above, join
from savegame.state.census.lenses import Lens

_OF_CALL = re.compile(r"call(\d+)\.")


def call_of(label: str) -> int:
    """Return the number of the call for which this object was set up. The first is 0."""
    found = _OF_CALL.match(label)
    return int(found[1]) if found else 0


class Mode(enum.IntFlag):
    """How an object was reached. What lies below it is reached in the same way."""

    USED = enum.auto()  # the loop's code leads to it. Otherwise the program only has it somewhere.
    VOUCHED = enum.auto()  # someone else answers for its native objects, as a dataset does for its open files
    DECLARED = enum.auto()  # it lies below an object with a `state_dict`
    LIBRARY = enum.auto()  # it is a library's own variable, of which only numbers are state
    NAMED = enum.auto()  # it is not watched, and has a label only in case `state` comes to refer to it


@dataclass
class Names:
    """The slots of one object that are watched."""

    only: set[str] | None = None
    but: frozenset[str] = frozenset()

    def pick(self, slots: dict[Any, Any]) -> dict[Any, Any]:
        only = self.only
        picked = slots.copy() if only is None else {name: value for name, value in slots.items() if name in only}
        for name in self.but.intersection(picked):
            del picked[name]
        return picked


@dataclass
class Register:
    """Each list has an entry for each spot."""

    parents: list[int] = field(default_factory=list)  # -1 for a root
    keys: list[Any] = field(default_factory=list)  # in its parent, or the label of a root
    modes: list[Mode] = field(default_factory=list)
    units: list[int] = field(default_factory=list)  # the spot that is saved whole if this one changes, or -1
    lenses: list[Lens | None] = field(default_factory=list)
    names: dict[int, Names] = field(default_factory=dict)  # for the spots whose slots are not all watched
    index: dict[int, int] = field(default_factory=dict)  # by `id`
    roots: dict[str, int] = field(default_factory=dict)
    declaring: set[int] = field(default_factory=set)  # the objects of `state` that have a `state_dict`
    _children: dict[int, list[int]] = field(default_factory=dict)
    _by_key: dict[int, dict[str, int]] = field(default_factory=dict)
    _numbers: dict[str, int] = field(default_factory=dict)
    _prefix: str = ""

    def make_root(self, spot: int, label: str) -> None:
        """Make a spot a root, under a label of its own.

        Like labels are told apart in the order in which they are met: "Agent", "Agent'1", "Agent'2".
        """
        numbered = label = self._prefix + label
        while numbered in self.roots:
            self._numbers[label] = self._numbers.get(label, 0) + 1
            numbered = f"{label}'{self._numbers[label]}"
        self.parents[spot], self.keys[spot], self.roots[numbered] = -1, numbered, spot

    @contextmanager
    def for_call(self, number: int) -> Iterator[None]:
        """Label the roots that are added within as this call's. They take the labels of a failed attempt's roots."""
        prefix = f"call{number}."
        attempted = {label: self.roots.pop(label) for label in list(self.roots) if label.startswith(prefix)}
        self._numbers = {label: count for label, count in self._numbers.items() if not label.startswith(prefix)}
        self._prefix = prefix
        try:
            yield
        finally:
            self._prefix = ""
            for label, spot in attempted.items():
                self.make_root(spot, label)

    def reopen(self, objects: list[Any]) -> None:
        """Prepare for more spots. A new object may have the `id` of one that is gone."""
        self.index = {number: spot for number, spot in self.index.items() if objects[spot] is not None}
        self._children, self._by_key = {}, {}

    def line(self, spot: int) -> Iterator[int]:
        """Yield the spot, and those above it."""
        while spot >= 0:
            yield spot
            spot = self.parents[spot]

    def label(self, spot: int) -> str:
        keys: list[str] = []
        for one in self.line(spot):
            if len(keys) > LONGEST_PATH:
                return f"$far.{spot}"
            keys.append(self.keys[one] if self.parents[one] < 0 else _text(self.keys[one]))
        return ".".join(reversed(keys))

    def slot_label(self, spot: int, name: str) -> str:
        return join(self.label(spot), name)

    def find(self, label: str) -> int | None:
        if label.startswith("$far."):
            return spot if (spot := int(label[5:])) < len(self.parents) else None
        for root in (one for one in (label, *above(label)) if one in self.roots):
            found: int | None = self.roots[root]
            for key in label[len(root) :].split(".")[1:]:
                found = None if found is None else self._below(found).get(key)
            if found is not None:
                return found
        return None

    def _below(self, spot: int) -> dict[str, int]:
        if not self._children:
            for child, parent in enumerate(self.parents):
                self._children.setdefault(parent, []).append(child)
        if spot not in self._by_key:
            self._by_key[spot] = {_text(self.keys[child]): child for child in self._children.get(spot, ())}
        return self._by_key[spot]


def _text(key: Any) -> str:
    """Return a key as a part of a label. A cell's one slot has no name."""
    return str(key).replace(".", "_") or "value"
