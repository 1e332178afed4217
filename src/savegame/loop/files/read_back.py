"""Files that the loop writes whole and later reads, as it does a pool of opponents or of episodes on the disk.

A killed process leaves those that it wrote after its last checkpoint. The resumed loop must not find them too early.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from savegame.format.manifest import Gap
from savegame.loop.files import opening
from savegame.loop.files.ledger import Ledger, chunks
from savegame.loop.files.log import is_fresh
from savegame.state.objects import mapped, territory

log = logging.getLogger("savegame")

_NEW, _AGAIN, _GONE = "new", "again", "gone"  # a file was made, overwritten or deleted
_READ = "read"  # the loop has listed this folder, or read a file of its own in it
_DELETED = "was deleted after the checkpoint, and the loop reads files beside it. Keep such a pool in a variable"
_AHEAD = (
    "was written after the checkpoint, by the loop or by this start, and the loop has read it. Keep its contents in a "
    "variable, or give each version a name of its own"
)


class ReadBack(opening.Observer):
    """Keeps the run's *diary*, which only grows. A checkpoint notes its length."""

    def __init__(self, ledger: Ledger) -> None:
        self.on_gap: Callable[[Gap], object] = lambda gap: None
        self._ledger, self._lock = ledger, threading.RLock()
        self._written: set[str] = set()
        self._names: set[str] = set()  # of those, which spares most reads the look at their paths
        self._parents: set[str] = set()
        self._since_save: set[str] = set()
        self._folders: dict[str, str] = {}  # those that the loop reads back from, each with its mark
        self._ahead: set[str] = set()  # they are as a later step or the set-up left them
        self._lacking: dict[str, str] = {}  # by folder: a file that a later step deleted
        self._length = 0

    def start(self) -> None:
        entries = self._ledger.read_diary()
        self._length = len(entries)
        self._written = {path for event, path, _ in entries if event != _READ}
        self._names = set(map(os.path.basename, self._written))
        self._parents = set(map(os.path.dirname, self._written))
        self._folders = {path: mark for event, path, mark in entries if event == _READ}
        opening.watch(self)
        opening.wrap_others()

    def close(self) -> None:
        opening.unwatch(self)

    def note(self) -> dict[str, Any]:
        """Return what a save stores of this, which is nothing if the loop has written no file."""
        with self._lock:
            self._since_save.clear()
            return {"diary": self._length, "ahead": sorted(self._ahead)} if self._length else {}

    def rewind(self, length: int, ahead: list[str], step: int, logs: Container[str] = ()) -> None:
        """Set aside the files that were made after a checkpoint, in folders that the loop reads back from."""
        entries = self._ledger.read_diary()
        marks = {path: mark for event, path, mark in entries if event == _READ}
        firsts = {path: event for event, path, _ in reversed(entries[length:]) if event != _READ}
        deleted = (path for event, path, _ in entries[length:] if event == _GONE and firsts[path] != _NEW)
        self._ahead, self._lacking = set(), {os.path.dirname(one): one for one in deleted if not os.path.exists(one)}
        if entries and not is_fresh(os.stat(self._ledger.diary)):  # so what this process has written is the set-up's
            known = {path for event, path, _ in entries[:length] if event != _READ and os.path.dirname(path) in marks}
            self._ahead = {one for one in known if one not in logs and os.path.isfile(one) and is_fresh(os.stat(one))}
        for path, event in (dict.fromkeys(ahead, _AGAIN) | firsts).items():
            with suppress(OSError):
                if os.path.realpath(path) != path or not os.path.isfile(path) or is_fresh(os.stat(path)):
                    continue
                self._ahead.add(path)
                mark = marks.get(folder := os.path.dirname(path))
                if event == _NEW and path not in ahead and mark and mapped.mark_of(folder) == mark:
                    kept = self._ledger.keep(path, step, chunks(path, 0, os.path.getsize(path)))
                    os.unlink(path)
                    self._ahead.discard(path)
                    log.info("%s was made after step %d, so it is moved to %s.", path, step, kept)

    def redirect(self, path: str, mode: str) -> str:
        if "w" in mode or "x" in mode:
            self.replacing(path)
        elif "r" in mode and os.path.basename(path) in self._names:
            self._reading(os.path.realpath(path))
        return path

    def replacing(self, path: str) -> None:
        real = os.path.realpath(path)
        if real not in self._since_save and _is_named_by_user(path):
            with self._lock:
                self._add(_AGAIN if os.path.lexists(real) else _NEW, real)
                self._since_save.add(real)
                self._written.add(real)
                self._names.add(os.path.basename(real))
                self._parents.add(os.path.dirname(real))
        self._ahead.discard(real)

    def listing(self, path: str) -> None:
        if self._parents and (real := os.path.realpath(path)) in self._parents and _is_named_by_user(path):
            self._looking_into(real)

    def removing(self, path: str) -> None:
        if os.path.basename(path) in self._names and (real := os.path.realpath(path)) in self._written:
            with self._lock:
                self._add(_GONE, real)
                self._since_save.discard(real)

    def _looking_into(self, folder: str) -> None:
        if folder not in self._folders:
            with self._lock:
                self._folders[folder] = mapped.mark(folder) or ""
                self._add(_READ, folder, self._folders[folder])

    def _reading(self, path: str) -> None:
        if path in self._written:
            self._looking_into(os.path.dirname(path))
            if (deleted := self._lacking.pop(os.path.dirname(path), None)) not in (None, path):
                self._report(Gap(str(deleted), _DELETED))
        if path in self._ahead:
            self._ahead.discard(path)
            self._report(Gap(path, _AHEAD))

    def _report(self, gap: Gap) -> None:
        log.warning("The resume was inexact: %s.", gap)
        self.on_gap(gap)

    def _add(self, event: str, path: str, mark: str = "") -> None:
        with suppress(OSError):  # the user's own write will fail too, or else is worth more
            self._ledger.add_to_diary(event, path, mark)
            self._length += 1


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
    return issubclass(type(value), str | os.PathLike) and bool(value)


def _is_like(path: str, given: Any) -> bool:
    with suppress(TypeError, NotImplementedError):  # it is a path in some cloud
        path, given = os.path.abspath(path), os.path.abspath(os.fsdecode(given))
        return path.startswith(given) or path == os.path.dirname(given)
    return False
