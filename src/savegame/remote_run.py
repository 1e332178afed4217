"""A run in an object store, read like one on a disk. `Run(url)` and `Checkpoint(url)` give these."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NoReturn

from savegame.errors import SavegameError
from savegame.format.manifest import Manifest
from savegame.run import Checkpoint, Run
from savegame.store.bucket import Bucket
from savegame.store.catalog import Entry, Listing
from savegame.store.remote import Remote, RemoteFolder


class RemoteCheckpoint(Checkpoint):
    path: Any  # its URL

    def __init__(self, path: Any, *, _head: Manifest | None = None, _run: RemoteRun | None = None) -> None:
        url, _, self._name = path.rstrip("/").rpartition("/")
        self._run = _run or RemoteRun(url)
        self.path = f"{self._run.directory}/{self._name}"
        self._head = _head or self._manifest
        self._folder = RemoteFolder(self._run._remote.bucket, self._name)

    @cached_property
    def _manifest(self) -> Manifest:
        return self._run._remote.manifest(self._name)[0]

    def verify(self) -> None:
        self._folder = RemoteFolder(self._run._remote.bucket, self._name)  # it remembers the sizes
        super().verify()

    def _mark(self, kind: str) -> str | None:
        return self._run._marks().get(self._key, {}).get(kind)

    def _marking(self) -> NoReturn:
        raise SavegameError(f"{self.path} is in a mirror, which is only read. Mark the run's own checkpoint.")


class RemoteRun(Run):
    directory: Any  # its URL

    def __init__(self, directory: Any) -> None:
        self._remote = Remote(Bucket(directory))
        self.directory = self._remote.bucket.url
        self._reported = set()

    def _list(self) -> Listing:
        return self._remote.scan()

    def _open(self, entry: Entry) -> Checkpoint:
        return RemoteCheckpoint(f"{self.directory}/{entry.path.name}", _head=entry.head, _run=self)

    def _marks(self) -> dict[str, dict[str, str]]:
        return self._remote.marks()
