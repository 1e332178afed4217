"""Follows a run's marks, and remembers the last ones of checkpoints that the run has since deleted."""

from __future__ import annotations

import threading
from pathlib import Path

from savegame.store import catalog, marks
from savegame.store.remote_index import Marks


class LocalMarks:
    """The marks of a run's checkpoints, as they were last seen.

    A mark that vanishes with its checkpoint has not been taken back: the whole directory may have been deleted. So a
    change counts only if it is seen while the checkpoint is there. Call `refresh` before retention runs, which deletes
    a checkpoint whose pin has ended or whose score was lowered.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._marks = marks.Marks(directory)
        self._known: Marks = {}
        self._scanned: dict[tuple[str, int, int], catalog.Entry] = {}
        self._lock = threading.Lock()
        self.changes = 0  # grows whenever one is found

    def refresh(self) -> None:
        with self._lock:
            if not self._marks.path.is_dir():
                return
            with self._marks.locked():
                found = {key: self._lasting(key) for key in self._marks.update()}
                changed = {key: kinds for key, kinds in found.items() if kinds != self._known.get(key, {})}
                present = catalog.scan(self._directory, self._scanned).entries if changed else []
            for key in changed.keys() & {entry.key for entry in present}:
                self._known[key] = changed[key]
                self.changes += 1

    def _lasting(self, key: str) -> dict[str, str]:
        """Return a checkpoint's marks without the busy one, which ends with its process."""
        return {kind: text for kind, text in self._marks.known.get(key, {}).items() if kind != marks.BUSY}

    def current(self) -> Marks:
        """Return the marks by key. A checkpoint whose marks were all taken back has an empty dict."""
        self.refresh()
        with self._lock:
            return dict(self._known)
