"""A hidden folder for one `savegame.save`. No writer's lock covers its parent, so it has a lock of its own."""

from __future__ import annotations

import re
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from savegame.store import durable, fs, locks

_LOCK = re.compile(r"\.saving-([0-9a-f]{8})-[0-9a-f]{12}\.lock")
# Some network filesystems keep locks to one host, so a lock of another host that looks free proves nothing.
_OTHER_HOSTS_AFTER_SECONDS = 24 * 3600


@contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    """Give an unused path in `parent`, and remove what is there afterwards. First remove what killed saves left."""
    host = xxhash.xxh32_hexdigest(socket.gethostname().encode(errors="replace"))
    with suppress(OSError):
        for entry in fs.scan(parent):
            if entry.name.startswith(".saving-") and (match := _LOCK.fullmatch(entry.name)):
                with suppress(OSError):
                    if match[1] == host or time.time() - fs.stat(entry.path).st_mtime > _OTHER_HOSTS_AFTER_SECONDS:
                        _reclaim(locks.FileLock(Path(entry.path)))
    lock = locks.FileLock(parent / f".saving-{host}-{uuid.uuid4().hex[:12]}.lock")
    lock.acquire(timeout=60)
    try:
        yield lock.path.with_suffix("")
    finally:
        with suppress(OSError):
            _remove(lock)


def _reclaim(lock: locks.FileLock) -> None:
    """Remove the folder of another save, if its lock shows that its process has ended."""
    if lock.acquire(timeout=0):
        if lock.enforced:
            _remove(lock)
        lock.release()


def _remove(lock: locks.FileLock) -> None:
    folder = lock.path.with_suffix("")
    try:
        if not folder.is_symlink():
            durable.retry(lambda: durable.remove_tree(folder))
    finally:
        lock.release()
    durable.retry(lambda: fs.unlink(lock.path))
