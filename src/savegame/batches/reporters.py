"""What the workers of a loader tell the main process: their generators, and whether their datasets have changed."""

from __future__ import annotations

import multiprocessing
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from savegame.arrays import import_torch
from savegame.batches.contents import Contents, survey_of
from savegame.batches.generators import Generators, States

_PATIENCE_SECONDS = 10.0  # a worker that takes longer counts as changed, which only makes a resume slower


class Reporters:
    """Puts a reporter into each worker that `loader` will start. It sets the `saved` generators after the warm-ups."""

    def __init__(self, loader: Any, saved: dict[int, States], warm_ups: int) -> None:
        pipes = [multiprocessing.Pipe() for _ in range(loader.num_workers)]
        self._ends, self._has_changed = [ours for ours, _ in pipes], False
        reporter = _Reporter(loader.collate_fn, loader.worker_init_fn, [its for _, its in pipes], saved, warm_ups)
        loader.collate_fn, loader.worker_init_fn = reporter, reporter.start

    def any_change(self, iterator: Any) -> bool:
        """Ask the workers of this iterator. Once one has changed, the answer stays."""
        if not self._has_changed:
            for end in self._ends:
                end.send(None)
            self._has_changed = any(map(_answer, self._ends, iterator._workers))
        return self._has_changed


def _answer(end: Any, process: Any) -> bool:
    return end not in wait([end, process.sentinel], _PATIENCE_SECONDS) or bool(end.recv())


class _Reporter:
    """Stands in for the collate function, and sends the worker's generators along with each batch."""

    def __init__(
        self,
        collate: Callable[[Any], Any],
        set_up: Callable[[int], None],
        ends: list[Any],
        saved: dict[int, States],
        warm_ups: int,
    ) -> None:
        self._collate, self._set_up, self._ends, self._saved, self._warm_ups = collate, set_up, ends, saved, warm_ups
        self._made, self._has_changed = 0, False

    def start(self, worker: int) -> None:
        self._set_up(worker)
        self._parts = {"dataset": import_torch().utils.data.get_worker_info().dataset, "collate_fn": self._collate}
        self._lock = threading.Lock()
        self._start: Contents | None = None
        with suppress(Exception):  # as for an array on a GPU, which a forked process cannot read
            self._start = Contents(self._parts)
        threading.Thread(target=self._serve, args=[self._ends[worker]], daemon=True).start()

    def _after_first_batch(self) -> None:
        """Find the generators again, and look for changes.

        A dataset may make its generator when it is first read. And a cursor may have come round by the next look.
        """
        if self._start is not None:
            self._generators = Generators(self._start.survey, in_worker=True)
        if self._look():
            self._generators, self._has_changed = Generators(survey_of(self._parts), in_worker=True), False
            self._look()

    def _look(self) -> bool:
        with self._lock:
            try:
                self._has_changed = self._has_changed or not self._start or bool(self._start.changes(self._generators))
            except Exception:  # it is being changed right now
                self._has_changed = True
            return self._has_changed

    def _serve(self, end: Any) -> None:
        with suppress(EOFError, OSError):
            while True:
                end.recv()
                end.send(self._made > 0 and self._look())

    def __call__(self, samples: Any) -> tuple[Any, int, States]:
        batch = self._collate(samples)
        worker = import_torch().utils.data.get_worker_info()
        if not self._made:
            self._after_first_batch()
        self._made += 1
        if self._made == len(range(worker.id, self._warm_ups, worker.num_workers)):
            self._generators.write(self._saved.get(worker.id, {}))
        return batch, worker.id, self._generators.read()
