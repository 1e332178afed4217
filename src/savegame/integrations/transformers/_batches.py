"""Brings a Trainer's data loader back to the batch at which it stopped, random augmentation and masking included."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import IterableDataset

from savegame import Batches, StateMismatchError, inexact
from savegame.integrations import GlobalRandom, epochs_of


class TrainingBatches:
    """An item with the Trainer's place in its data. A *fetch* takes the batches of one step.

    A stock loader that reads by index gets a stand-in, which knows its own position. Any other goes back by skipping,
    and so does one whose layout was edited. For that, the *draws* are the global generators at three fetches, which are
    then repeated. The epoch's first may draw the order of the data. Each of the latest two reads one batch ahead, so
    together they give the latest's batches again, which are compared, and make the batch that follows.
    """

    checks_its_settings = True

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer, self._loader = trainer, loader
        self._epoch = self._fetches = 0  # the fetches are those of this epoch
        self._loaded: dict[str, Any] = {}
        self._draws: list[dict[str, Any]] = []
        self._latest: list[Any] = []  # what the latest fetch gave, if there is no stand-in to check the order
        self._after_resume: dict[str, Any] | None = None  # the global generators, until the first fetch
        self._iterator: Iterator[Any] | None = None  # takes the place of the Trainer's own in the resumed epoch
        self._has_workers = bool(getattr(loader, "num_workers", 0))
        self.has_other_workers = False  # than the run that was resumed
        self._stand_in: Any = None
        if _reads_by_index(loader) and not trainer.args.ignore_data_skip:
            self._put_stand_in()

    def _put_stand_in(self) -> None:
        loader = self._loader
        self._stand_in = loader.base_dataloader = Batches.stand_in(loader.base_dataloader, is_read_ahead=True)

    @property
    def is_exact(self) -> bool:
        """Whether it can go back. Replaying a stream brings back its workers, unless they are older than the epoch."""
        if self._trainer.args.ignore_data_skip:
            return False
        if self._stand_in is not None or not self._has_workers:
            return True
        is_stream = isinstance(self._loader.dataset, IterableDataset)
        return is_stream and not self._loader.persistent_workers and getattr(self._loader, "in_order", True)

    def state_dict(self) -> dict[str, Any]:
        epoch = {"number": self._epoch, "fetches": self._fetches, "length": self._epoch_length()}
        state: dict[str, Any] = {"draws": self._draws, "epoch": epoch}
        if self._stand_in is None:
            return {**state, "latest": _digest(self._latest)}
        place = self._stand_in.place()
        if place is None and self._draws:  # this epoch was resumed by skipping
            return {**state, "draws": inexact(self._draws)} if self._has_workers else state
        state |= {"workers": place, "layout": self._layout(), "ahead": self._digest_ahead()}
        if getattr(self._trainer, "_eval_dataloaders", None):  # starting these again draws from the global generator
            state["persistent_evaluation_workers"] = inexact(True)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._draws, self._loaded = state["draws"], state
        layout = state.get("layout")
        if layout != self._layout():
            self.has_other_workers = bool(layout and layout[0]) or (self._has_workers and self._stand_in is not None)
        elif layout and state["workers"]:
            self._stand_in.load_place(state["workers"])

    def _digest_ahead(self) -> str:
        return _digest(list(_values_in(self._stand_in.latest)))

    def _layout(self) -> list[Any] | None:
        """Return what decides which batches a step gets, and which worker makes them."""
        if self._stand_in is None:
            return None
        loader, args = self._stand_in.loader, self._trainer.args
        workers = [loader.num_workers, loader.prefetch_factor, loader.persistent_workers]
        return [*workers, len(loader.dataset), args.train_batch_size, args.gradient_accumulation_steps, args.world_size]

    def _epoch_length(self) -> int | None:
        """Return the steps of an epoch, or None for a stream."""
        try:
            return max(1, math.ceil(len(self._loader) / self._trainer.args.gradient_accumulation_steps))
        except TypeError:
            return None

    def begin(self, *, has_resumed: bool, has_other_ranks: bool) -> int:
        """Return the step from which the Trainer has to plan its epochs.

        It takes every epoch to be whole, and that of a stream to last for `max_steps`. After one that was shorter,
        the result is beyond the true step.
        """
        state, saved = self._trainer.state, self._loaded.get("epoch")
        length = self._epoch_length() or state.max_steps
        step: int = state.global_step
        if has_other_ranks:  # a fetch is a collective operation, which a new rank could not repeat
            self._draws = []
        elif saved and saved["length"] == self._epoch_length():
            step = saved["number"] * length + min(saved["fetches"], length)
        self._epoch, self._fetches = divmod(step, length)
        if self._trainer.args.ignore_data_skip:
            self._fetches = 0
        if has_resumed:  # the Trainer draws from the generators before it trains, so they are set again
            self._after_resume = GlobalRandom().state_dict()
        return step

    def end_epoch(self) -> None:
        self._epoch, self._fetches, self._draws, self._iterator = self._epoch + 1, 0, [], None

    def catch_up(self, fetch: Callable[[Iterator[Any], int], Any]) -> bool:
        """Go back to the saved batch at the first fetch after a resume. Return False if the data has another order."""
        generators, self._after_resume = self._after_resume, None
        if generators is None:
            return True
        self._draws = self._draws[: self._fetches]
        has_place = self._stand_in is not None and self._stand_in.place() is not None
        is_same = not has_place or self._return_to_place()
        if self._draws and self._iterator is None:
            self._skip_and_repeat(fetch)
            is_same &= self._loaded.get("latest") in (None, _digest(self._latest))
        GlobalRandom().load_state_dict(generators)
        return is_same

    def _return_to_place(self) -> bool:
        try:
            self._stand_in.fetch_again(in_mid_epoch=self._fetches > 0)
        except StateMismatchError:  # the script has edited the sampler
            self._put_stand_in()
            return False
        self._iterator = iter(self._loader)
        return not self._fetches or self._loaded.get("ahead") in (None, self._digest_ahead())

    def _skip_and_repeat(self, fetch: Callable[[Iterator[Any], int], Any]) -> None:
        accumulation = self._trainer.args.gradient_accumulation_steps
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(self._epoch)
        skip = getattr(self._trainer, "get_resumed_dataloader", skip_first_batches)
        self._iterator = iter(skip(self._loader, (self._fetches - len(self._draws)) * accumulation))
        for draw in self._draws:
            GlobalRandom().load_state_dict(draw)
            self._note(fetch(self._iterator, accumulation))

    def fetch(self, fetch: Callable[[Iterator[Any]], Any], iterator: Iterator[Any]) -> Any:
        """Make a fetch that the Trainer would make from `iterator`."""
        self._fetches += 1
        self._draws = [*self._draws[:1], *self._draws[1:][-1:], GlobalRandom().state_dict()]
        return self._note(fetch(iterator if self._iterator is None else self._iterator))

    def _note(self, fetched: Any) -> Any:
        if self._stand_in is None:
            self._latest = list(_values_in(fetched))
        return fetched


def _values_in(batch: Any) -> Iterator[Any]:
    """Yield the numbers and texts, and a copy of each tensor, which training may write to."""
    if isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _values_in(part)
    elif type(batch) is torch.Tensor and batch.layout is torch.strided:
        yield batch.detach().clone(memory_format=torch.contiguous_format)
    elif isinstance(batch, int | float | str):
        yield batch


def _digest(values: list[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        is_tensor = torch.is_tensor(value)
        digest.update(value.cpu().flatten().view(torch.uint8).numpy() if is_tensor else ascii(value).encode())
    return digest.hexdigest()


def _reads_by_index(loader: Any) -> bool:
    """Return True for accelerate's usual wrapper, around a stock loader with a sized dataset."""
    if type(loader) is not DataLoaderShard:
        return False
    inner = getattr(loader.base_dataloader, "loader", loader.base_dataloader)  # it may have a stand-in already
    return hasattr(inner.dataset, "__len__") and epochs_of(inner) is not None
