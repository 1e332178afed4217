"""The indices of an epoch, on their way from the sampler to the loader."""

from __future__ import annotations

import inspect
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from savegame.batches.attributes import is_torchs
from savegame.batches.draws import DrawLog

_END = object()


def with_index(checksum: int, index: Any) -> int:
    with suppress(TypeError, ValueError):  # an index can be anything that the dataset takes
        if (numbers := np.asarray(index)).dtype != object:
            return zlib.crc32(numbers.tobytes(), checksum)
    return checksum


def is_lazy(iterable: Any) -> bool:
    """Return True if `iter` runs none of its code, which waits for the first `next`."""
    return inspect.isgeneratorfunction(getattr(type(iterable), "__iter__", None))


class Feed:
    """Stands in for the sampler, and logs the calls to it. `started` is called just before torch starts workers."""

    def __init__(self, sampler: Iterable[Any], log: DrawLog, started: Callable[[], None] | None = None) -> None:
        self.first: deque[Any] = deque()  # to be given before anything more is asked of the sampler
        self._sampler = sampler
        self._started = started
        self._is_torchs = is_torchs(sampler)
        self.restart(log)

    def restart(self, log: DrawLog) -> None:
        self.starts = 0  # torch starts the sampler twice when it starts workers
        self.checksum = 0
        self._taken = 0
        self._log = log
        self._indices: Iterator[Any] | None = None
        self._is_repeated = False

    def stop(self) -> None:
        self._indices = None

    def ends_at(self, position: int) -> bool:
        return self._indices is None and self._taken == position

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Feed:
        if self._is_repeated:
            return self
        with self._log.call():
            self._indices = iter(self._sampler)
        self.starts += 1
        if (started := self._started) is not None:
            self._started = None
            started()
        return self

    def __next__(self) -> Any:
        if self.first:
            return self.first.popleft()
        if self._indices is None:
            raise StopIteration
        with self._log.call(torch_only=self._is_torchs):
            index = self._take()
        if index is _END:
            raise StopIteration
        return index

    def _take(self) -> Any:
        index = next(self._indices or iter(()), _END)
        if index is _END:
            self._indices = None
            return index
        self._taken += 1
        self.checksum = with_index(self.checksum, index)
        return index

    def again(self, calls: Iterator[None], starts: int) -> Iterator[Any]:
        self.starts, self._is_repeated = starts, True
        for _ in itertools.islice(calls, starts):
            self._indices = iter(self._sampler)
        for _ in calls:
            if (index := self._take()) is not _END:
                yield index
