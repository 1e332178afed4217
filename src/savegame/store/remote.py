"""Reads a run as it lies in an object store: an index, the manifests that it names, and their files by hash."""

from __future__ import annotations

import io
import logging
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, MirrorError
from savegame.format import limits, manifest
from savegame.format.manifest import Manifest
from savegame.format.specs import FileSpec
from savegame.store import parallel, remote_index
from savegame.store.bucket import Bucket
from savegame.store.catalog import Entry, Listing
from savegame.store.remote_index import Index, Marks

T = TypeVar("T")
log = logging.getLogger("savegame")

MANIFESTS, OBJECTS = "manifests", "objects"
MARKS = "marks"  # of the first layout
DAMAGED = "damaged"  # where what was found damaged is set aside
_FIRST_READ_BYTES, _MOST_READ_BYTES = 64 << 10, 16 << 20
_MARK_BYTES = 1 << 20
_MOST_LOOKS = 100


@dataclass(frozen=True)
class RemoteManifest:
    """One manifest in the store. The entry's path is only its folder's name."""

    name: str  # in `manifests/`
    entry: Entry
    hashes: frozenset[str]  # of the objects that it needs
    version: Any


@dataclass(frozen=True)
class RemoteContents:
    """What the store held at one moment."""

    index: Index
    stored: list[RemoteManifest]  # one for each of the listing's entries
    listing: Listing
    unreadable: dict[str, CorruptCheckpointError]  # by name in `manifests/`


@dataclass(frozen=True)
class Copy:
    """One upload of a file."""

    name: str  # in `objects/`
    generation: int
    size: int


class Remote:
    """A reader of one mirror, which also writes its index. It fetches no version of an object twice."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        # What was read last, by the name and version of its object.
        self._stored: dict[tuple[str, Any], RemoteManifest] = {}
        self._indexes: dict[tuple[int, Any], Index] = {}
        self._marks: dict[tuple[str, Any], str] = {}
        self._warned_of = 0

    def _settled(self, look: Callable[[], T]) -> T:
        """Return `look()`, repeated while it raises FileNotFoundError, which means that a writer has overtaken it."""
        for _ in range(_MOST_LOOKS):
            with suppress(FileNotFoundError):
                return look()
        raise MirrorError(
            f"{self.bucket.url} cannot be read: it keeps listing objects that it does not have. A mirror needs a "
            "store whose listings are up to date."
        )

    def index(self) -> Index:
        return self._settled(self._index)

    def _list_indexes(self) -> dict[int, tuple[int, Any]]:
        found = self.bucket.list(remote_index.FOLDER)
        return {number: found[name] for name in found if (number := remote_index.number_in(name))}

    def _check_newest(self, number: int) -> None:
        """Raise FileNotFoundError if this is no longer the newest index."""
        if max(self._list_indexes(), default=0) != number:
            raise FileNotFoundError(remote_index.key_of(number))

    def _index(self) -> Index:
        """Read the newest index, or make one up from the manifests if there is no good one."""
        found = self._list_indexes()
        newest = max(found, default=0)
        if found and (index := self._read_index(newest, *found[newest])):
            return index
        # The first layout has no index, and one may be damaged. Then every manifest counts.
        names = sorted(filter(remote_index.parse_manifest_name, self.bucket.list(MANIFESTS)))
        earlier = (self._read_index(number, *found[number]) for number in sorted(found, reverse=True)[1:])
        marks = next((index.marks for index in earlier if index), None)
        index = Index(newest, max(newest, 1), None, names, self._mark_files() if marks is None else marks)
        self._check_newest(newest)
        if newest > self._warned_of:
            self._warned_of = newest
            log.warning("%s/%s is damaged, so every manifest counts.", self.bucket.url, remote_index.key_of(newest))
        return index

    def _read_index(self, number: int, size: int, version: Any) -> Index | None:
        if known := self._indexes.get((number, version)):
            return known
        for _ in range(2):  # the damage may have been the download's
            data = self.bucket.get(remote_index.key_of(number), 0, min(size, limits.MANIFEST_BYTES))
            if index := remote_index.loads(data, number, self.bucket.url):
                self._indexes = {(number, version): index}
                return index
        return None

    def _mark_files(self) -> Marks:
        """Read the marks of the first layout, which has an object for each."""
        marks: Marks = {}
        known, self._marks = self._marks, {}
        for name, (size, version) in self.bucket.list(MARKS).items():
            text = known.get((name, version))
            if text is None:
                text = self.bucket.get(f"{MARKS}/{name}", 0, min(size, _MARK_BYTES)).decode(errors="replace")
            key, _, kind = name.partition(".")
            marks.setdefault(key, {})[kind] = self._marks[name, version] = text
        return marks

    def write_index(self, index: Index) -> bool:
        """Write an index. Return True if it is now the one that counts, and False if another writer was first."""
        key, data = remote_index.key_of(index.number), remote_index.dumps(index)
        if index.number == 1:
            guard = remote_index.GUARD_BYTES
            self.bucket.put(f"{MANIFESTS}/{remote_index.GUARD}", [guard], len(guard))
        self.bucket.create(key, data)
        # After a long pause the number may have been used and deleted, and so be free again.
        found = self._list_indexes()
        if max(found, default=0) != index.number:
            return False
        try:
            return self._read_index(index.number, *found[index.number]) == index
        except FileNotFoundError:
            return False

    def scan(self) -> RemoteContents:
        """Read the index and the manifests that it names."""
        return self._settled(self._scan)

    def _scan(self) -> RemoteContents:
        index, unreadable = self._index(), {}
        found = self.bucket.list(MANIFESTS) if index.manifests else {}
        present = [name for name in index.manifests if name in found]
        if len(present) < len(index.manifests):
            self._check_newest(index.number)  # if so, the user has deleted them

        def fetch(name: str) -> RemoteManifest | None:
            size, version = found[name]
            if (name, version) not in self._stored:
                try:
                    contents, _ = self._read_manifest(name, size)
                except CorruptCheckpointError as error:
                    unreadable[name] = error
                    return None
                entry = Entry(Path(_checkpoint_in(name)), replace(contents, items={}, ranks=[]))
                hashes = frozenset(file.hash for _, file in contents.files())
                self._stored[name, version] = RemoteManifest(name, entry, hashes, version)
            return self._stored[name, version]

        fetched = [manifest for manifest in parallel.run(fetch, present, parallel.IO_THREADS) if manifest]
        self._stored = {(manifest.name, manifest.version): manifest for manifest in fetched}
        # Without an index, two machines may each have left a commit of one number. The later one counts.
        fetched.sort(key=lambda manifest: (manifest.entry.head.commit, manifest.entry.head.time))
        stored = list({manifest.entry.head.commit: manifest for manifest in fetched}.values())
        listing = Listing(entries=[manifest.entry for manifest in stored])
        listing.unreadable = {Path(_checkpoint_in(name)): error for name, error in unreadable.items()}
        if stored:
            listing.run_id, listing.last_commit = stored[-1].entry.head.run_id, stored[-1].entry.head.commit
        return RemoteContents(index, stored, listing, unreadable)

    def _read_manifest(self, name: str, size: int = limits.MANIFEST_BYTES) -> tuple[Manifest, bytes]:
        def read() -> tuple[Manifest, bytes]:
            data = self.bucket.get(f"{MANIFESTS}/{name}", 0, min(size, limits.MANIFEST_BYTES))
            return manifest.loads(data, f"{self.bucket.url}/{_checkpoint_in(name)}"), data

        with suppress(CorruptCheckpointError):  # the damage may have been the download's
            return read()
        return read()

    def find(self, checkpoint: str) -> str:
        """Return the name of a checkpoint's manifest."""
        names = [name for name in self.index().manifests if _checkpoint_in(name) == checkpoint]
        if not names:
            raise CheckpointNotFoundError(f"{self.bucket.url}/{checkpoint} does not exist, or has been deleted.")
        return names[-1]

    def manifest(self, name: str) -> tuple[Manifest, bytes]:
        """Return a whole manifest, parsed and as it is stored."""
        try:
            return self._read_manifest(name)
        except FileNotFoundError:
            where = f"{self.bucket.url}/{_checkpoint_in(name)}"
            raise CheckpointNotFoundError(f"{where} does not exist, or has been deleted.") from None

    def objects(self) -> dict[str, Copy]:
        """Return the latest copy of each file, by hash. An earlier one may be about to be deleted."""
        found = self.bucket.list(OBJECTS)
        copies: dict[str, Copy] = {}
        for name, (size, _) in found.items():
            if parsed := remote_index.parse_object_name(name):
                hash, generation = parsed
                if hash not in copies or generation > copies[hash].generation:
                    copies[hash] = Copy(name, generation, size)
        return copies

    def set_aside(self, folder: str, name: str) -> None:
        """Move a damaged object to where no upload trusts it. A store that denies deletes keeps both."""
        with suppress(FileNotFoundError, MirrorError):
            self.bucket.rename(f"{folder}/{name}", f"{DAMAGED}/{name}")


