"""Every operation that savegame does on a run directory, one system call each.

Callers write `fs.link(...)` and never import the names, so that tests can stand in for any of them.
"""

from __future__ import annotations

import ctypes
import errno
import io
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

BLOCK_BYTES = 4096  # what direct I/O needs addresses, offsets and lengths to be multiples of
_BINARY = getattr(os, "O_BINARY", 0)
_DIRECT = getattr(os, "O_DIRECT", 0)
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
# On Windows a read-only file cannot be deleted without making all its links writable.
_READ_ONLY = 0o666 if sys.platform == "win32" else 0o444


def create(path: Path, *, read_only: bool = True) -> int:
    """Open a new file for writing."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, _READ_ONLY if read_only else 0o666)


def set_direct(fd: int, direct: bool) -> None:
    """Bypass the page cache, or stop doing so. Raises OSError where the filesystem cannot."""
    if sys.platform == "win32" or not _DIRECT:
        raise OSError(errno.EINVAL, "no direct I/O on this system")
    else:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | _DIRECT if direct else flags & ~_DIRECT)


def write(fd: int, data: Any) -> int:
    return os.write(fd, data)


def fsync(fd: int) -> None:
    _flush(fd)


def _flush(fd: int) -> None:
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # plain fsync leaves the data in the drive's cache
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(fd)


def close(fd: int) -> None:
    os.close(fd)


def sync_directory(path: Path) -> None:
    if sys.platform == "win32":
        raise OSError(errno.EINVAL, "directories cannot be synced on Windows")
    fd = os.open(path, os.O_RDONLY)
    try:
        _flush(fd)
    finally:
        os.close(fd)


def link(source: str | Path, target: str | Path) -> None:
    os.link(source, target)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)


def exchange(first: Path, second: Path) -> None:
    """Swap two paths in one step. Raises OSError where the system cannot."""
    swap = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if sys.platform == "linux" else None
    if swap is None:
        raise OSError(errno.ENOSYS, "no atomic exchange on this system")
    here, rename_exchange = -100, 2
    if swap(here, os.fsencode(first), here, os.fsencode(second), rename_exchange):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(first))


def mkdir(path: Path) -> None:
    os.mkdir(path)


def unlink(path: str | Path) -> None:
    os.unlink(path)


def rmdir(path: str | Path) -> None:
    os.rmdir(path)


def scan(path: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(path) as entries:
        return list(entries)


def stat(path: str | Path) -> os.stat_result:
    """Return a file's status, without following a symbolic link."""
    return os.lstat(path)


def open_read(path: str | Path) -> io.FileIO:
    """Open a file for reading, without following a symbolic link in the last place or blocking on a pipe."""
    fd = os.open(path, os.O_RDONLY | _BINARY | _NO_FOLLOW)
    try:
        return io.FileIO(fd, "r")
    except OSError:
        os.close(fd)
        raise


def drop_cache(fd: int) -> None:
    """Make the next read of this file come from the disk, where the system takes that advice."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def open_lock(path: Path) -> int:
    """Open or create a lock file, without following a symbolic link.

    A note is written into the file, and a run may come from a stranger.
    """
    return os.open(path, os.O_RDWR | os.O_CREAT | _BINARY | _NO_FOLLOW, 0o666)


def try_lock(fd: int, *, shared: bool = False) -> bool:
    """Take a lock that dies with its process, or return False. Raise OSError where the filesystem has none."""
    try:
        if sys.platform == "win32":
            os.lseek(fd, 1 << 20, os.SEEK_SET)  # past the text, which others must be able to read
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(fd: int) -> None:
    if sys.platform != "win32":
        fcntl.flock(fd, fcntl.LOCK_UN)
