"""Locks on a file that die with their process, and that forked children do not keep alive."""

from __future__ import annotations

import errno
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from savegame.errors import RunLockedError
from savegame.store import durable, fs

WRITER_LOCK = ".writer.lock"
_open: set[FileLock] = set()
_guard = threading.RLock()  # no fork falls between opening a lock file and listing it in `_open`


class FileLock:
    """An exclusive lock on one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.enforced = True  # False where the filesystem has no locks; only this process is then kept out
        self._fd: int | None = None
        self._taken = False
        self._has_identity = True  # False on mounts that number a file anew at each look

    def acquire(self, timeout: float) -> bool:
        """Take the lock. Return False if it was not free within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        try:
            fd = durable.retry(self._open)
            while not durable.retry(lambda: self._try(fd)):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.005)
            self._taken = True
            return True
        finally:
            if not self._taken:
                self._forget()

    def _open(self) -> int:
        with _guard:
            self._fd = fs.open_lock(self.path)
            _open.add(self)
            return self._fd

    def _try(self, fd: int) -> bool:
        try:
            return fs.try_lock(fd)
        except OSError as error:
            if error.errno not in (*durable.UNSUPPORTED, errno.ENOLCK):
                raise
        self.enforced = False
        durable.say_once(self.path.parent, "file locks", "a second writer of a run cannot be kept out.")
        with _guard:
            self._taken = not any(other._taken and other.path == self.path for other in _open)
            return self._taken

    def note_identity(self) -> None:
        """Find out whether `is_in_place` can recognise the file on this mount. Call it once the lock is taken."""
        self._has_identity = self.is_in_place()

    def is_in_place(self) -> bool:
        """Return False once the file has been deleted, moved or replaced: the lock then keeps nobody out."""
        if self._fd is None:
            return False
        try:
            found = fs.stat(self.path)
            return not self._has_identity or os.path.samestat(found, os.fstat(self._fd))
        except OSError as error:  # any other may pass, and is no reason to give up a lock
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def sign(self) -> None:
        """Leave a note for whoever is refused."""
        assert self._fd is not None
        os.lseek(self._fd, 0, os.SEEK_SET)
        os.write(self._fd, json.dumps({"pid": os.getpid(), "host": socket.gethostname()}).encode().ljust(320))

    def holder(self) -> str:
        """Describe the process that holds the lock, from the note that it left."""
        try:
            note = json.loads(durable.read_small(self.path) or b"")
            return f"process {note['pid']!s:.20} on {note['host']!s:.255}"
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return "another process"

    def release(self) -> None:
        if self._fd is not None:
            with suppress(OSError):  # closing frees it too
                fs.unlock(self._fd)
            self._forget()

    def _forget(self) -> None:
        with _guard:
            _open.discard(self)
            fd, self._fd, self._taken = self._fd, None, False
            if fd is not None:
                with suppress(OSError):
                    os.close(fd)


def _drop_in_child() -> None:
    # Closing without unlocking leaves the parent's lock as it is, and lets it end with the parent.
    for lock in list(_open):
        lock._forget()
    _guard.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_drop_in_child)


def lock_writer(directory: Path) -> FileLock:
    """Take a run's writer's lock, or raise RunLockedError."""
    lock = FileLock(directory / WRITER_LOCK)
    if not lock.acquire(timeout=0.25):  # long enough to outlast `has_writer`
        raise RunLockedError(
            f"{directory} is being written by {lock.holder()}. Stop that process or use another directory; "
            "savegame.Run() reads a run without taking its lock."
        )
    with suppress(OSError):  # only a courtesy, and a full disk must not prevent a resume
        lock.sign()
    lock.note_identity()
    return lock


def has_writer(directory: Path) -> bool:
    """Return True if a process holds the run's lock, and False where that cannot be told.

    This changes nothing, so it also works on a run that is read-only.
    """
    try:
        with _guard, fs.open_read(directory / WRITER_LOCK) as file:
            return not fs.try_lock(file.fileno(), shared=True)
    except OSError:
        return False


@contextmanager
def briefly(path: Path) -> Iterator[None]:
    """Hold a lock for the block, having waited up to a minute for it."""
    lock = FileLock(path)
    if not lock.acquire(timeout=60):
        raise RunLockedError(f"{path} has been locked for a minute. Is a process that uses this run suspended?")
    try:
        yield
    finally:
        lock.release()
