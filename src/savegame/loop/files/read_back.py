"""Files that the loop writes whole and later reads, as it does a pool of opponents or of episodes on the disk.

A killed process leaves those that it wrote after its last checkpoint. The resumed loop must not find them too early.

A *mark* is a random text in a file's extended attribute, which shows that a run has written it
(`state/objects/mapped.py`).
"""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from savegame.format.manifest import Gap
from savegame.loop.files import opening
from savegame.loop.files.habits import ELSEWHERE, Habits
from savegame.loop.files.ledger import Ledger, chunks
from savegame.loop.files.log import is_fresh
from savegame.state.objects import mapped, territory

log = logging.getLogger("savegame")

_NEW, _AGAIN, _GONE = "new", "again", "gone"  # a file was made, overwritten or deleted
_READ = "read"  # the loop has listed this folder, or read a file of its own in it
_ASKED = "asked"  # the loop had found this file missing before it made it
_BEGUN = "begun"  # likewise, and it made it to append to
_MADE, _REMOVED = "made", "removed"  # a folder
_EDITED = "edited"  # native code has opened a file to change it in place. The entry has its size and time as its mark.
_OF_WRITING = (_NEW, _AGAIN, _GONE)
_LONGEST_PATH = 4096
_MOST_SOURCES = 16  # of the folders that the loop reads back from, a save looks for the latest
_MOST_MISSED = 10_000  # paths that are remembered
_DELETED = "was deleted after the checkpoint, and the loop reads files beside it. Keep such a pool in a variable"
_AHEAD = (
    "was written after the checkpoint, by the loop or by this start, and has been read. Keep its contents in a "
    "variable, or give each version a name of its own"
)
_CHANGED = (
    "was changed after the checkpoint, and cannot be put back, since native code edits it in place. It may have rows "
    "from later steps. Keep what the loop needs in a variable, or write each row under its step as a key"
)
LOST = "is gone, and the loop had read its own files from it. Keep them in a folder that outlasts the process"
_LOST_FILE = "has lost what the loop wrote before the checkpoint, and is read. Have the set-up leave it alone"
_TOO_EARLY = "was made after the checkpoint, and could not be moved away, so the loop may find it too early. Delete it"


@dataclass(eq=False)
class _Strays(opening.Observer):
    """Reports the reading of a file that a straight run would have found otherwise."""

    ahead: set[str]
    lost: set[str]
    report: Callable[[Gap], None]

    def redirect(self, path: str, mode: str) -> str:
        if "r" in mode:
            self.reading(os.path.realpath(path))
        else:
            self.replacing(path)
        return path

    def reading(self, path: str) -> None:
        for paths, reason in ((self.ahead, _AHEAD), (self.lost, _LOST_FILE)):
            if path in paths:
                paths.discard(path)
                self.report(Gap(path, reason))

    def listing(self, path: str) -> None:
        self.reading(os.path.realpath(path))

    def replacing(self, path: str) -> None:
        self.ahead.discard(real := os.path.realpath(path))
        self.lost.discard(real)


_afterwards: _Strays | None = None  # of the run that was closed last, until another starts


def written_in(entries: list[tuple[str, str, str]]) -> set[str]:
    """Return the files that these entries of a diary have made, overwritten or deleted."""
    return {path for event, path, _ in entries if event in _OF_WRITING}


