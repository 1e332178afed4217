"""Goes back to a batch by running the sampler again, without loading the batches before it."""

from __future__ import annotations

import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from savegame.arrays import import_torch
from savegame.batches.attributes import samplers_of
from savegame.batches.draws import DrawLog
from savegame.batches.epochs import START_OVER, Epochs
from savegame.batches.generators import Generators, States, set_state, state_of
from savegame.batches.workers import is_stock, iterate, shielded_copy
from savegame.errors import StateMismatchError

_END = object()


def can_skip(loader: Any) -> bool:
    """Whether each batch is made from one entry of the sampler. A subclass that iterates in its own way may not."""
    return is_stock(loader) and not isinstance(loader.dataset, import_torch().utils.data.IterableDataset)


class ByIndex(Epochs):
    """Reads through a shallow copy of the loader, whose sampler and collate function report here."""

    def __init__(self, loader: Any, set_epoch: Callable[[int], None]) -> None:
        super().__init__(loader, set_epoch)
        self._sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self._sampler_name)
        self._copy: Any = None
        self._feed = _Feed(self._sampler, self._log)
        self._workers: dict[int, States] = {}  # each worker's generators after the latest batch that it has given
        self._seed_source = b""  # the state of the generator from which the workers' seed was drawn

    def _dataset_size(self) -> int | None:
        return len(self._loader.dataset) if hasattr(self._loader.dataset, "__len__") else None

    def _new_copy(self, warm_ups: int = 0) -> Any:
        loader = shielded_copy(self._loader)
        if loader.num_workers:
            loader.collate_fn = _Collate(loader.collate_fn, dict(self._workers), warm_ups)
        return loader

    def _iterate(self) -> None:
        vars(self._copy)[self._sampler_name] = self._feed  # a loader refuses to have it assigned
        self._iterator = iterate(self._copy)

    def _open(self) -> None:
        keeps_workers = self._loader.persistent_workers and self._copy is not None
        if keeps_workers:
            self._drain()
        lasting = self._gaps & {"failed_batch"} if keeps_workers else set()
        self._start_log()
        self._gaps |= lasting
        if keeps_workers:
            self._feed.restart(self._log)
            self._iterate()
            return
        self._workers = {}
        self._feed = _Feed(self._sampler, self._log, self._loader.generator or import_torch().default_generator)
        self._copy = self._new_copy()
        self._iterate()
        self._seed_source = self._feed.seed_source

    def _drain(self) -> None:
        """If the epoch is left early, the workers still make the batches that were asked for, and their draws last."""
        self._feed.stop()
        while True:
            try:
                self._next()
            except StopIteration:
                return
            except Exception:  # the bare loader drops it unseen
                self._gaps.add("failed_batch")
                return

    def _next(self) -> Any:
        if not self._loader.num_workers:
            return next(self._iterator)
        batch, worker, generators = next(self._iterator)
        self._workers[worker] = generators
        return batch

    def _place(self) -> dict[str, Any]:
        return {
            "starts": self._feed.starts,
            "calls": self._log.calls,
            "checksum": self._feed.checksum,
            "seed_source": self._seed_source,
            "workers": dict(self._workers),
        }

    def _close(self) -> None:
        self._copy, self._iterator, self._workers = None, iter(()), {}

    def _return_to(self, state: dict[str, Any]) -> None:
        place, torch = state["place"], import_torch()
        self._workers, self._seed_source = dict(place["workers"]), place["seed_source"]
        calls = self._repeat_log(self.epoch, state)
        self._feed = _Feed(self._sampler, self._log)
        indices = self._feed.again(itertools.islice(calls, place["calls"]), place["starts"])
        latest = list(deque(itertools.islice(indices, self.position), maxlen=1))
        in_flight = list(indices)  # handed to workers before the save
        if self._feed.checksum != place["checksum"] and not state["gaps"]:
            raise StateMismatchError(
                f"The sampler of a Batches does not repeat the {self.position} batches that it gave in epoch "
                f"{self.epoch}: it or the dataset has changed, or it depends on something that training changes. "
                f"Set them up as they were, {START_OVER}."
            )
        self._log.watch(self._find_generators())  # before the warm-up draws from them
        warm_ups = self._warm_ups(state) if latest else 0
        self._feed.first.extend(latest * warm_ups + in_flight)
        self._copy = self._new_copy(warm_ups)
        self._copy.generator = torch.Generator(getattr(self._loader.generator, "device", "cpu"))
        set_state(self._copy.generator, self._seed_source)
        self._iterate()
        for _ in range(warm_ups):
            with suppress(*[Exception] * ("failed_batch" in state["gaps"])):
                next(self._iterator)

    def _warm_ups(self, state: dict[str, Any]) -> int:
        """How many batches to load and drop.

        One makes the generators that a dataset creates on first use, so that they can be set. And as workers take
        turns, the number decides which of them makes the next batch.
        """
        workers = int(self._loader.num_workers)
        if not workers:
            found = self._find_generators()
            return int(not all(name in found for name in state["generators"]))
        if "out_of_order" in state["gaps"]:
            return 0
        if len(self._workers) <= self.position < workers:  # the others have made nothing yet
            return self.position
        return workers + self.position % workers


