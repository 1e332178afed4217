"""Goes back to a batch by loading the ones before it again: for streams, and loaders that iterate in their own way."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from savegame.batches import gaps
from savegame.batches.authors import Authors
from savegame.batches.contents import Contents, ObjectChange
from savegame.batches.epochs import Epochs
from savegame.batches.feed import is_lazy
from savegame.batches.files import OpenFiles
from savegame.batches.progress import progress_bar
from savegame.batches.rewinds import Rewind
from savegame.batches.workers import is_stock, iterate, shielded_copy
from savegame.errors import StateMismatchError


class ByReplay(Epochs):
    """Persistent workers carry their state from epoch to epoch, so with those the replay begins at the first."""

    def __init__(self, loader: Any, *, sets_epochs: bool, bare: OpenFiles | None = None) -> None:
        super().__init__(loader, sets_epochs=sets_epochs, bare=bare)
        self._authors: Authors | None = None  # only without workers, where the stream changes the dataset itself
        self._first_epoch = 0  # of the log
        self._given = 0  # batches since then
        self._later: list[dict[str, Any]] = []  # a bare loader's epochs since: each one's first call, and attributes
        self._copy: Any = None
        # Kept out of any garbage cycle that this is part of, where torch would wait five seconds for each worker.
        self._held: dict[str, Any] = {"loader": loader}
        weakref.finalize(self, self._held.clear)

    def _iterate(self) -> None:
        if not is_stock(self._loader):
            self._iterator = self._held["iterator"] = iter(self._loader)
            return
        if self._copy is None or not self._loader.persistent_workers:
            self._copy = shielded_copy(self._loader)
        self._iterator = iterate(self._copy)

    def _open(self) -> None:
        if self._loader.persistent_workers and self._is_bare and self.epoch:
            attributes, lost = self._attributes.changes()
            self._later = [*self._later, {"call": self._log.calls, "attributes": attributes}]
            self._gaps |= dict.fromkeys(map(gaps.name_of, lost), gaps.NOT_STORED)
        elif self._loader.persistent_workers and self._given:
            self._tell_dataset(self.epoch)
            self._tell_samplers(self.epoch)
        else:
            self._first_epoch, self._given = self.epoch, 0
            self._start_log()
            self._start, self._authors = self._contents_at_start(), None
        with self._log.call():
            self._iterate()
        if self._is_bare:
            self._learn_authors()

    def _is_waiting(self) -> bool:
        """Return whether none of the stream's code has run in this epoch."""
        return not (self.position or self._loader.num_workers) and is_lazy(self._loader.dataset)

    def _before_first_batch(self) -> None:
        """Allow for what training may have done since the epoch began.

        If it left the dataset alone, this batch tells the authors.
        """
        if self._is_waiting():
            self._start = self._dataset_contents()
        elif self._start is not None and self._authors is not None and not self._to_rewind(self._start)[1]:
            self._authors = None

    def _next(self) -> Any:
        if self._is_bare and not self.position:
            self._before_first_batch()
        self._given += 1
        if self._authors is not None:
            self._authors.before_batch()
        try:
            with self._log.call():
                return next(self._iterator)
        except StopIteration:
            self._given -= 1
            raise
        finally:
            if self._authors is not None:
                self._authors.after_batch()
            else:
                self._learn_authors()

    def _contents_at_start(self) -> Contents | None:
        """Return the dataset's contents at the start of an epoch, or None if they are not to be taken now.

        A framework runs its hooks between an epoch's start and its first batch, which would pass for the stream.
        """
        if self._is_bare:
            return None if self._is_waiting() else self._dataset_contents()
        return self._dataset_contents() if self._sets_epochs or self._loader.num_workers else None

    def _learn_authors(self) -> None:
        """Learn what the stream itself changes. So far, only the stream has run since the start."""
        if self._start is not None and not self._loader.num_workers:
            self._authors = Authors(self._start)

    def _to_rewind(self, start: Contents) -> tuple[list[ObjectChange], dict[str, str]]:
        if self._loader.num_workers:
            return super()._to_rewind(start)
        own, foreign = (self._authors or Authors(start)).sort(start.changes())
        return own, {start.gap_name(change): gaps.BY_TRAINING for change in foreign}

    def _place(self) -> dict[str, Any]:
        place = {"first_epoch": self._first_epoch, "given": self._given}
        return {**place, "later": self._later} if self._is_bare else place

    def _close(self) -> None:
        if self._given and not is_stock(self._loader):  # accelerate wraps the loader that has the workers
            getattr(self._loader, "base_dataloader", self._loader)._iterator = None
        self._held.pop("iterator", None)
        self._copy, self._iterator, self._given = None, iter(()), 0

    def _return_to(self, state: dict[str, Any], dataset: Rewind | None) -> None:
        self._first_epoch, self._given = state["place"]["first_epoch"], state["place"]["given"]
        self._later = state["place"].get("later", [])
        ends = (one["call"] for one in self._later)
        if dataset is not None:
            dataset.apply()
        self._start = self._contents_at_start()
        calls = self._repeat_log(self._first_epoch, state)
        with progress_bar(self._given) as advance:
            for epoch in range(self._first_epoch, self.epoch + 1):
                if epoch != self._first_epoch:
                    self._tell_samplers(epoch)
                    if self._later:
                        self._attributes.go_to(self._later[epoch - self._first_epoch - 1]["attributes"])
                next(calls)
                self._iterate()
                end = next(ends, None)  # the script may have left an epoch early
                wanted = self.position if epoch == self.epoch else end and end - self._log.calls
                found = self._drop(itertools.islice(calls, wanted), advance, bool(state["gaps"]))
        self._authors = None
        self._learn_authors()
        if found < self.position and (self._is_bare or not state["gaps"]):
            raise StateMismatchError(
                f"The DataLoader had given {self.position} batches in epoch {self.epoch}, and now ends "
                f"after {found}. Give it the same data{self._or_start_over()}."
            )

    def _go_forward(self, dataset: Rewind) -> list[str]:
        """Leave the dataset as it was restored, and return the labels of what is not.

        A stream in this process may still hold what it has made again, so that stays if it is as it was saved.
        """
        if self._loader.num_workers:
            return super()._go_forward(dataset)
        if not self._is_watched:
            return []
        if not self._gaps:
            return dataset.differences()
        return dataset.undo()

    def _drop(self, calls: Iterator[None], advance: Callable[[], None], may_fail: bool) -> int:
        """Load a batch for each call, up to the epoch's end, and count them."""
        count, end = 0, object()
        for _ in calls:
            with suppress(*[Exception] * may_fail):
                if next(self._iterator, end) is end:
                    break
            count += 1
            advance()
        return count
