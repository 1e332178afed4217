"""Finds where two trees, or two checkpoints, are not the same bit for bit."""

from __future__ import annotations

import math
import os
import struct
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from savegame.arrays import Leaf, is_array, is_tensor, leaf_of
from savegame.check import elements
from savegame.format.manifest import FILES_ITEM, META_ITEM, Item
from savegame.format.paths import join, matches
from savegame.run import Checkpoint, stored
from savegame.state import items
from savegame.state.kinds import outputs
from savegame.state.objects import generators, records, values
from savegame.state.start import texts

_RAW = ("mj_arena", "native_state")  # native memory, which has addresses and bytes that nothing sets
_CLOCKS = ("episode_start_time", "episode_start_times", "time_queue", "t_start", "episode_times")
_SPEEDS = ("_runtime", "_samples_per_second", "_steps_per_second")  # after "train" or "eval", in a Trainer's log


@dataclass(frozen=True)
class Difference:
    """A saved value that is not the same in two runs: its `path`, and a `detail` that shows both sides."""

    path: str
    detail: str
    is_number: bool = field(default=False, compare=False, repr=False)  # a plain int or float in both
    is_withheld: bool = field(default=False, compare=False, repr=False)  # a text of the set-up in both

    def __str__(self) -> str:
        return f"{self.path}: {self.detail}"


Pair = tuple[Any, Any, str]  # two values and their path
Written = Callable[[str, Sequence[int]], Sequence[int]]  # how far along each axis the array at a path counts


def _whole(path: str, shape: Sequence[int]) -> Sequence[int]:
    return shape


def between(
    one: Checkpoint, other: Checkpoint, ignore: Sequence[str] = (), written: Written = _whole
) -> list[Difference]:
    """Return the differences in all items, the global generators included. One item is read at a time."""
    found = [] if one.step == other.step else [Difference("step", f"{one.step} vs {other.step}")]
    first, second = stored(one).items, stored(other).items
    for name in {**first, **second}:
        if name in (META_ITEM, FILES_ITEM) or is_ignored(name, ignore):
            continue
        if name not in first or name not in second:
            found.append(Difference(name, _presence(name in first)))
        elif _contents(first[name]) != _contents(second[name]):
            found += differences(one.load(name), other.load(name), name, ignore, written)
    return found


def _contents(item: Item) -> str:
    """Return a key that is equal for items that need not be read. It is text, because 0.0 == -0.0 and 1 == True."""
    return repr((item.graph, item.views, item.arrays, [file.content_hash for file in item.files]))


def changed_items(one: Checkpoint, other: Checkpoint) -> list[str]:
    """Return the names of the items that are new or changed in `other`, going by the manifests alone."""
    first, second = stored(one).items, stored(other).items
    return [name for name in other.items if name not in first or _contents(first[name]) != _contents(second[name])]


def is_clock(key: Any, keys: Container[Any]) -> bool:
    """Return True if Gymnasium, Stable-Baselines3 or transformers keep a wall-clock time under this one of `keys`."""
    if type(key) is not str:
        return False
    if key.endswith(_SPEEDS):
        return any(f"{key.removesuffix(end)}_samples_per_second" in keys for end in _SPEEDS)
    return key in _CLOCKS or (key == "t" and "r" in keys and "l" in keys)


def is_incomparable(key: Any, keys: Container[Any]) -> bool:
    """Return True if the value under this one of `keys` differs even between two runs that are alike."""
    return is_clock(key, keys) or (type(key) is str and key in _RAW)


def is_ignored(path: str, patterns: Sequence[str]) -> bool:
    return any(matches(path, pattern) for pattern in patterns)


def differences(
    one: Any, other: Any, path: str = "", ignore: Sequence[str] = (), written: Written = _whole
) -> list[Difference]:
    """Return the differences between two trees, with at most one entry for a whole sequence.

    Types and bits are compared, so NaN equals itself and 0.0 is not -0.0.
    """
    comparison = _TreeDiff(ignore, written)
    stack = [comparison.visit(one, other, path)]  # no recursion: a state may be a long chain of objects
    while stack:
        if (pair := next(stack[-1], None)) is None:
            stack.pop()
        else:
            stack.append(comparison.visit(*pair))
    return comparison.found


