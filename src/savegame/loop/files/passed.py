"""Keeps the logs as they are while the code after a finished phase runs again, until the next loop begins.

The logs already have what that code wrote the first time, and the rows of later phases. So what it adds to them goes to
the run's folder `cut/`, it cannot rename or delete them, and it reads them as they were at that point.
"""

from __future__ import annotations

import atexit
import os
import tempfile
from contextlib import suppress
from itertools import chain

from savegame.loop.files import opening
from savegame.loop.files.ledger import Ledger, chunks
from savegame.loop.files.log import Log, Note
from savegame.loop.files.opening import Opened
from savegame.loop.files.sieves import Mute


class _Passed(opening.Observer):
    def __init__(self, ledger: Ledger, paths: set[str], logs: list[Log], at_end: list[Note], step: int) -> None:
        self._ledger, self._paths, self._step = ledger, paths, step
        self._mutes = {path: Mute() for path in paths}
        self._logs: dict[str, Log] = {}
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._then: dict[str, tuple[str, int]] = {}  # by its path then: where a log is, and how much of it there was
        noted = {note.key: note for note in at_end}
        for log in (log for log in logs if log.path in paths):
            if (note := noted.get(log.note.key)) is not None:
                path = note.path if note.path in paths else log.path
                self._then[path] = log.path, log.note.head_bytes + note.body_bytes
            else:
                self._then.setdefault(log.path, (log.path, log.note.head_bytes))
            for file in log.open_files():
                if opened := opening.describe(file):
                    self._mute(log.path, opened)

    def _mute(self, path: str, opened: Opened) -> None:
        if path not in self._logs:
            self._logs[path] = Log(path, opened.status, self._ledger)
            self._logs[path].sieve = self._mutes[path]
        self._logs[path].attach(opened)

    def redirect(self, path: str, mode: str) -> str:
        if "r" not in mode or "+" in mode or (real := os.path.realpath(path)) not in self._then:
            return path
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="savegame-")
        stand_in = os.path.join(tempfile.mkdtemp(dir=self._scratch.name), os.path.basename(path))
        with suppress(OSError), open(stand_in, "wb") as file:
            source, size = self._then[real]
            file.writelines(chain(chunks(source, 0, size), [self._mutes[real].dropped]))
            return stand_in
        return path

    def opened(self, path: str, opened: Opened) -> None:
        if (real := os.path.realpath(path)) in self._paths and opened.appends:
            self._mute(real, opened)
        else:
            self._then.pop(real, None)  # it is emptied as by a set-up, and the next loop fills it again

    def moving(self, source: str, target: str | None) -> bool:
        is_done = target is not None and os.path.realpath(target) in self._paths and not os.path.lexists(source)
        return is_done or os.path.realpath(source) in self._paths

    def end(self) -> None:
        opening.unwatch(self)
        for path, log in self._logs.items():
            log.flush()
            log.is_followed = False
            with suppress(OSError):
                log.seek_end()
                if dropped := self._mutes[path].dropped:
                    self._ledger.keep(path, self._step, [bytes(dropped)])
        if self._scratch is not None:
            self._scratch.cleanup()


_current: list[_Passed] = []


def begin(ledger: Ledger, paths: set[str], logs: list[Log], at_end: list[Note], step: int) -> None:
    """Keep the logs at `paths`, of which `logs` are those that were found. `at_end` are their notes at `step`."""
    _current.append(_Passed(ledger, paths, logs, at_end, step))
    opening.watch(_current[-1])
    opening.wrap_others()


@atexit.register
def end() -> None:
    while _current:
        _current.pop().end()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_current.clear)
