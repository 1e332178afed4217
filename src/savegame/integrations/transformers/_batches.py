"""Brings a Trainer's data loader back to the batch at which it stopped, random augmentation and masking included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import skip_first_batches
from torch.utils.data import IterableDataset

from savegame import inexact
from savegame.integrations import GlobalRandom
from savegame.integrations.transformers._workers import WorkerLoader, can_follow


class Batches:
    """An item that remembers what the global generators were when recent batches were fetched.

    The epoch's first fetch may draw the order of the data. And accelerate reads one batch ahead, so the batch that
    follows a save was made during the fetch before it. Repeating those two fetches rebuilds both. With workers, a
    `WorkerLoader` does that.
    """

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer, self._loader = trainer, loader
        self._draws: list[dict[str, Any]] = []  # at the epoch's first fetch, and at the latest if that is another
        self._after_resume: dict[str, Any] | None = None
        self._iterator: Iterator[Any] | None = None  # stands in for the Trainer's own in the resumed epoch
        self.has_other_workers = False  # than the run that was resumed
        self._workers: WorkerLoader | None = None
        if can_follow(loader) and not trainer.args.ignore_data_skip:
            self._workers = loader.base_dataloader = WorkerLoader(loader.base_dataloader)

    @property
    def is_exact(self) -> bool:
        """A stream is replayed from its epoch's start. That brings back its workers, unless they are older."""
        if self._trainer.args.ignore_data_skip:
            return False
        if self._workers is not None or not getattr(self._loader, "num_workers", 0):
            return True
        is_stream = isinstance(self._loader.dataset, IterableDataset)
        return is_stream and not self._loader.persistent_workers and getattr(self._loader, "in_order", True)

    def state_dict(self) -> dict[str, Any]:
        if self._workers is None:
            return {"draws": self._draws}
        place = self._workers.place()
        if place is None and self._draws:  # this epoch was resumed by accelerate's skipping, with other workers
            return {"draws": inexact(self._draws)}
        state: dict[str, Any] = {"draws": self._draws, "workers": place, "layout": self._layout()}
        if getattr(self._trainer, "_eval_dataloaders", None):  # starting these again draws from the global generator
            state["persistent_evaluation_workers"] = inexact(True)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._draws = state["draws"]
        self.has_other_workers = state.get("layout") != self._layout()
        if self._workers is not None and not self.has_other_workers and state["workers"]:
            self._workers.load_place(state["workers"])

    def _layout(self) -> list[Any] | None:
        """What decides which worker makes the batches of a step."""
        if self._workers is None:
            return None
        loader, args = self._workers.loader, self._trainer.args
        workers = [loader.num_workers, loader.prefetch_factor, loader.persistent_workers]
        return [*workers, len(loader.dataset), args.train_batch_size, args.gradient_accumulation_steps, args.world_size]

    def resumed(self) -> None:
        """The generators were just restored. The Trainer draws from them before it trains, so they are set again."""
        self._after_resume = GlobalRandom().state_dict()

    def begin_epoch(self) -> None:
        self._iterator = None
        if self._after_resume is None:
            self._draws = []

    def catch_up(self, fetch: Callable[[Iterator[Any], int], Any]) -> None:
        """Before a fetch. Does something only the first time after a resume."""
        generators, self._after_resume = self._after_resume, None
        if generators is None:
            return
        args = self._trainer.args
        accumulation = args.gradient_accumulation_steps
        epoch, done = divmod(self._trainer.state.global_step, self._steps_per_epoch())
        self._draws = [] if args.ignore_data_skip else self._draws[:done]
        if self._workers is not None and self._workers.place():
            self._workers.catch_up(in_mid_epoch=done > 0)
            self._iterator = iter(self._loader)
        elif self._draws:
            if hasattr(self._loader, "set_epoch"):
                self._loader.set_epoch(epoch)
            skip = getattr(self._trainer, "get_resumed_dataloader", skip_first_batches)
            self._iterator = iter(skip(self._loader, (done - len(self._draws)) * accumulation))
            for draw in self._draws:
                GlobalRandom().load_state_dict(draw)
                fetch(self._iterator, accumulation)
        GlobalRandom().load_state_dict(generators)

    def source(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Note that a fetch begins, and return where it is to read from."""
        self._draws = [*self._draws[:1], GlobalRandom().state_dict()]
        return iterator if self._iterator is None else self._iterator

    def _steps_per_epoch(self) -> int:
        try:
            batches = len(self._loader)
        except TypeError:  # a stream is one epoch, to the Trainer too
            return int(self._trainer.state.max_steps)
        return max(1, math.ceil(batches / self._trainer.args.gradient_accumulation_steps))
