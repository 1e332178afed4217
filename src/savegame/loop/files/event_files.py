"""TensorBoard's writers, whose events wait in the queue of a thread. Each start of a script makes a new event file."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import Any

from savegame.state.objects.lineage import package, short_name

_MARK = "tfevents"  # TensorBoard reads every file that has this in its name
_THREADS = ("tensorboard._AsyncWriterThread", "tensorboardX._EventLoggerThread")
_RECORD_OVERHEAD_BYTES = 16  # a length of 8 bytes, and two checksums


def is_event_file(path: str) -> bool:
    return _MARK in os.path.basename(path)


def unread_name(name: str) -> str:
    """Return a name for a part of an event file, under which TensorBoard does not show it."""
    return name.replace(_MARK, "tf-events")


def first_record_bytes(start: bytes) -> int:
    """Return the size of the record that gives a file's version, from the file's first bytes."""
    return int.from_bytes(start[:8], "little") + _RECORD_OVERHEAD_BYTES


def flush() -> list[str]:
    """Wait until the events so far are in their files. Returns the paths of those that are local."""
    paths = []
    for thread in [one for one in threading.enumerate() if short_name(type(one)) in _THREADS]:
        with suppress(
            AttributeError, KeyError, NotImplementedError, OSError, ValueError
        ):  # another version, or it is closing
            writer: Any = vars(thread)["_record_writer"]
            if package(type(thread)) == "tensorboard":
                paths.append(os.fsdecode(writer._writer.filename))
                _wait(thread, lambda queue: queue.unfinished_tasks)
            else:
                paths.append(writer._file_name)
                # Its queue does not tell when an event is written, but that is before the next is taken.
                vars(thread)["_queue"].put(type(writer._event)(wall_time=time.time()))
                _wait(thread, lambda queue: queue.qsize())
                writer.flush()
    return [os.path.realpath(path) for path in paths if os.path.isfile(path)]


def _wait(thread: Any, count_waiting: Any) -> None:
    while count_waiting(vars(thread)["_queue"]) and thread.is_alive():
        time.sleep(0.0002)
