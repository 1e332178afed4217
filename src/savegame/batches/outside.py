"""What a stream may read outside this process: the folders that it has the paths of, and queues."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import xxhash

from savegame.batches.attributes import streams_of
from savegame.state.objects import records
from savegame.state.objects.lineage import lineage

_QUEUES = frozenset(("multiprocessing.Queue", "multiprocessing.SimpleQueue", "multiprocessing.Connection"))


def _attributes(loader: Any) -> list[tuple[str, Any]]:
    streams = streams_of(loader).items()
    return [(f"{path}.{name}", one) for path, stream in streams for name, one in records.fields_of(stream).items()]


def listings(loader: Any) -> dict[str, str]:
    """Return a digest of the names of each folder's files, by the path of its attribute."""
    found = {}
    for path, value in _attributes(loader):
        if issubclass(type(value), str | PurePath):
            with suppress(OSError, ValueError), os.scandir(value) as entries:  # most texts are no folders
                names = sorted(os.fsencode(entry.name) for entry in entries if not entry.is_dir())
                found[path] = xxhash.xxh3_64_hexdigest(b"/".join(names))
    return found


def queues(loader: Any) -> list[str]:
    """Return the paths of the stream's attributes that other processes fill."""
    return [path for path, value in _attributes(loader) if not _QUEUES.isdisjoint(lineage(type(value)))]


def changed(then: dict[str, str], now: dict[str, str]) -> list[str]:
    return [path for path, digest in then.items() if now.get(path) != digest]
