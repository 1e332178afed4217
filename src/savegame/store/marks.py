"""Facts about a checkpoint that arrive after its commit: one small file each in the run's `marks` folder."""

from __future__ import annotations

import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from savegame.store import durable, fs, locks

FOLDER = "marks"
PIN, SCORE, RELEASED, SUSPECT, BUSY = "pin", "score", "released", "suspect", "busy"
_VERSION = ".version"  # changes with every mark, so a writer with thousands of them need not list them at each save


def key_of(commit: int, manifest_hash: str) -> str:
    """The hash keeps a mark from passing to another checkpoint that is given the same number."""
    return f"c{commit:04d}-{manifest_hash[:12]}"


class Marks:
    def __init__(self, directory: Path) -> None:
        self.path = directory / FOLDER
        self._version: bytes | None = None
        self._marks: dict[str, dict[str, str]] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held to change a mark, and by retention from reading the marks until its deletions are decided."""
        durable.make_directory(self.path)
        with locks.briefly(self.path / ".lock"):
            yield

    def read(self) -> dict[str, dict[str, str]]:
        """Each checkpoint's marks by kind."""
        marks: dict[str, dict[str, str]] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in durable.retry(lambda: fs.scan(self.path)):
                key, _, kind = entry.name.partition(".")
                if key and entry.is_file(follow_symlinks=False):
                    text = durable.retry(lambda: durable.read_small(Path(entry.path)))  # noqa: B023
                    if text is not None:
                        marks.setdefault(key, {})[kind] = text.decode(errors="replace")
        return marks

    def current(self) -> dict[str, dict[str, str]]:
        """`read`, for a holder of the lock. Gives the same object for as long as no one else changed a mark."""
        version = durable.retry(lambda: durable.read_small(self.path / _VERSION)) or b"none"
        if version != self._version:
            self._marks, self._version = self.read(), version
        return self._marks

    def put(self, key: str, kind: str, text: str = "") -> None:
        """Needs the lock. A busy mark only matters while its process lives, so it is not synced."""
        self._announce()
        durable.replace_file(self.path / f"{key}.{kind}", text.encode(), sync=kind != BUSY)

    def remove(self, key: str, kind: str) -> None:
        self._announce()
        with suppress(FileNotFoundError):
            durable.retry(lambda: fs.unlink(self.path / f"{key}.{kind}"))

    def _announce(self) -> None:
        durable.replace_file(self.path / _VERSION, uuid.uuid4().hex.encode(), sync=False)


def score_in(marks: dict[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        if math.isfinite(score := float(marks[SCORE])):
            return score
    return None
