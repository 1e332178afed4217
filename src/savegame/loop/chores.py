"""A *chore* is work that the training thread does between saves."""

from __future__ import annotations

import math
from collections.abc import Callable

Chore = Callable[[float], float]  # takes the time, and returns when it wants to run again


class Chores:
    """The chores that are waiting. Each is done by the first call of `step` from its time on, by `monotonic`."""

    def __init__(self) -> None:
        self.due = math.inf
        self._times: dict[Chore, float] = {}

    def add(self, chore: Chore, time: float) -> None:
        """Plan a chore for this time, in place of any earlier plan for it."""
        self._times[chore] = time
        self.due = min(self._times.values())

    def do(self, now: float) -> None:
        if now >= self.due:
            for chore in [chore for chore, time in self._times.items() if now >= time]:
                self.add(chore, math.inf)  # for good, if it raises
                self.add(chore, chore(now))
