"""Keeps a copy of a run in an object store, and brings it back on a new machine.

A profile of `~/.aws` also supplies its `region` and `endpoint_url`, unless the options or the environment give them. If
the keys come from those, a profile is read only when `AWS_PROFILE` names it. Credentials never appear in manifests,
errors or logs.

Each file is verified as it is read, so local damage does not spread. Pins and late scores are uploaded with the next
commit, or at the close. When a dead store answers again, the newest commit goes first. The best, pinned, held and
`keep_every` checkpoints follow, and the rest are skipped. If the store denies deletes, there is one alert, and old
files stay. If it holds another run, or newer commits than the local ones, there is an alert and it is left alone.

A resume waits 30 s for a store that does not answer, or 10 s if the disk has checkpoints. A resume needs only the right
to read. It downloads the newest usable checkpoint, the best ones, the held ones and the ends of phases, and logs its
progress every 10 s. Older pinned and `keep_every` checkpoints stay in the store. To give one of those up, delete its
file in `manifests/`.

A request that gets a 503 or loses its connection is repeated, with a warning. A resume keeps trying for `timeout`, but
for at least 10 s, and readers keep trying for 5 minutes. If a download fails or is killed, the finished files stay in
the run's `.download/` folder. The next `resume()` verifies them and uses them.

A damaged file in the store is moved to `damaged/`, and the resume passes over the checkpoints that need it. If it is
the local checkpoints that are damaged, move the run's directory aside and start again.

A job that resumes and closes without saving hands the mirror back, but not if it is killed. A `file://` folder must
exist, so that a disk that is not mounted does not look like an empty mirror. It needs hard links to keep two writers
apart, and its writes are not synced. A forked child's requests go through helper processes, so its options must be
picklable.
"""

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
