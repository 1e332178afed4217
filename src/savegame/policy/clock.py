"""The time of day, for records that are put in order by it."""

from __future__ import annotations

import time

_TICK_SECONDS = 1e-6


class RunClock:
    """A clock of which each reading is later than all before. If the system's steps back, this one waits for it."""

    def __init__(self) -> None:
        self.last = 0.0

    def now(self) -> float:
        self.last = now = max(time.time(), self.last + _TICK_SECONDS)
        return now

    def pass_by(self, moment: float) -> None:
        """Make later readings come after `moment`, which may be from a machine whose clock was ahead."""
        self.last = max(self.last, moment)
