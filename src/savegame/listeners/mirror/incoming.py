"""The files of a download. They gather in a folder of the run that outlasts the process, so none travels twice."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from savegame.errors import CorruptCheckpointError
from savegame.format.manifest import Manifest
from savegame.format.specs import FileSpec
from savegame.policy.quantities import format_size
from savegame.store import copying, durable, fs, parallel, reader
from savegame.store.draft import Draft
from savegame.store.remote import OBJECTS, Remote, RemoteFolder

log = logging.getLogger("savegame")

FOLDER = ".download"
_PROGRESS_SECONDS = 10.0


class Incoming:
    """The folder in which downloaded files gather, each under its hash."""

    def __init__(self, remote: Remote, directory: Path) -> None:
        self._remote = remote
        self._folder = directory / FOLDER
        self._verified: dict[str, Path] = {}  # where each file is, by hash
        self._files: dict[str, list[FileSpec]] = {}  # by the name of the manifest

    def fetch(self, name: str, contents: Manifest) -> bool:
        """Get the files of one manifest that are not here yet. Return False if the store has no good copy of some."""
        durable.make_directory(self._folder)
        self._files[name] = [file for _, file in contents.files()]
        files = {file.hash: (item, file) for item, file in contents.files()}
        left_behind = {entry.name for entry in fs.scan(self._folder)} - self._verified.keys()
        parallel.run(self._adopt, [files[hash][1] for hash in left_behind & files.keys()], parallel.IO_THREADS)
        missing = [pair for hash, pair in files.items() if hash not in self._verified]
        total = sum(file.size for _, file in files.values())
        progress = _DownloadProgress(
            contents.step, self._remote.bucket.url, total - sum(f.size for _, f in missing), total
        )
        for _ in range(2):  # the damage may have been the download's
            source = RemoteFolder(self._remote, name)
            errors = parallel.run(partial(self._download, source, progress), missing, parallel.IO_THREADS)
            missing = [pair for pair, error in zip(missing, errors, strict=True) if error]
        for (_, file), error in zip(missing, filter(None, errors), strict=True):
            log.warning("%s", error)
            with suppress(FileNotFoundError):
                self._remote.set_aside(OBJECTS, source.copy_of(file).name)
        return not missing

    def _adopt(self, file: FileSpec) -> None:
        """Take a file of an earlier download, unless that was cut short."""
        with suppress(CorruptCheckpointError):
            reader.verify_stored(reader.LocalFolder(self._folder), replace(file, path=file.hash))
            with fs.open_read(self._folder / file.hash) as opened:  # its process may have been killed before the sync
                durable.sync_file(opened.fileno(), self._folder / file.hash)
            self._verified[file.hash] = self._folder / file.hash

    def _download(
        self, source: RemoteFolder, progress: _DownloadProgress, pair: tuple[str, FileSpec]
    ) -> CorruptCheckpointError | None:
        item, file = pair
        target = self._folder / file.hash
        try:
            durable.write_file(target, lambda: progress.count(copying.chunks(source, file, item)))
        except CorruptCheckpointError as error:
            fs.unlink(target)
            return error
        self._verified[file.hash] = target
        return None

    def fill(self, draft: Draft, name: str) -> None:
        """Put the files of a fetched manifest into a draft, but for the damaged ones."""
        files = [file for file in self._files[name] if file.hash in self._verified]
        unlinked = parallel.run(partial(self._link, draft), files, parallel.IO_THREADS)
        for file in filter(None, unlinked):  # a filesystem without hard links
            source, target = self._verified[file.hash], draft.place(file.path)
            if source.parent == self._folder:
                durable.rename(source, target)
                self._verified[file.hash] = target
            else:
                at_hand = replace(file, path=source.name)
                durable.write_file(target, partial(copying.chunks, reader.LocalFolder(source.parent), at_hand, ""))

    def _link(self, draft: Draft, file: FileSpec) -> FileSpec | None:
        """Link a file into the draft. Return it if that fails, and else None."""
        try:
            fs.link(self._verified[file.hash], draft.place(file.path))
        except OSError:
            return file
        return None

    def clear(self) -> None:
        with suppress(OSError):
            if not self._folder.is_symlink():
                durable.remove_tree(self._folder)


class _DownloadProgress:
    """A count of the bytes downloaded, which is logged at the start and then now and again."""

    def __init__(self, step: int, url: str, done: int, total: int) -> None:
        self._step, self._done, self._total = step, done, total
        self._lock = threading.Lock()
        self._said_at = time.monotonic()
        here = f", of which {format_size(done)} is here already" if done else ""
        log.warning("Downloading step %d from %s: %s%s.", step, url, format_size(total), here)

    def count(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            with self._lock:
                self._done = min(self._total, self._done + len(chunk))
                if time.monotonic() - self._said_at >= _PROGRESS_SECONDS:
                    self._said_at = time.monotonic()
                    sizes = format_size(self._done), format_size(self._total)
                    log.warning("Downloading step %d: %s of %s.", self._step, *sizes)
            yield chunk
