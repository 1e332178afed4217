"""A thread that does one job at a time."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable

log = logging.getLogger("savegame")


class Background:
    """It is a daemon, so that it is still running when the exit handlers come to wait for it."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], threading.Event] | None] = queue.SimpleQueue()
        self._done = threading.Event()
        self._done.set()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], None]) -> threading.Event:
        """Returns an event that is set when the job is over."""
        done = threading.Event()
        self._jobs.put((job, done))
        self._done = done
        return done

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the last job was over in time."""
        return self._done.wait(timeout)

    def stop(self) -> None:
        """Let the thread end after its jobs. One that is still at work is not waited for."""
        self._jobs.put(None)
        if self._done.is_set():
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
