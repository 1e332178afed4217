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

    def submit(self, job: Callable[[], None]) -> None:
        done = threading.Event()
        self._jobs.put((job, done))
        self._done = done

    def wait(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("A listener cannot save, wait or close from `committed`: the save is waiting for it.")
        self._done.wait()

    def stop(self) -> None:
        self._jobs.put(None)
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
