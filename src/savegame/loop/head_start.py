"""Decides when the large arrays are written ahead of a run's first timed save."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

from savegame.snapshot.ahead import Ahead

log = logging.getLogger("savegame")

LEAST_BYTES = 64 << 20  # less is copied in a few milliseconds
_BYTES_PER_SECOND = 200e6  # of a slow disk
_LEAST_SHARE = 0.1  # of the time before the save, so that a long step does not skip the moment


class HeadStart:
    """A chore. It sizes the state halfway to the save, and starts late, so that little changes in between."""

    def __init__(
        self, began: float, due: float, look: Callable[[], Ahead | None], start: Callable[[Ahead], None]
    ) -> None:
        self.first_look = (began + due) / 2
        self._due, self._least_seconds = due, (due - began) * _LEAST_SHARE
        self._look, self._start = look, start

    def __call__(self, now: float) -> float:
        try:
            ahead = self._look() if now < self._due else None
        except Exception as error:  # the save will meet it too, and report it
            log.debug("Nothing is written ahead of the first save: %r", error)
            return math.inf
        if ahead is None or ahead.nbytes < LEAST_BYTES:
            return math.inf
        if now < (start := self._due - max(self._least_seconds, ahead.nbytes / _BYTES_PER_SECOND)):
            return start
        self._start(ahead)
        return math.inf