class ReadBack(opening.Observer):
    """Keeps the run's *diary*, which only grows. A checkpoint notes its length."""

    def __init__(self, ledger: Ledger) -> None:
        self.on_gap: Callable[[Gap], object] = lambda gap: None
        self._told: set[Gap] = set()
        self._ledger, self._lock = ledger, threading.RLock()
        self._written: set[str] = set()
        self._names: set[str] = set()  # of those, which spares most reads the look at their paths
        self._parents: set[str] = set()
        self._since_save: set[str] = set()
        self._folders: dict[str, str] = {}  # those that the loop reads back from, each with its mark
        self._ahead: set[str] = set()  # they are as a later step or the set-up left them
        self._lost: set[str] = set()  # the loop had written them, and something else has deleted them
        self._lacking: dict[str, str] = {}  # by folder: a file that a later step deleted
        self._missed: dict[str, None] = {}  # the files that the loop has asked for in vain, the latest last
        self._listed: dict[str, None] = {}  # likewise the folders that it has listed before it wrote there
        # What a later step has done already, and what the loop would fail to do again.
        self._early_files: set[str] = set()
        self._early_folders: set[str] = set()
        self._deleted: set[str] = set()
        self._stamps: dict[str, str] = {}  # of the files that native code edits, as the diary last has them
        self._elsewhere: set[str] = set()  # the folders that this start uses in the place of the run's
        self.habits = Habits()
        self._length = self._step = self._imported = 0

    def start(self) -> None:
        global _afterwards
        _afterwards = None
        entries = self._ledger.read_diary()
        self._length = len(entries)
        self._written = written_in(entries)
        self._names = set(map(os.path.basename, self._written))
        self._parents = {os.path.dirname(path) for event, path, _ in entries if event in (*_OF_WRITING, _MADE)}
        self._folders = {path: mark for event, path, mark in entries if event == _READ}
        self._stamps = {path: stamp for event, path, stamp in entries if event == _EDITED}
        opening.watch(self)
        opening.wrap_others()

    def close(self) -> None:
        """Stop keeping the diary. The code after the loop may yet read a file that is not as it should be."""
        global _afterwards
        _afterwards = _Strays(self._ahead, self._lost, self.report)
        if self._ahead or self._lost:
            opening.watch(_afterwards)
        opening.unwatch(self)

    def note(self) -> dict[str, Any]:
        """Return what a save stores of this, which is nothing if the loop has written no file."""
        if len(sys.modules) != self._imported:  # the loop has imported more
            self._imported = len(sys.modules)
            opening.wrap_others()
        with self._lock:
            for path in self._stamps:
                self._stamp(path)
            self._since_save.clear()
            noted = {"diary": self._length, "ahead": sorted(self._ahead), "folders": self.habits.places}
            noted["sources"] = [path for path in islice(reversed(self._folders), _MOST_SOURCES) if os.path.isdir(path)]
            return noted if self._length else {}

    def rewind(self, length: int, ahead: list[str], step: int, logs: Container[str] = ()) -> None:
        """Set aside the files that were made after a checkpoint, if the loop asks for them or reads their folder."""
        entries = self._ledger.read_diary()
        marks = {path: mark for event, path, mark in entries if event in (_READ, _ASKED, _BEGUN)}
        firsts = self._first_events(entries[length:])
        deleted = [path for event, path, _ in entries[length:] if event == _GONE and firsts[path] != _NEW]
        self._lacking = {os.path.dirname(path): path for path in deleted if not os.path.exists(path)}
        self._ahead, self._deleted, self._step = set(), set(deleted), step
        self._early_files = {path for path, event in firsts.items() if event == _NEW}
        self._rewind_folders(entries[length:], marks)
        if entries and not is_fresh(os.stat(self._ledger.diary)):  # so what this process has written is the set-up's
            written = {path for event, path, _ in entries[:length] if event in _OF_WRITING and path not in logs}
            self._ahead = {path for path in written if os.path.isfile(path) and is_fresh(os.stat(path))}
            self._lost = _lost_among(written, entries)
        nearest_last = (*reversed(entries[length:]), *entries[:length])
        stamps = {path: stamp for event, path, stamp in nearest_last if event == _EDITED}
        self._ahead |= {path for path, stamp in stamps.items() if path in ahead or _stamp_of(path) != stamp}
        for path, event in (dict.fromkeys(ahead, _AGAIN) | firsts).items():
            with suppress(OSError):
                is_file = os.path.realpath(path) == path and os.path.isfile(path)
                if path in logs or not is_file or is_fresh(os.stat(path)):
                    continue
                self._ahead.add(path)
                mark = marks.get(folder := os.path.dirname(path)) or marks.get(path)
                if event == _NEW and path not in ahead and mark and mapped.mark_of(folder) == mark:
                    self._set_aside(path)
                elif event == _NEW and path in marks:
                    self.report(Gap(path, _TOO_EARLY))

    def _first_events(self, entries: list[tuple[str, str, str]]) -> dict[str, str]:
        """Return what the loop first did to each file, in these entries of the diary."""
        begun = {path for event, path, _ in entries if event == _BEGUN}
        firsts = {path: event for event, path, _ in reversed(entries) if event in _OF_WRITING}
        return dict.fromkeys(self._written_alone(begun), _NEW) | firsts

    def _rewind_folders(self, later: list[tuple[str, str, str]], marks: dict[str, str]) -> None:
        """Make again the folders that later steps deleted. Take away those that they made where the loop looks."""
        firsts = {path: (event, mark) for event, path, mark in reversed(later) if event in (_MADE, _REMOVED)}
        self._early_folders = {path for path, (event, _) in firsts.items() if event == _MADE}
        for path, (event, mark) in sorted(firsts.items()):
            with suppress(OSError):
                is_ours = os.path.realpath(path) == path and mark == mapped.mark_of(os.path.dirname(path))
                if event == _REMOVED and is_ours:
                    os.mkdir(path)
                elif event == _MADE and os.path.dirname(path) in marks and os.path.isdir(path):
                    self._take_folder_away(path, may_move=is_ours)

    def _take_folder_away(self, path: str, *, may_move: bool) -> None:
        tree = list(os.walk(path, topdown=False))
        files = [os.path.join(folder, name) for folder, _, names in tree for name in names]
        if not may_move or not self._early_files.issuperset(files) or any(map(os.path.islink, files)):
            self.report(Gap(path, _TOO_EARLY))
            return
        for file in files:
            self._set_aside(file)
        for folder, _, _ in tree:
            os.rmdir(folder)

    def _set_aside(self, path: str) -> None:
        kept = self._ledger.keep(path, self._step, chunks(path, 0, os.path.getsize(path)))
        os.unlink(path)
        self._ahead.discard(path)
        log.info("%s was made after step %d, so it is moved to %s.", path, self._step, kept)

    def _written_alone(self, logs: set[str]) -> list[str]:
        """Return those of these logs that have only what the last process wrote. Other jobs may append to a log."""
        lines = [line for line in self._ledger.read()[1] if line.path in logs and os.path.isfile(line.path)]
        return [line.path for line in lines if line.start == 0 and line.end == os.path.getsize(line.path)]

    def redirect(self, path: str, mode: str) -> str:
        self.using(path, mode)
        return path

    def using(self, path: str, mode: str) -> None:
        if "r" in mode and os.path.basename(path) in self._names:
            self._reading(os.path.realpath(path))
        if "x" in mode and (real := os.path.realpath(path)) in self._early_files & self._ahead:
            self._set_aside(real)
        if "w" in mode or "x" in mode or ("r" in mode and "+" in mode and os.path.isfile(path)):
            self.replacing(path)
        elif "a" in mode and self._missed and self._was_missed(path):
            real = os.path.realpath(path)
            with self._lock:
                self._add(_BEGUN, real, mapped.mark(os.path.dirname(real)) or "")

    def replacing(self, path: str) -> None:
        real = os.path.realpath(path)
        if real not in self._since_save and (real in self._written or _is_named_by_user(path)):
            with self._lock:
                self._add(_AGAIN if os.path.lexists(real) else _NEW, real)
                self._since_save.add(real)
                self._written.add(real)
                self._names.add(os.path.basename(real))
                self._parents.add(folder := os.path.dirname(real))
                if self.habits.left_for(folder):
                    self._elsewhere.add(folder)
                if self._was_missed(path):
                    self._add(_ASKED, real, mapped.mark(folder) or "")
                if folder in self._listed:
                    self._looking_into(folder)
        self._ahead.discard(real)
        self._lost.discard(real)

    def editing(self, path: str) -> None:
        real = os.path.realpath(path)
        if real in self._ahead:
            self._ahead.discard(real)
            self.report(Gap(real, _CHANGED))
        is_in_project = real.startswith(self._ledger.place.cwd + os.sep) and f"{os.sep}." not in real
        if real not in self._since_save and (is_in_project or _is_named_by_user(path)):  # a URL may have named it
            with self._lock:
                self._since_save.add(real)
                self._stamp(real)
                if self.habits.left_for(real):
                    self.report(Gap(real, ELSEWHERE))

    def _stamp(self, path: str) -> None:
        if (stamp := _stamp_of(path)) != self._stamps.get(path):
            self._stamps[path] = stamp
            self._add(_EDITED, path, stamp)

    def listing(self, path: str) -> None:
        real = os.path.realpath(path)
        if real in self._folders or _is_named_by_user(path):
            _Strays(self._ahead, self._lost, self.report).reading(real)
            if self.habits.left_for(real) in self._parents:
                self._elsewhere.add(real)
            if real in self._parents or real in self._elsewhere:
                self._looking_into(real)
            else:
                self._remember(self._listed, real)

    def missing(self, path: str) -> None:
        self._remember(self._missed, os.path.abspath(path))

    def _was_missed(self, path: str) -> bool:
        """Return True once for a file that the loop has asked for in vain."""
        return self._missed.pop(os.path.abspath(path), True) is None

    def _remember(self, paths: dict[str, None], path: str) -> None:
        with self._lock:
            paths.pop(path, None)
            paths[path] = None
            if len(paths) > _MOST_MISSED:
                del paths[next(iter(paths))]

    def removing(self, path: str) -> None:
        if os.path.basename(path) in self._names and (real := os.path.realpath(path)) in self._written:
            with self._lock:
                self._add(_GONE, real)
                self._since_save.discard(real)
            if real in self._deleted and not os.path.lexists(real):
                self._deleted.discard(real)
                open(real, "xb").close()  # for the loop to delete

    def making_folder(self, path: str) -> bool:
        real = os.path.realpath(path)
        is_early = real in self._early_folders and os.path.isdir(real)
        self._early_folders.discard(real)
        if (is_early or not os.path.lexists(real)) and _is_named_by_user(path):
            with self._lock:
                self._add(_MADE, real, mapped.mark(parent := os.path.dirname(real)) or "")
                self._parents.add(parent)
                if parent in self._listed:
                    self._looking_into(parent)
        return is_early

    def removing_folder(self, path: str) -> None:
        if _is_named_by_user(path):
            real = os.path.realpath(path)
            with self._lock:
                self._add(_REMOVED, real, mapped.mark(os.path.dirname(real)) or "")

    def _looking_into(self, folder: str) -> None:
        if folder in self._elsewhere:
            self._elsewhere.discard(folder)
            self.report(Gap(folder, ELSEWHERE))
        if folder not in self._folders:
            with self._lock:
                self._folders[folder] = mapped.mark(folder) or ""
                self._add(_READ, folder, self._folders[folder])

    def _reading(self, path: str) -> None:
        if path in self._written:
            self._looking_into(os.path.dirname(path))
            if (deleted := self._lacking.pop(os.path.dirname(path), None)) not in (None, path):
                self.report(Gap(str(deleted), _DELETED))
        _Strays(self._ahead, self._lost, self.report).reading(path)

    def report(self, gap: Gap) -> None:
        if gap not in self._told:
            self._told.add(gap)
            log.warning("The resume was inexact: %s.", gap)
            self.on_gap(gap)

    def _add(self, event: str, path: str, mark: str = "") -> None:
        with suppress(OSError):  # the user's own write will fail too, or else is worth more
            self._ledger.add_to_diary(event, path, mark)
            self._length += 1


