"""Takes back the renames and deletions of logs since a checkpoint, which is what a rotation consists of.

A *mark* is a random text in a file's extended attribute, which shows that a run has written it
(`state/objects/mapped.py`). A *backup* of a log has the log's name, a dot and anything more, as `train.log.1` does.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress

from savegame.loop.files.ledger import BINARY, Ledger, LedgerLine, chunks, write_at
from savegame.loop.files.log import Log, Note, process_began
from savegame.state.objects import mapped

logger = logging.getLogger("savegame")


def is_backup(path: str, logs: Container[str]) -> bool:
    stem, suffix = os.path.splitext(path)
    return bool(suffix) and (stem in logs or is_backup(stem, logs))


class Moves:
    """`held` are the logs that the script has open. Each keeps its inode, and is given other contents."""

    def __init__(self, ledger: Ledger, lines: list[LedgerLine], held: Mapping[str, Log], step: int) -> None:
        self._ledger, self._lines, self._held, self._step = ledger, lines, held, step
        self._homes = {line.home for line in lines if line.home}

    def take_back(self, notes: list[Note]) -> Iterator[tuple[LedgerLine, str | None]]:
        """Yield each log that is back, with its path. That is None for one that is set aside."""
        noted = {note.key: note.path for note in notes}
        pending: dict[str, tuple[LedgerLine, str]] = {}  # by the path that it has now
        for line in self._lines:
            source, target = self._find(line), noted.get(line.key, line.origin)
            if source is None or source == target or not self._may_write(target):
                continue
            is_noted, is_emptied = line.key in noted, target in self._held and self._held[target].is_emptied
            if not is_noted and self._ledger.holds(source) and self._step:
                continue  # it may have been deleted before the checkpoint
            is_later = not is_noted and (line.is_new or line.is_whole or target in noted.values())
            if is_later or is_emptied:  # the second is filled again from its copy
                self._set_aside(source)
                yield line, None
            else:
                pending[source] = line, target
        while ready := [source for source, (_, target) in pending.items() if target not in pending]:
            for source in ready:
                line, target = pending.pop(source)
                self._move(source, target)
                yield line, target

    def _find(self, line: LedgerLine) -> str | None:
        """Return where a log is now. This start's set-up may have rotated it once more."""
        if self._ledger.holds(line.path):
            return line.path if _is_plain(line.path) else None
        if not line.mark:
            return line.path if is_backup(line.path, self._held) and _is_plain(line.path) else None
        if _is_plain(line.path) and mapped.mark_of(line.path) == line.mark:
            return line.path
        with suppress(OSError), os.scandir(os.path.dirname(line.path)) as entries:
            began = process_began()
            for entry in entries if line.path in self._held or is_backup(line.path, self._held) else ():
                if is_backup(entry.path, self._held) and entry.is_file(follow_symlinks=False):
                    if entry.stat().st_ctime > began and mapped.mark_of(entry.path) == line.mark:
                        return entry.path
        return None

    def _may_write(self, target: str) -> bool:
        """Return True if the script holds the log, or its folder has the run's mark. A checkpoint may name any path."""
        is_vouched_for = target in self._held or is_backup(target, self._held)
        is_vouched_for = is_vouched_for or mapped.mark_of(os.path.dirname(target)) in self._homes
        return is_vouched_for and os.path.realpath(target) == target and not os.path.isdir(target)

    def _set_aside(self, path: str) -> None:
        if size := os.path.getsize(path):
            self._ledger.keep(path, self._step, chunks(path, 0, size))
        if path not in self._held:
            os.unlink(path)

    def _move(self, source: str, target: str) -> None:
        if os.path.exists(target):
            self._set_aside(target)
        if target in self._held or self._ledger.holds(source) or not _rename(source, target):
            status = os.stat(source)
            descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | BINARY, status.st_mode & 0o666)
            try:
                write_at(descriptor, 0, chunks(source, 0, status.st_size))
            finally:
                os.close(descriptor)
            os.unlink(source)
        logger.info("%s is back at %s, where it was at step %d.", source, target, self._step)


def _rename(source: str, target: str) -> bool:
    try:
        os.rename(source, target)
    except OSError:  # they are on two filesystems
        return False
    return True


def _is_plain(path: str) -> bool:
    return os.path.isfile(path) and os.path.realpath(path) == path
