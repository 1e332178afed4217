"""Tells whether a function of the script is what it was at another start, without calling it."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from savegame.state.objects.bytecode import words_in
from savegame.state.objects.lineage import package

_WIDEST = 100
_DEEPEST = 12
_MOST_CALLS = 3  # a function, its helper, and that one's


def fingerprint(value: Any) -> str:
    """Return a hash of the code in `value`, and of the numbers and names that this code reads."""
    found = xxhash.xxh3_64()
    seen: dict[tuple[int, tuple[str, ...]], Any] = {}  # it holds each value, so that no other gets its `id`
    stack: list[tuple[Any, tuple[str, ...], int, int]] = [(value, (), 0, 0)]
    while stack:
        value, words, depth, calls = stack.pop()
        if (data := _as_bytes(value)) is not None:
            found.update(data + b";")
        elif depth < _DEEPEST and (id(value), words) not in seen:
            seen[id(value), words] = value
            if type(value) is types.FunctionType:
                words, calls = tuple(words_in(value.__code__)), calls + 1
            elif type(value) is types.MethodType and type(value.__func__) is types.FunctionType:
                words = tuple(words_in(value.__func__.__code__))
            if calls <= _MOST_CALLS:
                stack += ((one, words, depth + 1, calls) for one in _parts(value, words))
    return found.hexdigest()


def _as_bytes(value: Any) -> bytes | None:
    cls = type(value)
    if cls in (bool, int, float, str):
        return ascii(hex(value) if cls is int else value).encode()
    if (cls is np.ndarray or issubclass(cls, np.generic)) and value.dtype.kind in "biuf":
        return xxhash.xxh3_64_digest(np.ascontiguousarray(value).view(np.uint8).data) if value.size else b""
    return value if cls is bytes else None


def _parts(value: Any, words: tuple[str, ...]) -> list[Any]:
    """Return the values that count towards this one's hash. Of an object or a dict, only those named in `words` do."""
    cls = type(value)
    if cls is types.FunctionType:
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [value.__code__, *defaults, *_closed_over(value), *map(value.__globals__.get, words)]
    if cls is types.CodeType:
        return [value.co_code, *value.co_names, *value.co_consts]
    if cls is types.MethodType:
        return [value.__func__, value.__self__]
    if cls is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if issubclass(cls, list | tuple):
        return list(value[:_WIDEST])
    if issubclass(cls, dict):
        return [dict.get(value, word) for word in words]
    names = ("_content", "_val") if package(cls) == "omegaconf" else words
    return [_attribute(value, name) for name in names]


def _closed_over(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def _attribute(value: Any, name: str) -> Any:
    found = inspect.getattr_static(value, name, None)
    with suppress(AttributeError, TypeError):
        return found.__get__(value) if type(found) is types.MemberDescriptorType else found  # a slot
    return None
