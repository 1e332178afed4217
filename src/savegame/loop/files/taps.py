"""A *tap* counts what this process writes to one open file, so that a resume can tell its rows from those of others.

Native code and subprocesses write through the file's descriptor, as NumPy's `tofile` and `save` do. That moves the
descriptor's offset, which no other process's write does. So a *lent* descriptor is watched by its offset.
"""

from __future__ import annotations

import io
import os
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from savegame.loop.files.sieves import Sieve


class Counted(Protocol):
    """A log that the file is."""

    is_followed: bool
    sieve: Sieve | None

    def count(self, nbytes: int, position: int | None) -> None: ...


class _Extent(NamedTuple):
    size: int
    offset: int


class Tap:
    """Stands in for some methods of an unbuffered file, which the layers above call by name."""

    def __init__(self, raw: io.FileIO) -> None:
        self.logs: list[Counted] = []
        self._write, self._fileno, self._seek, self._close = raw.write, raw.fileno, raw.seek, raw.close
        self._tell = None if "a" in raw.mode else raw.tell
        self._pid, self._getpid = os.getpid(), os.getpid
        self._lent: _Extent | None = None  # as last seen, once the descriptor has been lent

    @classmethod
    def of(cls, raw: io.FileIO) -> Tap:
        """Return the file's tap, having given it one if it had none."""
        tap = getattr(vars(raw).get("write"), "__self__", None)
        if not isinstance(tap, cls):
            tap = cls(raw)
            vars(raw).update(write=tap.write, fileno=tap.fileno, seek=tap.seek, close=tap.close)
        return tap

    def write(self, data: Any) -> int:
        self.settle()
        whole = nbytes = memoryview(data).nbytes
        for log in self._followed():
            if log.sieve is not None and nbytes:
                data = log.sieve(bytes(data))
                nbytes = len(data)
            if nbytes:
                log.count(nbytes, self._tell and self._tell())
        written = self._write(data)
        self._lent = self._lent and self._extent()
        return written + whole - nbytes

    def fileno(self) -> int:
        self.settle()
        self._lent = self._extent()
        return self._fileno()

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        self.settle()
        offset = self._seek(position, whence)
        self._lent = self._lent and self._extent()
        return offset

    def close(self) -> None:
        self.settle()
        self._lent = None
        self._close()

    def settle(self) -> None:
        """Count what has been written through the lent descriptor since it was last seen."""
        if (before := self._lent) is None:
            return
        with suppress(OSError, ValueError):  # the borrower has closed it
            now = self._extent()
            if now.offset != before.offset:
                self._lent = now
                for log in self._followed() if before.size < now.offset <= now.size else ():
                    log.count(now.offset - before.size, None)

    def _extent(self) -> _Extent:
        return _Extent(os.fstat(self._fileno()).st_size, self._seek(0, os.SEEK_CUR))

    def _followed(self) -> list[Counted]:
        return [log for log in self.logs if log.is_followed] if self._getpid() == self._pid else []
