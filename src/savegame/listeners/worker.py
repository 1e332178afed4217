"""A thread for a listener's slow work on checkpoints."""

from __future__ import annotations

import collections
import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack

from savegame.loop.deadline import Deadline
from savegame.run import Checkpoint

log = logging.getLogger("savegame")


class Worker:
    """Runs jobs in order, and keeps each one's checkpoint from retention until the job is over."""

    def __init__(self, name: str, on_error: Callable[[Exception], None] | None = None) -> None:
        """Make it in `opened`: no thread can be started once the interpreter is exiting."""
        self._on_error = on_error or (lambda error: log.warning("%s failed: %s", name, error))
        self._jobs: collections.deque[tuple[Hashable, Callable[[], None], ExitStack]] = collections.deque()
        self._changed = threading.Condition()
        self._working = False
        self._stopping = False
        threading.Thread(target=self._serve, name=f"savegame-{name}", daemon=True).start()

    def submit(
        self, job: Callable[[], None], checkpoint: Checkpoint | None = None, *, replaces: Hashable = None
    ) -> None:
        """A waiting job that was submitted with the same `replaces` is dropped, so slow work skips to the newest."""
        lease = ExitStack()
        if checkpoint is not None:
            lease.enter_context(checkpoint.lease())
        with self._changed:
            stale = [entry for entry in self._jobs if replaces is not None and entry[0] == replaces]
            for entry in stale:
                self._jobs.remove(entry)
            self._jobs.append((replaces, job, lease))
            self._changed.notify_all()
        for _, _, held in stale:
            held.close()

    @property
    def waiting(self) -> int:
        return len(self._jobs)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether all jobs were over in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._jobs and not self._working, timeout)

    def stop(self, deadline: Deadline | None = None) -> bool:
        """Wait, then drop whatever has not begun and let the thread end. Returns whether all jobs were over."""
        finished = deadline.wait(self.wait) if deadline else self.wait()
        with self._changed:
            dropped, self._stopping = list(self._jobs), True
            self._jobs.clear()
            self._changed.notify_all()
        for _, _, held in dropped:
            held.close()
        return finished

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._working = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._jobs or self._stopping)
                if not self._jobs:
                    return
                _, job, lease = self._jobs.popleft()
                self._working = True
            try:
                with lease:
                    job()
            except Exception as error:
                if not self._stopping:  # or else nobody waits for it, and its run may be closed
                    self._on_error(error)
            del job
