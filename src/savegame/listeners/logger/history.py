"""Writes the files under a run's `logs` folder, and takes the metrics back to a checkpoint with the run."""

from __future__ import annotations

import collections
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from savegame.store import durable
from savegame.store.logs import ABANDONED, METRICS, VIDEOS, Row, parse

log = logging.getLogger("savegame")

_BLOCK_BYTES = 1 << 16
_BACKLOG_LINES = 100_000
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def line_of(row: Row) -> bytes:
    return f"{_to_json(row)}\n".encode()


def values_of(row: Row) -> dict[str, Any]:
    """Return a row without its step and time."""
    return {key: value for key, value in row.items() if key not in ("step", "time")}


def _backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its offset, last first, so that a resume reads only the end of a long history."""
    start, rest = file.seek(0, os.SEEK_END), b""
    while start:
        size = min(start, max(_BLOCK_BYTES, len(rest)))
        start = file.seek(start - size)
        rest = file.read(size) + rest
        end = len(rest)
        while end and ((cut := rest.rfind(b"\n", 0, end - 1) + 1) or not start):
            yield start + cut, rest[cut:end]
            end = cut
        rest = rest[:end]


def copy_back(file: BinaryIO, path: Path) -> None:
    """Give an open file, which was deleted or moved, its name again."""

    def chunks() -> Iterator[bytes]:
        file.seek(0)
        while chunk := file.read(1 << 20):
            yield chunk

    durable.make_directory(path.parent)
    temporary = durable.hidden_sibling(path, "writing")
    durable.write_file(temporary, chunks, read_only=False)
    durable.rename(temporary, path)
    durable.sync_directory(path.parent)


class JsonLines:
    """A file of JSON lines. A line is with the kernel when `append` returns, so a kill cannot take it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._backlog: collections.deque[bytes] = collections.deque(maxlen=_BACKLOG_LINES)
        self._failing = False
        self._file: BinaryIO | None = None
        self._size = 0

    def _open(self) -> BinaryIO:
        """Return the open file. On opening it, cut off any torn lines at its end."""
        if self._file is None:
            durable.make_directory(self.path.parent)
            with self.path.open("a+b") as file:
                ends = (offset + len(line) for offset, line in _backwards(file) if parse(line))
                self._size = file.truncate(next(ends, 0))
            durable.sync_directory(self.path.parent)
            self._file = self.path.open("a+b", buffering=0)
        return self._file

    def _shut(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    def append(self, row: Row) -> None:
        """Add a row. This never fails: while the disk refuses them, lines wait in memory."""
        with self._lock:
            self._backlog.append(line_of(row))
            self._drain()

    def _drain(self) -> None:
        try:
            while self._backlog:
                file, line = self._open(), self._backlog[0]
                done = file.write(line)
                while done < len(line):
                    done += file.write(line[done:])
                self._size += done
                self._backlog.popleft()
            self._failing = False
        except OSError as error:
            if self._file is not None:
                try:
                    self._file.truncate(self._size)
                except OSError:
                    self._shut()  # opening it again cuts the torn line
            if not self._failing:
                log.warning("%s cannot be written, so its lines wait in memory: %s", self.path, error)
            self._failing = True

    def recover(self) -> bool:
        """Write the file again if it was deleted or moved while it was open. Return True if it was."""
        if self._file is None or self.path.exists():
            return False
        with self._lock:
            if self._file is not None:
                copy_back(self._file, self.path)
                self._shut()
                self._open()
        return True

    def sync(self) -> None:
        with self._lock:
            self._drain()
            if self._file is None:
                return
            fd = os.dup(self._file.fileno())
        try:
            durable.sync_file(fd, self.path)  # outside the lock: the training thread must not wait for the disk
        finally:
            os.close(fd)

    def close(self) -> None:
        with suppress(OSError):
            self.sync()
        with self._lock:
            self._shut()
            if self._backlog:
                log.warning("%d lines could not be written to %s.", len(self._backlog), self.path)


class Metrics(JsonLines):
    """The history of one line of training, with no step twice.

    A resume must drop what it will do again, and steps alone cannot tell: a loop may log step n before or after it
    saves step n, and may log by another counter than it saves by. So the moment of the snapshot decides. Rows from
    before it stay, and later rows of a later step go. The rest are in doubt: they stay until they are logged again.
    """

    def __init__(self, folder: Path, on_drop: Callable[[int, list[Row]], None]) -> None:
        """Open the history. `on_drop` hears the lowest step that was dropped, and the rows from there on that stay."""
        super().__init__(folder / METRICS)
        self._on_drop = on_drop
        self._doubt: dict[str, int] = {}  # by name, the highest step that is in doubt
        self._doubt_from = 0

    def last_time(self) -> float:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return next((float(row["time"]) for _, line in _backwards(file) if (row := parse(line))), 0.0)
        return 0.0

    def rewind(self, step: float, snapshot_time: float) -> None:
        """Go back to a checkpoint."""
        with self._lock:
            self._drain()
            self._open()
            offset, tail, last_before = self._size, [], -1
            with self.path.open("rb") as file:
                for start, line in _backwards(file):
                    if row := parse(line):
                        if row["time"] < snapshot_time:
                            last_before = row["step"]
                            break
                        tail.append(row)
                    offset = start
            if tail and last_before > step:  # a faster counter: its next step may be the one that was saved
                step = tail[-1]["step"]
            kept: list[Row] = []
            dropped: list[Row] = []
            for row in reversed(tail):
                (dropped if row["step"] > step and row["time"] > snapshot_time else kept).append(row)
            self._replace_tail(offset, kept, dropped)
            self._doubt, self._doubt_from = {}, offset
            for row in kept:
                for name in values_of(row):
                    self._doubt[name] = max(row["step"], self._doubt.get(name, 0))

    def append(self, row: Row) -> None:
        with self._lock:
            if self._doubt:
                again = {name for name in row if self._doubt.pop(name, -1) >= row["step"]}
                if again:
                    try:
                        self._drop(again, row["step"])
                    except OSError as error:
                        log.warning("%s may hold step %d twice: %s", self.path, row["step"], error)
            super().append(row)

    def _drop(self, names: set[str], step: int) -> None:
        """Drop the values in doubt that have these names, from `step` on."""
        kept, dropped = [], []
        with self.path.open("rb") as file:
            file.seek(self._doubt_from)
            for row in filter(None, map(parse, file)):
                if row["step"] >= step and (gone := {name: row.pop(name) for name in list(row) if name in names}):
                    dropped.append({"step": row["step"], "time": row["time"], **gone})
                if values_of(row):
                    kept.append(row)
        self._replace_tail(self._doubt_from, kept, dropped)

    def _replace_tail(self, offset: int, kept: list[Row], dropped: list[Row]) -> None:
        """Replace the file from `offset` on with `kept`, in one step, once the dropped rows are safe elsewhere."""
        if dropped:
            abandoned = JsonLines(self.path.with_name(ABANDONED))
            for row in dropped:
                abandoned.append(row)
            abandoned.close()
            lowest = min(row["step"] for row in dropped)
            self._on_drop(lowest, [row for row in kept if row["step"] >= lowest])
        tail = b"".join(map(line_of, kept))
        self._shut()
        with self.path.open("r+b") as file:
            file.seek(offset)
            if file.read(len(tail)) == tail:
                file.truncate(offset + len(tail))
                durable.sync_file(file.fileno(), self.path)
                return

            def chunks() -> Iterator[bytes]:
                file.seek(0)
                for at in range(0, offset, 1 << 20):
                    yield file.read(min(1 << 20, offset - at))
                yield tail

            temporary = durable.hidden_sibling(self.path, "writing")
            try:
                durable.write_file(temporary, chunks, read_only=False)
            except OSError:
                temporary.unlink(missing_ok=True)
                raise
        durable.rename(temporary, self.path)
        durable.sync_directory(self.path.parent)


def remove_leftovers(folder: Path) -> None:
    """Remove the files that a killed process did not finish. Needs the run's lock."""
    for path in (*folder.glob(".writing-*"), *folder.glob(f"{VIDEOS}/.writing-*")):
        with suppress(OSError):
            path.unlink()
