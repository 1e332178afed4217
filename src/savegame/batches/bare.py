"""What `iter(loader)` gives while a run follows loaders: an iterator that acts as torch's own, and can be saved.

A *twin* is the iterator that a restarted set-up makes in place of the saved one (`by_twin.py`).
"""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from typing import Any

from savegame.arrays import import_torch
from savegame.batches import by_twin, gaps, outside
from savegame.batches.by_index import ByIndex, can_skip
from savegame.batches.by_replay import ByReplay
from savegame.batches.by_state import ByState, is_endless
from savegame.batches.by_twin import ByTwin
from savegame.batches.contents import survey_of
from savegame.batches.epochs import PARTS, Epochs
from savegame.batches.files import OpenFiles
from savegame.batches.workers import is_read_by_us
from savegame.errors import raise_if_out_of_memory
from savegame.format.manifest import Gap
from savegame.state.global_random import generators_kept
from savegame.state.kinds import loaders
from savegame.state.objects import territory
from savegame.state.objects.lineage import member

_READ_ONCE = ("collate_fn", "worker_init_fn", "num_workers", "prefetch_factor")  # by torch, as it makes an iterator
_COMPUTED = (*PARTS, *_READ_ONCE, "batch_size", "_index_sampler", "_auto_collation")  # if a subclass defines them
_WHEN_USED_UP = {"_profile_name": "DataLoader", "_sampler_iter": (), "_shutdown_workers": lambda: None}
_files: dict[int, OpenFiles] = {}  # by the `id` of a loader, so that its dataset is searched only once


def can_follow(loader: Any) -> bool:
    """Return False for a subclass that computes what torch's iterator reads from it."""
    stock = import_torch().utils.data.DataLoader
    return all(name in vars(loader) for name in PARTS) and not any(
        isinstance(found := member(type(loader), name), property) and found is not member(stock, name)
        for name in _COMPUTED
    )


