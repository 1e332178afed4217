"""Brings the workers of a Trainer's data loader back to where they were."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import DataLoaderShard

from savegame.integrations import GlobalRandom, epochs_of


def can_follow(loader: Any) -> bool:
    """Whether this is accelerate's usual wrapper, around a stock loader that has workers and reads by index."""
    if type(loader) is not DataLoaderShard or not loader.num_workers:
        return False
    inner = loader.base_dataloader
    return isinstance(inner, WorkerLoader) or (hasattr(inner.dataset, "__len__") and epochs_of(inner) is not None)


class WorkerLoader:
    """Takes the place of the torch loader inside accelerate's.

    accelerate holds one batch more than the Trainer has had. So the state is the one before the latest fetch, and a
    resume makes that fetch again.
    """

    def __init__(self, loader: Any) -> None:
        self.loader: Any = loader.loader if isinstance(loader, WorkerLoader) else loader
        self._epochs: Any = epochs_of(self.loader)
        self._before: dict[str, Any] | None = None
        self._held: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self._held:
            yield self._held.pop()
        else:
            self._epochs.begin()
        while True:
            self._before = {"epochs": self._epochs.state_dict(), "draw": GlobalRandom().state_dict()}
            try:
                batch = self._epochs.fetch()
            except StopIteration:
                return
            yield batch

    def place(self) -> dict[str, Any] | None:
        """None before the first fetch."""
        return self._before

    def load_place(self, place: dict[str, Any]) -> None:
        self._epochs.load_state_dict(place["epochs"])
        self._before = {"epochs": self._epochs.state_dict(), "draw": place["draw"]}

    def catch_up(self, *, in_mid_epoch: bool) -> None:
        """This moves the global generators."""
        assert self._before
        GlobalRandom().load_state_dict(self._before["draw"])
        try:
            batch = self._epochs.fetch()
        except StopIteration:
            return
        self._held = [batch] if in_mid_epoch else []
