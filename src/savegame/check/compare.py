"""Where two trees, or two checkpoints, are not the same bit for bit."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import is_array, is_tensor, leaf_of
from savegame.format import nodes
from savegame.format.manifest import META_ITEM, Item
from savegame.format.nodes import matches
from savegame.run import Checkpoint, stored
from savegame.state import generators, items, records, values

_CLOCKS = ("episode_start_time", "episode_start_times", "time_queue", "t_start", "episode_times")
_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Difference:
    path: str
    detail: str

    def __str__(self) -> str:
        return f"{self.path}: {self.detail}"


def between(one: Checkpoint, other: Checkpoint, ignore: Sequence[str] = ()) -> list[Difference]:
    """The differences of all items, the global generators included. Reads one item at a time."""
    found = [] if one.step == other.step else [Difference("step", f"{one.step} vs {other.step}")]
    first, second = stored(one).items, stored(other).items
    for name in {**first, **second}:
        if name == META_ITEM or is_ignored(name, ignore):
            continue
        if name not in first or name not in second:
            found.append(Difference(name, _presence(name in first)))
        elif _contents(first[name]) != _contents(second[name]):
            found += differences(one.load(name), other.load(name), name, ignore)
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


def differences(one: Any, other: Any, path: str = "", ignore: Sequence[str] = ()) -> Iterator[Difference]:
    """Compares types and bits, so NaN equals itself and 0.0 is not -0.0. Gives one entry for a whole sequence."""
    if is_ignored(path, ignore):
        return
    if type(one) is not type(other):
        yield Difference(path, f"{_brief(one)} ({type(one).__name__}) vs {_brief(other)} ({type(other).__name__})")
    elif is_array(one) and is_array(other):
        if detail := _array_difference(one, other):
            yield Difference(path, detail)
    elif generators.kind_of(one):
        if any(differences(generators.state_of(one), generators.state_of(other))):
            yield Difference(path, "the generators are in different states")
    elif (fields := _fields(one)) is not None:
        others = _fields(other) or {}
        for key in {**fields, **others}:
            inner = nodes.join(path, key)
            if key in fields and key in others:
                yield from () if is_clock(key, fields) else differences(fields[key], others[key], inner, ignore)
            elif not is_ignored(inner, ignore):
                yield Difference(inner, _presence(key in fields))
    elif isinstance(one, list | tuple | deque | np.ndarray):
        yield from _sequence_differences(one, other, path, ignore)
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


def _sequence_differences(one: Any, other: Any, path: str, ignore: Sequence[str]) -> Iterator[Difference]:
    if isinstance(one, np.ndarray):
        one, other = list(one.flat), list(other.flat)
    if len(one) != len(other):
        yield Difference(path, f"length {len(one)} vs {len(other)}")
        return
    for index, pair in enumerate(zip(one, other, strict=True)):
        if found := list(differences(*pair, nodes.join(path, index), ignore)):
            yield from found
            return


def _array_difference(one: Any, other: Any) -> str | None:
    first, second = leaf_of(one), leaf_of(other)
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return f"{first.dtype} {first.shape} vs {second.dtype} {second.shape}"
    if not first.nbytes:
        return None
    size, count, position = first.itemsize, 0, None
    stride = max(1, _CHUNK_BYTES // size) * size
    for start in range(0, first.nbytes, stride):
        left, right = np.empty((2, min(stride, first.nbytes - start)), np.uint8)
        first.read(start, left)
        second.read(start, right)
        if not np.array_equal(left, right):
            unequal = (left != right).reshape(-1, size).any(axis=1)
            count += int(unequal.sum())
            position = start // size + int(unequal.argmax()) if position is None else position
    if position is None:
        return None
    index = tuple(map(int, np.unravel_index(position, first.shape)))
    shown = f"{_element(one, index)} vs {_element(other, index)}"
    total = first.nbytes // size
    return shown if total == 1 else f"{shown} at {list(index)}; {count} of {total} elements differ"


def _element(array: Any, index: tuple[int, ...]) -> str:
    element = array[index]
    if is_tensor(element):
        return str(
            np.float32(element.item()) if element.is_floating_point() and element.itemsize <= 4 else element.item()
        )
    return str(element)


def _bits(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    return struct.pack("<dd", value.real, value.imag) if isinstance(value, float | complex) else value


def _brief(value: Any) -> str:
    text = " ".join((str(value) if isinstance(value, np.generic) else repr(value)).split())
    return text if len(text) <= 40 else f"{text[:37]}..."


def _presence(in_first: bool) -> str:
    return "present vs missing" if in_first else "missing vs present"