def hashes_of(stored: Iterable[RemoteManifest]) -> frozenset[str]:
    """Return the hashes of all the objects that these manifests need."""
    return frozenset[str]().union(*(manifest.hashes for manifest in stored))


def _checkpoint_in(manifest_name: str) -> str:
    return manifest_name.partition(".")[0]


class RemoteFolder:
    """One checkpoint's files, for the reader."""

    def __init__(self, remote: Remote, manifest_name: str) -> None:
        self._remote = remote
        self._name = manifest_name
        self._copies: dict[str, Copy] | None = None
        self._locks: dict[int, threading.Lock] = {}  # by process, since a forked child may inherit one that is held

    def __str__(self) -> str:
        return f"{self._remote.bucket.url}/{_checkpoint_in(self._name)}"

    def copy_of(self, file: FileSpec) -> Copy:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._copies is None:  # one request for each thousand files
                self._copies = self._remote.objects()
        if file.hash not in self._copies:
            raise FileNotFoundError(file.path)
        return self._copies[file.hash]

    def size(self, file: FileSpec) -> int:
        return self.copy_of(file).size

    def open(self, file: FileSpec) -> Any:
        return _Object(self._remote.bucket, f"{OBJECTS}/{self.copy_of(file).name}", file)

    def exists(self) -> bool:
        return self._name in self._remote.index().manifests and self._name in self._remote.bucket.list(MANIFESTS)


class _Object(io.RawIOBase):
    """An object as a file. It reads ahead, but only a little at first where single tensors may be wanted."""

    def __init__(self, bucket: Bucket, key: str, file: FileSpec) -> None:
        self._bucket = bucket
        self._key = key
        self._file = file
        self._at = 0
        self._ahead = memoryview(b"")
        self._window = _FIRST_READ_BYTES if file.tensors else _MOST_READ_BYTES

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset != self._at:
            self._at, self._ahead, self._window = offset, memoryview(b""), _FIRST_READ_BYTES
        return offset

    def readinto(self, out: Any) -> int:
        if not self._ahead:
            stop = min(self._file.size, self._at + max(len(out), self._window))
            self._ahead = memoryview(self._bucket.get(self._key, self._at, stop))
            self._window = min(4 * self._window, _MOST_READ_BYTES)
        count = min(len(out), len(self._ahead))
        out[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._at += count
        return count
