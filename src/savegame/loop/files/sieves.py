"""A restart runs some code again, which writes again what a log has. A *sieve* takes that out of each write."""

from __future__ import annotations

import io
from collections.abc import Callable

Sieve = Callable[[bytes], bytes]  # returns what is to be written in the place of its argument


class Header:
    """Drops the lines that a file begins with, for as long as they come in that order."""

    def __init__(self, lines: list[bytes]) -> None:
        self._lines = lines

    def __call__(self, data: bytes) -> bytes:
        while self._lines and data:
            line = self._lines[0]
            if data.startswith(line):
                data, self._lines = data[len(line) :], self._lines[1:]
            elif line.startswith(data) and len(data) >= io.DEFAULT_BUFFER_SIZE:
                data, self._lines[0] = b"", line[len(data) :]
            else:
                self._lines = []
        return data


class Repeat:
    """Drops what an earlier start wrote. If anything differs, it calls `on_new` and lets all of it through."""

    def __init__(self, earlier: bytes, on_new: Callable[[], None]) -> None:
        self._earlier, self._on_new = earlier, on_new
        self._matched = 0
        self._is_over = False

    def __call__(self, data: bytes) -> bytes:
        if self._is_over:
            return data
        if self._earlier.startswith(data, self._matched):
            self._matched += len(data)
            return b""
        self._is_over = True
        self._on_new()
        return self._earlier[: self._matched] + data


class Mute:
    """Drops everything, and keeps it in `dropped`."""

    def __init__(self) -> None:
        self.dropped = bytearray()

    def __call__(self, data: bytes) -> bytes:
        self.dropped += data
        return b""
