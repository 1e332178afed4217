"""Writes the large arrays ahead of a run's first timed save, so that the save finds most of them on the disk."""

from __future__ import annotations

import logging
import math
import threading
from pathlib import Path

from savegame.loop.background import Background
from savegame.loop.chores import Chores
from savegame.snapshot.ahead import Ahead
from savegame.snapshot.writer import Writer
from savegame.state.tracker import Tracker
from savegame.store import collector, durable

log = logging.getLogger("savegame")

LEAST_BYTES = 64 << 20  # less is copied in a few milliseconds
_BYTES_PER_SECOND = 200e6  # of a slow disk
_LEAST_SHARE = 0.1  # of the time before the save, so that a long step does not skip the moment


class HeadStart:
    """The chore that writes ahead, with the writer and the thread that the saves use.

    It sizes the state halfway to the save, and starts late, so that little changes in between.
    """

    _tracker: Tracker
    _due: float
    _least_seconds: float

    def __init__(self, directory: Path, writer: Writer, background: Background) -> None:
        self._directory = directory
        self._writer = writer
        self._background = background
        self._interrupted = threading.Event()

    def schedule(self, chores: Chores, tracker: Tracker, now: float, due: float) -> None:
        """Plan to write ahead of the save that is `due`. Times are by `monotonic`."""
        self._tracker = tracker
        self._due = due
        self._least_seconds = (due - now) * _LEAST_SHARE
        chores.add(self._start_if_time, (now + due) / 2)

    def interrupt(self) -> None:
        """Stop writing ahead, because something waits for the background."""
        self._interrupted.set()

    def _start_if_time(self, now: float) -> float:
        """Start writing if the save is near enough. Return when to be called again."""
        ahead = self._look() if now < self._due else None
        if ahead is None or ahead.nbytes < LEAST_BYTES:
            return math.inf
        start = self._due - max(self._least_seconds, ahead.nbytes / _BYTES_PER_SECOND)
        if now < start:
            return start
        folder = durable.hidden_sibling(self._directory / "ahead", "writing")
        self._interrupted.clear()
        self._background.submit(lambda: self._writer.write_ahead(ahead, folder, self._interrupted.is_set))
        return math.inf

    def _look(self) -> Ahead | None:
        """Return what could be written ahead now, or None once a save has begun."""
        if self._writer.has_base or not self._background.wait(0):
            return None
        try:
            with collector.paused():
                return Ahead(self._tracker.rehearse())
        except Exception as error:  # the save will meet it too, and report it
            log.debug("Nothing is written ahead of the first save: %r", error)
            return None
