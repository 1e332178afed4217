"""A *mark* is a fact about a checkpoint that arrives after its commit. Each is a small file in the folder `marks`."""

from __future__ import annotations

import errno
import math
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from savegame.store import durable, fs, locks

FOLDER = "marks"
PIN, SCORE, RELEASED, SUSPECT, BUSY = "pin", "score", "released", "suspect", "busy"
AS_FALLBACK = "fallback"  # in a RELEASED mark that was made while later checkpoints kept this one
_KINDS = (PIN, SCORE, RELEASED, SUSPECT, BUSY)
# Names the checkpoints whose marks changed last, so a writer with thousands of marks need not read them at each save.
_JOURNAL = ".changes"
_JOURNAL_LINES = 128


def key_of(commit: int, manifest_hash: str) -> str:
    """Return the name under which a checkpoint's marks are stored, such as `c0012-3fa91c07b2d4`.

    The hash keeps a mark from passing to another checkpoint that is given the same number.
    """
    return f"c{commit:04d}-{manifest_hash[:12]}"


class Marks:
    """The `marks` folder of one run."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / FOLDER
        self.known: dict[str, dict[str, str]] = {}  # as of the last `update`
        self._seen_line: str | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the marks for the block.

        The lock is held to change a mark, and by retention from reading the marks until its deletions are decided.
        """
        if os.path.islink(self.path):
            raise OSError(errno.ELOOP, "a symbolic link is in the place of a folder of savegame's", str(self.path))
        durable.make_directory(self.path)
        with locks.briefly(self.path / ".lock"):
            yield

    def read(self) -> dict[str, dict[str, str]]:
        """Return each checkpoint's marks by kind, under its key."""
        marks: dict[str, dict[str, str]] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in durable.retry(lambda: fs.scan(self.path)):
                key, _, kind = entry.name.partition(".")
                if key and kind in _KINDS and (text := self.text(entry.name)) is not None:
                    marks.setdefault(key, {})[kind] = text
        return marks

    def text(self, name: str) -> str | None:
        """Return the text of the mark with this file name, or None if there is none."""
        data = durable.read_small(self.path / name)
        return None if data is None else data.decode(errors="replace")

    def update(self) -> set[str]:
        """Bring `known` up to date, and return the keys whose marks changed. Needs the lock."""
        lines = (self.text(_JOURNAL) or "").splitlines()
        if self._seen_line in lines:
            keys = {line.partition(" ")[2] for line in lines[lines.index(self._seen_line) + 1 :]}
            changed = self.recheck(keys)
        else:
            before, self.known = self.known, self.read()
            changed = {key for key in before.keys() | self.known.keys() if before.get(key) != self.known.get(key)}
        self._seen_line = lines[-1] if lines else None
        return changed

    def recheck(self, keys: Iterable[str]) -> set[str]:
        """Do `update` for these keys alone, whatever the journal says."""
        found = {
            key: {kind: text for kind in _KINDS if (text := self.text(f"{key}.{kind}")) is not None} for key in keys
        }
        changed = {key for key, marks in found.items() if marks != self.known.get(key, {})}
        for key in changed:
            self.known[key] = found[key]
            if not found[key]:
                del self.known[key]
        return changed

    def put(self, key: str, kind: str, text: str = "") -> None:
        """Write a mark. Needs the lock.

        A busy mark only matters while its process lives, so it is not synced.
        """
        self._announce(key)
        durable.replace_file(self.path / f"{key}.{kind}", text.encode(errors="replace"), sync=kind != BUSY)

    def remove(self, key: str, kind: str) -> None:
        self._announce(key)
        with suppress(FileNotFoundError):
            durable.retry(lambda: fs.unlink(self.path / f"{key}.{kind}"))

    def clear(self, key: str) -> None:
        """Remove the marks of a checkpoint that is gone for good."""
        for kind in self.known.pop(key, ()):
            with suppress(OSError):
                fs.unlink(self.path / f"{key}.{kind}")

    def _announce(self, key: str) -> None:
        """Add a key to the journal, before one of its marks changes."""
        try:
            lines = (self.text(_JOURNAL) or "").splitlines()[-_JOURNAL_LINES:]
            text = "\n".join([*lines, f"{uuid.uuid4().hex[:12]} {key}"])
            durable.replace_file(self.path / _JOURNAL, text.encode(), sync=False)
        except OSError:  # a full disk must not keep a mark in place; without a journal all marks are read
            with suppress(FileNotFoundError):
                fs.unlink(self.path / _JOURNAL)


def score_in(marks: dict[str, str]) -> float | None:
    """Return the score in a checkpoint's marks, or None if it has no valid one."""
    with suppress(KeyError, ValueError):
        if math.isfinite(score := float(marks[SCORE])):
            return score
    return None
