"""One log: a file that the loop adds to.

Its *head* is what it had when the run first saw it, which a restart leaves or writes again. Its *body* is the rest.
"""

from __future__ import annotations

import os
import secrets
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from savegame.loop.files import event_files
from savegame.loop.files.ledger import Ledger, LedgerLine, chunks
from savegame.loop.files.opening import Opened
from savegame.loop.files.sieves import Sieve
from savegame.loop.files.taps import Tap
from savegame.state.objects import mapped

SAMPLE_BYTES = 1 << 20  # of a head, so many of the last are looked at
_IMPORTED_AT = time.time()
_CLOCK_SLACK_SECONDS = 0.03  # a file's time and a process's both go in ticks


@dataclass
class Note:
    """What a checkpoint says of a log."""

    key: str
    path: str
    mark: str = ""
    head_bytes: int = 0
    head_hash: str = ""  # of the sample
    set_up_lines: int = 0  # in that sample, if the script had written to the file before the loop
    body_bytes: int = 0
    body_hash: str = ""
    is_stored: bool = False  # a restart empties the file, so the checkpoint has the body
    is_whole: bool = False  # the loop began it, so it has no head
    is_opened_late: bool = False  # the loop emptied it just once, as a set-up does that comes after `resume()`
    is_shared: bool = False  # others write to it too

    @property
    def size(self) -> int:
        return self.head_bytes + self.body_bytes


def sample(path: str, head_bytes: int) -> bytes:
    return b"".join(chunks(path, max(0, head_bytes - SAMPLE_BYTES), head_bytes))


def is_fresh(status: os.stat_result) -> bool:
    """Return True if the file has been written since this process began."""
    return status.st_mtime > process_began()


def process_began() -> float:
    began = _IMPORTED_AT
    if sys.platform == "linux":
        with suppress(OSError):
            ticks = int(b"".join(chunks("/proc/self/stat", 0, 4096)).rpartition(b")")[2].split()[19])
            began = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return began + _CLOCK_SLACK_SECONDS


class Log:
    """Counts what this process writes to one file, and keeps the copy of its body."""

    def __init__(self, path: str, status: os.stat_result, ledger: Ledger, *, is_whole: bool = False) -> None:
        self.path, self.status, self._ledger = path, status, ledger
        self.files: weakref.WeakSet[Any] = weakref.WeakSet()  # the open ones
        self._taps: weakref.WeakSet[Tap] = weakref.WeakSet()
        self.is_followed = True
        self.is_entered = False  # it belongs in the ledger
        self.is_emptied = False  # it was open with "w" when the run first saw it
        self.is_compressed = False
        self.is_new = False  # there was no such file before
        self.is_kept = False  # a restart is not to cut it
        self.is_astray = False  # a resume could not put it back
        self.sieve: Sieve | None = None
        self._home = ""
        self._offset: int | None = None  # of its line in the ledger
        self.note = Note("", path)
        self.begin(status.st_size, is_whole=is_whole)

    def begin(self, size: int, *, is_whole: bool) -> None:
        """Take the file as new. All that it has is its head, unless the loop wrote that."""
        self.start = self.end = size
        self.is_written, self._origin = is_whole, self.path
        self.is_noted = False  # a checkpoint may have it, or it was there at the start
        self._hash = xxhash.xxh3_128()
        head = b"" if is_whole or not size else sample(self.path, size)
        self.note = note = Note(secrets.token_hex(8), self.path, self.note.mark, 0 if is_whole else size)
        note.head_hash, note.body_hash = xxhash.xxh3_128_hexdigest(head), self._hash.hexdigest()
        note.set_up_lines = len(head.splitlines()) if head and is_fresh(os.stat(self.path)) else 0
        note.is_whole = is_whole
        note.is_stored = (is_whole or self.is_emptied) and not event_files.is_event_file(self.path)
        if self.is_entered:
            self.enter()

    def carry_on(self, note: Note, state: xxhash.xxh3_128, size: int) -> None:
        """Go on from a checkpoint's note. `state` has hashed its body, and the file has `size` bytes."""
        self.note, self._hash, self.is_written = note, state, True
        self.start = self.end = size

    def enter(self) -> None:
        self.is_entered, self._offset, note = True, None, self.note
        line = LedgerLine(note.key, self.path, note.mark, note.head_bytes, self.start, note.is_whole, self.end)
        line.origin, line.home, line.is_new, line.is_kept = self._origin, self._home, self.is_new, self.is_kept
        with suppress(OSError):  # it is then not cut
            self._offset = self._ledger.add(line)

    def move(self, path: str) -> None:
        """Follow a rename that is about to happen. No set-up empties the file under its new name."""
        self._home = mapped.mark(os.path.dirname(self.path)) or ""
        self.path = self.note.path = path
        self.is_emptied = self.note.is_stored = self.note.is_opened_late = False
        self.enter()

    def disown(self) -> None:
        """Stop following the file, and say in the ledger that nothing of it is to be cut."""
        self.is_followed = False
        self.begin(0, is_whole=False)

    def attach(self, opened: Opened) -> None:
        self.files.add(opened.file)
        self.is_compressed = opened.is_compressed
        tap = Tap.of(opened.raw)
        tap.logs = [*(log for log in tap.logs if log.is_followed and log is not self), self]
        self._taps.add(tap)

    def open_files(self) -> Iterator[Any]:
        for file in list(self.files):
            with suppress(ValueError):  # it is detached
                if not file.closed:
                    yield file

    def flush(self) -> None:
        for file in () if self.is_compressed else self.open_files():
            with suppress(OSError, ValueError, RuntimeError):  # the user's own next write will say so
                file.flush()
        for tap in list(self._taps):
            tap.settle()

    def seek_end(self) -> None:
        for file in self.open_files():
            file.seek(0, os.SEEK_END)

    def count(self, nbytes: int, position: int | None) -> None:
        """Note a write that is about to happen, at a position or else at the end."""
        self.is_written = True
        if position is not None and position < self.end and (self.note.body_bytes or not self.note.is_whole):
            self.begin(self.end, is_whole=True)  # the loop writes over what is there
        self.end = self.end + nbytes if position is None or position > self.end else max(self.end, position + nbytes)
        if self._offset is not None:
            self._ledger.set_end(self._offset, self.end)

    def update(self) -> bool:
        """Bring the note and the copy up to date. Returns False if the file is no longer at its path."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return False
        if not os.path.samestat(status, self.status):
            return False
        if status.st_size < self.note.size:
            self.begin(status.st_size, is_whole=True)
        note, copy = self.note, self._ledger.copy_of(self.note.key)
        note.is_shared = status.st_size > self.end
        is_copied = not event_files.is_event_file(self.path)  # no start empties one
        if is_copied and note.body_bytes and not (copy.exists() and copy.stat().st_size >= note.body_bytes):
            self._hash = xxhash.xxh3_128()
            note.body_bytes, note.body_hash = 0, self._hash.hexdigest()
        if status.st_size > note.size and (self.is_written or note.is_stored):
            added = self._hashed(chunks(self.path, note.size, status.st_size))
            if is_copied:
                self._ledger.extend_copy(note.key, note.body_bytes, added, status.st_mode)
            else:
                sum(1 for _ in added)
        return True

    def _hashed(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            yield piece
            self._hash.update(piece)
            self.note.body_bytes, self.note.body_hash = self.note.body_bytes + len(piece), self._hash.hexdigest()
