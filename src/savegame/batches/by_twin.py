"""Goes back to a batch of an iterator that torch made in the set-up, by advancing the restarted set-up's *twin*."""

from __future__ import annotations

import inspect
import warnings
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from savegame.arrays import import_torch
from savegame.batches import gaps
from savegame.batches.by_replay import ByReplay
from savegame.batches.by_state import is_endless
from savegame.batches.feed import is_lazy, with_index
from savegame.batches.files import OpenFiles
from savegame.batches.rewinds import Rewind
from savegame.errors import StateMismatchError

_twins: weakref.WeakValueDictionary[int, ByTwin] = weakref.WeakValueDictionary()  # by the `id` of their loaders


def twin_of(loader: Any) -> ByTwin | None:
    return _twins.get(id(loader))


def _is_stream(iterator: Any) -> bool:
    return isinstance(iterator._dataset, import_torch().utils.data.IterableDataset)


def loader_like(iterator: Any) -> Any:
    """Return a loader with the parts of an iterator of torch's, which does not know its own."""
    own, sampler = vars(iterator), iterator._index_sampler
    if not iterator._auto_collation:
        options = {"batch_size": None, "sampler": None if _is_stream(iterator) else sampler}
    elif _is_stream(iterator):
        options = {"batch_size": sampler.batch_size, "drop_last": sampler.drop_last}
    else:
        options = {"batch_sampler": sampler}
    names = ["collate_fn", "num_workers", "pin_memory", "timeout", "persistent_workers"]
    names += ["worker_init_fn", "prefetch_factor", "in_order"]
    options |= {name: own[f"_{name}"] for name in names if f"_{name}" in own}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the script's own loader has given them
        return import_torch().utils.data.DataLoader(iterator._dataset, **options)


def is_untouched(iterator: Any) -> bool:
    """Return True if a new iterator would be just as good, because this one has no place yet or never has one."""
    if iterator._num_workers:
        return False
    if _is_stream(iterator):
        source, running = iterator._dataset, iterator._dataset_fetcher.dataset_iter
    else:
        source, running = iterator._index_sampler, iterator._sampler_iter
    untouched = (inspect.GEN_CREATED, inspect.GEN_SUSPENDED) if is_endless(source) else (inspect.GEN_CREATED,)
    return is_lazy(source) and inspect.getgeneratorstate(running) in untouched


class _Checked:
    """Stands in for the sampler, and keeps a checksum of its indices."""

    def __init__(self, sampler: Any, indices: Iterator[Any]) -> None:
        self.checksum, self._sampler, self._indices = 0, sampler, indices

    def __iter__(self) -> _Checked:
        self._indices = iter(self._sampler)
        return self

    def __next__(self) -> Any:
        index = next(self._indices)
        self.checksum = with_index(self.checksum, index)
        return index


class ByTwin(ByReplay):
    """Its epochs and batches are counted from the run's start."""

    def __init__(self, loader: Any, iterator: Any, files: OpenFiles) -> None:
        super().__init__(loader, sets_epochs=False, bare=files)
        self._iterator = self._held["iterator"] = iterator
        self._indices = _Checked(iterator._index_sampler, iterator._sampler_iter)
        if not _is_stream(iterator):
            iterator._index_sampler = iterator._sampler_iter = self._indices
        self._is_first = True  # of the epochs, which torch has begun
        self.begin()
        self._origin = self._describe_origin()
        _twins[id(loader)] = self

    def _describe_origin(self) -> list[int]:
        """Return what differs if the set-up is not seeded. Workers seed their global generators from torch's."""
        has_drawn_here = not self._has_torchs_samplers() or (
            _is_stream(self._iterator) and not self._loader.num_workers
        )
        states = self._generators.read() if has_drawn_here else self._generators.read_own()
        torchs: Any = self._iterator
        return [torchs._base_seed, torchs._num_yielded, *map(zlib.crc32, states.values())]

    def _is_waiting(self) -> bool:
        return False

    def _iterate(self) -> None:
        if not self._is_first:
            self._iterator._reset(self._loader)  # type: ignore[attr-defined]
        self._is_first = False

    def _place(self) -> dict[str, Any]:
        return {**super()._place(), "origin": self._origin, "checksum": self._indices.checksum}

    def _close(self) -> None:
        """Leave the workers running, since the twin's are the only ones that will do."""

    def return_to(self, state: dict[str, Any]) -> dict[str, str]:
        found = {} if state["place"]["origin"] == self._origin else {"set_up": gaps.UNSEEDED}
        if (self.epoch, self.position) == (state["epoch"], state["position"]):
            return found
        if self.epoch or self.position:
            raise StateMismatchError("torch made it before the run began, and it has been read further since")
        return found | super().return_to({**state, "gaps": state["gaps"] | found})

    def _return_to(self, state: dict[str, Any], dataset: Rewind | None) -> None:
        self._is_first = True
        super()._return_to(state, dataset)
        if self._indices.checksum != state["place"]["checksum"] and not state["gaps"]:
            raise StateMismatchError("its sampler does not repeat the indices that it gave")
