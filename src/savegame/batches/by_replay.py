"""Goes back to a batch by loading the ones before it again: for streams, and loaders that iterate in their own way."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from savegame.batches.epochs import START_OVER, Epochs
from savegame.batches.workers import is_stock, iterate, shielded_copy
from savegame.errors import StateMismatchError
from savegame.loop.peers import own_rank
from savegame.state.global_random import generators_kept

_REDRAW_SECONDS = 0.1


class ByReplay(Epochs):
    """Persistent workers carry their state from epoch to epoch, so with those the replay begins at the first."""

    def __init__(self, loader: Any, set_epoch: Callable[[int], None]) -> None:
        super().__init__(loader, set_epoch)
        self._first_epoch = 0  # of the log
        self._given = 0  # batches since then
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
        if self._loader.persistent_workers and self._given:
            self._set_epoch(self.epoch)
        else:
            self._first_epoch, self._given = self.epoch, 0
            self._start_log()
        with self._log.call():
            self._iterate()

    def _next(self) -> Any:
        self._given += 1
        try:
            with self._log.call():
                return next(self._iterator)
        except StopIteration:
            self._given -= 1
            raise

    def _place(self) -> dict[str, Any]:
        return {"first_epoch": self._first_epoch, "given": self._given}

    def _close(self) -> None:
        if self._given and not is_stock(self._loader):  # accelerate wraps the loader that has the workers
            getattr(self._loader, "base_dataloader", self._loader)._iterator = None
        self._held.pop("iterator", None)
        self._copy, self._iterator, self._given = None, iter(()), 0

    def _return_to(self, state: dict[str, Any]) -> None:
        self._first_epoch, self._given = state["place"]["first_epoch"], state["place"]["given"]
        calls = self._repeat_log(self._first_epoch, state)
        with _progress_bar(self._given) as advance:
            for epoch in range(self._first_epoch, self.epoch + 1):
                if epoch != self._first_epoch:
                    self._set_epoch(epoch)
                next(calls)
                self._iterate()
                wanted = self.position if epoch == self.epoch else None
                found = self._drop(itertools.islice(calls, wanted), advance, "failed_batch" in state["gaps"])
        if found < self.position and not state["gaps"]:
            raise StateMismatchError(
                f"The DataLoader of a Batches had given {self.position} batches in epoch {self.epoch}, and now ends "
                f"after {found}. Give it the same data, {START_OVER}."
            )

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


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[], None]]:
    """It has no thread, because workers are forked while it shows."""
    with generators_kept():  # rich draws from Python's generator when it is imported
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True, quiet=own_rank() != 0)
    columns = ("savegame: replaying batches", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    task, drawn = bar.add_task("", total=total), time.monotonic()

    def advance() -> None:
        nonlocal drawn
        bar.advance(task)
        if time.monotonic() - drawn > _REDRAW_SECONDS:
            drawn = time.monotonic()
            with generators_kept():
                bar.refresh()

    if not console.is_terminal:  # a log file gets the bar only once it is complete
        console.print(f"savegame: replaying {total} batches to find the loader's place", highlight=False)
    with bar:
        yield advance
