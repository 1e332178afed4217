"""The listeners that `ModelSaveCallback` adds to its run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from savegame import Checkpoint, Run
from savegame.listeners import Alert, OnnxExport, Start, pattern_in


def bytes_under(directory: Path) -> int:
    """Return the size of the files in a folder. Hard links to one file count once. Files may vanish meanwhile."""
    sizes = {}
    for folder, _, names in os.walk(directory):
        for path in (os.path.join(folder, name) for name in names):
            with suppress(FileNotFoundError):
                found = os.lstat(path)
                sizes[found.st_ino or path] = found.st_size
    return sum(sizes.values())


class WandbAlerts:
    """Passes alerts on to the W&B run that the script has started, if any."""

    def alert(self, alert: Alert) -> None:
        if run := getattr(sys.modules.get("wandb"), "run", None):
            run.alert(title=f"savegame: {alert.kind.replace('_', ' ')}", text=alert.message, level="WARN")


class PolicyExports:
    """The two ONNX files. They are set up after the first step, because an env has no observations before its reset."""

    def __init__(self, folder: Path, is_numbered: Callable[[Checkpoint], bool]) -> None:
        self._folder = folder
        self._is_numbered = is_numbered
        self._start: Start | None = None  # stays None on the ranks that run no listeners
        self._exports: list[OnnxExport] = []
        self._works = True

    def opened(self, run: Run, alert: Any) -> None:
        self._alert = alert

    def resumed(self, start: Start) -> None:
        self._start = start

    def prepare(self, policy: dict[str, Any], example: Callable[[], Any], wrap: Callable[[Any], Any] | None) -> None:
        """Set up the exports to ONNX. `policy` has the one or two items that hold the policy."""
        start, self._start = self._start, None
        if start is None:
            return
        whens: dict[str, Any] = {"last.onnx": "every", "model_step_{step:06d}.onnx": self._is_numbered}
        module: Any = policy["policy"]
        if len(policy) > 1:  # its buffers are `per_rank`, which is a wrapper around its `item`
            module, wrap = (
                {name: getattr(item, "item", item) for name, item in policy.items()},
                partial(_put_together, wrap),
            )
        try:
            exports = [
                OnnxExport(pattern_in(self._folder, name), module, example(), when=when, wrap=wrap)
                for name, when in whens.items()
            ]
        except Exception as error:
            self._failed("export", f"The policy cannot be exported to ONNX: {error}")
            return
        for export in exports:
            export.opened(start.run, self._failed)
            export.resumed(start)
        self._exports = exports

    def _failed(self, kind: str, message: str) -> None:
        """Report a failed export, and try no more if none has ever worked.

        A policy that has never been exported would fail in the same way at every save.
        """
        if not (self._folder / "last.onnx").exists():
            if not self._works:
                return
            self._works = False
            message += "\nNo further export is tried. Pass export=False, or a function that wraps the policy for it."
        self._alert(kind, message)

    def committed(self, checkpoint: Checkpoint) -> None:
        for export in self._exports if self._works else ():
            export.committed(checkpoint)

    def wait(self) -> None:
        for export in self._exports:
            export.wait()

    def closed(self) -> None:
        for export in self._exports:
            export.closed()


def _put_together(wrap: Callable[[Any], Any] | None, parts: dict[str, Any]) -> Any:
    policy = parts["policy"].whole
    return policy if wrap is None else wrap(policy)
