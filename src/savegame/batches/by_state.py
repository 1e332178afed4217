"""Goes back to a batch of an *endless* stream: one whose `__iter__` is `while True: yield ...` and carries no variable.

Such a stream has no place apart from its dataset and the generators, so nothing is replayed. That suits a replay
buffer, whose past cannot be repeated. Without workers the census restores it all. With workers a save waits for the
batches that were asked for, and stores those with each worker's state.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from savegame.arrays import import_torch
from savegame.batches import gaps
from savegame.batches.epochs import Epochs
from savegame.batches.feed import is_lazy
from savegame.batches.files import OpenFiles
from savegame.batches.generators import set_state, state_of
from savegame.batches.keepers import Keepers
from savegame.batches.rewinds import Rewind
from savegame.batches.workers import iterate, shielded_copy
from savegame.state.objects import bytecode

_IDLE = ("NOP", "RESUME", "POP_TOP", "GEN_START", "RETURN_GENERATOR", "COPY_FREE_VARS", "MAKE_CELL", "EXTENDED_ARG")


def is_endless(dataset: Any) -> bool:
    is_stream = isinstance(dataset, import_torch().utils.data.IterableDataset)
    return is_stream and is_lazy(dataset) and _begins_anew(type(dataset).__iter__.__code__)


@functools.cache
def _begins_anew(code: types.CodeType) -> bool:
    """Return True if a generator goes back to its very beginning after its only `yield`, and never returns."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IDLE]
    yields = [at for at, step in enumerate(steps) if step.opname.startswith("YIELD")]
    if len(yields) != 1 or any(step.opname.startswith("RETURN") for step in steps):
        return False
    suspended, jump = steps[yields[0] : yields[0] + 2]
    if jump.opname not in ("JUMP_BACKWARD", "JUMP_ABSOLUTE") or jump.argval > steps[0].offset:
        return False
    live, assigned, _ = bytecode.ahead_of(code, suspended.offset)
    return live.isdisjoint(assigned)


class _Gate:
    """Stands in for the sampler. While it is shut, torch asks the workers for no further batch."""

    def __init__(self, sampler: Any) -> None:
        self.is_open, self._index = True, next(iter(sampler))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self.is_open:
            raise StopIteration
        return self._index


class ByState(Epochs):
    """It is only for bare loaders, since it relies on the census."""

    _iterator: Any

    def __init__(self, loader: Any, *, sets_epochs: bool, bare: OpenFiles) -> None:
        super().__init__(loader, sets_epochs=sets_epochs, bare=bare)
        self._gate = _Gate(loader._index_sampler)
        self._ahead: deque[Any] = deque()  # batches that a save has taken from the workers
        self._failure: Exception | None = None  # what came after those
        self._copy: Any = None
        self._keepers: Keepers | None = None
        self._seed_source = b""  # the state of the generator from which the workers' seed was drawn

    def _runs_users_code(self) -> bool:
        return False

    def _new_copy(self, saved: list[Any] | None) -> None:
        self._copy = shielded_copy(self._loader)
        if self._loader.num_workers:
            vars(self._copy)["sampler" if self._loader.batch_sampler is None else "batch_sampler"] = self._gate
            self._start, self._keepers = self._dataset_contents(), Keepers(self._copy, saved)

    def _open(self) -> None:
        self._ahead.clear()
        self._failure = None
        if self._copy is None:
            self._seed_source = state_of(self._loader.generator or import_torch().default_generator)
            self._new_copy(None)
        self._iterator = iterate(self._copy)

    def _next(self) -> Any:
        if self._ahead:
            self._iterator._try_put_index()  # as torch does whenever it gives a batch
            return self._ahead.popleft()
        if (failure := self._failure) is not None:
            self._failure = None
            self._iterator._try_put_index()
            raise failure
        return next(self._iterator)

    def _take_ahead(self) -> None:
        """Wait for the batches that were asked for, after which the workers are idle."""
        asked = self._loader.prefetch_factor * self._loader.num_workers
        self._gate.is_open = False
        try:
            for batch in itertools.islice(self._iterator, asked - len(self._ahead)):
                self._ahead.append(batch)
        except Exception as error:  # the script gets it in its turn
            self._failure, self._gaps["failed_batch"] = error, gaps.FAILED_BATCH
        finally:
            self._gate.is_open = True

    def _place(self) -> dict[str, Any]:
        self._gaps |= self._files.gaps()
        if self._keepers is None:
            return {}
        if "failed_batch" not in self._gaps:
            self._take_ahead()
        workers, lost = self._keepers.states(self._iterator)
        self._gaps |= lost
        return {"seed_source": self._seed_source, "ahead": list(self._ahead), "workers": workers}

    def _close(self) -> None:
        self._copy, self._iterator, self._keepers = None, iter(()), None

    def _return_to(self, state: dict[str, Any], dataset: Rewind | None) -> None:
        place, workers = state["place"], self._loader.num_workers
        if dataset is not None:
            dataset.apply()
        self._new_copy(place.get("workers"))
        self._copy.generator = import_torch().Generator(getattr(self._loader.generator, "device", "cpu"))
        if self._keepers is None:
            self._iterator = iterate(self._copy)
            return
        self._seed_source, self._ahead = place["seed_source"], deque(place["ahead"])
        set_state(self._copy.generator, self._seed_source)
        self._gate.is_open = False
        self._iterator = iterate(self._copy)
        self._gate.is_open = True
        self._gaps |= self._keepers.restored(self._iterator)
        for _ in range((self.position + len(self._ahead)) % workers):  # the workers take turns
            next(self._iterator._worker_queue_idx_cycle)
        for _ in range(self._loader.prefetch_factor * workers - len(self._ahead)):
            self._iterator._try_put_index()
