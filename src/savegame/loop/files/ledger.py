"""What a run's folder holds of the logs, beside its checkpoints.

The *ledger* has a line for each log, which begins with the size that the log has if this process alone wrote it. That
number is kept up at every write, so that it is right after a SIGKILL. A *copy* has what the loop wrote to one log.
The *diary* lists the files that the loop has written whole: see `read_back`.

A *mark* is a random text in a file's extended attribute, which shows that a run has written it
(`state/objects/mapped.py`).
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from savegame.loop.files import event_files
from savegame.store import durable, fs, locks

FOLDER, CUT = ".files", "cut"
_LEDGER, _DIARY = "ledger", "diary"
BINARY = getattr(os, "O_BINARY", 0)
_GONE = ".gone"  # ends the name of a deleted log, which is kept for as long as its copy
_KEY = re.compile("[0-9a-f]{16}")
_CHUNK_BYTES = 4 << 20
_TYPES = {"str": str, "int": int, "bool": bool}

T = TypeVar("T")


@dataclass
class RunPlace:
    """Where a run and its script were. The paths of its logs move with either."""

    directory: str
    cwd: str

    def moved(self, path: str, now: RunPlace) -> str:
        for old, new in ((self.directory, now.directory), (self.cwd, now.cwd)):
            if Path(path).is_relative_to(old):
                return os.path.normpath(Path(new, Path(path).relative_to(old)))
        return path


@dataclass
class LedgerLine:
    """A line of the ledger."""

    key: str  # names the log and its copy. A file that is begun anew gets another.
    path: str
    mark: str
    head_bytes: int
    start: int  # its size when the run first saw it
    is_whole: bool  # the loop began it, so no part of it is the set-up's
    end: int = 0
    origin: str = ""  # its path before any rename
    home: str = ""  # the mark of the folder that it was last renamed in or deleted from
    is_new: bool = False  # there was no such file before
    is_kept: bool = False  # the script added to it after its last loop, and came to its end


def working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # it was deleted
        return os.sep


def parse(cls: type[T], raw: Any) -> T:
    """Return a dataclass of plain fields. Raises ValueError unless it is well formed: a stranger may have made it."""
    expected = {one.name: _TYPES[str(one.type)] for one in fields(cls)}  # type: ignore[arg-type]
    if type(raw) is not dict or any(type(raw.get(name)) is not kind for name, kind in expected.items()):
        raise ValueError(f"a {cls.__name__.lower()} lacks a field, or has one of the wrong type")
    values = {name: raw[name] for name in expected}
    if any(value < 0 if type(value) is int else type(value) is str and "\0" in value for value in values.values()):
        raise ValueError(f"a {cls.__name__.lower()} has an impossible value")
    if "key" in values and not _KEY.fullmatch(values["key"]):
        raise ValueError(f"{values['key']!r:.80} is no key of a log")
    return cls(**values)


def chunks(path: str | Path, start: int, stop: int) -> Iterator[bytes]:
    """Yield these bytes of a file, or as many as it has."""
    with fs.open_read(path) as file:
        file.seek(start)
        while start < stop and (chunk := file.read(min(_CHUNK_BYTES, stop - start))):
            start += len(chunk)
            yield chunk


def write_at(descriptor: int, offset: int, pieces: Iterable[Any]) -> None:
    os.lseek(descriptor, offset, os.SEEK_SET)
    for piece in pieces:
        rest = memoryview(piece)
        while rest.nbytes:
            rest = rest[fs.write(descriptor, rest) :]


class Ledger:
    """Of one rank. Nothing is made in the run's folder until there is a log."""

    def __init__(self, directory: Path, rank: int) -> None:
        self.place = RunPlace(os.path.realpath(directory), working_directory())
        self._directory, self._rank = directory, rank
        self._folder = directory / (f"{FOLDER}-{rank}" if rank else FOLDER)
        self.diary = self._folder / _DIARY
        self._descriptor = -1
        self._pwrite = getattr(os, "pwrite", None)  # one call in place of two
        self._size = 0

    def read(self) -> tuple[RunPlace, list[LedgerLine]]:
        """Return what the last process wrote, with the newest line for each log and each path."""
        place, lines = self.place, list[LedgerLine]()
        with suppress(OSError, ValueError, RecursionError):  # a power cut may have torn it
            self._check(self._folder)
            with fs.open_read(self._folder / _LEDGER) as file:
                first, *rest = file.readall().splitlines()
            place = parse(RunPlace, json.loads(first))
            for text in rest:
                end, _, raw = text.partition(b" ")
                line = parse(LedgerLine, json.loads(raw))
                line.end = int(end)
                lines.append(line)
        newest = {line.key: line for line in lines}
        return place, list({line.path: line for line in lines if line is newest[line.key]}.values())

    def begin(self) -> None:
        """Forget the last process's lines."""
        self.close()
        with suppress(OSError):
            self._check(self._folder)
            fs.unlink(self._folder / _LEDGER)

    def add(self, line: LedgerLine) -> int:
        """Append a line, and return its offset."""
        if self._descriptor < 0:
            self._make(self._folder)
            self.begin()
            self._descriptor, self._size = fs.create(self._folder / _LEDGER, read_only=False), 0
            self._append(json.dumps(asdict(self.place)))
        return self._append(f"{line.end:020d} {json.dumps({**asdict(line), 'end': 0})}")

    def _append(self, text: str) -> int:
        offset = self._size
        write_at(self._descriptor, offset, [f"{text}\n".encode()])
        self._size += len(text) + 1
        return offset

    def set_end(self, offset: int, end: int) -> None:
        """Record where a log ends.

        This never raises: it runs inside the user's own write, perhaps while the interpreter shuts down.
        """
        try:
            if self._pwrite is not None:
                self._pwrite(self._descriptor, b"%020d" % end, offset)
            else:
                write_at(self._descriptor, offset, [b"%020d" % end])
        except Exception:  # the log then looks as if others wrote it, and is not cut
            return

    def read_diary(self) -> list[tuple[str, str, str]]:
        """Return the event, the path and the mark of each entry."""
        entries = []
        with suppress(OSError):
            self._check(self._folder)
            with fs.open_read(self.diary) as file:
                lines = file.readall().splitlines()
            for line in lines:
                with suppress(ValueError, TypeError, RecursionError):  # a power cut has torn it
                    event, path, mark = map(str, json.loads(line))
                    entries.append((event, path.replace("\0", ""), mark))
        return entries

    def add_to_diary(self, event: str, path: str, mark: str) -> None:
        fs.stat(self._directory / locks.WRITER_LOCK)  # without it, the run is lost or is being deleted
        self._make(self._folder)
        descriptor = fs.open_lock(self.diary)
        try:
            write_at(descriptor, os.fstat(descriptor).st_size, [f"\n{json.dumps([event, path, mark])}".encode()])
        finally:
            fs.close(descriptor)

    def copy_of(self, key: str) -> Path:
        return self._folder / key

    def holds(self, path: str) -> bool:
        return os.path.dirname(path) == os.path.join(self.place.directory, self._folder.name)

    def keep_deleted(self, key: str, path: str, nbytes: int) -> str:
        """Copy the first bytes of a log that is about to be deleted, and return the real path of that copy."""
        self.extend_copy(key + _GONE, 0, chunks(path, 0, nbytes), os.stat(path).st_mode)
        return os.path.join(self.place.directory, self._folder.name, key + _GONE)

    def extend_copy(self, key: str, offset: int, pieces: Iterable[Any], mode: int = 0o600) -> None:
        """Write into a copy. One never shrinks, so it is safe to map."""
        self._make(self._folder)
        descriptor = fs.open_lock(self.copy_of(key))
        try:
            with suppress(OSError):
                os.chmod(self.copy_of(key), mode & 0o666 | 0o600)  # as private as the log
            write_at(descriptor, offset, pieces)
        finally:
            fs.close(descriptor)

    def drop_copies_except(self, keys: set[str]) -> None:
        with suppress(OSError):
            self._check(self._folder)
            for entry in fs.scan(self._folder):
                if _KEY.fullmatch(key := entry.name.removesuffix(_GONE)) and key not in keys:
                    fs.unlink(entry.path)

    def keep(self, path: str, step: int, pieces: Iterable[bytes]) -> Path:
        """Store what is about to be cut from a log. It is durable when this returns."""
        folder, name = self._directory / CUT, event_files.unread_name(os.path.basename(path))[-200:]
        self._make(folder)
        rank = f"rank-{self._rank}." if self._rank else ""
        names = (folder / f"{name}.{rank}after-{step}.{number}" for number in itertools.count(1))
        target = next(one for one in names if not os.path.lexists(one))
        descriptor = fs.create(target, read_only=False)
        try:
            with suppress(OSError):
                os.chmod(target, os.stat(path).st_mode & 0o666 | 0o600)
            write_at(descriptor, 0, pieces)
            durable.sync_file(descriptor, target)
        finally:
            fs.close(descriptor)
        durable.sync_directory(folder)
        return target

    def _make(self, folder: Path) -> None:
        """Make a folder in the run's. Only a save makes a lost run's folder again, since that takes its lock."""
        if not os.path.lexists(folder):
            with suppress(FileExistsError):  # another rank has
                fs.mkdir(folder)
            durable.sync_directory(self._directory)
        self._check(folder)

    def _check(self, folder: Path) -> None:
        if folder.is_symlink():
            raise OSError(f"{folder} is a symbolic link")

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with suppress(OSError):  # a ledger that has lost a line only has fewer logs cut
                fs.close(descriptor)
