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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from savegame.format.manifest import Gap
from savegame.loop.files import event_files, moves, opening, passed, sieves
from savegame.loop.files.habits import ELSEWHERE, Habits
from savegame.loop.files.ledger import Ledger, LedgerLine, RunPlace, chunks
from savegame.loop.files.log import Log, Note
from savegame.loop.files.opening import Opened
from savegame.loop.files.rewinding import LogRewind, Past, header_of
from savegame.state.objects import mapped

logger = logging.getLogger("savegame")

_ASTRAY = "could not be put back as it was at the checkpoint, and the loop reads it. Keep those rows in a variable"
STREAM = 'is compressed and stays open, so a restart cannot go on with it. Open it with "a" for each write'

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
        self.streams: set[str] = set()  # compressed files that stay open
        self._unsettled: weakref.WeakKeyDictionary[Any, tuple[str, bool]] = weakref.WeakKeyDictionary()
        self._waiting: dict[str, Past] = {}  # to be put back when the script opens them
        self._reopening: dict[str, Past] = {}  # put back, but the set-up may be yet to empty them
        self._keys: set[str] = set()  # of the last save's logs
        self._has_lost_keys = True  # some copy may be of a log that is gone
        self._event_files: list[str] = []
        self._is_entering = False  # the ledger is this process's
        self._takes_new = True
        self._former: dict[str, int] = {}  # the paths that logs have left, each with its lines from the set-up
        self._absent = ""  # the file that is being opened, if that makes it
        self._after: list[Log] | None = None  # once a phase has ended, the logs that were first opened since
        self._noted: set[str] = set()  # the paths of the logs that the restored checkpoint has
        self._elsewhere: set[str] = set()  # those that this start has in the place of the checkpoint's
        self._may_stray = False  # a checkpoint has been restored
        self._names: set[str] = set()  # of the logs, which spares most reads the look at their paths
        self.habits = Habits()
        self.on_gap: Callable[[Gap], object] = lambda gap: None
        self._lock = threading.RLock()
        _all.add(self)

    def look(self) -> None:
        """Take the files that are open now, as they are now."""
        passed.end()
        with self._lock:
            self.pause()
            self._logs, self._by_name, self._waiting, self._reopening = {}, {}, {}, {}
            self._is_entering, self._takes_new = False, True
            self._take_held()

    def go_on(self) -> None:
        """Begin a later phase with the logs of those before it, and the files that have been opened since."""
        with self._lock:
            for log in self._after or ():
                log.sieve = None
            self._after, self._emptied, self.habits = None, {}, Habits()
            self._unsettled.clear()
            self._take_held()

    def _take_held(self) -> None:
        self._event_files, known = event_files.flush(), set(self._logs)
        for path, opened in opening.held():
            with _guarded(path), suppress(ValueError):  # another thread has just closed it
                if path not in known:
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
        if "r" not in mode:
            self._absent = "" if os.access(path, os.F_OK) else path
        elif self._may_stray and os.path.basename(path) in self._names:
            self._reading(os.path.realpath(path))
        return path

    def _reading(self, path: str) -> None:
        if path in self._elsewhere or ((log := self._logs.get(path)) and log.is_astray):
            self.on_gap(Gap(path, ELSEWHERE if path in self._elsewhere else _ASTRAY))

    def opened(self, path: str, opened: Opened) -> None:
        log, status = self._by_name.get(path), opened.status
        if log and opened.appends and os.path.samestat(status, log.status) and status.st_size >= log.note.size:
            if log.is_followed:
                log.attach(opened)
                return
        if not opening.is_standard_stream(status):
            with self._lock, _guarded(path):
                if log := self._open(os.path.realpath(path), opened, is_new=path == self._absent):
                    self._by_name[path] = log

    def _open(self, path: str, opened: Opened, *, is_new: bool) -> Log | None:
        known, past = self._logs.get(path), self._take_waiting(path)
        reopening, status = self._reopening.pop(path, None), opened.status
        is_same = known is not None and os.path.samestat(status, known.status) and status.st_size >= known.note.size
        if opened.appends and self.habits.left_for(path) and path not in self._noted:
            self._elsewhere.add(path)
        if known is not None and is_same and opened.appends:
            known.attach(opened)
            return known
        if known is None and past is None and not self._takes_new:
            return None
        if past is not None and past.is_kept:
            if opened.appends and self._after is not None:
                return self._open_again(path, opened, past)
            past = None
        past = past or reopening
        is_backup = is_new and past is None and self._is_backup(path)  # as a rotation makes one that it compresses
        if not (opened.appends or is_backup or self._after is not None):
            self._emptied[path] = known is None and path not in self._emptied and path not in self._former
        is_set_up = past is not None and past.is_opened_late
        if not (opened.appends or is_set_up or is_backup or event_files.is_event_file(path)):
            self._drop(path)  # it is a log only if it stays open, or is added to later
            self._unsettled[opened.file] = path, opened.is_compressed
            return None
        is_whole = path in self._emptied and past is None and self._after is None
        log = self._follow(Log(path, status, self.ledger, is_whole=is_whole))
        log.attach(opened)
        log.is_new, log.note.is_opened_late = is_new, self._emptied.get(path, False)
        if past is not None and opened.appends:
            LogRewind(log, past, self.ledger).run()
        elif is_set_up and past and past.note:
            LogRewind(log, past, self.ledger).refill(past.note)
            log.sieve = sieves.Header(header_of(path))
        if self._after is not None and known is None and not (past and past.note):
            self._after.append(log)
        self._enter(log)
        return log

    def _open_again(self, path: str, opened: Opened, past: Past) -> Log:
        """Follow a file that an earlier start added to after its last loop. The same is not added twice."""
        assert past.line is not None and self._after is not None
        log, after = self._follow(Log(path, opened.status, self.ledger)), self._after

        def take() -> None:
            after.append(log)
            self._enter(log)

        log.sieve = sieves.Repeat(b"".join(chunks(path, past.line.start, past.line.end)), take)
        log.attach(opened)
        return log

    def _follow(self, log: Log) -> Log:
        if earlier := self._logs.get(log.path):
            earlier.is_followed = False
        self._logs[log.path] = log
        self._names.add(os.path.basename(log.path))
        if not log.note.head_bytes:  # a restart's set-up adds to it what it added to the one that has rotated
            log.note.set_up_lines = self._former.get(log.path, 0)
        return log

    def _is_backup(self, path: str) -> bool:
        return moves.is_backup(path, self._logs) or moves.is_backup(path, self._former)

    def moving(self, source: str, target: str | None) -> bool:
        if self._is_entering and (self._logs or self._former) and not os.path.islink(source):
            with self._lock, _guarded(source):
                self._move(os.path.realpath(source), target and os.path.realpath(target))
        return False

    def _move(self, source: str, target: str | None) -> None:
        if source == target or not os.path.isfile(source):
            return
        if source not in self._logs and target and (source in self._former or self._is_backup(source)):
            is_whole = source in self._emptied  # or else it is older than the run
            self._enter(self._follow(Log(source, os.stat(source), self.ledger, is_whole=is_whole)))
        if target in self._logs:
            self._move(target, None)
        if (log := self._logs.pop(source, None)) is None:
            return
        self._by_name = {name: one for name, one in self._by_name.items() if one is not log}
        self._emptied.pop(source, None)
        self._reopening.pop(source, None)
        self._former[source] = log.note.set_up_lines
        if target is not None:
            self._take_waiting(target)  # it is lost, and now has a successor
            log.move(target)
            self._follow(log)
        elif log.is_noted:
            log.move(self.ledger.keep_deleted(log.note.key, source, log.note.size))
            log.is_followed, self._has_lost_keys = False, True
        else:
            log.disown()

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
        with self._lock:
            if place.directory == ledger_place.directory or not notes:
                lines = self._take_moves_back(ledger_place, lines, notes, step)
            by_path = {line.path: line for line in lines}
            by_key = {line.key: line for line in lines}
            pasts = [(place, Past(one, by_key.get(one.key) or by_path.get(one.path), step)) for one in notes]
            noted = {id(past.line) for _, past in pasts}
            pasts += [(ledger_place, Past(None, line, step)) for line in lines if id(line) not in noted]
            self._noted = {path for one in notes for path in (one.path, place.moved(one.path, self.ledger.place))}
            if is_own_run and notes and step:
                self._may_stray, self._elsewhere = True, self._held - self._noted
                self._names.update(map(os.path.basename, self._held))
            for then, past in pasts:
                past.may_refill = self._rank == 0
                self._rewind_one(then, past, is_own_run)
            for path in self._event_files if is_own_run else ():
                if (log := self._logs.get(path)) and not log.is_written and self._has_earlier_events(path):
                    with _guarded(path):
                        LogRewind(log, Past(None, None, step), self.ledger).drop_set_up_events()

    def _take_moves_back(
        self, then: RunPlace, lines: list[LedgerLine], notes: list[Note], step: int
    ) -> list[LedgerLine]:
        """Put each log where it was at the checkpoint, and return the ledger's lines as they hold after that."""
        by_path = {line.path: line for line in lines}
        with _guarded("A log that has rotated"):
            is_in_place = then.directory == self.ledger.place.directory
            found = moves.Moves(self.ledger, lines if is_in_place else [], dict(self._logs), step)
            for line, path in found.take_back(notes):
                if by_path.get(line.path) is line:
                    del by_path[line.path]
                if path is not None:
                    by_path[path] = replace(line, path=path, origin=path, home="")
                    log = self._logs.get(path) or self._follow(Log(path, os.stat(path), self.ledger))
                    log.begin(os.path.getsize(path), is_whole=False)
                    log.seek_end()
        return [line for line in by_path.values() if not self.ledger.holds(line.path)]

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
        if past.is_kept:
            self._waiting.update(dict.fromkeys(paths if path is None else (), past))
            return
        if path is None:
            is_in_place = then.directory == self.ledger.place.directory
            marks = {one.mark for one in (past.note, past.line) if one and one.mark and is_in_place}
            path = next((one for one in paths if self._is_vouched_for(one, marks)), None)
        if path is None or path in self.streams:
            self._waiting.update(dict.fromkeys(paths, past))
            return
        with _guarded(path):
            log = self._logs.get(path) or self._follow(Log(path, os.stat(path), self.ledger))
            LogRewind(log, past, self.ledger).run()
            if not os.path.exists(path):
                del self._logs[path]
            elif past.is_opened_late and path not in self._held:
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
        is_kin = moves.is_backup(path, self._held) or (is_beside_writer and event_files.is_event_file(path))
        return is_kin or mapped.mark_of(path) in marks

    def start(self) -> None:
        """Begin the ledger anew. From now on, a restart can tell what this process has written."""
        _pause_closed()
        with self._lock:
            self.ledger.begin()
            self._is_entering = self._takes_new = True
            for log in self._logs.values():
                log.is_followed = log.is_noted = True
                self._enter(log)
            for past in self._all_waiting():
                if past.line is not None and past.line.path not in self._logs:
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
                log.is_noted = True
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
        if path not in self.streams:
            self.streams.add(path)
            logger.warning("%s %s.", path, STREAM)

    def _is_worth_a_wait(self, note: Note) -> bool:
        copy = self.ledger.copy_of(note.key)
        return copy.is_file() and not copy.is_symlink() and copy.stat().st_size >= note.body_bytes

    def close(self, *, takes_new: bool, ends_phase: bool = False) -> None:
        """Go on counting until another run starts. With `takes_new`, the run may go on in this process."""
        self._reopening, self._takes_new = {}, takes_new
        self._after = [] if ends_phase else None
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

    def pass_by(self, notes: list[Note], step: int) -> None:
        """Stop following the logs, and keep them as they are. `notes` are from the end of a phase that is past."""
        self._is_entering, self._waiting = False, {}
        self.pause()
        passed.begin(self.ledger, self._noted, list(self._logs.values()), notes, step)

    def keep_last_rows(self) -> None:
        """Say in the ledger that what was written after the last loop is a result, which a restart leaves."""
        for log in self._after or ():
            if log.is_followed and not log.is_kept:
                log.is_kept = True
                log.enter()

    def pause(self) -> None:
        self.flush()
        self.keep_last_rows()
        for log in self._logs.values():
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
        logs.keep_last_rows()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_closed.clear)
    os.register_at_fork(after_in_child=_all.clear)
