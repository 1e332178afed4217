"""Files of any kind beside the checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from savegame.listeners.exporter import Exporter, When
from savegame.run import Checkpoint
from savegame.transfer.files import write_atomically

__all__ = ["File"]


class File(Exporter):
    """A listener that turns checkpoints into files with `write(checkpoint, file)`, atomically and in the background.

    `file` is binary, and can only be written to. `pattern`, `when` and `keep` are as for `TorchFile`.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        write: Callable[[Checkpoint, Any], object],
        *,
        when: When = "every",
        keep: int | None = None,
    ) -> None:
        super().__init__(pattern, when, keep)
        if not callable(write):
            raise TypeError(f"write must be a function of a checkpoint and a file, not {write!r}")
        self._fill = write

    def _write(self, checkpoint: Checkpoint, path: Path, temporary: Path) -> None:
        write_atomically(path, partial(self._fill, checkpoint), temporary)
