"""Goes back to a batch by running the sampler again. It loads the batches before it only for workers that remember."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from savegame.arrays import import_torch
from savegame.batches import draws, gaps
from savegame.batches.epochs import Epochs
from savegame.batches.feed import Feed, is_lazy
from savegame.batches.files import OpenFiles
from savegame.batches.generators import Generators, States, set_state, state_of
from savegame.batches.progress import progress_bar
from savegame.batches.reporters import Reporters
from savegame.batches.rewinds import Rewind
from savegame.batches.sizes import Sizes
from savegame.batches.workers import is_stock, iterate, shielded_copy
from savegame.errors import StateMismatchError


def can_skip(loader: Any) -> bool:
    """Return whether each batch is made from one entry of the sampler.

    That may not hold for a subclass that iterates in its own way.
    """
    return is_stock(loader) and not isinstance(loader.dataset, import_torch().utils.data.IterableDataset)


class ByIndex(Epochs):
    """Reads through a shallow copy of the loader, whose sampler and collate function report here."""

    def __init__(self, loader: Any, *, sets_epochs: bool, bare: OpenFiles | None = None) -> None:
        super().__init__(loader, sets_epochs=sets_epochs, bare=bare)
        self._sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self._sampler_name)
        self._copy: Any = None
        self._feed = Feed(self._sampler, self._log)
        self._workers: dict[int, States] = {}  # each worker's generators after the latest batch that it has given
        self._seed_source = b""  # the state of the generator from which the workers' seed was drawn
        self._inherited: States = {}  # the generators that the workers got with the dataset
        self._reporters: Reporters | None = None
        self._earlier: list[dict[str, Any]] | None = []  # the epochs that the workers have been through, if kept
        self._sizes = Sizes(loader if bare else None)

    def _is_resized(self) -> bool:
        return not self._sizes.are_followed and super()._is_resized()

    def _follow_training(self) -> None:
        """Note the parts anew if a lazy sampler has yet to begin.

        It reads its attributes only when it is first asked for an index.
        """
        if self._is_bare and not (self.position or self._loader.num_workers) and is_lazy(self._sampler):
            self._note_parts()

    def _dataset_size(self) -> int | None:
        return len(self._loader.dataset) if hasattr(self._loader.dataset, "__len__") else None

    def _runs_users_code(self) -> bool:
        return not (self._is_watched and self._has_torchs_samplers())

    def _beyond_samplers(self) -> list[Any]:
        return []

    def _is_spent(self) -> bool:
        return self._feed.ends_at(self.position) and not self._loader.persistent_workers

    def _new_copy(self, saved: dict[int, States], warm_ups: int = 0) -> Any:
        loader = shielded_copy(self._loader)
        self._reporters = Reporters(loader, saved, warm_ups) if loader.num_workers else None
        return loader

    def _iterate(self) -> None:
        vars(self._copy)[self._sampler_name] = self._feed  # a loader refuses to have it assigned
        self._iterator = iterate(self._copy)

    def _open(self) -> None:
        if self._loader.persistent_workers and self._copy is not None:
            self._drain()
            self._keep_epoch()
            lasting = {name: one for name, one in self._gaps.items() if name == "failed_batch"}
            self._start_log()
            self._gaps |= lasting
            self._feed.restart(self._log)
        else:
            self._start_log()
            self._workers, self._earlier = {}, []
            self._feed = Feed(self._sampler, self._log, self._before_workers)
            self._copy = self._new_copy({})
        self._sizes.begin()
        self._iterate()

    def _before_workers(self) -> None:
        """Note what the workers will start from. Their seed is the next thing that torch draws."""
        self._seed_source = state_of(self._loader.generator or import_torch().default_generator)
        if self._loader.num_workers:
            self._start = self._dataset_contents()
            self._inherited = Generators(self._start.survey).read_own()

    def _workers_remember(self) -> bool:
        return self._reporters is not None and not self._is_spent() and self._reporters.any_change(self._iterator)

    def _keep_epoch(self) -> None:
        """Keep what it takes to repeat this epoch, if the workers carry something over from it and it can be."""
        if self._earlier is None:
            return
        epoch = {"attributes": self._changes, "draws": bytes(self._log.notes), "place": self._calls()}
        self._earlier = [*self._earlier, epoch]
        is_small = sum(len(one["draws"]) for one in self._earlier) < draws.MAX_BYTES
        is_steady = self._size == self._dataset_size() and not (self._order and self._order.changes())
        if not (is_small and is_steady and self._workers_remember()):
            self._earlier = None

    def _drain(self) -> None:
        """Take and drop the batches that the workers were asked for.

        If the epoch is left early, they still make those, and their draws last.
        """
        self._feed.stop()
        while True:
            try:
                self._next()
            except StopIteration:
                return
            except Exception:  # the bare loader drops it unseen
                self._gaps["failed_batch"] = gaps.FAILED_BATCH
                return

    def _next(self) -> Any:
        self._sizes.note(self._log.calls)
        if not self._loader.num_workers:
            self._follow_training()
            return next(self._iterator)
        batch, worker, generators = next(self._iterator)
        self._workers[worker] = generators
        return batch

    def _calls(self) -> dict[str, Any]:
        calls = {"starts": self._feed.starts, "calls": self._log.calls, "checksum": self._feed.checksum}
        return calls | ({"sizes": dict(self._sizes.by_call)} if self._sizes.are_followed else {})

    def _place(self) -> dict[str, Any]:
        self._follow_training()
        self._gaps |= self._files.gaps()
        replays = self._workers_remember()
        if replays and self._earlier is None:
            self._gaps["workers_changed"] = gaps.WORKERS_CHANGED
        return {
            **self._calls(),
            "seed_source": self._seed_source,
            "inherited": self._inherited,
            "workers": dict(self._workers),
            "replays": replays and self._earlier is not None,
            "earlier": self._earlier,
        }

    def _close(self) -> None:
        self._copy, self._iterator, self._workers, self._reporters = None, iter(()), {}, None

    def _return_to(self, state: dict[str, Any], dataset: Rewind | None) -> None:
        place = state["place"]
        self._workers, self._seed_source = dict(place["workers"]), place["seed_source"]
        self._inherited, self._earlier = place.get("inherited", {}), place.get("earlier")
        self._feed = Feed(self._sampler, self._log)
        if place.get("replays") and "out_of_order" not in state["gaps"]:
            self._replay(state, dataset)
            return
        latest, in_flight = self._repeat_sampler(self.epoch, state, keep=1)
        latest = latest or in_flight[:1]  # persistent workers have generators from before this epoch's first batch
        warm_ups = self._warm_ups(state) if latest and not self._is_spent() else 0
        self._feed.first.extend(latest * warm_ups + in_flight)
        self._start_again(dataset, dict(self._workers), warm_ups)
        self._drop(warm_ups, lambda: None)

    def _replay(self, state: dict[str, Any], dataset: Rewind | None) -> None:
        """Have new workers load all that the saved ones had, in the same turns."""
        epochs = [*(self._earlier or ()), state]
        total = self.position + sum(one["place"]["calls"] - one["place"]["starts"] - 1 for one in epochs[:-1])
        with progress_bar(total) as advance:
            for number, epoch in enumerate(epochs, self.epoch + 1 - len(epochs)):
                self._attributes.go_to(epoch["attributes"])
                given, rest = self._repeat_sampler(number, epoch)
                self._feed.first.extend(given + rest)
                if epoch is not state:
                    self._feed.stop()
                if epoch is epochs[0]:
                    self._start_again(dataset, {}, 0)
                else:
                    self._iterate()
                self._drop(len(given if epoch is state else given + rest), advance)

    def _repeat_sampler(
        self, number: int, epoch: dict[str, Any], keep: int | None = None
    ) -> tuple[list[Any], list[Any]]:
        """Return the last `keep` indices up to the position, and those that had been handed to workers beyond it."""
        place, calls = epoch["place"], self._repeat_log(number, epoch)
        self._feed.restart(self._log)
        with self._sizes.again(itertools.islice(calls, place["calls"]), place.get("sizes", {})) as calls:
            indices = self._feed.again(calls, place["starts"])
            given, rest = list(deque(itertools.islice(indices, self.position), maxlen=keep)), list(indices)
        if self._feed.checksum != place["checksum"] and not self._gaps:
            raise StateMismatchError(
                f"The DataLoader's sampler does not repeat the {self.position} batches that it gave in epoch "
                f"{self.epoch}: it or the dataset has changed, or it depends on something that training changes. "
                f"Set them up as they were{self._or_start_over()}."
            )
        self._log.watch(self._find_generators())  # before a warm-up draws from them
        return given, rest

    def _start_again(self, dataset: Rewind | None, saved: dict[int, States], warm_ups: int) -> None:
        self._copy = self._new_copy(saved, warm_ups)
        self._copy.generator = import_torch().Generator(getattr(self._loader.generator, "device", "cpu"))
        set_state(self._copy.generator, self._seed_source)
        if not self._loader.num_workers:
            self._iterate()
            return
        if dataset is not None:
            if self._order is not None:  # it may have been rewound with the samplers
                dataset.undo()
            dataset.apply()
        self._start = self._dataset_contents()
        generators = Generators(self._start.survey)
        restored = generators.read_own()
        generators.write(self._inherited)
        try:
            self._iterate()
        finally:
            generators.write(restored)

    def _drop(self, count: int, advance: Callable[[], None]) -> None:
        for _ in range(count):
            with suppress(*[Exception] * bool(self._gaps)):
                next(self._iterator)
            advance()

    def _warm_ups(self, state: dict[str, Any]) -> int:
        """Return how many batches to load and drop.

        One makes the generators that a dataset creates on first use, so that they can be set. And as workers take
        turns, the number decides which of them makes the next batch.
        """
        workers = int(self._loader.num_workers)
        if not workers:
            found = self._find_generators()
            return int(not self._is_watched and not all(name in found for name in state["generators"]))
        if "out_of_order" in state["gaps"]:
            return 0
        if len(self._workers) <= self.position < workers:  # the others have made nothing yet
            return self.position
        return workers + self.position % workers
