"""Lets torch's samplers repeat an epoch during which the dataset's length changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from savegame.batches.attributes import is_torchs, samplers_of


class Sizes:
    """Notes the length that the sampler's calls saw. That is all that torch's samplers read of a `data_source`."""

    def __init__(self, loader: Any | None) -> None:
        samplers = samplers_of(loader).values() if loader is not None and is_torchs(loader._index_sampler) else ()
        self._sampler: Any = next((one for one in reversed(list(samplers)) if hasattr(one, "data_source")), None)
        self.are_followed = self._sampler is not None and hasattr(self._sampler.data_source, "__len__")
        self.by_call: dict[int, int] = {}  # from each of these calls on
        self._latest: int | None = None

    def begin(self) -> None:
        self.by_call, self._latest = {}, None
        self.note(0)

    def note(self, call: int) -> None:
        if self.are_followed and (size := len(self._sampler.data_source)) != self._latest:
            self.by_call[call] = self._latest = size

    @contextmanager
    def again(self, calls: Iterator[None], by_call: dict[int, int]) -> Iterator[Iterator[None]]:
        """Give the calls back, each of which now sees the length that it saw the first time."""
        if not self.are_followed:
            yield calls
            return
        self.by_call, source = dict(by_call), self._sampler.data_source
        self._latest = next(reversed(by_call.values()), None)
        try:
            yield self._resizing(calls)
        finally:
            self._sampler.data_source = source

    def _resizing(self, calls: Iterator[None]) -> Iterator[None]:
        for call, _ in enumerate(calls):
            if call in self.by_call:
                self._sampler.data_source = range(self.by_call[call])
            yield
