"""Makes the process exit with 1 if a run's last save failed where no error could be raised.

Python drops what a generator raises as its loop is left, and what an exit handler raises.
"""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

log = logging.getLogger("savegame")

failed: set[Path] = set()  # the directories of those runs. A later commit takes its own out.


def fail(directory: Path, error: Exception) -> None:
    """Report `error`, and let the script run to its end, since it may have results of its own to write."""
    log.error("%s The last save of %s is missing, so this process will exit with status 1.", error, directory)
    failed.add(directory)


def exit_if_forked() -> None:
    """Set the status at the very end of a child of multiprocessing. Unless spawned, it runs no exit handlers."""
    if sys.modules["multiprocessing"].get_start_method(allow_none=True) != "spawn":
        _exit_now()


def _exit_now() -> None:
    if failed:
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)


@atexit.register
def _exit_last() -> None:
    """Have the C library set the status, once Python has run the other exit handlers and flushed the user's files."""
    if not failed:
        return
    try:
        libc = ctypes.CDLL(None)
        at_exit = libc["__cxa_atexit"]
    except (AttributeError, OSError, TypeError):  # as on Windows
        _exit_now()
    else:
        at_exit(libc["_exit"], ctypes.c_void_p(1), None)
        at_exit(libc["fflush"], None, None)  # the last to be registered is the first to run


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=failed.clear)
