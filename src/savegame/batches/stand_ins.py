"""A *stand-in* takes a loader's place inside a framework, gives the same batches, and knows its position in them.

The framework begins each epoch, and calls `set_epoch`, by itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from savegame.arrays import import_torch
from savegame.batches.by_index import ByIndex, can_skip
from savegame.batches.by_replay import ByReplay
from savegame.state.global_random import GlobalRandom
from savegame.state.items import inexact


class StandIn:
    """A stand-in for any iterable, which is its `loader`. Its `position` has the state to save."""

    def __init__(self, loader: Any) -> None:
        self.loader: Any = loader.loader if isinstance(loader, StandIn) else loader
        self.position: Any = _position_in(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)  # it has no loader while it is being copied

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.position.begin()
        return self

    def __next__(self) -> Any:
        return self.position.fetch()


class ReadAhead(StandIn):
    """A stand-in for a DataLoader inside a loader that holds one batch more than it has given, as accelerate's does.

    What is saved is the state before the latest fetch. A resume makes that fetch again.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._before: dict[str, Any] | None = None
        self._generators_at_save: dict[str, bytes] = {}  # those of the loader's parts, which training may draw from too
        self._held: list[Any] = []
        self.latest: Any = None  # the batch of the latest fetch, which the loader around it has not given yet

    def __iter__(self) -> Iterator[Any]:
        return self if self._held else super().__iter__()

    def __next__(self) -> Any:
        if self._held:
            return self._held.pop()
        self._before = {"epochs": self.position.state_dict(), "draw": GlobalRandom().state_dict()}
        return self._fetch()

    def _fetch(self) -> Any:
        self.latest = None
        self.latest = self.position.fetch()
        return self.latest

    def place(self) -> dict[str, Any] | None:
        """Return the state to save, or None before the first fetch."""
        return self._before and {**self._before, "generators": self.position.generators.read_own()}

    def load_place(self, place: dict[str, Any]) -> None:
        self.position.load_state_dict(place["epochs"])
        self._before = {"epochs": self.position.state_dict(), "draw": place["draw"]}
        self._generators_at_save = place.get("generators", {})

    def fetch_again(self, *, in_mid_epoch: bool) -> None:
        """Repeat the fetch at the loaded place, which moves the global generators. A new epoch drops its batch."""
        assert self._before
        GlobalRandom().load_state_dict(self._before["draw"])
        self.position.generators.write(self._before["epochs"]["generators"])
        attributes = getattr(self.loader.dataset, "__dict__", {})
        numbers = {name: value for name, value in attributes.items() if type(value) in (int, float)}
        with suppress(StopIteration):
            batch = self._fetch()
            self._held = [batch] if in_mid_epoch else []
        attributes.update(numbers)  # the dataset was restored as it was after this fetch
        self.position.generators.write(self._generators_at_save)


def _position_in(loader: Any) -> Any:
    if not isinstance(loader, import_torch().utils.data.DataLoader):
        return _Counted(loader)
    return (ByIndex if can_skip(loader) else ByReplay)(loader, sets_epochs=False)


class _Counted:
    """The position in an iterable that is no DataLoader. Only of a plain sequence is that all of its state."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable
        self._iterator: Iterator[Any] = iter(())
        self._given = self._to_drop = 0

    def begin(self) -> None:
        self._iterator, self._given, self._to_drop = iter(self._iterable), 0, 0

    def fetch(self) -> Any:
        batch = next(itertools.islice(self._iterator, self._to_drop, None))
        self._given, self._to_drop = self._given + 1, 0
        return batch

    def state_dict(self) -> dict[str, Any]:
        is_whole = type(self._iterable) in (list, tuple, range)
        return {"given": self._given, "gaps": {} if is_whole else {"not_a_DataLoader": inexact(True)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._to_drop, self._given = max(0, state["given"] - self._given), state["given"]
