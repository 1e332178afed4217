"""Locks on a file that die with their process, and that forked children do not keep alive."""

from __future__ import annotations

import errno
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from savegame.errors import RunLockedError
from savegame.store import durable, fs

WRITER_LOCK = ".writer.lock"
_held: set[FileLock] = set()


class FileLock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd: int | None = None

    def acquire(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        fd = self._fd = durable.retry(lambda: fs.open_lock(self.path))
        _held.add(self)
        try:
            while not fs.try_lock(fd):
                if time.monotonic() >= deadline:
                    self._forget()
                    return False
                time.sleep(0.005)
        except OSError as error:
            if error.errno not in (*durable.UNSUPPORTED, errno.ENOLCK):
                self._forget()
                raise
            durable.say_once(self.path.parent, "file locks", "a second writer of a run cannot be kept out.")
        return True

    def sign(self) -> None:
        """Leave a note for whoever is refused."""
        assert self._fd is not None
        os.lseek(self._fd, 0, os.SEEK_SET)
        os.write(self._fd, json.dumps({"pid": os.getpid(), "host": socket.gethostname()}).encode().ljust(320))

    def holder(self) -> str:
        try:
            note = json.loads(durable.read_small(self.path) or b"")
            return f"process {note['pid']} on {note['host']}"
        except (OSError, ValueError, KeyError, TypeError):
            return "another process"

    def release(self) -> None:
        if self._fd is not None:
            try:
                fs.unlock(self._fd)
            except OSError:
                pass  # closing frees it too
            self._forget()

    def _forget(self) -> None:
        _held.discard(self)
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def _drop_in_child() -> None:
    # Closing without unlocking leaves the parent's lock as it is, and lets it end with the parent.
    for lock in list(_held):
        lock._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_in_child)


def lock_writer(directory: Path) -> FileLock:
    lock = FileLock(directory / WRITER_LOCK)
    if not lock.acquire(timeout=0.25):  # long enough to outlast `has_writer`
        raise RunLockedError(
            f"{directory} is being written by {lock.holder()}. Stop that process or use another directory; "
            "savegame.Run() reads a run without taking its lock."
        )
    try:
        lock.sign()
    except OSError:
        pass  # only a courtesy, and a full disk must not prevent a resume
    return lock


def has_writer(directory: Path) -> bool:
    lock = FileLock(directory / WRITER_LOCK)
    free = lock.acquire(timeout=0)
    lock.release()
    return not free


@contextmanager
def briefly(path: Path) -> Iterator[None]:
    lock = FileLock(path)
    if not lock.acquire(timeout=60):
        raise RunLockedError(f"{path} has been locked for a minute. Is a process that uses this run suspended?")
    try:
        yield
    finally:
        lock.release()
