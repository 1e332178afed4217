"""File operations that reach the disk itself and are complete when they return. They are built on `fs.py`."""

from __future__ import annotations

import errno
import io
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from savegame.store import fs, parallel

T = TypeVar("T")
log = logging.getLogger("savegame")

RETRY_DELAYS = (0.02, 0.1, 0.4, 1.5)  # seconds before each further try
_PASSING = {errno.EIO, errno.EACCES, errno.EPERM, errno.EBUSY, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT}
_ENOTSUPP = 524  # Linux's internal code, which Cray DVS and some NFS clients let through
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, _ENOTSUPP}
_DIRECT_FROM_BYTES = 256 << 10
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_said: set[tuple[str, int]] = set()


def absolute(path: str | os.PathLike[str]) -> Path:
    """Return a user's path as an absolute one, which a later change of the working directory cannot affect."""
    text = os.fsdecode(path)
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} is not a path")
    if _URL.match(text):
        raise ValueError(f"{text} is a URL, and a local path is needed here. A Mirror copies a run to a bucket.")
    expanded = Path(os.path.expanduser(text))
    if ".." in expanded.parts:  # after a symbolic link it means the parent of that link's target
        return Path(os.path.realpath(expanded))
    return Path(os.path.abspath(expanded))


def say_once(folder: Path, lack: str, cost: str) -> None:
    """Tell the user what a filesystem lacks, once for each filesystem."""
    try:
        key = (lack, fs.stat(folder).st_dev)
    except OSError:
        key = (lack, 0)
    if key not in _said:
        _said.add(key)
        log.warning("The filesystem of %s has no %s: %s", folder, lack, cost)


def retry(operation: Callable[[], T]) -> T:
    """Run `operation`, again after a pause if it fails in a way that may pass."""
    for delay in RETRY_DELAYS:
        try:
            return operation()
        except OSError as error:
            if error.errno not in _PASSING:
                raise
            log.debug("Trying again in %.2f s after: %s", delay, error)
            time.sleep(delay)
    return operation()


def write_file(path: Path, chunks: Callable[[], Iterable[Any]], *, read_only: bool = True, sync: bool = True) -> None:
    """Create a file from `chunks()`. Every try starts over: after a failed fsync the kernel has dropped the data."""

    def attempt() -> None:
        try:
            fd = fs.create(path, read_only=read_only)
        except FileExistsError:  # left by the last try
            fs.unlink(path)
            fd = fs.create(path, read_only=read_only)
        try:
            at = 0
            for chunk in chunks():
                data = np.frombuffer(chunk, np.uint8)
                direct = _write_direct(fd, data, path) if at % fs.BLOCK_BYTES == 0 else 0
                write_all(fd, data[direct:])
                at += data.size
            if sync:
                sync_file(fd, path)
        finally:
            fs.close(fd)

    retry(attempt)


def sync_file(fd: int, path: Path) -> None:
    """Sync `fd`, whose name is `path`. A filesystem that cannot sync costs a warning, and no failure."""
    try:
        fs.fsync(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        say_once(path.parent, "file sync", "a power cut may damage the checkpoints of its last minutes.")


def write_all(fd: int, data: np.ndarray) -> None:
    while data.size:
        count = fs.write(fd, data[: 1 << 30])
        if not count:
            raise OSError(errno.EIO, "nothing was written")
        data = data[count:]


def _write_direct(fd: int, data: np.ndarray, path: Path) -> int:
    """Write as much as can bypass the page cache, and return how much that was.

    Direct writes spare a copy and the training's memory.
    """
    if data.size < _DIRECT_FROM_BYTES or data.ctypes.data % fs.BLOCK_BYTES:
        return 0
    done, stop = 0, data.size - data.size % fs.BLOCK_BYTES
    try:
        fs.set_direct(fd, True)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        say_once(path.parent, "direct I/O", "saves go through the page cache and use more CPU.")
        return 0
    try:
        while done < stop and done % fs.BLOCK_BYTES == 0 and (count := fs.write(fd, data[done:stop][: 1 << 30])):
            done += count
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL: this device wants larger blocks
            raise
    fs.set_direct(fd, False)
    return done


def read_uncached(file: io.FileIO, buffer: np.ndarray, nbytes: int) -> int:
    """Read up to `nbytes` from the disk itself, and return how many came.

    `buffer` must be aligned, and have room for whole blocks.
    """
    fd = file.fileno()
    if nbytes >= _DIRECT_FROM_BYTES:
        with suppress(OSError):  # however a filesystem refuses this, only an ordinary read may call a file damaged
            fs.set_direct(fd, True)
            try:
                return file.readinto(buffer[: nbytes + -nbytes % fs.BLOCK_BYTES].data) or 0
            finally:
                fs.set_direct(fd, False)
    fs.drop_cache(fd)
    count = file.readinto(buffer[:nbytes].data) or 0
    fs.drop_cache(fd)
    return count


def sync_directory(path: Path) -> None:
    try:
        retry(lambda: fs.sync_directory(path))
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.EBADF, errno.EISDIR):
            raise
        say_once(path, "directory sync", "a power cut just after a save may lose that save.")


