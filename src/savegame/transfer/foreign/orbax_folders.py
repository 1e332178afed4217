"""Orbax's folders. Orbax itself reads their arrays, which arrive as NumPy's, whatever devices they were saved from."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from savegame.transfer.foreign.reading import check_memory, import_reader

_TREE = "_METADATA"
_STEP = "_CHECKPOINT_METADATA"
_ARRAY_FILES = ("_sharding", "manifest.ocdbt", "array_metadatas")
# Orbax's notes on a step. They hold nothing of the user's.
BOOKKEEPING = (_STEP, "commit_success.txt", "orbax.checkpoint")


def is_tree(folder: Path) -> bool:
    """Return True if a folder is one pytree, be it whole or damaged."""
    return any((folder / name).exists() for name in (_TREE, *_ARRAY_FILES))


def is_step(folder: Path) -> bool:
    """Return True if a folder is one checkpoint: a pytree, or a folder for each of several items."""
    return is_tree(folder) or (folder / _STEP).is_file()


def is_unfinished(folder: Path) -> bool:
    return ".orbax-checkpoint-tmp" in folder.name


def json_item(folder: Path) -> Path | None:
    """Return the one file of an item that was saved as JSON, as a step's configuration and its metrics are."""
    files = [path for path in folder.iterdir() if path.name not in BOOKKEEPING]
    is_item = (folder.parent / _STEP).is_file() and [path.name for path in files] in (["metadata"], ["metrics"])
    return files[0] if is_item and files[0].is_file() else None


def read_tree(folder: Path) -> Any:
    """Read one pytree. Named tuples and dataclasses arrive as dicts, and random keys as their data."""
    if not (folder / _TREE).is_file():
        raise ValueError(f"it has no {_TREE}. If an early release of Orbax wrote it, restore it with that release")
    orbax = import_reader("orbax.checkpoint", "orbax-checkpoint")
    import jax

    def is_array(leaf: Any) -> bool:
        return isinstance(leaf, orbax.metadata.ArrayMetadata) and not isinstance(leaf, orbax.metadata.ScalarMetadata)

    handler = orbax.PyTreeCheckpointHandler()
    path = import_reader("etils.epath", "orbax-checkpoint").Path(folder)
    try:
        described = handler.metadata(path).tree
        arrays = filter(is_array, jax.tree.leaves(described))
        check_memory(sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays))
        requests = jax.tree.map(lambda leaf: orbax.RestoreArgs(np.ndarray if is_array(leaf) else None), described)
        return handler.restore(path, args=orbax.args.PyTreeRestore(restore_args=requests))
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax wraps some failures in a bare Exception
        raise ValueError(str(error.__cause__ or error)) from error
    finally:
        handler.close()
