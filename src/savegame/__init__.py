"""Checkpoints for reinforcement learning: kill the run at any moment and it continues bit for bit."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from savegame import children
from savegame._version import __version__
from savegame.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    FormatVersionError,
    Interrupted,
    MirrorError,
    RunLockedError,
    SaveFailedError,
    SavegameError,
    StateMismatchError,
    UnsupportedValueError,
)

if TYPE_CHECKING:
    from savegame import listeners
    from savegame.batches import Batches
    from savegame.check import check_resume
    from savegame.checkpointer import Checkpointer
    from savegame.discovery.looping import resumable
    from savegame.run import Checkpoint, Run
    from savegame.single import load, save
    from savegame.state.items import Ring, attrs, inexact, per_rank, register
    from savegame.state.kinds.simulators.catalogue import register_simulator
    from savegame.state.objects.records import Record
    from savegame.sweeps import find_runs
    from savegame.transfer.foreign import read_foreign
    from savegame.transfer.onnx_export import export_onnx
    from savegame.transfer.warm import warm_start

__all__ = [
    "Batches",
    "Checkpoint",
    "CheckpointNotFoundError",
    "Checkpointer",
    "CorruptCheckpointError",
    "FormatVersionError",
    "Interrupted",
    "MirrorError",
    "Record",
    "Ring",
    "Run",
    "RunLockedError",
    "SaveFailedError",
    "SavegameError",
    "StateMismatchError",
    "UnsupportedValueError",
    "__version__",
    "attrs",
    "check_resume",
    "export_onnx",
    "find_runs",
    "inexact",
    "listeners",
    "load",
    "per_rank",
    "read_foreign",
    "register",
    "register_simulator",
    "resumable",
    "save",
    "warm_start",
]

# Each is imported on first use, so that the command and readers start without the code for training.
_HOMES = {
    "Batches": "batches",
    "Checkpointer": "checkpointer",
    "Record": "state.objects.records",
    "check_resume": "check",
    "export_onnx": "transfer.onnx_export",
    "find_runs": "sweeps",
    "read_foreign": "transfer.foreign",
    "register_simulator": "state.kinds.simulators.catalogue",
    "resumable": "discovery.looping",
    "warm_start": "transfer.warm",
    **dict.fromkeys(("Checkpoint", "Run"), "run"),
    **dict.fromkeys(("load", "save"), "single"),
    **dict.fromkeys(("Ring", "attrs", "inexact", "per_rank", "register"), "state.items"),
}


def __getattr__(name: str) -> Any:
    if name == "listeners":
        return importlib.import_module("savegame.listeners")
    if name not in _HOMES:
        raise AttributeError(f"module 'savegame' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"savegame.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


children.install()
if "SAVEGAME_CHECK" in os.environ:  # this process was started by `savegame check`
    importlib.import_module("savegame.check.child").install()
