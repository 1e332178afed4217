"""A checkpoint in the making: a hidden folder that files are written or linked into, until it is renamed."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
import zstandard

from savegame.arrays import memory
from savegame.errors import SaveFailedError
from savegame.format import manifest, names
from savegame.format.manifest import Manifest
from savegame.format.specs import FileSpec
from savegame.store import durable, fs, parallel
from savegame.store.blobs import Blob, Digest, is_zero

_SAMPLES, _SAMPLE_BYTES = 3, 32 << 10
_COMPRESS_FROM_RATIO = 2  # below this, zstd takes longer than the disk saves
_NO_LINKS = {*durable.UNSUPPORTED, errno.EPERM, errno.EXDEV}
_local = threading.local()


@dataclass(frozen=True)
class BlobPlace:
    """Where a blob goes in a checkpoint, and how it is stored there."""

    path: str
    is_part: bool  # of one array; only such a file is compressed, or left out for being all zero
    check_health: bool
    hash_each: bool  # whether a large file's tensors get hashes of their own, so that one can be read alone

    @property
    def compressed(self) -> str:
        return self.path + ".zst"


class Draft:
    """The hidden folder of one new checkpoint. Several threads may put files into it."""

    def __init__(self, path: Path, base: Path | None = None, known: Mapping[str, FileSpec] | None = None) -> None:
        """Begin a draft. `known` maps content hashes to the files of the checkpoint at `base` that may be linked.

        A file that turns out to be lost is taken out of `self.known`.
        """
        self.path = path
        self.base = base
        self.known = dict(known or {})
        self.in_doubt: set[str] = set()  # known files that are being read back; a link to one waits for `reread`
        self.reread = threading.Event()
        self.bytes_written = 0
        self.pace = parallel.Pace()
        self._folders: dict[str, Path] = {}  # those made so far, by their path in the checkpoint
        self._making: dict[str, threading.Lock] = {}
        self._lock = threading.Lock()
        self._links = True

    def place(self, relative: str) -> Path:
        """Return the full path of a file, having made its folders."""
        folder, _, name = relative.rpartition("/")
        if folder not in self._folders:
            self.make_folder(folder)
        return self._folders[folder] / name

    def make_folder(self, folder: str) -> None:
        with self._making.setdefault(folder, threading.Lock()):
            if folder in self._folders:
                return
            if folder:
                self.make_folder(folder.rpartition("/")[0])
            with suppress(FileExistsError):
                durable.retry(lambda: fs.mkdir(self.path / folder))
            self._folders[folder] = self.path / folder

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self.bytes_written += nbytes

    def put_bytes(self, relative: str, data: bytes) -> FileSpec:
        durable.write_file(self.place(relative), lambda: [data])
        self._count(len(data))
        return FileSpec(relative, len(data), xxhash.xxh3_128_hexdigest(data))

    def put(self, place: BlobPlace, blob: Blob, data: np.ndarray) -> FileSpec | None:
        """Store a part from a private copy of its bytes: as nothing, as a link, compressed or as it is."""
        body = data[blob.layout.header.size :]
        if place.is_part and is_zero(body):
            return None
        digest = _digest(place, blob)
        digest.update(data)
        file = _file(place, blob, digest)
        known = self.known.get(file.hash)
        if known and (place.is_part or not known.content) and (linked := self.link(place, file)):
            return linked
        stored = _compressed(data, body) if place.is_part else None
        if stored is not None:
            path = place.compressed
            file = FileSpec(path, len(stored), xxhash.xxh3_128_hexdigest(stored), content=file.hash, counts=file.counts)
        durable.write_file(self.place(file.path), lambda: [data if stored is None else stored])
        self._count(file.size)
        return file

    def stream(self, place: BlobPlace, blob: Blob) -> FileSpec | None:
        """Store a file of any size. It goes through a buffer, so the hash is of what is written."""
        with memory.scratch() as buffer:
            digests = []

            def chunks() -> Iterator[np.ndarray]:
                digests.append(_digest(place, blob))
                return digests[-1].watch(blob.copies(buffer))

            durable.write_file(self.place(place.path), chunks)
        self._count(blob.size)
        return _file(place, blob, digests[-1])

    def link(self, place: BlobPlace, before: FileSpec) -> FileSpec | None:
        """Share a file of the previous checkpoint. Return None if that file is gone or damaged."""
        if before.content_hash in self.in_doubt:
            self.reread.wait()
        # Of several files with this content it must be the known one, since only that one is read back.
        known = self.known.get(before.content_hash)
        if known is None:
            return None
        if known.content and not place.is_part:  # whole arrays are never compressed
            known = before
        path = place.compressed if known.content else place.path
        source, target = f"{self.base}/{known.path}", self.place(path)
        if not self._has_size(source, known.size) or not self._share(source, target, known):
            self.known.pop(known.content_hash, None)
            return None
        return FileSpec(path, known.size, known.hash, known.content, before.tensors, before.nonfinite, before.counts)

    def link_from(self, folder: Path, file: FileSpec, place: BlobPlace) -> FileSpec | None:
        """Share a file that another writer has just made durable in `folder`. Return None if that fails."""
        path = place.compressed if file.content else place.path
        may_share = place.is_part or not file.content  # whole arrays are never compressed
        is_shared = may_share and self._share(f"{folder}/{file.path}", self.place(path), file)
        return replace(file, path=path) if is_shared else None

    def _has_size(self, source: str, size: int) -> bool:
        try:
            return durable.retry(lambda: fs.stat(source)).st_size == size
        except FileNotFoundError:
            return False
        except OSError:
            self.known.clear()  # rather than go through the retries for each file
            return False

    def _share(self, source: str, target: Path, known: FileSpec) -> bool:
        """Link a known file, or copy it where there are no links. Return False if it is lost."""
        lacks_links = False
        if self._links:
            try:
                if durable.retry(lambda: _try_link(source, target)):
                    return True
                lacks_links = True
            except FileNotFoundError:
                return False
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                lacks_links = error.errno != errno.EMLINK  # some mounts answer every link with EIO or EACCES
            self._links = self._links and not lacks_links
        copied = self._copy(source, target, known)
        if copied and lacks_links:
            durable.say_once(self.path.parent, "hard links", "unchanged data is copied into every checkpoint.")
        return copied

    def _copy(self, source: str, target: Path, known: FileSpec) -> bool:
        """Copy a known file and check its hash. Return False, and leave nothing, if it is unreadable or damaged."""
        state = xxhash.xxh3_128()
        read_errors: list[OSError] = []

        def chunks(buffer: np.ndarray) -> Iterator[np.ndarray]:
            state.reset()
            try:
                with fs.open_read(source) as file:
                    while count := file.readinto(buffer.data):
                        state.update(buffer[:count].data)
                        yield buffer[:count]
            except OSError as error:
                read_errors.append(error)
                raise

        try:
            with memory.scratch() as buffer:
                durable.write_file(target, partial(chunks, buffer))
        except OSError as error:
            if error not in read_errors:
                raise
            self.known.clear()
        else:
            self._count(known.size)
            if state.hexdigest() == known.hash:
                return True
        durable.retry(lambda: fs.unlink(target))
        return False

    def sync(self) -> None:
        """Make the names of all files durable. Their contents are already."""
        self.pace.run(durable.sync_directory, sorted(self._folders.values()))

    def seal(self, contents: Manifest) -> None:
        """Write the manifest. Afterwards the folder is a whole and durable checkpoint, but for its name."""
        data = manifest.dumps(contents)
        manifest.loads(data, "The new checkpoint")  # one that cannot be read must never replace an older one
        self.put_bytes(names.MANIFEST, data)
        self.sync()

    def publish(self, target: Path) -> None:
        """Commit the draft with one rename, and make that durable."""
        if os.path.lexists(target):
            raise SaveFailedError(f"{target} exists already, and is never replaced. Move it out of the way.")
        durable.rename(self.path, target)
        try:
            durable.sync_directory(target.parent)
        except OSError:
            with suppress(OSError):  # a commit that may not last must not stand in for one that does
                fs.rename(target, self.path)
                fs.sync_directory(target.parent)
            raise

    def discard(self) -> bool:
        """Remove what is left of the draft. Return True if that worked."""
        try:
            durable.retry(lambda: durable.remove_tree(self.path))
        except OSError:
            return False
        return True


def _try_link(source: str, target: Path) -> bool:
    """Make a hard link. Return False if the filesystem has none."""
    try:
        fs.link(source, target)
    except FileExistsError:  # an earlier try that reported a failure had done it
        fs.unlink(target)
        fs.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return False
    return True


def _digest(place: BlobPlace, blob: Blob) -> Digest:
    return Digest(blob.layout, check_health=place.check_health, hash_each=place.hash_each)


def _file(place: BlobPlace, blob: Blob, digest: Digest) -> FileSpec:
    found = digest.tensors or None, list(digest.nonfinite) or None, digest.counts or None
    return FileSpec(place.path, blob.size, digest.hexdigest(), None, *found)


def _compressed(data: np.ndarray, body: np.ndarray) -> bytes | None:
    """Return a part's file compressed, or None if samples of its `body` show that this does not pay."""
    if not hasattr(_local, "compressor"):
        _local.compressor = zstandard.ZstdCompressor(level=1)
    compress = _local.compressor.compress
    starts = (body.size * number // _SAMPLES for number in range(_SAMPLES))
    length = min(_SAMPLE_BYTES, max(1, body.size // _SAMPLES))  # samples that overlap would always shrink
    sample = np.concatenate([body[start : start + length] for start in starts])
    if len(compress(sample.data)) * _COMPRESS_FROM_RATIO > sample.size:
        return None
    stored: bytes = compress(data.data)
    return stored if len(stored) < data.size else None
