"""Carries an iterable on from the middle."""

from __future__ import annotations

import collections
import inspect
import itertools
import operator
import re
import sys
import types
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Sequence, ValuesView
from typing import Any, cast

import xxhash

from savegame.arrays import is_array, is_tensor
from savegame.discovery import constants, streams
from savegame.discovery.places import Attribute, Held, Location
from savegame.state.frames.continuing import UnderWay
from savegame.state.objects.lineage import lineage

_RANGE = re.compile(r"range\((-?\d+), (-?\d+)(?:, (-?\d+))?\)")


class Items:
    def __init__(self, iterable: Any) -> None:
        self._bar = iterable if _is_bar(iterable) else None
        self._items = iterable if self._bar is None else iterable.iterable
        self._track = _arguments_of_track(iterable)
        self._items = self._track.pop("sequence", self._items)
        try:
            self._sources = _sources(self._items)
        except _NoSequence:
            self._sources, self._items = [], streams.saveable(iter(self._items))
        self.is_counted = bool(self._sources)  # if not, the iterator is state
        self.iterators = _iterators(self._items) if self.is_counted else []  # those that the loop moves
        self._start = list(map(_position, self.iterators))

    @property
    def total(self) -> int | None:
        """As of now: a pass, or a restore, may add to a list."""
        return min((len(one) for one in self._sources if not isinstance(one, itertools.count)), default=None)

    def describe(self) -> str:
        """Return a text that differs if the items do."""
        return ", ".join(map(_describe, self._sources))

    def keep_start(self, before: str, *, is_edited: bool) -> bool:
        """Give a range the start that it had, where a script has moved that to resume by itself. Return True if so.

        `before` is what `describe` gave then. The steps count from that start, and the state is restored to match.
        """
        now, found = self._items, _RANGE.fullmatch(before)
        if not isinstance(now, range) or not found:
            return False
        start, stop, step = int(found[1]), int(found[2]), int(found[3] or 1)
        if start == now.start or step != now.step or (is_edited and stop != now.stop):
            return False
        self._items = range(start, now.stop, step)
        self._sources = [self._items]
        if self._bar is not None:
            self._bar.total = len(self._items)
        return True

    @property
    def is_range(self) -> bool:
        return isinstance(self._items, range)

    def changeable(self) -> Location | None:
        """Return the iterator, or the items that a pass could change in place.

        They are state, though no name leads there.
        """
        if not self.is_counted:
            return Attribute(self, "_items")
        found = [one for one in map(_changeable, self._sources) if one is not None]
        return Held(found[0] if len(found) == 1 else {str(at): one for at, one in enumerate(found)}) if found else None

    def use_up(self, done: int) -> None:
        """Leave an iterator as the loop of a finished run left it, since later code may read on."""
        if self.iterators and list(map(_position, self.iterators)) == self._start:
            collections.deque(itertools.islice(self._items, done), 0)

    def after(self, done: int) -> Iterable[Any]:
        if isinstance(self._items, range):
            rest: Iterable[Any] = iter(self._items[done:])
        elif not self.is_counted or list(map(_position, self.iterators)) != self._start:  # it has been restored
            rest = UnderWay(self._items)
        else:
            rest = itertools.islice(self._items, done, None)
        if self._track:
            self._track["total"] = self._track["total"] or self.total
            if "completed" in self._track:  # from rich 13.8 on
                self._track["completed"] += done
            return cast(Iterable[Any], sys.modules["rich.progress"].track(rest, **self._track))
        if self._bar is None:
            return rest
        self._bar.iterable = rest
        self._bar.n = self._bar.initial = self._bar.last_print_n = self._bar.n + done
        return iter(cast(Iterable[Any], self._bar))


def _is_bar(value: Any) -> bool:
    return "tqdm.tqdm" in lineage(type(value))


def _arguments_of_track(value: Any) -> dict[str, Any]:
    """Return those of rich's `track` if this is its generator, and nothing has been taken from it."""
    track = getattr(sys.modules.get("rich.progress"), "track", None)
    if type(value) is not types.GeneratorType or track is None or value.gi_code is not track.__code__:
        return {}
    return dict(inspect.getgeneratorlocals(value)) if inspect.getgeneratorstate(value) == inspect.GEN_CREATED else {}


def _sources(value: Any) -> list[Any]:
    """Return the collections and counters that `value` draws from. Passing over their items has no other effect."""
    if isinstance(value, itertools.count | Sequence) or is_array(value):
        return [value]
    if isinstance(value, dict | KeysView | ValuesView):
        return [list(value)]
    if isinstance(value, ItemsView):
        return [[key for key, _ in value], [one for _, one in value]]
    if type(value) in (enumerate, zip):
        inner = (one for one in value.__reduce__()[1] if not isinstance(one, int))
        return [source for one in inner for source in _sources(one)]
    if isinstance(value, Iterator) and (rest := _left_in(value)) is not None:
        return _sources(rest)
    if isinstance(value, types.GeneratorType) and (bar := _bar_behind(value)) is not None:
        return _sources(bar.iterable)
    raise _NoSequence


class _NoSequence(Exception):
    pass


def _iterators(value: Any) -> list[Any]:
    if type(value) in (enumerate, zip):
        return [value, *(one for inner in value.__reduce__()[1] for one in _iterators(inner))]
    return [value] if isinstance(value, Iterator) else []


def _position(iterator: Any) -> object:
    """Return what changes when it moves, and not when a list that it goes over grows."""
    if isinstance(iterator, itertools.count | types.GeneratorType):
        return repr(iterator)
    _, _, *index = iterator.__reduce__()
    return index if index and index != [None] else operator.length_hint(iterator)


def _left_in(iterator: Any) -> Any:
    """Return what one of Python's own iterators over a collection has yet to give, as it would tell pickle.

    Return None for any other iterator.
    """
    name = type(iterator).__name__
    if type(iterator).__module__ != "builtins" or not (name.endswith("iterator") or name == "reversed"):
        return None
    if name.startswith(("set_", "callable_")):  # a set's order differs between processes
        return None
    make, (source, *_), *position = iterator.__reduce__()
    if not (isinstance(source, Sequence) or is_array(source)):
        return None
    start = position[0] if position and position[0] else 0
    return source[start::-1] if make is reversed else source[start:] if start else source


def _bar_behind(generator: Any) -> Any:
    """Return the tqdm whose `__iter__` made a generator, as in `enumerate(tqdm(...))`, if nothing was taken from it."""
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return None
    owner = inspect.getgeneratorlocals(generator).get("self")
    return owner if _is_bar(owner) else None


def _describe(source: Any) -> str:
    if isinstance(source, range | itertools.count):
        return repr(source)
    digest = xxhash.xxh3_64()
    for text in _texts(list(source)):
        digest.update(text.encode("ascii", "backslashreplace"))
    return f"{len(source)} items with the hash {digest.hexdigest()}"


def _texts(items: list[Any]) -> Iterable[str]:
    if not constants.are_constant(items):
        return map(_text, items)
    return map(constants.repr_of, items) if constants.can_be_shown(items) else [constants.text_of(items)]


def _text(item: Any) -> str:
    if is_array(item):
        return repr(item.tolist())
    return constants.text_of(item if constants.is_constant(item) else None)


def _changeable(source: Any) -> Any:
    if is_array(source):
        return source if source.ndim > 1 or is_tensor(source) else None
    if isinstance(source, range | itertools.count) or constants.are_constant(list(source)):
        return None
    return {str(index): one for index, one in enumerate(source) if not constants.is_constant(one)} or None
