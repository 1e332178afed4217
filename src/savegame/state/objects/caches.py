"""Reads and refills the cache of a function under `functools.lru_cache`."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import types
from typing import Any

Call = tuple[tuple[Any, ...], dict[str, Any], Any]  # the arguments, the keywords and the result

CACHED: Any = type(functools.cache(len))
_HITS, _MISSES = 101, 103  # no other word of a cache has these values


def contents(function: Any) -> tuple[Any, ...]:
    """Return the key and the result of each call in turn, beginning with the one that would be dropped first."""
    held = [one for one in gc.get_referents(function) if one is not vars(function)]
    if function.cache_parameters()["maxsize"] is None:
        cache = next(one for one in held if type(one) is dict)
        return tuple(itertools.chain.from_iterable(cache.copy().items()))
    links = held[1:][: 3 * function.cache_info().currsize]  # after its class, each has a key, a result and a class
    return tuple(one for at, one in enumerate(links) if at % 3 < 2)


def calls_of(function: Any) -> list[Call]:
    found, is_typed = contents(function), function.cache_parameters()["typed"]
    return [(*_arguments(key, is_typed), result) for key, result in zip(found[::2], found[1::2], strict=True)]


def _arguments(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn the key of a cached call back into its arguments and keywords.

    A key is one number or text, or else the arguments, a mark, each keyword with its value, and all their types.
    """
    if type(key) is not tuple:
        return (key,), {}
    mark = next((at for at, one in enumerate(key) if type(one) is object), None)
    if mark is None:
        return key[: len(key) // 2] if is_typed else key, {}
    count = (len(key) - 2 * mark - 1) // 3 if is_typed else (len(key) - mark - 1) // 2
    pairs = key[mark + 1 : mark + 1 + 2 * count]
    return key[:mark], dict(zip(pairs[::2], pairs[1::2], strict=True))


def refill(function: Any, calls: list[Call]) -> None:
    """Make the calls again. Meanwhile the wrapped function has other code, which only hands the saved result over."""
    inner: types.FunctionType = function.__wrapped__
    code, defaults = inner.__code__, inner.__kwdefaults__
    function.cache_clear()
    inner.__code__ = _hand_over.__code__.replace(co_freevars=code.co_freevars)
    try:
        for arguments, keywords, result in calls:
            inner.__kwdefaults__ = {"saved_result": result}
            function(*arguments, **keywords)
    finally:
        inner.__code__, inner.__kwdefaults__ = code, defaults


def _words_of(function: Any) -> Any:
    return (ctypes.c_ssize_t * (CACHED.__basicsize__ // ctypes.sizeof(ctypes.c_ssize_t))).from_address(id(function))


def counts_of(function: Any) -> tuple[int, ...]:
    """Return the numbers of hits and of misses."""
    return tuple(function.cache_info()[:2])


def put_counts(function: Any, counts: tuple[int, ...]) -> None:
    """Write them to the object's memory, since no call sets them. A cache with known counts shows where they lie."""
    sample = functools.cache(abs)
    for number in (*range(_MISSES), *[0] * _HITS):
        sample(number)
    known, words = list(_words_of(sample)), _words_of(function)
    words[known.index(_HITS)], words[known.index(_MISSES)] = counts


def _hand_over(*arguments: Any, saved_result: Any, **keywords: Any) -> Any:
    return saved_result
