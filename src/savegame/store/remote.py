"""A run as it lies in an object store: `manifests/NAME.json`, `objects/HASH` and `marks/KEY.KIND`."""

from __future__ import annotations

import io
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError
from savegame.format import limits, manifest, names
from savegame.format.manifest import File, Manifest
from savegame.store import parallel
from savegame.store.bucket import Bucket
from savegame.store.catalog import Entry, Listing

MANIFESTS, OBJECTS, MARKS = "manifests", "objects", "marks"
_FIRST_READ_BYTES, _MOST_READ_BYTES = 64 << 10, 16 << 20
_MARK_BYTES = 1 << 20


def manifest_key(name: str) -> str:
    return f"{MANIFESTS}/{name}.json"


@dataclass(frozen=True)
class Stored:
    """One manifest in the store. The entry's path is only its folder's name."""

    entry: Entry
    hashes: frozenset[str]  # of the objects that it needs
    version: Any


class Remote:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.stored: dict[str, Stored] = {}  # by name, as of the last scan
        self._marks: dict[tuple[str, Any], str] = {}

    def scan(self) -> Listing:
        while True:
            # A manifest only vanishes once it has a successor, which this listing may be too old to show.
            with suppress(FileNotFoundError):
                return self._scan()

    def _scan(self) -> Listing:
        listing = Listing()

        def fetch(name: str) -> Stored | None:
            size, version = found[f"{name}.json"]
            known = self.stored.get(name)
            if known is not None and known.version == version:
                return known
            try:
                contents = self._read(name, size)
            except CorruptCheckpointError as error:
                listing.unreadable[Path(name)] = error
                return None
            hashes = frozenset(file.hash for _, file in contents.files())
            return Stored(Entry(Path(name), replace(contents, items={}, ranks=[])), hashes, version)

        found = self.bucket.list(MANIFESTS)
        ours = [key[:-5] for key in found if key.endswith(".json") and names.commit_in(key[:-5]) is not None]
        fetched = parallel.run(fetch, ours, parallel.IO_THREADS)
        self.stored = {name: stored for name, stored in zip(ours, fetched, strict=True) if stored}
        # Two machines may each have made a commit of one number. The later one counts.
        entries = sorted((one.entry for one in self.stored.values()), key=lambda e: (e.head.commit, e.head.time))
        listing.entries = list({entry.head.commit: entry for entry in entries}.values())
        listing.run_id = entries[-1].head.run_id if entries else None
        listing.last_commit = entries[-1].head.commit if entries else 0
        return listing

    def _read(self, name: str, size: int) -> Manifest:
        return manifest.loads(self._bytes(name, size), f"{self.bucket.url}/{name}")

    def _bytes(self, name: str, size: int = limits.MANIFEST_BYTES) -> bytes:
        return self.bucket.get(manifest_key(name), 0, min(size, limits.MANIFEST_BYTES))

    def manifest(self, name: str) -> tuple[Manifest, bytes]:
        """A checkpoint's whole manifest, parsed and as it is stored."""
        where = f"{self.bucket.url}/{name}"
        try:
            data = self._bytes(name)
        except FileNotFoundError:
            raise CheckpointNotFoundError(f"{where} does not exist, or has been deleted.") from None
        return manifest.loads(data, where), data

    def marks(self) -> dict[str, dict[str, str]]:
        """Each checkpoint's marks by kind."""
        marks: dict[str, dict[str, str]] = {}
        known, self._marks = self._marks, {}
        for name, (size, version) in self.bucket.list(MARKS).items():
            with suppress(FileNotFoundError):
                text = known.get((name, version))
                if text is None:
                    text = self.bucket.get(f"{MARKS}/{name}", 0, min(size, _MARK_BYTES)).decode(errors="replace")
                key, _, kind = name.partition(".")
                marks.setdefault(key, {})[kind] = self._marks[name, version] = text
        return marks


class RemoteFolder:
    """One checkpoint's files, for the reader."""

    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket = bucket
        self._name = name
        self._sizes: dict[str, tuple[int, Any]] | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return f"{self._bucket.url}/{self._name}"

    def size(self, file: File) -> int:
        with self._lock:
            if self._sizes is None:  # one request for each thousand files
                self._sizes = self._bucket.list(OBJECTS)
        if file.hash not in self._sizes:
            raise FileNotFoundError(file.path)
        return self._sizes[file.hash][0]

    def open(self, file: File) -> Any:
        return _Object(self._bucket, file)

    def exists(self) -> bool:
        return f"{self._name}.json" in self._bucket.list(MANIFESTS)


class _Object(io.RawIOBase):
    """Reads ahead, but only a little at first where single tensors may be wanted."""

    def __init__(self, bucket: Bucket, file: File) -> None:
        self._bucket = bucket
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
            self._ahead = memoryview(self._bucket.get(f"{OBJECTS}/{self._file.hash}", self._at, stop))
            self._window = min(4 * self._window, _MOST_READ_BYTES)
        count = min(len(out), len(self._ahead))
        out[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._at += count
        return count
