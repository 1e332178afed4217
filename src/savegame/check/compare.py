"""Where two trees, or two checkpoints, are not the same bit for bit."""

from __future__ import annotations

import math
import struct
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import Leaf, is_array, is_tensor, leaf_of
from savegame.check import elements
from savegame.format import nodes
from savegame.format.manifest import META_ITEM, Item
from savegame.format.nodes import matches
from savegame.run import Checkpoint, stored
from savegame.state import generators, items, records, values

_CLOCKS = ("episode_start_time", "episode_start_times", "time_queue", "t_start", "episode_times")


@dataclass(frozen=True)
class Difference:
    path: str
    detail: str

    def __str__(self) -> str:
        return f"{self.path}: {self.detail}"


Written = Callable[[str, Sequence[int]], Sequence[int]]  # how far along each axis the array at a path counts


def _whole(path: str, shape: Sequence[int]) -> Sequence[int]:
    return shape


def between(
    one: Checkpoint, other: Checkpoint, ignore: Sequence[str] = (), written: Written = _whole
) -> list[Difference]:
    """The differences of all items, the global generators included. Reads one item at a time."""
    found = [] if one.step == other.step else [Difference("step", f"{one.step} vs {other.step}")]
    first, second = stored(one).items, stored(other).items
    for name in {**first, **second}:
        if name == META_ITEM or is_ignored(name, ignore):
            continue
        if name not in first or name not in second:
            found.append(Difference(name, _presence(name in first)))
        elif _contents(first[name]) != _contents(second[name]):
            found += differences(one.load(name), other.load(name), name, ignore, written)
    return found


def _contents(item: Item) -> str:
    """Equal for items that need not be read. As text, because 0.0 == -0.0 and 1 == True."""
    return repr((item.tree, item.arrays, [file.content_hash for file in item.files]))


def changed_items(one: Checkpoint, other: Checkpoint) -> list[str]:
    """By their manifests alone."""
    first, second = stored(one).items, stored(other).items
    return [name for name in other.items if name not in first or _contents(first[name]) != _contents(second[name])]


def is_clock(key: Any, keys: Container[Any]) -> bool:
    """Whether Gymnasium's or Stable-Baselines3's episode statistics keep a wall-clock time under this key."""
    return type(key) is str and (key in _CLOCKS or (key == "t" and "r" in keys and "l" in keys))


def is_ignored(path: str, patterns: Sequence[str]) -> bool:
    return any(matches(path, pattern) for pattern in patterns)


def differences(
    one: Any, other: Any, path: str = "", ignore: Sequence[str] = (), written: Written = _whole
) -> Iterator[Difference]:
    """Compares types and bits, so NaN equals itself and 0.0 is not -0.0. Gives one entry for a whole sequence."""
    if is_ignored(path, ignore):
        return
    if type(one) is not type(other):
        yield Difference(path, f"{_brief(one)} ({type(one).__name__}) vs {_brief(other)} ({type(other).__name__})")
    elif is_array(one) and is_array(other):
        if detail := _array_difference(leaf_of(one), leaf_of(other), path, written):
            yield Difference(path, detail)
    elif generators.kind_of(one):
        if any(differences(generators.state_of(one), generators.state_of(other))):
            yield Difference(path, "the generators are in different states")
    elif (fields := _fields(one)) is not None:
        others = _fields(other) or {}
        for key in {**fields, **others}:
            inner = nodes.join(path, key)
            if key in fields and key in others:
                if not is_clock(key, fields):
                    yield from differences(fields[key], others[key], inner, ignore, written)
            elif not is_ignored(inner, ignore):
                yield Difference(inner, _presence(key in fields))
    elif isinstance(one, list | tuple | deque | np.ndarray):
        yield from _sequence_differences(one, other, path, ignore, written)
    elif is_tensor(one):  # sparse
        yield from differences(values.take_apart(one), values.take_apart(other), path, ignore)
    elif _bits(one) != _bits(other):
        yield Difference(path, f"{_brief(one)} vs {_brief(other)}")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if entry := items.registered(type(value)):
        return {"state": entry.save(value)}
    if isinstance(value, records.Record) or records.record_kind(type(value)) not in (None, "enum"):
        return records.fields_of(value)
    return None


def _sequence_differences(
    one: Any, other: Any, path: str, ignore: Sequence[str], written: Written
) -> Iterator[Difference]:
    if isinstance(one, np.ndarray):
        one, other = list(one.flat), list(other.flat)
    if len(one) != len(other):
        yield Difference(path, f"length {len(one)} vs {len(other)}")
        return
    for index, pair in enumerate(zip(one, other, strict=True)):
        if found := list(differences(*pair, nodes.join(path, index), ignore, written)):
            yield from found
            return


def _array_difference(one: Leaf, other: Leaf, path: str, written: Written) -> str | None:
    if not elements.are_alike(one, other):
        return f"{one.dtype} {one.shape} vs {other.dtype} {other.shape}"
    count, first, ends = 0, None, None
    for index in elements.unequal(one, other):
        ends = ends or written(path, one.shape) or [1]
        counts = np.all([along < end for along, end in zip(index, ends, strict=True)], axis=0)
        if first is None and counts.any():
            first = [int(along[counts.argmax()]) for along in index]
        count += int(counts.sum())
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
