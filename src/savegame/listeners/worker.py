"""A listener's slow work on checkpoints, done in the background."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from savegame.loop.background import Background
from savegame.loop.deadline import Deadline
from savegame.run import Checkpoint

log = logging.getLogger("savegame")


class _LeasedJob(NamedTuple):
    """A job that has not begun, with the lease that keeps its checkpoint from retention."""

    run: Callable[[], None]
    lease: ExitStack
    replaces: Hashable


class Worker:
    """A `Background` whose jobs may each lease a checkpoint, and can be dropped until they begin.

    Make it in the listener's `opened`: no thread can be started once the interpreter is exiting.
    """

    def __init__(self, name: str, on_error: Callable[[Exception], None] | None = None) -> None:
        self._on_error = on_error or (lambda error: log.warning("%s failed: %s", name, error))
        self._waiting: dict[int, _LeasedJob] = {}  # by ticket. The background skips a ticket that is no longer here.
        self._tickets = itertools.count()
        self._lock = threading.RLock()
        self._stopped = False
        self._background = Background(f"savegame-{name}")

    def submit(
        self, job: Callable[[], None], checkpoint: Checkpoint | None = None, *, replaces: Hashable = None
    ) -> None:
        """Queue a job, and keep `checkpoint` from retention until it is over.

        A waiting job that was submitted with the same `replaces` is dropped, so slow work skips to the newest.
        """
        lease = ExitStack()
        if checkpoint is not None:
            lease.enter_context(checkpoint.lease())
        with self._lock:
            stale = self._take(lambda earlier: replaces is not None and earlier.replaces == replaces)
            ticket = next(self._tickets)
            self._waiting[ticket] = _LeasedJob(job, lease, replaces)
            self._background.submit(partial(self._run, ticket))
        for dropped in stale:
            dropped.lease.close()

    @property
    def waiting(self) -> int:
        """The number of jobs that have not begun."""
        return len(self._waiting)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until all jobs are over. Return False on a timeout."""
        return self._background.wait(timeout)

    def stop(self, deadline: Deadline) -> bool:
        """Wait, then drop the jobs that have not begun and let the thread end. Return True if all jobs were over."""
        finished = deadline.wait(self.wait)
        self._stopped = True
        for dropped in self._take(lambda job: True):
            dropped.lease.close()
        self._background.stop()
        return finished

    def _take(self, is_chosen: Callable[[_LeasedJob], bool]) -> list[_LeasedJob]:
        """Remove the chosen jobs from the queue, and return them."""
        with self._lock:
            tickets = [ticket for ticket, job in self._waiting.items() if is_chosen(job)]
            return [self._waiting.pop(ticket) for ticket in tickets]

    def _run(self, ticket: int) -> None:
        with self._lock:
            job = self._waiting.pop(ticket, None)
        if job is None:
            return
        try:
            with job.lease:
                job.run()
        except Exception as error:
            if not self._stopped:  # or else nobody waits for it, and its run may be closed
                self._on_error(error)
