"""Puts one log back as it was at a checkpoint. Whatever that takes out of the file is kept in the run's folder."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import xxhash

from savegame.loop.files import event_files
from savegame.loop.files.ledger import BINARY, Ledger, LedgerLine, chunks, write_at
from savegame.loop.files.log import SAMPLE_BYTES, Log, Note, is_fresh, sample

logger = logging.getLogger("savegame")

_DIGITS = re.compile(rb"\d+")


@dataclass
class Past:
    """What is known of a log from before the restart: at the checkpoint, and when the process ended."""

    note: Note | None
    line: LedgerLine | None
    step: int
    may_refill: bool = True  # if others write to it too. Of several ranks, only one may.

    @property
    def is_kept(self) -> bool:
        """Whether the script wrote it only after its last loop, and came to its end."""
        return self.note is None and self.line is not None and self.line.is_kept

    @property
    def is_opened_late(self) -> bool:
        """Whether to take the first opening with "w" for the set-up's, though it comes after the resume."""
        return self.note is not None and self.note.is_opened_late and (not self.line or self.line.key == self.note.key)


def _hash(pieces: Iterable[bytes]) -> xxhash.xxh3_128:
    state = xxhash.xxh3_128()
    for piece in pieces:
        state.update(piece)
    return state


def has_copy(ledger: Ledger, note: Note) -> bool:
    try:
        return _hash(chunks(ledger.copy_of(note.key), 0, note.body_bytes)).hexdigest() == note.body_hash
    except OSError:
        return False