class _TreeDiff:
    """A walk over two trees side by side, which collects their differences in `found`."""

    def __init__(self, ignore: Sequence[str], written: Written) -> None:
        self.found: list[Difference] = []
        self._ignore, self._written = ignore, written
        self._met: dict[tuple[int, int], Any] = {}  # holds on to them, so that no id is used twice

    def visit(self, one: Any, other: Any, path: str) -> Iterator[Pair]:
        """Note how two values differ in themselves, and yield the pairs that they hold."""
        if is_ignored(path, self._ignore):
            return
        if type(one) is not type(other):
            self._note(path, f"{_brief(one)} ({type(one).__name__}) vs {_brief(other)} ({type(other).__name__})")
        elif is_array(one) and is_array(other):
            if detail := _array_difference(leaf_of(one), leaf_of(other), path, self._written):
                self._note(path, detail)
        elif generators.kind_of(one):
            if differences(generators.state_of(one), generators.state_of(other)):
                self._note(path, "the generators are in different states")
        elif (fields := _fields(one)) is not None:
            if self._are_new(one, other):
                yield from self._fields(fields, _fields(other) or {}, path)
        elif isinstance(one, list | tuple | deque | np.ndarray):
            if self._are_new(one, other):
                yield from self._elements(one, other, path)
        elif is_tensor(one):  # sparse
            yield values.take_apart(one), values.take_apart(other), path
        elif _bits(one) != _bits(other) and not (type(one) in (str, bytes) and texts.are_same(one, other)):
            self.found.append(_of_plain_values(one, other, path))

    def _note(self, path: str, detail: str) -> None:
        self.found.append(Difference(path, detail))

    def _are_new(self, one: Any, other: Any) -> bool:
        """Return True the first time that a pair is met. Objects may be shared, or refer to what holds them."""
        pair = one, other
        return self._met.setdefault((id(one), id(other)), pair) is pair

    def _fields(self, fields: Mapping[Any, Any], others: Mapping[Any, Any], path: str) -> Iterator[Pair]:
        for key in {**fields, **others}:
            inner = join(path, key)
            if is_incomparable(key, fields) or key in outputs.CACHES:
                continue
            if key in fields and key in others:
                yield fields[key], others[key], inner
            elif not is_ignored(inner, self._ignore):
                self._note(inner, _presence(key in fields))

    def _elements(self, one: Any, other: Any, path: str) -> Iterator[Pair]:
        if isinstance(one, np.ndarray):
            one, other = list(one.flat), list(other.flat)
        if len(one) != len(other):
            self._note(path, f"length {len(one)} vs {len(other)}")
            return
        before = len(self.found)
        for index, (left, right) in enumerate(zip(one, other, strict=True)):
            yield left, right, join(path, index)
            if len(self.found) > before:
                return


def _of_plain_values(one: Any, other: Any, path: str) -> Difference:
    """Describe two values of one type. Long texts are shown from just before they part."""
    if type(one) is not str:
        return Difference(path, f"{_brief(one)} vs {_brief(other)}", is_number=type(one) in (int, float))
    is_withheld = texts.is_withheld(one) and texts.is_withheld(other)
    alike = len(os.path.commonprefix([one, other]))  # noqa: RUF071
    if not is_withheld and (start := alike - 15) > 10:
        one, other = f"...{one[start:]}", f"...{other[start:]}"
    return Difference(path, f"{_brief(one)} vs {_brief(other)}", is_withheld=is_withheld)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Return a mapping's entries or an object's attributes, or None for a value that has neither."""
    if isinstance(value, Mapping):
        return value
    if entry := items.registered(type(value)):
        return {"state": entry.save(value)}
    if isinstance(value, records.Record) or records.record_kind(type(value)) not in (None, "enum"):
        return records.fields_of(value)
    return None


def _array_difference(one: Leaf, other: Leaf, path: str, written: Written) -> str | None:
    """Describe the first element that differs and count them all, or return None if the written parts are equal."""
    if not elements.are_alike(one, other):
        return f"{one.dtype} {one.shape} vs {other.dtype} {other.shape}"
    count, first, ends = 0, None, None
    for index in elements.unequal(one, other):
        ends = ends or written(path, one.shape) or [1]
        is_written = np.all([along < end for along, end in zip(index, ends, strict=True)], axis=0)
        if first is None and is_written.any():
            first = [int(along[is_written.argmax()]) for along in index]
        count += int(is_written.sum())
    if first is None:
        return None
    shown, total = f"{elements.text_of(one, first)} vs {elements.text_of(other, first)}", math.prod(one.shape)
    return shown if total == 1 else f"{shown} at {first}; {count} of {total} elements differ"


def _bits(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    return struct.pack("<dd", value.real, value.imag) if isinstance(value, float | complex) else value


def _brief(value: Any) -> str:
    text = " ".join((str(value) if isinstance(value, np.generic) else repr(value)).split())
    return text if len(text) <= 40 else f"{text[:37]}..."


def _presence(in_first: bool) -> str:
    return "present vs missing" if in_first else "missing vs present"