class _Feed:
    """Stands in for the sampler, and logs the calls to it. `seeds` is the generator that seeds the workers."""

    def __init__(self, sampler: Iterable[Any], log: DrawLog, seeds: Any = None) -> None:
        self.first: deque[Any] = deque()  # to be given before anything more is asked of the sampler
        self.seed_source = b""
        self._sampler = sampler
        self._seeds = seeds
        self._is_torchs = all(
            type(one).__module__.startswith("torch.utils.data.") for one in (sampler, *samplers_of(sampler).values())
        )
        self.restart(log)

    def restart(self, log: DrawLog) -> None:
        self.starts = 0  # torch starts the sampler twice when it starts workers
        self.checksum = 0
        self._log = log
        self._indices: Iterator[Any] | None = None
        self._is_repeated = False

    def stop(self) -> None:
        self._indices = None

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> _Feed:
        if self._is_repeated:
            return self
        with self._log.call():
            self._indices = iter(self._sampler)
        self.starts += 1
        if self._seeds is not None and not self.seed_source:  # the seed is the next thing that torch draws
            self.seed_source = state_of(self._seeds)
        return self

    def __next__(self) -> Any:
        if self.first:
            return self.first.popleft()
        if self._indices is None:
            raise StopIteration
        with self._log.call(torch_only=self._is_torchs):
            index = self._take()
        if index is _END:
            raise StopIteration
        return index

    def _take(self) -> Any:
        index = next(self._indices or iter(()), _END)
        if index is _END:
            self._indices = None
            return index
        with suppress(TypeError, ValueError):  # an index can be anything that the dataset takes
            if (numbers := np.asarray(index)).dtype != object:
                self.checksum = zlib.crc32(numbers.tobytes(), self.checksum)
        return index

    def again(self, calls: Iterator[None], starts: int) -> Iterator[Any]:
        self.starts, self._is_repeated = starts, True
        for _ in itertools.islice(calls, starts):
            self._indices = iter(self._sampler)
        for _ in calls:
            if (index := self._take()) is not _END:
                yield index


class _Collate:
    """Runs in each worker. Sends its generators along with each batch, and sets them after its last warm-up."""

    def __init__(self, collate: Callable[[Any], Any], saved: dict[int, States], warm_ups: int) -> None:
        self._collate, self._saved, self._warm_ups = collate, saved, warm_ups
        self._generators: Generators | None = None
        self._made = 0

    def __call__(self, samples: Any) -> tuple[Any, int, States]:
        batch = self._collate(samples)
        worker = import_torch().utils.data.get_worker_info()
        if self._generators is None:
            self._generators = Generators({"dataset": worker.dataset, "collate_fn": self._collate}, in_worker=True)
        self._made += 1
        if self._made == len(range(worker.id, self._warm_ups, worker.num_workers)):
            self._generators.write(self._saved.get(worker.id, {}))
        return batch, worker.id, self._generators.read()
