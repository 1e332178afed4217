"""Keeps the files that the script overwrites or deletes during a check, and puts them back afterwards.

A check trains for seconds, and the script may save that model over one that took weeks. Files that are only appended
to are left as they are, and so are new ones.
"""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from savegame.loop.files import opening
from savegame.store import durable

_FOLDER = "originals"  # in the check's scratch directory


class Originals(opening.Observer):
    """Copies a file before the script's process first changes it. An audit hook hears of all that Python does."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._folder = os.path.realpath(scratch), scratch / _FOLDER

    def install(self) -> None:
        sys.addaudithook(self._audit)
        opening.watch(self)  # for `torch.save`, which opens its file in native code
        opening.wrap_others()

    def redirect(self, path: str, mode: str) -> str:
        if "w" in mode:
            self._keep(path)
        return path

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not arguments[2] & os.O_APPEND:
            self._keep(arguments[0])
        elif event == "os.remove":
            self._keep(arguments[0], arguments[1])
        elif event == "os.rename":
            self._keep(arguments[0], arguments[2])
            self._keep(arguments[1], arguments[3])
        elif event == "import" and "torch.serialization" in sys.modules:
            opening.wrap_others()

    def _keep(self, file: Any, folder: int = -1) -> None:
        """Note a file's path, and copy it if it exists. Only the first time in the whole check counts."""
        if isinstance(file, int):
            return
        path = os.path.realpath(os.path.join(f"/proc/self/fd/{folder}" if folder >= 0 else "", os.fsdecode(file)))
        if path.startswith((self._scratch + os.sep, "/dev/", "/proc/", "/sys/")) or "__pycache__" in path:
            return
        entry = self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        with suppress(FileExistsError):
            entry.mkdir(parents=True)
            if os.path.isfile(path):
                shutil.copy2(path, entry / "copy")
                (entry / "path").write_text(json.dumps(path))


def put_back(scratch: Path) -> Iterator[str]:
    """Restore the files that have changed, and yield their paths."""
    for note in sorted(scratch.glob(f"{_FOLDER}/*/path")):
        path, copy = Path(json.loads(note.read_text())), note.with_name("copy")
        if not (path.is_file() and filecmp.cmp(copy, path, shallow=False)):
            path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copy2(copy, durable.hidden_sibling(path, "writing")), path)
            yield str(path)
