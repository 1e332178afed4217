"""The open Checkpointers of this process: one for each directory, and all closed at exit."""

from __future__ import annotations

import atexit
import os
import sys
from pathlib import Path
from typing import Protocol

from savegame.loop import exit_status  # its exit handler is registered first, and so runs after ours


class Closable(Protocol):
    """What the registry needs of a Checkpointer."""

    directory: Path

    def close(self) -> None: ...


_open: dict[str, Closable] = {}


def holder_of(directory: Path) -> Closable | None:
    return _open.get(os.path.realpath(directory))


def close_holder_of(directory: Path) -> None:
    """Close the directory's Checkpointer, if it has one: a notebook cell that is run again replaces it."""
    if holder := holder_of(directory):
        _close(holder)


def add(directory: Path, holder: Closable) -> None:
    _open[os.path.realpath(directory)] = holder
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # its children exit without running atexit
        from multiprocessing.util import Finalize

        Finalize(None, close_all, exitpriority=100)
        Finalize(None, exit_status.exit_if_forked, exitpriority=-sys.maxsize)


def remove(holder: Closable) -> None:
    for key in [key for key, found in _open.items() if found is holder]:
        del _open[key]


def _close(holder: Closable) -> None:
    try:
        holder.close()
    except Exception as error:
        exit_status.fail(holder.directory, error)


@atexit.register
def close_all() -> None:
    for holder in list(_open.values()):
        _close(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
