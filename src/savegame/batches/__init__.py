"""A torch DataLoader as an item that resumes in mid-epoch.

While a found loop runs, `iter(loader)` gives an iterator of savegame's, with the batches and the random draws of
torch's own. Calling `set_epoch` is then left to the script. A loader that the loop makes has its dataset stored whole.
An iterator that the set-up started is advanced again at a resume, through every epoch if its workers are persistent.
Its workers die of a signal to the whole job, and so do those of a loader with its own `__iter__`.

With a plain `Checkpointer`, a bare `DataLoader` needs no `Batches` if it is idle whenever the run is saved, and has no
persistent workers. torchdata's `StatefulDataLoader` always needs one, since it restores its batches but shifts the
generators.

A dataset with indices runs its sampler again, and each worker loads one or two batches that are thrown away. A loader
with its own `__iter__`, such as accelerate's, loads the epoch's earlier batches again, as a stream does. A function
under `lru_cache` is then taken for pure. If the number of ranks changes, the epoch begins again, and a new rank begins
at epoch 0.

A stream is *endless* if its whole `__iter__` is a `while True:` with one `yield` at its end, and no variable outlasts a
turn. A bare loader never replays it, so training may fill it. With workers, a save waits for the batches that they were
asked for, and stores those. A worker that has changed its copy of the dataset sends the whole copy through a pipe at
each save. So episodes that only the workers hold come back. Files in the stream's folder are not saved. If they differ
at the resume, as after a SIGKILL, that is a gap.

A file or an HDF5 handle that the dataset opens on first use is not stored, since the dataset opens it again. Test the
handle itself, as in `if self.file is None`, because a separate flag would be restored without it.

With workers or a stream, savegame looks through the dataset at each epoch's start and at each save, and hashes its
arrays. Arrays are much quicker to look through than long lists of Python objects. Each generator of the dataset is read
once a batch.

A sampler or a stream that shares a generator with training has 2.5 to 5 kB recorded for each batch. Past 32 MiB in an
epoch, that is a gap. Each gap is in `gaps.py`, and the resume report gives its effect and its remedy.

With `Batches`, a resume raises `StateMismatchError` if the loader has another `batch_size`, `num_workers`,
`prefetch_factor` or `persistent_workers`. The first `next` raises it if the sampler does not repeat its indices, if a
stream ends too soon, or if a replay leaves the dataset otherwise than it was saved, as when a stream and training both
rewrite one list. In each case, `resume(skip=["batches"])` starts the data from its beginning.
"""

from __future__ import annotations

import sys
from typing import Any

from savegame.batches.by_index import ByIndex, can_skip
from savegame.batches.by_replay import ByReplay
from savegame.batches.following import following_loaders
from savegame.batches.stand_ins import ReadAhead, StandIn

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

    @staticmethod
    def stand_in(loader: Any, *, is_read_ahead: bool = False) -> StandIn:
        """Return what an adapter gives a framework in place of `loader`, to know its position in the batches.

        Pass `is_read_ahead` if the framework holds one batch more than it has trained on.
        """
        return ReadAhead(loader) if is_read_ahead else StandIn(loader)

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
        """Return the position in the data, and the generators that the loader draws from."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a `state` from `state_dict`. The next batch is the one that would have followed it."""
        self._epochs.load_state_dict(state)

    def __savegame_watch__(self) -> set[str]:
        """Return the attributes of the loader whose changes a run's census, which calls this, saves from now on."""
        return self._epochs.leave_to_census()
