"""Keeps a copy of a run in an object store, and brings it back on a new machine."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from savegame.errors import CheckpointNotFoundError, MirrorError
from savegame.listeners.mirror import download
from savegame.listeners.mirror.upload import Uploader
from savegame.loop.events import Hooks, Listener, Start, hooks_of
from savegame.policy import quantities
from savegame.run import Checkpoint, Run
from savegame.store.bucket import Bucket
from savegame.store.remote import Remote

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0


class Mirror(Listener):
    """Uploads commits in the background, and lets `resume()` find them where the local disk does not have them.

    `timeout` bounds how long closing waits for the uploads. `options` go to `obstore.store.from_url`.
    """

    def __init__(self, url: str, *, timeout: float | str | timedelta = "5min", **options: Any) -> None:
        if isinstance(timeout, int | float):
            timeout = timedelta(seconds=timeout)
        self._timeout = quantities.seconds(timeout, "timeout")
        self._bucket = Bucket(url, options)
        self.url = self._bucket.url
        self._session: _Session | None = None

    def opened(self, run: Run, alert: Callable[[str, str], None]) -> None:
        self._session = _Session(run, Remote(self._bucket), alert)

    def _fetch(self, directory: Path) -> bool:
        assert self._session
        return download.catch_up(self._bucket, directory, self._session.alert)

    def resumed(self, start: Start) -> None:
        if self._session and start.report:  # the last process may have died before its upload
            self._session.ask()

    def committed(self, checkpoint: Checkpoint) -> None:
        if self._session:
            self._session.ask()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the store has caught up with the commits so far, within `timeout` seconds."""
        return self._session is None or self._session.wait(timeout)

    def closed(self) -> None:
        session, self._session = self._session, None
        if session and not session.finish(self._timeout):
            waited = quantities.format_duration(self._timeout)
            session.alert("mirror", f"{self.url} has not caught up after {waited}. It lacks the newest changes.")

    def __repr__(self) -> str:
        return f"Mirror({self.url!r})"


@hooks_of.register
def _hooks(mirror: Mirror) -> Hooks:
    return Hooks(fetch=mirror._fetch)


class _Session:
    """The thread that works for one Checkpointer. However many commits it has missed, it starts from the newest."""

    def __init__(self, run: Run, remote: Remote, alert: Callable[[str, str], None]) -> None:
        self.alert = alert
        self._stopped = threading.Event()
        self._uploader = Uploader(Run(run.directory), remote, alert, self._stopped)
        self._changed = threading.Condition()
        self._asked = self._served = 0
        self._retry_at = 0.0
        self._longest_pause = _LONGEST_PAUSE_SECONDS
        threading.Thread(target=self._serve, name="savegame-mirror", daemon=True).start()

    def ask(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def wait(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._served == self._asked, timeout)

    def finish(self, timeout: float) -> bool:
        with self._changed:
            self._retry_at, self._longest_pause = 0.0, 2 * _FIRST_PAUSE_SECONDS
            self._changed.notify_all()
        if self._asked and self._uploader.marks_changed():
            self.ask()
        try:
            return self.wait(timeout)
        finally:
            self._stopped.set()
            self.ask()

    def _next(self) -> int | None:
        with self._changed:
            while not self._stopped.is_set():
                pause = self._retry_at - time.monotonic()
                if self._served < self._asked and pause <= 0:
                    return self._asked
                self._changed.wait(pause if pause > 0 else None)
        return None

    def _serve(self) -> None:
        pause = 0.0
        while (asked := self._next()) is not None:
            try:
                while not self._uploader.step():
                    pass
            except Exception as error:
                if self._stopped.is_set():
                    return
                overtaken = isinstance(error, CheckpointNotFoundError) and asked < self._asked
                if not overtaken:
                    if not pause:
                        reason = error if isinstance(error, MirrorError) else f"Mirroring failed: {error!r}"
                        self.alert("mirror", f"{str(reason).rstrip('.')}. Training goes on, and the mirror retries.")
                    pause = min(2 * pause or _FIRST_PAUSE_SECONDS, self._longest_pause)
                    self._retry_at = time.monotonic() + pause
            else:
                pause = 0.0
                with self._changed:
                    self._served = asked
                    self._changed.notify_all()