def _lost_among(written: set[str], entries: list[tuple[str, str, str]]) -> set[str]:
    """Return the files that are gone though the loop did not delete them, and the folders that have lost them all."""
    deleted = {path for event, path, _ in entries if event in (_GONE, _REMOVED)}
    missing = filterfalse(os.path.lexists, written - deleted)
    lost = {path for path in missing if deleted.isdisjoint(map(str, Path(path).parents))}
    return lost | (set(map(os.path.dirname, lost)) - set(map(os.path.dirname, written - deleted - lost)))


def _stamp_of(path: str) -> str:
    """Return what changes when a file does, or the write-ahead log that SQLite keeps beside it."""
    statuses = (os.stat(one) for one in (path, f"{path}-wal") if os.path.isfile(one))
    with suppress(OSError):
        return " ".join(f"{one.st_size}:{one.st_mtime_ns}" for one in statuses if one.st_size)
    return ""


def _is_named_by_user(path: str) -> bool:
    """Return True if the user's code gave the path, its beginning or a pattern. A library has caches of its own."""
    callee = None
    for frame in territory.frames_from(sys._getframe(1)):
        if territory.owner_of(frame.f_globals) is territory.Owner.USER:
            given = [] if callee is None else [one for one in callee.f_locals.values() if _is_path(one)]
            return callee is None or any(_is_like(path, one) for one in given)
        if not territory.name_of(frame.f_globals).startswith(f"{__package__}."):
            callee = frame
    return False


def _is_path(value: Any) -> bool:
    is_encoded = type(value) is bytes and len(value) <= _LONGEST_PATH
    return (is_encoded or issubclass(type(value), str | os.PathLike)) and bool(value)


def _is_like(path: str, given: Any) -> bool:
    with suppress(TypeError, NotImplementedError):  # it is a path in some cloud
        path, given = os.path.abspath(path), os.path.abspath(os.fsdecode(given))
        return path.startswith(given) or path == os.path.dirname(given)
    return False
