"""Keeps Python's cycle collector out of stalls and restores.

They make many objects and no garbage, and each full collection that this would set off walks the whole heap.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


@contextmanager
def paused() -> Iterator[None]:
    """Turn the collector off for the block.

    Of pauses that overlap, in any threads, the one that found the collector running starts it again.
    """
    global _paused
    running = gc.isenabled()
    if running:
        _paused = True
        gc.disable()
    try:
        yield
    finally:
        if running:
            _resume()


def is_on() -> bool:
    """Return whether the program has the collector on, which a pause hides."""
    return _paused or gc.isenabled()


def turn(is_to_run: bool) -> None:
    """Turn the collector on or off for the program, also for after a pause that is under way."""
    global _paused
    _paused = False
    gc.enable() if is_to_run else gc.disable()


def _resume() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)  # the thread that would have done it does not exist there
