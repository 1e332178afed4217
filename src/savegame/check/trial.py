"""What a check records of one run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from savegame.check import weights
from savegame.check.walk import Live
from savegame.check.weights import Weights
from savegame.run import Checkpoint


@dataclass
class Moment:
    live: Live
    weights: Weights


@dataclass
class Point(Moment):
    checkpoint: Checkpoint


@dataclass
class Trial:
    """A resumed run has its first point right after the restore."""

    start: Moment
    points: dict[int, Point]  # by the number of safe points since the start of training, in order
    inexact: list[str] = field(default_factory=list)
    rebound: dict[str, str] = field(default_factory=dict)  # variables that an item was made from, and the item
    earlier: list[Checkpoint] = field(default_factory=list)  # from before the points

    @property
    def last(self) -> Point:
        return self.points[max(self.points)]

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [*self.earlier, *(point.checkpoint for point in self.points.values())]

    def idle_side(self, at: int, ignore: Sequence[str]) -> str | None:
        """Whether the weights stood still "before" or "after" this point, or "ever". None if it is a fair test."""
        paths, middle = weights.paths_of(self.start.weights, ignore), self.points[at].weights
        before = not paths or weights.have_changed(paths, self.start.weights, middle)
        after = not paths or any(
            weights.have_changed(paths, middle, point.weights) for count, point in self.points.items() if count > at
        )
        if before:
            return None if after else "after"
        return "before" if after else "ever"
