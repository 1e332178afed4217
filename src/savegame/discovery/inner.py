"""`resumable` inside the loop of another, on the same directory."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from savegame.policy.triggers import Triggers

T = TypeVar("T")


class Outer(Protocol):
    checkpointer: Any

    def score(self, value: Any) -> None: ...

    def save_inside(self, frame: Any) -> None: ...


running: list[Outer] = []  # the innermost is last


class InnerLoop(Generic[T]):
    """Plain data, so that it is saved with the pass. It only adds saves after counts of its own passes."""

    def __init__(self, iterable: Iterable[T], triggers: Triggers, depth: int) -> None:
        self.iterable, self.iterator = iterable, None
        self.counts, self.done, self.depth = triggers.steps, -1, depth

    @property
    def checkpointer(self) -> Any:
        return running[self.depth].checkpointer

    @property
    def resumed(self) -> Any:
        return self.checkpointer.resumed

    def score(self, value: Any) -> None:
        running[self.depth].score(value)

    def __iter__(self) -> Iterator[T]:
        if self.iterator is None:
            self.iterator, self.iterable = iter(self.iterable), ()  # type: ignore[assignment]
        return self

    def __next__(self) -> T:
        item: T = next(self.iterator)  # type: ignore[call-overload]
        self.done += 1
        if self.done and any(self.done % count == 0 for count in self.counts):
            running[self.depth].save_inside(sys._getframe(1))
        return item
