"""The loaders of a fit, and Lightning's place in them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from savegame import Batches, StateMismatchError, inexact, per_rank
from savegame.integrations import shadowed
from savegame.integrations.lightning import _draws


class _Data:
    """Lightning reads each loader through a stand-in that knows its position. Users' code still sees the loader.

    A loaded state waits for `go_back`, since the loaders that it belongs to may have yet to be made.
    """

    _KIND: str  # as in the names of the loop's attributes

    checks_its_settings = True

    def __init__(self, trainer: Any, loop: Any, hooks: ExitStack) -> None:
        self.is_live = False  # training has gone on since the last restore
        self._trainer, self._loop = trainer, loop
        self._readers: list[Any] = []
        self._combined: Any = None  # the CombinedLoader that has the readers
        self._made: dict[str, Any] | None = None  # the epoch in which the loaders were asked for, and the generators
        self._loaded: dict[str, Any] | None = None
        self._set_up: Callable[[], None] = loop.setup_data
        hooks.enter_context(shadowed(loop, "setup_data", self._set_up_if_due))
        hooks.callback(self._release)

    def _set_up_if_due(self) -> None:
        loop = self._loop
        if loop._combined_loader is not None and not getattr(loop, f"_should_reload_{self._KIND}_dl"):
            return
        self._made = {"epoch": self._trainer.current_epoch, "random": _draws.take(self._trainer)}
        self._give_back()
        self._set_up()
        self._take_over()

    def _take_over(self) -> None:
        if self._combined is not None or self._loop._combined_loader is None:
            return
        self._combined = self._loop._combined_loader
        # A reload may give the same loader again, whose workers then go on.
        earlier = {id(reader.loader): reader for reader in self._readers}
        self._readers = [
            earlier.pop(id(one)) if id(one) in earlier else Batches.stand_in(one) for one in self._combined.flattened
        ]
        self._combined._flattened = self._readers

    def _give_back(self) -> None:
        if self._combined is not None:
            self._combined._flattened, self._combined = [reader.loader for reader in self._readers], None

    def _release(self) -> None:
        self._give_back()
        self._readers = []

    def state_dict(self) -> dict[str, Any]:
        if not self.is_live:  # the loaders have yet to go back, and a restore must not write into a live batch
            loaded = _with_gaps_declared(self._loaded or {"made": None})
            return {**loaded, "made": per_rank(loaded["made"])}
        return {
            "made": per_rank(self._made),
            "reloaded": getattr(self._loop, f"_last_{self._KIND}_dl_reload_epoch"),
            "loaders": [reader.position.state_dict() for reader in self._readers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def forget(self) -> None:
        """Drop the loaded state, as if the item had been skipped."""
        self._loaded = None

    def remake(self) -> bool:
        """Ask for the loaders as the saved run last did, if that was not as this start has. Returns whether it did."""
        made = self._loaded and self._loaded["made"]
        if not made or (self._made is not None and self._made["epoch"] == made["epoch"]):
            return False
        counter = self._trainer.fit_loop.epoch_progress.current
        now = counter.state_dict()
        counter.processed = counter.completed = made["epoch"]
        _draws.put(self._trainer, made["random"])
        self._loop._combined_loader = None
        self._set_up_if_due()
        counter.load_state_dict(now)
        return True

    def go_back(self, *, in_epoch: bool) -> None:
        state = self._loaded
        if not state or not state["made"] or not self._readers:
            return
        if len(state["loaders"]) != len(self._readers):
            raise StateMismatchError(
                f"The run was saved with {len(state['loaders'])} {self._KIND} loaders, and now has "
                f"{len(self._readers)}. Set them up as they were, or pass skip=['{self._KIND}_data']."
            )
        setattr(self._loop, f"_last_{self._KIND}_dl_reload_epoch", state["reloaded"])
        for reader, saved in zip(self._readers, state["loaders"], strict=True):
            reader.position.item = f"{self._KIND}_data"
            reader.position.load_state_dict(saved)


class ValidationData(_Data):
    """No checkpoint is taken during a validation, but generators and persistent workers outlast it."""

    _KIND = "val"

    def __init__(self, trainer: Any, hooks: ExitStack) -> None:
        super().__init__(trainer, trainer.fit_loop.epoch_loop.val_loop, hooks)


class TrainingData(_Data):
    _KIND = "train"

    def __init__(self, trainer: Any, hooks: ExitStack) -> None:
        super().__init__(trainer, trainer.fit_loop, hooks)
        self.in_epoch = False
        load_states = self._loop._load_combined_loader_states

        def before_the_first_iterator() -> None:
            load_states()
            self._take_over()

        hooks.enter_context(shadowed(self._loop, "_load_combined_loader_states", before_the_first_iterator))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if not self.is_live or not self.in_epoch:
            return state
        fetcher, gaps = self._loop._data_fetcher, self.gaps_in_epoch()
        return {
            **state,
            "ahead": None if "batch_read_ahead" in gaps else getattr(fetcher, "batches", []),
            "combined": {
                name: one for name, one in vars(self._combined._iterator).items() if name in ("_idx", "_consumed")
            },
            "fetcher": {name: one for name, one in vars(fetcher).items() if name in ("fetched", "done", "_batch_idx")},
            "gaps": {name: inexact(True) for name in gaps},
        }

    def gaps_in_epoch(self) -> list[str]:
        """Return the names of what would make a checkpoint in the middle of this epoch inexact."""
        ahead = getattr(self._loop._data_fetcher, "batches", [])  # Lightning reads ahead in a loader with no length
        model = self._trainer.lightning_module
        gaps = {
            "batch_read_ahead": not _is_plain(ahead),
            "dataset_reads_the_model": any(_reads_from(reader.loader, model) for reader in self._readers),
        }
        return [name for name, applies in gaps.items() if applies]

    def go_back(self, *, in_epoch: bool) -> None:
        state, fetcher = self._loaded, self._loop._data_fetcher
        super().go_back(in_epoch=in_epoch)
        if not in_epoch:
            return
        if not state or "fetcher" not in state:  # it was skipped, so the epoch's other batches come from the beginning
            fetcher.fetched += self._loop.epoch_loop.batch_progress.current.ready
            return
        vars(fetcher).update(state["fetcher"])
        vars(self._combined._iterator).update(state["combined"])
        if hasattr(fetcher, "batches"):
            ahead = itertools.islice(fetcher.iterator, 1) if state["ahead"] is None else state["ahead"]
            fetcher.batches = list(ahead)
            fetcher.done |= state["ahead"] is None and not fetcher.batches


def _with_gaps_declared(loaded: dict[str, Any]) -> dict[str, Any]:
    state = dict(loaded)
    if "gaps" in state:
        state["gaps"] = {name: inexact(True) for name in state["gaps"]}
    if "loaders" in state:
        state["loaders"] = list(map(_with_gaps_declared, state["loaders"]))
    return state


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return value is None or type(value) in (torch.Tensor, np.ndarray, bool, int, float, str, bytes)


def _reads_from(loader: Any, model: Any) -> bool:
    """Return whether going back to a batch would read the model, such as its replay buffer.

    It would be read as it is now, and not as it was.
    """
    dataset = getattr(loader, "dataset", None)
    if not isinstance(dataset, IterableDataset) and not getattr(loader, "num_workers", 0):
        return False
    own = (*vars(model).values(), *model.modules())
    changing = {id(one) for one in own if one is not None and not isinstance(one, int | float | str | bytes | tuple)}
    return any(id(getattr(one, "__self__", one)) in changing for one in getattr(dataset, "__dict__", {}).values())
