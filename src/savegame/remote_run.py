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
    """One checkpoint in a mirror."""

    path: Any  # its URL

    def __init__(self, path: Any, *, _known: tuple[str, Manifest] | None = None, _run: RemoteRun | None = None) -> None:
        """Open it by its URL. `_known` is its manifest's name in the store and its head, from a listing."""
        url, _, name = path.rstrip("/").rpartition("/")
        self._run = _run or RemoteRun(url)
        self.path = f"{self._run.directory}/{name}"
        self._name = _known[0] if _known else self._run._remote.find(name)
        self.head = _known[1] if _known else self.manifest
        self.folder = RemoteFolder(self._run._remote, self._name)

    def read_manifest(self) -> Manifest:
        return self._run._remote.manifest(self._name)[0]

    def forget(self) -> None:
        self.folder = RemoteFolder(self._run._remote, self._name)  # it remembers the sizes
        super().forget()

    def mark(self, kind: str) -> str | None:
        return self._run.marks().get(self.key, {}).get(kind)

    def marking(self) -> NoReturn:
        raise SavegameError(f"{self.path} is in a mirror, which is only read. Mark the run's own checkpoint.")


class RemoteRun(StoredRun):
    """The run in a mirror."""

    directory: Any  # its URL

    def __init__(self, directory: Any) -> None:
        self._remote = Remote(Bucket(directory))
        self.directory = self._remote.bucket.url
        self.reported = set()
        self._names: dict[str, str] = {}  # of manifests, by key; an earlier listing may still be in use

    def scan_quietly(self) -> Listing:
        contents = self._remote.scan()
        self._names.update((saved.entry.key, saved.name) for saved in contents.stored)
        return contents.listing

    def open(self, entry: Entry) -> StoredCheckpoint:
        known = self._names[entry.key], entry.head
        return RemoteCheckpoint(f"{self.directory}/{entry.path.name}", _known=known, _run=self)

    def marks(self) -> dict[str, dict[str, str]]:
        return self._remote.index().marks
