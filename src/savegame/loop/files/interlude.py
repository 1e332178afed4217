"""The files that a script writes between two calls of a framework's training function.

After a restart the finished calls return at once. The code between them runs again, but with the newest weights.
"""

from __future__ import annotations

import logging
import os
import tempfile
import weakref
from typing import Any

from savegame.loop.files import opening
from savegame.loop.files.ledger import working_directory
from savegame.loop.files.opening import Opened

log = logging.getLogger("savegame")


class Interlude(opening.Observer):
    """Notes the files that are written until `end`, or with `is_repeat` keeps those in `written` as they are."""

    def __init__(self, written: list[str], *, is_repeat: bool) -> None:
        self._written, self._cwd = written, working_directory()
        self._kept = {os.path.realpath(path) for path in written} if is_repeat else set()
        self._files: dict[str, weakref.ref[Any] | None] = {}
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        opening.watch(self)
        opening.wrap_others()

    def redirect(self, path: str, mode: str) -> str:
        if "r" in mode:
            return path
        real = os.path.realpath(path)
        if real not in self._kept or not os.path.isfile(real):
            self._files[real] = None
            return path
        log.info("%s stays as it is: it was written before the step that the run has resumed at.", path)
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="savegame-")
        stand_in = os.path.join(self._scratch.name, os.path.basename(path))
        if os.path.exists(stand_in):
            os.unlink(stand_in)
        return stand_in

    def opened(self, path: str, opened: Opened) -> None:
        self._files[os.path.realpath(path)] = weakref.ref(opened.raw)

    def end(self) -> None:
        """Add to `written`. A file that is still open is left out, since the next call is to write to it."""
        opening.unwatch(self)
        known = set(map(os.path.realpath, self._written))
        for path, reference in self._files.items():
            raw = None if reference is None else reference()
            if path not in known and (raw is None or raw.closed) and os.path.isfile(path):
                is_below = path.startswith(self._cwd + os.sep)
                self._written.append(os.path.relpath(path, self._cwd) if is_below else path)
        if self._scratch is not None:
            self._scratch.cleanup()
