"""Ordinary `.pt` files beside the checkpoints, for scripts that expect them."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from savegame.arrays import import_torch
from savegame.listeners.exporter import Exporter, When
from savegame.run import Checkpoint
from savegame.transfer.files import save_torch

__all__ = ["TorchFile"]


class TorchFile(Exporter):
    """A listener that writes healthy checkpoints as `torch.save` files, atomically and in the background.

    Args:
        pattern: A path, relative to the run or absolute. With `{step}` in it, each step gets a file of its own.
        when: Which checkpoints to write: "every", "best", "final", or those for which a function returns true.
        item: The item or dotted path that the file holds. By default it holds a dict of all items.
        build: In place of `item`, a function that takes the checkpoint and returns what the file holds.
        keep: How many numbered files to keep. The default is all.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        when: When = "every",
        item: str | None = None,
        build: Callable[[Checkpoint], Any] | None = None,
        keep: int | None = None,
    ) -> None:
        super().__init__(pattern, when, keep)
        if item is not None and not isinstance(item, str):
            raise TypeError(f"item must be one name, not {item!r}. For several, pass build=.")
        if build is not None and not callable(build):
            raise TypeError(f"build must be a function of a checkpoint, not {build!r}")
        if item is not None and build is not None:
            raise ValueError("pass item or build, not both")
        import_torch()  # a missing torch shows now, and not at the first save
        self._build = build or (lambda checkpoint: checkpoint.load(item))

    def _write(self, checkpoint: Checkpoint, path: Path, temporary: Path) -> None:
        save_torch(self._build(checkpoint), path, temporary)
