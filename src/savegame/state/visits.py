"""What one capture has met: it gives each object its id, and remembers where it was seen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import Leaf
from savegame.state.handlers.base import Handler, Scope

ID_BITS = 40  # a number is an item's position in the capture, and then this many bits of the id in that item


class InTuple(str):
    """The path of a tuple's element. A tuple is saved wherever it is met, yet it holds each element only once."""

    slot: tuple[int, Any]


def path_in(holder: Any, path: str, key: Any) -> str:
    if not isinstance(holder, tuple):
        return f"{path}.{key}"
    found = InTuple(f"{path}.{key}")
    found.slot = id(holder), key
    return found


class Visit(NamedTuple):
    """One reference to a mutable object."""

    value: Any
    number: int
    path: str
    scope: Scope
    defines: bool  # its node is here, and no reference to it
    handler: Handler | None = None


class RowVisit(NamedTuple):
    """References to the mutable rows of a column. `rows` is the only list of them that the capture keeps."""

    rows: list[Any]
    ids: np.ndarray  # the `id` of each
    numbers: np.ndarray
    label: Callable[[int], str]  # a row's path
    scope: Scope


class Span(NamedTuple):
    """Where arrays of one layout lie in memory. Their numbers count up from `number`."""

    like: Leaf
    number: int
    addresses: np.ndarray
    ordered: np.ndarray  # the same, sorted


@dataclass
class Visits:
    numbers: dict[Any, int] = field(default_factory=dict)  # by a key for each object; all of those are kept alive
    singles: list[Visit] = field(default_factory=list)
    rows: list[RowVisit] = field(default_factory=list)
    arrays: list[tuple[Leaf, int]] = field(default_factory=list)  # with their numbers
    spans: list[Span] = field(default_factory=list)
    code: list[tuple[str, str, Any]] = field(default_factory=list)  # path, name and value
    classes: set[type] = field(default_factory=set)

    def _lists(self) -> tuple[list[Any], ...]:
        return self.singles, self.rows, self.arrays, self.spans, self.code

    def mark(self) -> tuple[int, ...]:
        return len(self.numbers), *map(len, self._lists())

    def rewind(self, mark: tuple[int, ...]) -> None:
        """Forget what was met since `mark`."""
        while len(self.numbers) > mark[0]:
            self.numbers.popitem()
        for found, length in zip(self._lists(), mark[1:], strict=True):
            del found[length:]


def split(number: int) -> tuple[int, int]:
    """The item's position, and the id."""
    return number >> ID_BITS, number & (1 << ID_BITS) - 1
