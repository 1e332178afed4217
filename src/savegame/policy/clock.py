"""The time of day, for records that are put in order by it."""

from __future__ import annotations

import time

_TICK_SECONDS = 1e-6


class RunClock:
    """Each reading is later than all before it. After the system's clock steps back, this one waits for it."""

    def __init__(self) -> None:
        self.last = 0.0

    def now(self) -> float:
        self.last = now = max(time.time(), self.last + _TICK_SECONDS)
        return now

    def pass_by(self, moment: float) -> None:
        """Later readings are after `moment`, which may be from a machine whose clock was ahead."""
        self.last = max(self.last, moment)