class LogRewind:
    """`log` is new: its head is all that the file had before the restore began."""

    def __init__(self, log: Log, past: Past, ledger: Ledger) -> None:
        log.flush()
        self._log, self._past, self._ledger, self._path = log, past, ledger, log.path
        self._size = log.start
        self._late = b"".join(chunks(log.path, log.start, log.end))  # such as a warning of the restore

    def run(self) -> None:
        note, line = self._past.note, self._past.line
        if note is not None and line is not None and line.key == note.key and note.body_bytes:
            note = self._with_head_of(note, line)
        if note is not None and (state := self._hash_if_intact(note)):
            self._cut(note, state)
        elif note is not None and self._is_emptied(note):
            self.refill(note)
        elif note is not None and (line is None or line.key == note.key):
            self._give_up(note)
        elif line is not None and not self._log.is_emptied:
            self._cut_new(line)

    def _with_head_of(self, note: Note, line: LedgerLine) -> Note:
        """Return the note with the file's present head, since a restart may have written another meanwhile."""
        head_hash = xxhash.xxh3_128_hexdigest(sample(self._path, line.head_bytes))
        return replace(note, head_bytes=line.head_bytes, head_hash=head_hash)

    def _hash_if_intact(self, note: Note) -> xxhash.xxh3_128 | None:
        if self._size < note.size or (self._log.is_emptied and not note.body_bytes):
            return None
        if xxhash.xxh3_128_hexdigest(sample(self._path, note.head_bytes)) != note.head_hash:
            return None
        state = _hash(chunks(self._path, note.head_bytes, note.size))
        return state if state.hexdigest() == note.body_hash else None

    def _cut(self, note: Note, state: xxhash.xxh3_128) -> None:
        """Cut a file that has all that it had at the checkpoint back to that."""
        line = self._past.line
        if self._size > note.size and not note.is_shared and self._is_ours(note.set_up_lines, note.head_bytes):
            self._replace_from(note.size, ())
        elif self._size > note.size and line is not None and line.end > note.size:
            self._warn_of_others()
        elif self._size > note.size:
            self._log.is_astray = True
        is_stored = note.is_stored and (note.is_opened_late or self._log.is_emptied)  # or no restart empties it
        self._carry_on(replace(note, is_stored=is_stored), state)

    def _cut_new(self, line: LedgerLine) -> None:
        """Cut what the loop wrote to a file, if it first did so after the checkpoint."""
        if self._size <= line.start or line.end <= line.start:
            return
        if not self._is_ours(len(sample(self._path, line.start).splitlines()), line.start):
            self._warn_of_others()
            return
        self._replace_from(line.start, ())
        self._log.begin(line.start + len(self._late), is_whole=False)
        self._log.is_new = line.is_new
        if line.is_new and not self._log.start and not any(self._log.open_files()):
            os.unlink(self._path)  # a script may ask for it, and then write a header

    def _is_ours(self, set_up_lines: int, head_bytes: int) -> bool:
        """Return True if the last process wrote all that is past the checkpoint, or else this start's set-up did."""
        line = self._past.line
        if line is None or self._size <= line.end:
            return line is not None
        if not set_up_lines or not self._log.note.set_up_lines or self._size - line.end > SAMPLE_BYTES:
            return False
        added, head = b"".join(chunks(self._path, line.end, self._size)), sample(self._path, head_bytes)
        # A set-up writes what it wrote at the first start, but for the time. An older log may lie before that.
        text = _DIGITS.sub(b"", added)
        once = text[: (text + text).find(text, 1)]  # other starts may have ended before the loop
        return len(added.splitlines()) == set_up_lines or (bool(once) and _DIGITS.sub(b"", head).endswith(once))

    def _warn_of_others(self) -> None:
        self._log.is_astray = True
        logger.warning(
            "%s is not cut back to step %d, since something else writes to it too. It may get some rows twice.",
            *(self._path, self._past.step),
        )

    def _is_emptied(self, note: Note) -> bool:
        """Return True if the script has begun the file anew, and False if somebody has edited it."""
        line = self._past.line
        if self._log.is_emptied:
            return True
        if line is not None and line.key != note.key:  # the loop did, after the checkpoint
            return line.is_whole and note.is_whole and self._size <= line.end
        if not self._size:
            return True
        if not note.set_up_lines or not is_fresh(os.stat(self._path)) or self._size > note.head_bytes + SAMPLE_BYTES:
            return False
        copy, now = self._ledger.copy_of(note.key), set(sample(self._path, self._size).splitlines())
        rows = b"".join(chunks(copy, 0, min(note.body_bytes, SAMPLE_BYTES))) if copy.is_file() else b""
        return not any(row in now for row in rows.splitlines() if row.strip())

    def refill(self, note: Note) -> None:
        """Put the body back, after the head that this start has written."""
        if not note.body_bytes or (note.is_shared and not self._past.may_refill):
            return
        if not has_copy(self._ledger, note):
            self._log.is_astray = True
            logger.warning("%s lacks its rows up to step %d, which no checkpoint holds.", self._path, self._past.step)
            return
        copy = self._ledger.copy_of(note.key)
        state = _hash(chunks(copy, 0, note.body_bytes))
        is_headless = note.is_whole or (note.set_up_lines and not note.head_bytes)  # the second follows a rotation
        head = note if is_headless else self._log.note
        self._replace_from(head.head_bytes, chunks(copy, 0, note.body_bytes))
        note = replace(note, head_bytes=head.head_bytes, head_hash=head.head_hash, set_up_lines=head.set_up_lines)
        self._carry_on(replace(note, is_stored=not event_files.is_event_file(self._path)), state)

    def _give_up(self, note: Note) -> None:
        where, self._log.is_astray = "", True
        if note.body_bytes and has_copy(self._ledger, note):
            rows = chunks(self._ledger.copy_of(note.key), 0, note.body_bytes)
            where = f" What the loop had written by then is in {self._ledger.keep(self._path, 0, rows)}."
        logger.warning("%s has been edited since step %d, so it stays as it is.%s", self._path, self._past.step, where)

    def drop_set_up_events(self) -> None:
        """Empty this start's event file. An earlier one has what the set-up logs."""
        first = event_files.first_record_bytes(b"".join(chunks(self._path, 0, 8)))
        if first < self._size:
            self._replace_from(first, ())
            self._log.begin(first + len(self._late), is_whole=False)

    def _replace_from(self, offset: int, pieces: Iterable[bytes]) -> None:
        if self._size > offset:
            kept = self._ledger.keep(self._path, self._past.step, chunks(self._path, offset, self._size))
            logger.info("Cut %s back to step %d. The rest is in %s.", self._path, self._past.step, kept)
        self._log.flush()
        self._late = b"".join(chunks(self._path, self._size, self._log.end))
        descriptor = os.open(self._path, os.O_WRONLY | BINARY)
        try:
            if os.fstat(descriptor).st_size > self._log.end:
                raise OSError("something else is writing to it")
            os.ftruncate(descriptor, offset)
            write_at(descriptor, offset, pieces)
            write_at(descriptor, os.fstat(descriptor).st_size, [self._late])
        finally:
            os.close(descriptor)
        self._log.seek_end()

    def _carry_on(self, note: Note, state: xxhash.xxh3_128) -> None:
        note = replace(note, path=self._path, mark=self._log.note.mark)
        self._log.carry_on(note, state, os.stat(self._path).st_size)


def header_of(path: str) -> list[bytes]:
    """Return the lines that may be a header: those before the first that the file has twice."""
    lines = b"".join(chunks(path, 0, SAMPLE_BYTES)).splitlines(keepends=True)
    counts = Counter(lines)
    rows = (at for at, line in enumerate(lines) if counts[line] > 1 and line.strip())
    return lines[: next(rows, len(lines))]
