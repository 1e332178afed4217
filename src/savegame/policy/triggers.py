"""When a save is due."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from savegame.policy import quantities

AUTO_SHARE = 0.01  # of wall time that "auto" lets saves stall training
AUTO_BUSY_SHARE = 0.1  # of wall time that it lets the writer work
AUTO_MIN_SECONDS = 1.0


def next_multiple(step: int, interval: int) -> int:
    return (step // interval + 1) * interval


@dataclass(frozen=True)
class Triggers:
    """When a run saves: at multiples of each of `steps`, after `seconds`, by its costs if `auto`, and at `total`."""

    steps: tuple[int, ...] = ()
    seconds: float = math.inf
    auto: bool = False
    total: int | None = None

    @classmethod
    def parse(cls, every: Any, total: Any = None) -> Triggers:
        several = isinstance(every, Sequence) and not isinstance(every, str)
        steps, seconds, auto = list[int](), math.inf, False
        for trigger in () if every is None else every if several else [every]:
            if isinstance(trigger, str) and trigger.strip().lower() == "auto":
                auto = True
            elif isinstance(trigger, str | timedelta):
                seconds = min(seconds, quantities.seconds(trigger, "every"))
            else:
                steps.append(quantities.count(trigger, "every"))
        return cls(tuple(steps), seconds, auto, None if total is None else quantities.count(total, "total"))

    def and_every(self, steps: int | None) -> Triggers:
        return replace(self, steps=(*self.steps, steps)) if steps else self

    def due_step(self, after: int) -> float:
        """Return the lowest step past `after` at which a step trigger fires. Reaching or jumping over it both count."""
        due = [next_multiple(after, interval) for interval in self.steps]
        if self.total is not None and after < self.total:
            due.append(self.total)
        return min(due, default=math.inf)

    def is_final(self, before: int, step: int) -> bool:
        """Return True if the move from `before` to `step` reaches the total."""
        return self.total is not None and before < self.total <= step

    def interval(self, stall_seconds: float = 0, write_seconds: float = 0) -> float:
        """Return the seconds from a save with these costs until a time trigger fires."""
        if not self.auto:
            return self.seconds
        return min(self.seconds, max(AUTO_MIN_SECONDS, stall_seconds / AUTO_SHARE, write_seconds / AUTO_BUSY_SHARE))
