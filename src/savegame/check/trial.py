"""What a check records of one run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from savegame.check import weights
from savegame.check.walk import Live
from savegame.check.weights import WeightDigests
from savegame.run import Checkpoint


@dataclass
class Moment:
    """The fingerprints of a run's live values and of its weights at one time."""

    live: Live
    weights: WeightDigests


@dataclass
class Point(Moment):
    """A moment at which the run was saved."""

    checkpoint: Checkpoint


@dataclass
class Trial:
    """One run of the training under a check. A resumed run has its first point right after the restore."""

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
        """Return when the weights did not change: "before" this point, "after" it or "ever". None means a fair test."""
        paths, middle = weights.paths_of(self.start.weights, ignore), self.points[at].weights
        before = not paths or weights.have_changed(paths, self.start.weights, middle)
        after = not paths or any(
            weights.have_changed(paths, middle, point.weights) for count, point in self.points.items() if count > at
        )
        if before:
            return None if after else "after"
        return "before" if after else "ever"
