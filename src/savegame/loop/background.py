"""The background worker: a thread that runs jobs one at a time, in order."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable
from time import monotonic

log = logging.getLogger("savegame")


class Background:
    """A thread with a queue of jobs.

    It is a daemon, so that it is still running when the exit handlers come to wait for it. Make it early: no thread can
    be started once the interpreter is exiting.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], threading.Event] | None] = queue.SimpleQueue()
        self._last_done = threading.Event()  # of the job that was submitted last
        self._last_done.set()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], None]) -> threading.Event:
        """Queue a job, and return an event that is set when it is over."""
        done = threading.Event()
        self._jobs.put((job, done))
        self._last_done = done
        return done

    @property
    def is_current(self) -> bool:
        """True if the caller is on this thread."""
        return threading.current_thread() is self._thread

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until no job is left, counting those that are submitted meanwhile. Return False on a timeout."""
        began = monotonic()
        while not (done := self._last_done).is_set():
            if not done.wait(None if timeout is None else began + timeout - monotonic()):
                return False
        return True

    def stop(self) -> None:
        """Let the thread end after its jobs. If it is still at work, do not wait for it."""
        self._jobs.put(None)
        if self._last_done.is_set():
            self._thread.join()

    def _serve(self) -> None:
        while entry := self._jobs.get():
            job, done = entry
            try:
                job()
            except BaseException:
                log.exception("Unexpected failure in the background")
            del job, entry  # the job may hold large arrays
            done.set()
