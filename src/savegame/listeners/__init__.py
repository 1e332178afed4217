"""Listeners: work that follows a commit, such as exports, logging and mirrors."""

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
