"""Tells the writable maps of files that training has written from the *inputs*, which it has only read."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from savegame.arrays import Leaf, Rows
from savegame.snapshot.sources import Encoded
from savegame.state.census import probes
from savegame.state.objects import mapped

Key = tuple[str, int]  # an item, and the index of one of its arrays
Items = Mapping[str, Encoded]
SavedMaps = Mapping[Key, str | None]  # a checkpoint's mapped arrays. An input has its digest, and the others None.

_CLOCK_SLACK_NS = 20_000_000  # a file's time goes in ticks


class MappedMemory:
    """Knows the file behind an array. A tensor does not tell that it views a map, so Linux is asked about those."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, str]] | None = None

    def file_of(self, leaf: Leaf) -> str | None:
        """Return the file that a write to the array would change."""
        if isinstance(leaf.value, np.ndarray):
            return mapped.written_file(leaf.value) if leaf.nbytes else None
        if self._ranges == [] or leaf.device != "cpu" or leaf.immutable or type(leaf) is Rows or not leaf.nbytes:
            return None
        if self._ranges is None:
            self._ranges = list(_shared_ranges())
        address = leaf.layout()[0] if self._ranges else 0
        return next((path for low, high, path in self._ranges if low <= address < high), None)


def may_map_files() -> bool:
    return sys.platform != "linux" or any(_shared_ranges())


def _shared_ranges() -> Iterator[tuple[int, int, str]]:
    with suppress(OSError), open("/proc/self/maps", "rb") as file:
        for columns in (line.rstrip(b"\n").split(None, 5) for line in file if b" rw-s " in line):
            if len(columns) == 6 and os.path.isfile(path := os.fsdecode(columns[5])):
                low, high = (int(one, 16) for one in columns[0].split(b"-"))
                yield low, high, path


class Inputs:
    """Remembers what the mapped arrays among these items hold at the start."""

    def __init__(self, items: Items) -> None:
        self._memory, self._began = MappedMemory(), time.time_ns() - _CLOCK_SLACK_NS
        self._firsts = {_place(leaf, file): probes.digest(leaf) for _, leaf, file in self._mapped(items)}
        self._written: set[Any] = set()  # places, and the files that they are in
        self.has_any = bool(self._firsts)

    def _mapped(self, items: Items) -> Iterator[tuple[Key, Leaf, str]]:
        for name, item in items.items():
            for index, array in enumerate(item.arrays):
                if file := self._memory.file_of(array.leaf):
                    yield (name, index), array.leaf, file

    def capture(self, items: Items) -> list[tuple[str, int, str | None]]:
        """Return each mapped array, with its digest if it is an input."""
        found: list[tuple[str, int, str | None]] = []
        for (name, index), leaf, file in self._mapped(items):
            digest = None if items[name].arrays[index].ring else self._digest_if_unwritten(leaf, file)
            if digest is None:
                self._written.update((file, *([_place(leaf, file)] if _place(leaf, file) in self._firsts else ())))
            found.append((name, index, digest))
        return found

    def _digest_if_unwritten(self, leaf: Leaf, file: str) -> str | None:
        place = _place(leaf, file)
        if place in self._written:
            return None
        if place in self._firsts:
            return digest if (digest := probes.digest(leaf)) == self._firsts[place] else None
        try:  # training has made this map or view
            is_unwritten = file not in self._written and os.stat(file).st_mtime_ns < self._began
        except OSError:
            return None
        return probes.digest(leaf) if is_unwritten else None

    def restored(self, saved: SavedMaps | None, look: Callable[[], Items]) -> None:
        """Note which mapped files training had written, after a restore.

        A map that training wrote before the restart is no input, even if it never does so again.
        """
        if not (self.has_any if saved is None else None in saved.values()):
            return
        inputs = set((saved or {}).values())
        for _, leaf, file in self._mapped(look()):
            if inputs <= {None} or probes.digest(leaf) not in inputs:
                self._written.update((file, _place(leaf, file)))


def _place(leaf: Leaf, file: str) -> tuple[Any, ...]:
    address, strides = leaf.layout()
    return file, address, tuple(strides), leaf.shape
