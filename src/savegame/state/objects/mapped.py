"""NumPy arrays that map files. One that is read-only is an input, so a checkpoint only notes it."""

from __future__ import annotations

import math
import mmap
import os
import secrets
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from savegame.arrays import leaf_of
from savegame.errors import SavegameError
from savegame.format import dtypes
from savegame.policy.quantities import format_size

Note = dict[str, Any]

_MARK = "user.savegame"  # the extended attribute that has a file's mark
_hashes: dict[tuple[str, int, int], str] = {}  # of files, by path, size and time of change


def _root_of(array: Any) -> np.memmap[Any, Any] | None:
    """Return the memory map that the array is or views, if that has a file's name."""
    while array is not None and not isinstance(getattr(array, "base", None), mmap.mmap):
        array = getattr(array, "base", None)
    return array if isinstance(array, np.memmap) and array.filename is not None else None


def _status(path: Any) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _locate(array: np.ndarray, modes: tuple[str, ...]) -> tuple[Note, os.stat_result] | None:
    root = _root_of(array)
    status = _status(root.filename) if root is not None and root.mode in modes and array.size else None
    if root is None or status is None or status.st_size < root.offset + root.nbytes:
        return None
    offset = root.offset + leaf_of(array).layout()[0] - leaf_of(root).layout()[0]
    return {"file": os.fspath(root.filename or ""), "offset": offset, "size": status.st_size}, status


def read_only(array: np.ndarray) -> Note | None:
    """Describe an array that lies in a file which was mapped read-only. `seal` completes the note."""
    found = None if array.dtype.hasobject else _locate(array, ("r",))
    if found is None:
        return None
    layout = {"dtype": dtypes.numpy_name(array.dtype), "shape": list(array.shape), "strides": list(array.strides)}
    return {**found[0], **layout, "time": found[1].st_mtime_ns, "plain": type(array) is np.ndarray}


def seal(note: Note) -> None:
    """Add the file's hash, by which a restart knows a copy of it. Each file is read once in a run."""
    key = note["file"], note["size"], note["time"]
    if key not in _hashes:
        digest = xxhash.xxh3_128()
        with open(note["file"], "rb") as file:
            for chunk in iter(lambda: file.read(8 << 20), b""):
                digest.update(chunk)
        _hashes[key] = digest.hexdigest()
    note["hash"] = _hashes[key]


def find(note: Note, live: Any) -> np.ndarray | None:
    """Return the noted array: the live one if that is it, or else a new map. None if its file is not there."""
    now = read_only(live) if isinstance(live, np.ndarray) else None
    is_alike = now is not None and all(now[name] == note[name] for name in ("offset", "dtype", "shape", "strides"))
    status = _status(note["file"])
    if now is not None and is_alike and (now["file"] == note["file"] or status is None or is_intact(note, live)):
        return live  # type: ignore[no-any-return]
    if status is None or status.st_size != note["size"]:
        return None
    whole = np.memmap(note["file"], np.uint8, "r")
    layout = note["shape"], dtypes.numpy_dtype(note["dtype"]), whole, note["offset"], note["strides"]
    if note["plain"]:
        return np.ndarray(*layout)
    array = np.ndarray.__new__(np.memmap, *layout)  # type: ignore[arg-type]
    vars(array).update(vars(whole))
    return array


def is_intact(note: Note, array: np.ndarray) -> bool:
    """Return True if the file behind `array` has the contents that the noted one had."""
    now = read_only(array)
    if now is None or now["size"] != note["size"]:
        return False
    if (now["file"], now["time"]) == (note["file"], note["time"]):
        _hashes.setdefault((now["file"], now["size"], now["time"]), note["hash"])
    seal(now)
    return bool(now["hash"] == note["hash"])


def writable(array: np.ndarray) -> Note | None:
    """Describe the file of a memory map that writes to it, and give that file a mark."""
    found = _locate(array, ("r+", "w+")) if array.flags.c_contiguous else None
    return found and {**found[0], "mark": mark(found[0]["file"])}


def written_file(array: np.ndarray) -> str | None:
    """Return the file that a write to the array would change."""
    root = _root_of(array)
    return os.fspath(root.filename or "") if root is not None and root.mode in ("r+", "w+") else None


def mark(path: str) -> str | None:
    """Return a file's mark, having given it one if it had none.

    A *mark* is a random text in an extended attribute. It shows that the file is one which a run has written.
    Unlike a path, a size or an inode, it is nothing that the maker of a checkpoint could guess of another file.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # it has one already, or its filesystem cannot keep one
            os.setxattr(path, _MARK, secrets.token_hex(16).encode(), os.XATTR_CREATE)
    return mark_of(path)


def mark_of(path: str) -> str | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, _MARK).decode(errors="replace")
    return None


def remap(note: Note, dtype: str, shape: tuple[int, ...], *, may_write: bool) -> tuple[np.ndarray, bool]:
    """Return a memory map to restore into, and whether it maps the noted file.

    That file must have the noted mark, or a checkpoint could have any file overwritten. Otherwise the map has a
    temporary file.
    """
    status = _status(note["file"]) if may_write else None
    if status is not None and status.st_size == note["size"]:
        if note.get("mark") and mark_of(note["file"]) == note["mark"]:
            return np.memmap(note["file"], dtypes.numpy_dtype(dtype), "r+", note["offset"], shape), True
    nbytes, folder = math.prod(shape) * dtypes.item_bytes(dtype), tempfile.gettempdir()
    if nbytes > shutil.disk_usage(folder).free:
        raise SavegameError(
            f"The saved map of {note['file']!r:.200} needs a temporary file of {format_size(nbytes)}, and {folder} has "
            "no room for it. Map the file before resume(), or set TMPDIR to a larger disk."
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtypes.numpy_dtype(dtype), "w+", shape=shape), False
