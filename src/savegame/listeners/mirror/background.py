"""The thread that uploads for one Checkpointer. Only it talks to the store, so its callers' waits are bounded."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from savegame.errors import MirrorError, SavegameError
from savegame.listeners.mirror.ownership import NotOursError, Ownership
from savegame.listeners.mirror.upload import Uploader
from savegame.loop.deadline import Deadline
from savegame.policy.quantities import format_duration
from savegame.store.bucket import Bucket
from savegame.store.remote import Remote

log = logging.getLogger("savegame")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_SWEEP_SECONDS = 60.0  # between sweeps, while the store is behind
_TIDYING_SECONDS = 10.0  # the most that closing waits for work that no checkpoint depends on


class BackgroundUpload:
    """The thread that brings the store up to date whenever it is asked.

    It is no `Background`, because it has no queue of jobs: however many commits it has missed, it starts from the
    newest, and after a failure it tries again by itself, with growing pauses.
    """

    def __init__(self, directory: Path, bucket: Bucket, owner: Ownership, alert: Callable[[str, str], None]) -> None:
        self._remote = Remote(bucket.with_patience(0))  # it retries by itself
        self._uploader = Uploader(directory, self._remote, owner, alert)
        self._owner = owner
        self._alert = alert
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._asked = self._served = 0
        self._marks_asked = 0
        self._closing = False
        self._marks_checked = False  # for the last time, after closing began
        self._refusal: str | None = None  # why the last request was not served, if the store is not ours
        self._sweep_failed = False
        self._swept_at = time.monotonic()
        self._pause, self._retry_at = 0.0, 0.0
        self._thread = threading.Thread(target=self._serve, name="savegame-mirror", daemon=True)
        self._thread.start()

    def ask(self) -> None:
        """Ask for the store to be brought up to date. This does not wait."""
        self._marks_asked = self._count_mark_changes()
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def _count_mark_changes(self) -> int:
        with suppress(OSError, SavegameError):  # the thread meets the same error, and reports it
            self._uploader.marks.refresh()
        return self._uploader.marks.changes

    def wait(self, timeout: float | None) -> bool:
        if os.getpid() != self._pid:
            raise SavegameError(
                "A Mirror uploads in the process of its Checkpointer, so a forked child cannot wait. Call wait() in "
                "the parent."
            )
        with self._changed:
            return self._changed.wait_for(lambda: self._served == self._asked, timeout) and not self._refusal

    def finish(self, timeout: float, deadline: Deadline) -> None:
        """Wait for the uploads and stop.

        This returns within `timeout` seconds and by the deadline, whatever the store does.
        """
        began, url = time.monotonic(), self._remote.bucket.url
        try:
            with self._changed:
                self._closing, self._retry_at = True, 0.0
                self._changed.notify_all()
            if deadline.wait_up_to(self._has_served_all, timeout):
                deadline.wait_up_to(self._has_ended, min(_TIDYING_SECONDS, began + timeout - time.monotonic()))
        finally:
            with self._changed:
                self._uploader.stopped.set()
                self._changed.notify_all()
        if self._refusal:
            log.warning("%s has not caught up. %s", url, self._refusal)
        elif self._served < self._asked:
            waited = format_duration(min(timeout, time.monotonic() - began))
            self._alert("mirror", f"{url} has not caught up after {waited}. It lacks the newest changes.")

    def _has_served_all(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._served == self._asked and self._marks_checked, timeout)

    def _has_ended(self, timeout: float) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while (asked := self._next()) is not None:
            if self._catch_up():
                with self._changed:
                    self._served = asked
                    self._changed.notify_all()
                self._sweep()
        if not self._uploader.stopped.is_set():
            with suppress(SavegameError):
                self._owner.give_back(self._remote)

    def _next(self) -> int | None:
        """Wait for work. Return the number of the request to serve, or None when it is time to end."""
        while not self._uploader.stopped.is_set():
            if self._closing and not self._marks_checked:
                if self._asked and self._count_mark_changes() != self._marks_asked:
                    self.ask()
                with self._changed:
                    self._marks_checked = True
                    self._changed.notify_all()
            with self._changed:
                pause = self._retry_at - time.monotonic()
                if self._served < self._asked and pause <= 0:
                    return self._asked
                if self._served == self._asked and self._marks_checked:
                    return None
                if self._closing == self._marks_checked and not self._uploader.stopped.is_set():
                    self._changed.wait(pause if pause > 0 else None)
        return None

    def _catch_up(self) -> bool:
        """Upload until the store is up to date or proves not to be ours. Return False if it is to be tried again."""
        try:
            while not self._uploader.step(hurry=self._closing):
                if not self._closing and time.monotonic() > self._swept_at + _SWEEP_SECONDS:
                    self._sweep()
        except NotOursError as error:
            if not self._refusal:
                self._alert("mirror", str(error))
            self._refusal = str(error)
        except Exception as error:
            if not (self._pause or self._uploader.stopped.is_set()):
                reason = error if isinstance(error, MirrorError) else f"Mirroring failed: {error!r}"
                self._alert("mirror", f"{str(reason).rstrip('.')}. Training goes on, and the mirror retries.")
            longest = 2 * _FIRST_PAUSE_SECONDS if self._closing else _LONGEST_PAUSE_SECONDS
            self._pause = min(2 * self._pause or _FIRST_PAUSE_SECONDS, longest)
            self._retry_at = time.monotonic() + self._pause
            return False
        else:
            self._refusal = None
        self._pause = 0.0
        return True

    def _sweep(self) -> None:
        self._swept_at = time.monotonic()
        try:
            self._uploader.sweep()
        except Exception as error:
            if not (self._sweep_failed or self._uploader.stopped.is_set()):
                self._alert(
                    "mirror",
                    f"{str(error).rstrip('.')}. Checkpoints are still mirrored, but the files of old ones stay in the "
                    "store until it allows them to be deleted.",
                )
            self._sweep_failed = True
