"""Dotted paths, such as `policy.head.weight`, and the patterns that users name them by."""

from __future__ import annotations

import fnmatch
from collections.abc import Container, Iterator
from typing import Any


def join(path: str, key: Any) -> str:
    """Return the path of `key` below `path`. Either may be empty."""
    return f"{path}.{key}" if path and key != "" else path or str(key)


def matches(path: str, pattern: str) -> bool:
    """Return True if the pattern names this path or one above it. Only `*` and `?` are special."""
    pattern = pattern.replace("[", "[[]")
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*")


def above(path: str) -> Iterator[str]:
    """Yield the paths above this one, nearest first: "a.b" and then "a" for "a.b.c"."""
    while path := path.rpartition(".")[0]:
        yield path


def top_of(path: str, among: Container[str]) -> str | None:
    """Return the shortest of `among` that is this path or lies above it."""
    return next((top for top in reversed([path, *above(path)]) if top in among), None)