def sync_ancestors(path: Path) -> None:
    """Make the way to `path` durable: whoever made these folders may not have. We may not be allowed to read all."""
    folder = Path(os.path.realpath(path))
    while folder != folder.parent and not os.path.ismount(folder):
        folder = folder.parent
        with suppress(OSError):
            fs.sync_directory(folder)


def rename(source: Path, target: Path) -> None:
    """Rename, with retries.

    A network filesystem may report a failure and have done it all the same. The next try then finds no source.
    """
    tries = 0

    def attempt() -> None:
        nonlocal tries
        tries += 1
        try:
            fs.rename(source, target)
        except FileNotFoundError:
            if tries == 1 or not os.path.lexists(target):
                raise

    retry(attempt)


def make_directory(path: Path) -> None:
    """Create a directory and its parents, so that they outlast a power cut."""
    if path.is_dir():
        return
    make_directory(path.parent)
    try:
        retry(lambda: fs.mkdir(path))
    except FileExistsError:
        if not path.is_dir():
            raise
    sync_directory(path.parent)


def hidden_sibling(path: Path, purpose: str) -> Path:
    """Return an unused name beside `path`, such as `.writing-3fa91c07b2d4`."""
    return path.with_name(f".{purpose}-{os.urandom(6).hex()}")


def replace_file(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Put a small file in place in one step."""
    temporary = hidden_sibling(path, "writing")
    try:
        write_file(temporary, lambda: [data], read_only=False, sync=sync)
        rename(temporary, path)
    except OSError:
        with suppress(OSError):
            fs.unlink(temporary)
        raise
    if sync:
        sync_directory(path.parent)


def read_small(path: Path) -> bytes | None:
    """Return the first MiB of a file, or None if there is no such file. A link or a folder counts as none."""

    def read() -> bytes | None:
        with fs.open_read(path) as file:
            return file.read(1 << 20)

    try:
        return retry(read)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP):
            raise
        return None


def remove_tree(path: str | Path) -> None:
    def remove(call: Callable[[str | Path], None], target: str | Path) -> None:
        with suppress(FileNotFoundError):
            call(target)

    pace = parallel.Pace()
    levels, files = _walk(path, pace)
    pace.run(lambda file: remove(fs.unlink, file.path), files)
    for folders in reversed(levels):
        pace.run(lambda folder: remove(fs.rmdir, folder), folders)


def files_under(path: str | Path) -> list[os.DirEntry[str]]:
    return _walk(path, parallel.Pace())[1]


def _walk(path: str | Path, pace: parallel.Pace) -> tuple[list[list[str | Path]], list[os.DirEntry[str]]]:
    """Return the folders by depth, and the files. These come from each folder in turn, so that threads do not meet."""

    def entries(folder: str | Path) -> list[os.DirEntry[str]]:
        try:
            return fs.scan(folder)
        except FileNotFoundError:
            return []

    levels: list[list[str | Path]] = []
    files: list[os.DirEntry[str]] = []
    folders = [path]
    while folders:
        levels.append(folders)
        found = [entry for turn in zip_longest(*pace.run(entries, folders)) for entry in turn if entry is not None]
        folders = [entry.path for entry in found if entry.is_dir(follow_symlinks=False)]
        files += (entry for entry in found if not entry.is_dir(follow_symlinks=False))
    return levels, files
