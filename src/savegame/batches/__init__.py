"""A torch DataLoader as an item that resumes in mid-epoch."""

from __future__ import annotations

import sys
from typing import Any

from savegame.batches.by_index import ByIndex, can_skip
from savegame.batches.by_replay import ByReplay
from savegame.batches.following import following_loaders

__all__ = ["Batches", "following_loaders"]


class Batches:
    """An endless iterator over a torch `DataLoader`, and an item that continues at the batch where it was saved.

    It gives the same batches, and makes the same random draws, as one `for batch in loader` after another. Before each
    epoch it calls `set_epoch` on the samplers and the dataset, if they have it.

    Args:
        loader: The `DataLoader`. Of its dataset, only what changes during the run is stored.
    """

    checks_its_settings = True

    def __init__(self, loader: Any) -> None:
        data = sys.modules.get("torch.utils.data")
        if data is None or not isinstance(loader, data.DataLoader):
            raise TypeError(
                f"Batches takes a torch DataLoader, not a {type(loader).__name__}. Pass the loader itself, and not "
                "its dataset or iter(loader)."
            )
        self.loader = loader
        self._epochs = (ByIndex if can_skip(loader) else ByReplay)(loader, sets_epochs=True)

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, counted from 0."""
        return max(self._epochs.epoch, 0)

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        if self._epochs.position:
            try:
                return self._epochs.fetch()
            except StopIteration:
                pass
        self._epochs.begin()
        try:
            return self._epochs.fetch()
        except StopIteration:
            raise ValueError(
                f"The DataLoader gave no batch in epoch {self.epoch}. Check that its dataset is not empty, can be read "
                "more than once, and with drop_last holds at least one whole batch."
            ) from None

    def state_dict(self) -> dict[str, Any]:
        """The position in the data, and the generators that the loader draws from."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a `state` from `state_dict`. The next batch is the one that would have followed it."""
        self._epochs.load_state_dict(state)

    def __savegame_watch__(self) -> set[str]:
        """A run's census calls this, and from then on saves what changes in these attributes of the loader."""
        return self._epochs.leave_to_census()
