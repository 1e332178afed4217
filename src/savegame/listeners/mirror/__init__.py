"""Keeps a copy of a run in an object store, and brings it back on a new machine."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from savegame.listeners.mirror import download
from savegame.listeners.mirror.background import BackgroundUpload
from savegame.listeners.mirror.ownership import Ownership
from savegame.loop.deadline import Deadline
from savegame.loop.events import Hooks, Listener, Start, hooks_of
from savegame.policy import quantities
from savegame.policy.clock import RunClock
from savegame.run import Checkpoint, Run
from savegame.store.bucket import Bucket


class Mirror(Listener):
    """A listener that uploads commits in the background. `resume()` finds them where the local disk lacks them.

    Args:
        url: A prefix that belongs to this run alone, such as "s3://bucket/runs/ant".
        timeout: How long closing waits for the uploads, and a download for a store that has stopped answering.
        **options: Passed to `obstore.store.from_url`, such as `endpoint` or `region`.
    """

    def __init__(self, url: str, *, timeout: float | str | timedelta = "5min", **options: Any) -> None:
        if isinstance(timeout, int | float):
            timeout = timedelta(seconds=timeout)
        self._timeout = quantities.seconds(timeout, "timeout")
        self._bucket = Bucket(url, options)
        self.url = self._bucket.url
        self._upload: BackgroundUpload | None = None
        self._deadline = Deadline.never()

    def _attach(self, deadline: Deadline, clock: RunClock) -> None:
        self._deadline = deadline

    def opened(self, run: Run, alert: Callable[[str, str], None]) -> None:
        self._alert, self._ownership = alert, Ownership()
        self._upload = BackgroundUpload(run.directory, self._bucket, self._ownership, alert)

    def _fetch(self, directory: Path) -> bool:
        return download.catch_up(self._bucket, directory, self._ownership, self._alert, self._timeout)

    def resumed(self, start: Start) -> None:
        if self._upload and start.report:  # the last process may have died before its upload
            self._upload.ask()

    def committed(self, checkpoint: Checkpoint) -> None:
        if self._upload:
            self._upload.ask()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for the store to catch up with the commits so far. Return True if it has.

        This returns False at once if the store is not this run's to write, as when another process has taken it over.
        """
        return self._upload is None or self._upload.wait(timeout)

    def closed(self) -> None:
        upload, self._upload = self._upload, None
        if upload:
            upload.finish(self._timeout, self._deadline)

    def __repr__(self) -> str:
        return f"Mirror({self.url!r})"


@hooks_of.register
def _hooks(mirror: Mirror) -> Hooks:
    return Hooks(attach=mirror._attach, fetch=mirror._fetch)
