"""Finds the settings of one item that the script has edited since the run's first start.

Three values tell: that of the first start, which every checkpoint carries, the saved one, and that of this start.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from savegame.arrays import Leaf
from savegame.format import nodes
from savegame.format.manifest import Item
from savegame.state import plain_values
from savegame.state.plain_values import ABSENT, DATA, DICT, LIST, LIVE, NAMESPACE, NOT_PLAIN, TUPLE, Spot, text_of

Texts = dict[str, str]  # the `text_of` each value, by path
_SCHEDULED = {"lr": ("initial_lr",), "momentum": ("base_momentum",), "betas": ("base_momentum",)}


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


class Held(NamedTuple):
    """The paths of the edits that a restore leaves as the script has them."""

    kept: frozenset[str] = frozenset()
    dropped: frozenset[str] = frozenset()  # the script no longer has these

    def covers(self, path: str) -> bool:
        return top_of(path, self.kept) is not None or top_of(path, self.dropped) is not None


NOTHING_HELD = Held()


def top_of(path: str, among: Container[str]) -> str | None:
    """The shortest of `among` that is this path or lies above it."""
    return next((one for one in reversed([path, *_above(path)]) if one in among), None)


def _above(path: str) -> Iterator[str]:
    while path := path.rpartition(".")[0]:
        yield path


@dataclass
class Comparison:
    """Adds the edits of one item to `edits`."""

    name: str
    item: Item
    first: Texts
    live: Mapping[str, Any]  # the plain values and outlines of this start
    read: Callable[[str, int], Leaf]  # one array of a saved item
    classes: Mapping[str, type]
    is_ahead: bool  # the live objects have trained past the checkpoint
    always_scripts: tuple[str, ...]
    edits: Edits

    def __post_init__(self) -> None:
        self._now = {path: text_of(value) for path, value in self.live.items()}
        self._spots = plain_values.spots(self.item.tree, self.name)
        self._firsts = self.edits.firsts.setdefault(self.name, {})

    def run(self) -> None:
        reshaped = self._compare_outlines() if self.item.firsts is not None else set()
        paths = [path for path, text in self._now.items() if not _is_outline(text)]
        plain = {path for path, spot in self._spots.items() if spot.outline is None}
        roles = {path: self._role(path) for path in plain.intersection(paths)}
        # Where the starts differ in their state, random draws may have made other values differ too.
        alike = [self.first.get(path) == self._now[path] for path, role in roles.items() if role == "state"]
        is_repeated = bool(alike) and all(alike)
        for path in paths:
            is_known = self.first.get(path, self._now[path]) != self._now[path] and not _is_outline(self.first[path])
            if not (is_known or self.item.firsts is None) or plain_values.tells_time(path, self._now[path]):
                continue
            if self._is_always_scripts(path) or top_of(path, reshaped):
                continue
            if path not in roles:
                self.edits.others |= {path} if is_known else set()
            elif roles[path] != "state":
                self._compare_value(path, roles[path], is_known=is_known, is_repeated=is_repeated)

    def _role(self, path: str) -> str:
        return plain_values.role_of(path, self._spots[path], self.classes)

    def _is_always_scripts(self, path: str) -> bool:
        return any(nodes.matches(path, pattern) for pattern in self.always_scripts)

    def _leaf_at(self, index: int) -> Leaf | None:
        spec = self.item.arrays[index]
        return self.read(self.name, index) if plain_values.is_small(spec.dtype, spec.shape) else None

    def _compare_value(self, path: str, role: str, *, is_known: bool, is_repeated: bool) -> None:
        """Without `is_known` the checkpoint has no first values."""
        spot, text, first = self._spots[path], self._now[path], self.first.get(path)
        is_constant = _is_unscheduled(path, self._spots)
        if not is_known and (role != "setting" or not is_constant or plain_values.may_be_trained(spot, self.classes)):
            return
        value = plain_values.value_of(spot.node, self._leaf_at)
        saved = text_of(value)
        if first is not None and not is_repeated and all(map(plain_values.looks_drawn, (text, first))):
            is_trained = saved != first and not plain_values.is_hyperparameter(path)
            if role == "unknown" or is_trained:  # as the first observation in `Runner(env, obs)` is
                return
        if saved == text:
            if first is not None:  # the objects may have been loaded or trained before this start, so the first stands
                self.edits.others.add(path)
                self._firsts[path] = first
        elif self.is_ahead and (saved != first or not is_constant):
            self._firsts[path] = first or text
        elif value is not NOT_PLAIN and (role == "setting" or saved == first):
            self.edits.replaced.append(Edit(path, self.live[path], value, first or saved))
            self._firsts[path] = first or saved

    def _compare_outlines(self) -> set[str]:
        """Finds entries that came or went, and values of another kind. Returns the paths of those edits."""
        first, now, edited = self.first, self._now, set[str]()
        pairs = ((path, first.get(path, ABSENT), now.get(path, ABSENT)) for path in first.keys() | now.keys())
        differing = {path for path, then, text in pairs if then != text and (_is_outline(then) or _is_outline(text))}
        trees = [_by_top(paths, differing) for paths in (first, now, self._spots)] if differing else [{}, {}, {}]
        for top in trees[0].keys() | trees[1].keys():
            in_first, in_now, in_saved = (tree.get(top, []) for tree in trees)
            if (edit := self._reshaping(top, in_first, in_now, in_saved)) is not None:
                self.edits.replaced.append(edit)
                edited.add(top)
                self._firsts.update((path, first.get(path, ABSENT)) for path in (*in_first, *in_now))
            elif in_saved or self.is_ahead:  # training may have made the difference, so the first start stands
                self._firsts.update(
                    (path, first.get(path, ABSENT)) for path in (*in_first, *in_now) if path in differing
                )
        return edited

    def _reshaping(self, top: str, in_first: list[str], in_now: list[str], in_saved: list[str]) -> Edit | None:
        """The edit at `top`, if it is one. The lists have the paths at and below it."""
        then, text = self.first.get(top, ABSENT), self._now.get(top, ABSENT)
        parent = next((path for path in _above(top) if path in self.first), None)
        if self.is_ahead or self._is_always_scripts(top) or parent not in self._spots or parent is None:
            return None
        if LIVE in (*map(self.first.get, in_first), *map(self._now.get, in_now)):
            return None  # a restore refuses these, with its own advice
        if self._role(top if top in self._spots else parent) == "state":
            return None
        if ABSENT in (then, text) and not self._may_come_or_go(parent):
            return None
        saved = plain_values.values_in({path: self._spots[path] for path in in_saved}, self._leaf_at)
        texts = {path: text_of(value) for path, value in saved.items()}
        # A script may leave out at a restart what only a new run needs, such as the filling of a buffer.
        is_untrained = DATA not in texts.values() and texts == {path: self.first[path] for path in in_first}
        is_shortened = text == ABSENT and self.first[parent] in (LIST, TUPLE)
        is_other_class = then.endswith(" instance>") and text.endswith(" instance>")
        if texts.get(top, ABSENT) == then and (is_untrained or is_shortened or is_other_class):
            return Edit(top, self.live.get(top, ABSENT), saved.get(top, ABSENT), then)
        return None

    def _may_come_or_go(self, parent: str) -> bool:
        """Whether its entries are the script's choice. The attributes of an object are its class's."""
        outline, spot = self.first[parent], self._spots[parent]
        if spot.outline != outline or outline not in (LIST, TUPLE):
            return spot.outline == outline and outline in (DICT, NAMESPACE)
        length = len(nodes.children(spot.node) or ())  # which training must not have changed
        return nodes.join(parent, length - 1) in self.first and nodes.join(parent, length) not in self.first


def _is_outline(text: str) -> bool:
    return text.startswith("<")


def _by_top(paths: Iterable[str], tops: Container[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in paths:
        if (top := top_of(path, tops)) is not None:
            found.setdefault(top, []).append(path)
    return found


def _is_unscheduled(path: str, spots: Mapping[str, Spot]) -> bool:
    """Whether no scheduler changes it."""
    group, _, key = path.rpartition(".")
    return not any(f"{group}.{other}" in spots for other in _SCHEDULED.get(key, ()))
