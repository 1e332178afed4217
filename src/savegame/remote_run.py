"""A run in an object store, read like one on a disk. These are behind `Run(url)` and `Checkpoint(url)`."""

from __future__ import annotations

from typing import Any, NoReturn

from savegame.errors import SavegameError
from savegame.format.manifest import Manifest
from savegame.store.bucket import Bucket
from savegame.store.catalog import Entry, Listing
from savegame.store.remote import Remote, RemoteFolder
from savegame.store.stored import StoredCheckpoint, StoredRun


class RemoteCheckpoint(StoredCheckpoint):
    path: Any  # its URL

    def __init__(self, path: Any, *, _head: Manifest | None = None, _run: RemoteRun | None = None) -> None:
        url, _, self._name = path.rstrip("/").rpartition("/")
        self._run = _run or RemoteRun(url)
        self.path = f"{self._run.directory}/{self._name}"
        self.head = _head or self.manifest
        self.folder = RemoteFolder(self._run._remote.bucket, self._name)

    def read_manifest(self) -> Manifest:
        return self._run._remote.manifest(self._name)[0]

    def forget(self) -> None:
        self.folder = RemoteFolder(self._run._remote.bucket, self._name)  # it remembers the sizes
        super().forget()

    def mark(self, kind: str) -> str | None:
        return self._run.marks().get(self.key, {}).get(kind)

    def marking(self) -> NoReturn:
        raise SavegameError(f"{self.path} is in a mirror, which is only read. Mark the run's own checkpoint.")


class RemoteRun(StoredRun):
    directory: Any  # its URL

    def __init__(self, directory: Any) -> None:
        self._remote = Remote(Bucket(directory))
        self.directory = self._remote.bucket.url
        self.reported = set()

    def scan_quietly(self) -> Listing:
        return self._remote.scan()

    def open(self, entry: Entry) -> StoredCheckpoint:
        return RemoteCheckpoint(f"{self.directory}/{entry.path.name}", _head=entry.head, _run=self)

    def marks(self) -> dict[str, dict[str, str]]:
        return self._remote.marks()
