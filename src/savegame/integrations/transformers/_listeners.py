"""The listeners that `ModelSaveCallback` adds to its run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from savegame.listeners.exporter import pattern_in
from savegame.listeners.onnx_export import OnnxExport
from savegame.loop.events import Alert, Start
from savegame.policy import quantities
from savegame.run import Checkpoint, Run
from savegame.state.items import unwrap
from savegame.store import keeper


class DiskLimit:
    """A listener so as to have the run's alerts."""

    def __init__(self, directory: Path, tebibytes: float | None) -> None:
        self._directory = directory
        self._limit = None if tebibytes is None else tebibytes * 2**40
        self.passed = False

    def opened(self, run: Run, alert: Any) -> None:
        self._alert = alert

    def check(self) -> bool:
        if self._limit is None or self.passed:
            return self.passed
        if (used := sum(keeper.sizes_under(self._directory).values())) > self._limit:
            self.passed = True
            self._alert(
                "disk_usage",
                f"{self._directory} takes {quantities.format_size(used)}, over max_disk_usage. From now on last.pt "
                "is written, and no numbered files.",
            )
        return self.passed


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
        """`policy` is the one or two items that hold it."""
        start, self._start = self._start, None
        if start is None:
            return
        whens: dict[str, Any] = {"last.onnx": "every", "model_step_{step:06d}.onnx": self._is_numbered}
        module: Any = policy["policy"]
        if len(policy) > 1:
            module, wrap = {name: unwrap(item) for name, item in policy.items()}, partial(_put_together, wrap)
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
        """A policy that has never been exported would fail in the same way at every save."""
        if not (self._folder / "last.onnx").exists():
            if not self._works:
                return
            self._works = False
            message += "\nNo further export is tried. Pass export=False, or a function that wraps the policy for it."
        self._alert(kind, message)

    def committed(self, checkpoint: Checkpoint) -> None:
        for export in self._exports if self._works else ():
            export.committed(checkpoint)

    def closed(self) -> None:
        for export in self._exports:
            export.closed()


def _put_together(wrap: Callable[[Any], Any] | None, parts: dict[str, Any]) -> Any:
    policy = parts["policy"].whole
    return policy if wrap is None else wrap(policy)
