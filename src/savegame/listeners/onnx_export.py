"""ONNX files of a run's checkpoints, made outside the training process."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from datetime import timedelta
from pathlib import Path
from typing import Any

from savegame.listeners.exporter import Exporter, When
from savegame.policy import quantities
from savegame.run import Checkpoint
from savegame.transfer.files import write_atomically
from savegame.transfer.onnx_export import Options, process, require_packages

__all__ = ["OnnxExport"]


class OnnxExport(Exporter):
    """A listener that exports healthy checkpoints as `export_onnx` does, each in a new process.

    Args:
        pattern: A path, relative to the run or absolute. With `{step}` in it, each step gets a file of its own.
        module: The module that is saved as `item`, or a function that builds one like it. It is copied now, and each
            export loads a checkpoint's weights into the copy. It may be a dict of items, for `wrap` to put together.
        example_inputs: A batched tensor, a dict of them, or a tuple of `forward`'s arguments.
        when: Which checkpoints to export: "every", "best", "final", or those for which a function returns true.
        item: The item or dotted path that has the weights.
        wrap: A function that takes the restored copy and returns the module to export.
        keep: How many numbered files to keep. The default is all.
        timeout: How long one export may take.
        **options: Those of `export_onnx`.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        module: Any,
        example_inputs: Any,
        *,
        when: When = "every",
        item: str = "policy",
        wrap: Callable[[Any], Any] | None = None,
        keep: int | None = None,
        timeout: str | timedelta | float = "10min",
        **options: Any,
    ) -> None:
        super().__init__(pattern, when, keep)
        require_packages("torch", "onnx", "onnxruntime", "cloudpickle")
        if not callable(module) and not isinstance(module, Mapping):
            raise TypeError(f"module must be a torch module, a dict of items or a function, not {module!r:.80}")
        if not callable(wrap) and (wrap is not None or isinstance(module, Mapping)):
            raise TypeError("wrap must be a function that makes the module to export out of what was restored")
        known = [field.name for field in fields(Options)]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"OnnxExport has no option {unknown[0]!r}. Those of the export are {', '.join(known)}.")
        limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        self._timeout = quantities.seconds(limit, "timeout")
        self._job = process.Job(module, example_inputs, item, wrap, Options(**options)).pack()

    def _write(self, checkpoint: Checkpoint, path: Path, temporary: Path) -> None:
        model = process.export(self._job, checkpoint.path, self._timeout)
        write_atomically(path, lambda sink: sink.write(model), temporary)
