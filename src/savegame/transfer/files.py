"""Single files for other tools, which appear whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from savegame.arrays import import_torch
from savegame.store import durable, fs


class Sink:
    """A file that is written through `store.fs`. It remembers a failure, which torch turns into a RuntimeError."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        try:
            durable.write_all(self._fd, np.frombuffer(view, np.uint8))
        except OSError as error:
            self.failure = self.failure or error
            raise
        return len(view)

    def flush(self) -> None:
        pass


def write_atomically(path: Path, write: Callable[[Sink], object], temporary: Path | None = None) -> None:
    """Durably put at `path` what `write(file)` writes. After a failure an earlier file there is as it was.

    It is first written as `temporary`, or else under a new hidden name beside `path`.
    """
    hidden = temporary or durable.hidden_sibling(path, "writing")

    def attempt() -> None:
        with suppress(FileNotFoundError):
            fs.unlink(hidden)
        fd = fs.create(hidden, read_only=False)
        sink = Sink(fd)
        try:
            try:
                write(sink)
            except Exception:
                if sink.failure is None:
                    raise
            if sink.failure is not None:
                raise sink.failure
            durable.sync_file(fd, path)
        finally:
            fs.close(fd)

    durable.make_directory(path.parent)
    try:
        durable.retry(attempt)
        durable.rename(hidden, path)
    except BaseException:
        with suppress(OSError):
            fs.unlink(hidden)
        raise
    durable.sync_directory(path.parent)


def save_torch(value: Any, path: str | os.PathLike[str], temporary: Path | None = None) -> None:
    """Do what `torch.save` does, atomically and durably."""
    torch = import_torch()
    write_atomically(durable.absolute(path), lambda sink: torch.save(value, sink), temporary)
