"""Listeners: work that follows a commit, such as exports, logging and mirrors.

These rules hold for `TorchFile`, `OnnxExport` and `File`. Their `when` only chooses among checkpoints, and never
triggers a save. Their `keep` deletes only files that the listener wrote.

- A file appears whole or not at all, and is synced to the disk.
- An unhealthy checkpoint is never exported, so NaN weights never replace a good file.
- Training does not wait for an export. Retention leaves a checkpoint alone until its file is written.
- A listener that falls behind on a single file skips to the newest checkpoint. With numbered files it skips none, and
  raises an alert when 16 are waiting.
- A failed export raises an alert of the kind `export`, and training goes on.
- Closing the `Checkpointer` waits for the files. To wait earlier, call `ckpt.wait()` and then `listener.wait()`.
- If a kill prevents an export, the file is written after the next `resume()`. The run's `.exports` folder records what
  has been written.
- `"best"` follows `Run.best`. A late score is noticed at the next commit, `wait()` or close.
- Files inside the run's folder count towards `max_bytes`. To meet that budget savegame deletes old checkpoints and
  raises an alert, but it never deletes these files.

`OnnxExport` starts a process for each export, which does not run your script again. Anything that is not in the
module's `state_dict()` keeps the value that it had when the listener was made. For a module that is sharded or cannot
be copied, pass a function that builds a plain one.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from savegame.loop.events import Alert, Listener, Start

if TYPE_CHECKING:
    from savegame.listeners.exporter import pattern_in
    from savegame.listeners.file import File
    from savegame.listeners.logger import Logger
    from savegame.listeners.mirror import Mirror
    from savegame.listeners.onnx_export import OnnxExport
    from savegame.listeners.torch_file import TorchFile

__all__ = ["Alert", "File", "Listener", "Logger", "Mirror", "OnnxExport", "Start", "TorchFile", "pattern_in"]

_ON_FIRST_USE = {
    "File": "file",
    "Logger": "logger",
    "Mirror": "mirror",
    "OnnxExport": "onnx_export",
    "TorchFile": "torch_file",
    "pattern_in": "exporter",
}


def __getattr__(name: str) -> Any:
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
