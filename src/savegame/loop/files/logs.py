"""All the logs of one run: which files they are, what a checkpoint says of them, and when each is put back.

A *mark* is a random text in a file's extended attribute, which shows that a run has written it
(`state/objects/mapped.py`).
"""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from savegame.loop.files import event_files, opening
from savegame.loop.files.ledger import Ledger, LedgerLine, RunPlace
from savegame.loop.files.log import Log, Note
from savegame.loop.files.opening import Opened
from savegame.loop.files.rewinding import LogRewind, Past, header_of
from savegame.state.objects import mapped

logger = logging.getLogger("savegame")

_closed: list[Logs] = []  # those that go on counting, so that a restart knows who wrote the last rows
_all: weakref.WeakSet[Logs] = weakref.WeakSet()


class Logs(opening.Observer):
    """A file is a log if it is opened with "a", or is open for writing at a start or a save."""

    def __init__(self, directory: Path, rank: int) -> None:
        self.ledger, self._rank = Ledger(directory, rank), rank
        self._logs: dict[str, Log] = {}  # by path
        self._by_name: dict[str, Log] = {}  # by what `open` was given
        self._emptied: dict[str, bool] = {}  # the other files that the loop has opened with "w": whether just once
        self._held: set[str] = set()  # those that were open before the restore
        self._streams: set[str] = set()  # compressed files that stay open
        self._unsettled: weakref.WeakKeyDictionary[Any, tuple[str, bool]] = weakref.WeakKeyDictionary()
        self._waiting: dict[str, Past] = {}  # to be put back when the script opens them
        self._reopening: dict[str, Past] = {}  # put back, but the set-up may be yet to empty them
        self._keys: set[str] = set()  # of the last save's logs
        self._has_lost_keys = True  # some copy may be of a log that is gone
        self._event_files: list[str] = []
        self._is_entering = False  # the ledger is this process's
        self._takes_new = True
        self._lock = threading.RLock()
        _all.add(self)

    def look(self) -> None:
        """Take the files that are open now, as they are now."""
        with self._lock:
            self.pause()
            self._logs, self._by_name, self._waiting, self._reopening = {}, {}, {}, {}
            self._is_entering, self._takes_new = False, True
            self._event_files = event_files.flush()
            for path, opened in opening.held():
                with _guarded(path), suppress(ValueError):  # another thread has just closed it
                    self._hold(path, opened)
            for path in self._event_files:
                with _guarded(path):
                    self._logs[path] = self._logs.get(path) or Log(path, os.stat(path), self.ledger)
            self._held = set(self._logs)
            opening.watch(self)

    def _hold(self, path: str, opened: Opened) -> None:
        if opening.is_standard_stream(opened.status):
            return
        if opened.is_compressed:
            self._warn_of_stream(path)
            return
        opened.file.flush()
        status = os.fstat(opened.raw.fileno())
        if not opened.appends and opened.raw.tell() != status.st_size and opened.raw.readable():
            return  # it is data, opened with "r+"
        log = self._logs[path] = self._logs.get(path) or Log(path, status, self.ledger)
        log.attach(opened)
        if not opened.appends:
            log.is_emptied = True
            log.begin(status.st_size, is_whole=False)

    def redirect(self, path: str, mode: str) -> str:
        if self._reopening and "r" in mode:  # whoever reads it and then empties it writes it all again
            self._reopening.pop(os.path.realpath(path), None)
        return path

    def opened(self, path: str, opened: Opened) -> None:
        log, status = self._by_name.get(path), opened.status
        if log and opened.appends and os.path.samestat(status, log.status) and status.st_size >= log.note.size:
            if log.is_followed:
                log.attach(opened)
                return
        if not opening.is_standard_stream(status):
            with self._lock, _guarded(path):
                if log := self._open(os.path.realpath(path), opened):
                    self._by_name[path] = log

    def _open(self, path: str, opened: Opened) -> Log | None:
        known, past = self._logs.get(path), self._take_waiting(path)
        reopening, status = self._reopening.pop(path, None), opened.status
        is_same = known is not None and os.path.samestat(status, known.status) and status.st_size >= known.note.size
        if known is not None and is_same and opened.appends:
            known.attach(opened)
            return known
        if known is None and past is None and not self._takes_new:
            return None
        past = past or reopening
        if not opened.appends:
            self._emptied[path] = known is None and path not in self._emptied
        is_set_up = past is not None and past.is_opened_late
        if not (opened.appends or is_set_up or event_files.is_event_file(path)):
            self._drop(path)  # it is a log only if it stays open, or is added to later
            self._unsettled[opened.file] = path, opened.is_compressed
            return None
        log = self._follow(Log(path, status, self.ledger, is_whole=path in self._emptied and past is None))
        log.attach(opened)
        log.note.is_opened_late = self._emptied.get(path, False)
        if past is not None and opened.appends:
            LogRewind(log, past, self.ledger).run()
        elif is_set_up and past and past.note:
            LogRewind(log, past, self.ledger).refill(past.note)
            log.repeats = header_of(path)
        self._enter(log)
        return log

    def _follow(self, log: Log) -> Log:
        if earlier := self._logs.get(log.path):
            earlier.is_followed = False
        self._logs[log.path] = log
        return log

    def _drop(self, path: str) -> None:
        if log := self._logs.pop(path, None):
            log.disown()

    def _enter(self, log: Log) -> None:
        if self._is_entering:
            log.note.mark = mapped.mark(log.path) or ""
            log.enter()

    def _take_waiting(self, path: str) -> Past | None:
        past = self._waiting.get(path)
        if past is not None:
            self._waiting = {other: one for other, one in self._waiting.items() if one is not past}
        return past

    def rewind(self, place: RunPlace, notes: list[Note], step: int, *, is_own_run: bool) -> None:
        """Put the logs back as they were at a checkpoint, or at the first start if there is none."""
        _pause_closed()
        ledger_place, lines = self.ledger.read() if is_own_run else (place, [])
        by_path = {line.path: line for line in lines}
        by_key = {line.key: line for line in lines}
        pasts = [(place, Past(one, by_key.get(one.key) or by_path.get(one.path), step)) for one in notes]
        noted = {id(past.line) for _, past in pasts}
        pasts += [(ledger_place, Past(None, line, step)) for line in lines if id(line) not in noted]
        with self._lock:
            for then, past in pasts:
                past.may_refill = self._rank == 0
                self._rewind_one(then, past, is_own_run)
            for path in self._event_files if is_own_run else ():
                if (log := self._logs.get(path)) and not log.is_written and self._has_earlier_events(path):
                    with _guarded(path):
                        LogRewind(log, Past(None, None, step), self.ledger).drop_set_up_events()

    def _has_earlier_events(self, path: str) -> bool:
        earlier = (one for one in self._logs if event_files.is_event_file(one) and one not in self._event_files)
        return os.path.dirname(path) in map(os.path.dirname, earlier)

    def _rewind_one(self, then: RunPlace, past: Past, is_own_run: bool) -> None:
        """Rewind one log, now or once the script opens it.

        A checkpoint may name any file. One is touched only if the script opens it, or if it has the run's mark.
        """
        known: Note | LedgerLine = past.note or past.line  # type: ignore[assignment]
        paths = list(dict.fromkeys((known.path, then.moved(known.path, self.ledger.place))))
        path = next((one for one in paths if one in self._logs), None)
        if not is_own_run:
            if past.note is not None and path is not None and self._logs[path].is_emptied:
                with _guarded(path):
                    LogRewind(self._logs[path], past, self.ledger).run()
            return
        if path is None:
            is_in_place = then.directory == self.ledger.place.directory
            marks = {one.mark for one in (past.note, past.line) if one and one.mark and is_in_place}
            path = next((one for one in paths if self._is_vouched_for(one, marks)), None)
        if path is None or path in self._streams:
            self._waiting.update(dict.fromkeys(paths, past))
            return
        with _guarded(path):
            log = self._logs.get(path) or self._follow(Log(path, os.stat(path), self.ledger))
            LogRewind(log, past, self.ledger).run()
            if past.is_opened_late and path not in self._held:
                self._reopening[path] = past

    def own(self, place: RunPlace, notes: list[Note]) -> frozenset[str]:
        """Return the paths of a checkpoint's logs that the script has open, or that have the run's mark."""
        is_in_place = place.directory == self.ledger.place.directory
        marked = (one.path for one in notes if is_in_place and one.mark and self._is_vouched_for(one.path, {one.mark}))
        return frozenset([*marked, *(one.path for one in notes if one.path in self._logs)])

    def _is_vouched_for(self, path: str, marks: set[str]) -> bool:
        if not os.path.isfile(path) or os.path.realpath(path) != path or opening.is_standard_stream(os.stat(path)):
            return False
        is_beside_writer = os.path.dirname(path) in map(os.path.dirname, self._event_files)
        return mapped.mark_of(path) in marks or (is_beside_writer and event_files.is_event_file(path))

    def start(self) -> None:
        """Begin the ledger anew. From now on, a restart can tell what this process has written."""
        _pause_closed()
        with self._lock:
            self.ledger.begin()
            self._is_entering = self._takes_new = True
            for log in self._logs.values():
                log.is_followed = True
                self._enter(log)
            for past in self._all_waiting():
                if past.line is not None:
                    with suppress(OSError):
                        self.ledger.add(past.line)
            opening.watch(self)

    def _all_waiting(self) -> list[Past]:
        return list({id(past): past for past in self._waiting.values()}.values())

    def notes(self) -> list[Note]:
        """Flush the logs, and describe them for a save. The copy of each is then up to date."""
        if self._logs:
            event_files.flush()  # outside the lock, which their threads may need
        with self._lock:
            self._settle()
            for path, log in list(self._logs.items()):
                if not self._update(log):
                    self._drop(path)
            notes = [replace(log.note) for log in self._logs.values()]
            notes += (past.note for past in self._all_waiting() if past.note and self._is_worth_a_wait(past.note))
        keys = {note.key for note in notes}
        if not keys >= self._keys or self._has_lost_keys:
            self.ledger.drop_copies_except(keys | self._keys)
        self._has_lost_keys, self._keys = not keys >= self._keys, keys
        return notes

    def _settle(self) -> None:
        """Follow the files that the loop has opened with "w", and has kept open."""
        for file, (path, is_compressed) in list(self._unsettled.items()):
            if (opened := opening.describe(file, is_compressed)) and path not in self._logs:
                with _guarded(path), suppress(ValueError):  # another thread has just closed it
                    if not is_compressed:
                        file.flush()
                    log = self._follow(Log(path, os.fstat(opened.raw.fileno()), self.ledger, is_whole=True))
                    log.note.is_opened_late = self._emptied.get(path, False)
                    log.attach(opened)
                    self._enter(log)
        self._unsettled.clear()

    def _update(self, log: Log) -> bool:
        """Bring a log's note up to date, and return False if it is no log any more."""
        if log.is_compressed and any(log.open_files()):
            self._warn_of_stream(log.path)
            return False
        log.flush()
        with _guarded(log.path):
            return log.update()
        return log.note.is_stored and self._is_worth_a_wait(log.note)  # with the rows that it has

    def _warn_of_stream(self, path: str) -> None:
        if path not in self._streams:
            self._streams.add(path)
            logger.warning(
                '%s is compressed and stays open, so a restart cannot go on with it. Open it with "a" for each write.',
                path,
            )

    def _is_worth_a_wait(self, note: Note) -> bool:
        copy = self.ledger.copy_of(note.key)
        return copy.is_file() and not copy.is_symlink() and copy.stat().st_size >= note.body_bytes

    def close(self, *, takes_new: bool) -> None:
        """Go on counting until another run starts. With `takes_new`, the run may go on in this process."""
        self._reopening, self._takes_new = {}, takes_new
        for past in self._all_waiting():
            if (note := past.note) and note.body_bytes and self._is_worth_a_wait(note):
                if not any(_size_of(path) == note.size for path, one in self._waiting.items() if one is past):
                    copy = self.ledger.copy_of(note.key)
                    logger.warning(
                        "%s was not put back, since the script did not open it. Its rows are in %s.", note.path, copy
                    )
        if self._is_entering and (self._logs or takes_new):
            _closed.append(self)
        else:
            self.pause()

    def pause(self) -> None:
        for log in self._logs.values():
            log.flush()
            log.is_followed = False
        opening.unwatch(self)
        self.ledger.close()

    def flush(self) -> None:
        for log in list(self._logs.values()):
            log.flush()


def take_closed(directory: Path) -> Logs | None:
    """Return the logs of this run, if it was the last that this process closed."""
    found = next((one for one in _closed if one.ledger.place.directory == os.path.realpath(directory)), None)
    if found is not None:
        _closed.remove(found)
    return found


def _pause_closed() -> None:
    while _closed:
        _closed.pop().pause()


def _size_of(path: str) -> int | None:
    return os.path.getsize(path) if os.path.isfile(path) else None


@contextmanager
def _guarded(path: str) -> Iterator[None]:
    """Turn an `OSError` into a warning, since a log is not worth a failed save or resume."""
    try:
        yield
    except OSError as error:
        logger.warning("%s cannot be kept in step with the run: %s", path, error)


@atexit.register
def _flush_all() -> None:
    """Flush every log. The interpreter may close a file's layers in any order, and so lose what is buffered."""
    for logs in list(_all):
        logs.flush()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_closed.clear)
    os.register_at_fork(after_in_child=_all.clear)