class LoaderIterator:
    """Reads one epoch of a loader. With persistent workers the loader keeps it, and resets it for each epoch."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a thread may read ahead while another saves
        self._epochs: Epochs | None = None  # None once there is nothing more to give
        self._owner: Any = None  # the loader, unless that holds this
        self._weak_owner: Any = lambda: None
        self._stock: Any = None  # a loader of torch's own class, with the attributes that the owner had
        self._folders: dict[str, str] = {}  # what those of a stream held when its replay would begin
        self._restored: dict[str, Any] | None = None

    @classmethod
    def over(cls, loader: Any) -> LoaderIterator:
        iterator = cls()
        iterator._begin(loader)
        return iterator

    @property
    def loader(self) -> Any:
        known = (self._owner, self._weak_owner(), self._stock)
        return next(one for one in known if one is not None)

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Any:
        with self._lock:
            if self._epochs is None:
                raise StopIteration
            return self._epochs.fetch()

    def __len__(self) -> int:
        return len(self._stock._index_sampler)

    def __getattr__(self, name: str) -> Any:
        """Forward to torch's iterator, which programs reach into, as for `_shutdown_workers` or `_dataset`."""
        epochs = vars(self).get("_epochs")
        if epochs is None and name in _WHEN_USED_UP:
            return _WHEN_USED_UP[name]
        if epochs is None or name.startswith("__"):
            raise AttributeError(name)
        return getattr(epochs.iterator, name)

    @property
    def _num_yielded(self) -> int:
        return self._epochs.position if self._epochs else 0

    @_num_yielded.setter
    def _num_yielded(self, count: int) -> None:
        """Let torch's `__next__` count, which changes nothing."""

    def _next_data(self) -> Any:
        """Return the next batch to torch's `__next__`.

        The set-up may have kept that as a bound method, before this iterator was adopted.
        """
        return next(self)

    def _reset(self, loader: Any) -> None:
        """Begin an epoch. torch calls this for each further epoch of persistent workers."""
        with self._lock:
            assert self._epochs is not None
            self._epochs.begin()

    def _bind(self, loader: Any) -> None:
        """Take a copy of the loader, and hold the loader itself only weakly if it has persistent workers.

        A cycle through the loader would keep those running until it is collected.
        """
        self._stock = object.__new__(import_torch().utils.data.DataLoader)
        vars(self._stock).update(vars(loader), _iterator=None)
        self._owner, self._weak_owner = None if loader.persistent_workers else loader, weakref.ref(loader)
        if id(loader) not in _files:
            _files[id(loader)] = OpenFiles(survey_of({name: getattr(loader, name) for name in PARTS}))
            loaders.lasting_gaps[id(loader)] = _files[id(loader)].gaps
            weakref.finalize(loader, _forget, id(loader))
        self._files = _files[id(loader)]

    def _new_epochs(self) -> Epochs:
        way = ByIndex if can_skip(self._stock) else ByState if is_endless(self._stock.dataset) else ByReplay
        return way(self._stock, sets_epochs=False, bare=self._files)

    def _begin(self, loader: Any) -> None:
        self._bind(loader)
        self._epochs = self._new_epochs()
        self._folders = outside.listings(loader) if isinstance(self._epochs, ByReplay) else {}
        self._epochs.begin()

    def _adopt(self, torchs: Any) -> None:
        """Go on where an iterator of torch's is."""
        loader = by_twin.loader_like(torchs)
        if by_twin.is_untouched(torchs):
            with generators_kept():
                self._begin(loader)
        else:
            self._bind(loader)
            self._epochs, self._folders = ByTwin(loader, torchs, self._files), outside.listings(loader)
        self._owner = loader

    def take_position(self) -> tuple[dict[str, Any], list[Gap]]:
        """Return what `put_position` takes, and the gaps in it."""
        with self._lock:
            if self._restored is not None:
                return self._restored, []
            epochs = self._epochs
            if epochs is None or epochs.is_over:
                return {"ended": True}, _as_gaps(self._files.gaps())
            state, listed = epochs.plain_state(), outside.listings(self._stock)
        found = state["gaps"] | {gaps.name_of(name): gaps.REPLACED for name in self._replaced()}
        found |= dict.fromkeys(map(gaps.name_of, outside.changed(self._folders, listed)), gaps.FOLDER_IN_EPOCH)
        found |= dict.fromkeys(map(gaps.name_of, outside.queues(self._stock)), gaps.QUEUE)
        return {"ended": False, "epochs": {**state, "gaps": found}, "folders": listed}, _as_gaps(found)

    def _replaced(self) -> list[str]:
        return [name for name in _READ_ONCE if getattr(self.loader, name) != getattr(self._stock, name)]

    def put_position(self, loader: Any, state: dict[str, Any]) -> None:
        """Take a saved position. The loader may still be a blank, so nothing happens until `settle`."""
        self._owner, self._restored = loader, state
        self._epochs = by_twin.twin_of(loader)

    def settle(self) -> list[Gap]:
        """Go back to the position that was put. Returns the gaps that the save could not know of."""
        state, twin, loader = self._restored, self._epochs, self._owner
        if state is None:
            return []
        self._restored = self._epochs = None
        self._bind(loader)
        self._owner = loader if twin is not None else self._owner
        if state["ended"]:
            return []
        listed = outside.listings(loader)
        found = dict.fromkeys(map(gaps.name_of, outside.changed(state["folders"], listed)), gaps.FOLDER_SINCE_SAVE)
        try:
            is_twins = state["epochs"]["settings"]["reading"] == ByTwin.__name__
            self._epochs = twin if is_twins and twin is not None else self._new_epochs()
            self._folders = listed if isinstance(self._epochs, ByReplay) else {}
            found |= self._epochs.return_to(state["epochs"])
        except Exception as error:  # the dataset's and the sampler's code may raise anything
            raise_if_out_of_memory(error, "A DataLoader")
            found["position"] = gaps.BEGINS_AGAIN % str(error).strip().rstrip(".")
            self._begin(loader)
        return _as_gaps(found)


def _forget(number: int) -> None:
    del _files[number], loaders.lasting_gaps[number]


def _as_gaps(found: dict[str, str]) -> list[Gap]:
    return [Gap(name, reason) for name, reason in sorted(found.items())]


def adopt_all(module: Any) -> None:
    """Turn the iterators that torch has made into ours, in place. `module` is `torch.utils.data.dataloader`."""
    classes = (module._SingleProcessDataLoaderIter, module._MultiProcessingDataLoaderIter)
    running = (frame for top in sys._current_frames().values() for frame in territory.frames_from(top))
    busy = {id(frame.f_locals.get("self")) for frame in running if frame.f_globals is vars(module)}
    for found in gc.get_referrers(*classes):
        if any(type(found) is cls for cls in classes) and id(found) not in busy and _is_adoptable(found):
            torchs = object.__new__(type(found))
            vars(torchs).update(vars(found))
            if vars(torchs).get("_worker_pids_set"):  # torch knows them by the `id` of their iterator
                module._utils.signal_handling._remove_worker_pids(id(found))
                torchs._worker_pids_set = False
            found.__class__ = LoaderIterator
            vars(found).clear()
            found.__init__()
            found._adopt(torchs)


def _is_adoptable(iterator: Any) -> bool:
    is_whole = "_dataset_fetcher" in vars(iterator) or "_send_idx" in vars(iterator)  # its constructor may have raised
    return is_whole and not is_read_by_us(iterator)
