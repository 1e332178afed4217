"""Other tools' checkpoints as trees. No code from a file runs, and nothing that a file names is imported."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from savegame.errors import CheckpointNotFoundError, SavegameError, UnsupportedValueError
from savegame.store import durable
from savegame.transfer.foreign import containers, conversions
from savegame.transfer.foreign.reading import LeftOut

__all__ = ["read_foreign"]

log = logging.getLogger("savegame")


def read_foreign(path: str | os.PathLike[str]) -> Any:
    """Read another tool's checkpoint, without running any code from it.

    It opens `torch.save` files, pickles, safetensors, `.npy`, `.npz` and Stable-Baselines3 zips, among others. Tensors
    arrive on the CPU, and objects of other classes as inert `Record`s. `savegame.save` can store the result. A warning
    names whatever was left out.

    Args:
        path: A local file, whose format is found from its content. A folder is read as a dict of its files.
    """
    left_out = LeftOut()
    tree = read_path(path, left_out)
    for sentence in left_out.sentences():
        log.warning("%s", sentence)
    return tree


def read_path(path: str | os.PathLike[str], left_out: LeftOut) -> Any:
    """Read a file or a folder as `read_foreign` does, and note in `left_out` what was not read."""
    if "://" in os.fspath(path):
        raise ValueError(f"read_foreign reads local files. Download {path} first.")
    found = durable.absolute(path)
    if containers.is_savegame(found):
        raise SavegameError(f"{found} was written by savegame. Read it with savegame.load(), which verifies it.")
    if found.is_dir():
        return containers.read_folder(found, left_out)
    if conversions.is_tensorflow_file(found):
        raise UnsupportedValueError(conversions.for_tensorflow(found.with_suffix("")))
    if not found.exists() and conversions.is_tensorflow_file(Path(f"{found}.index")):  # how TensorFlow names one
        raise UnsupportedValueError(conversions.for_tensorflow(found))
    if not found.is_file():
        zipped = f"{found.name}.zip"  # Stable-Baselines3 adds the suffix by itself
        hint = f" Did you mean {zipped}?" if found.with_name(zipped).exists() else ""
        raise CheckpointNotFoundError(f"{found} {'is not a file' if found.exists() else 'does not exist'}.{hint}")
    return containers.read_file(found, left_out)
