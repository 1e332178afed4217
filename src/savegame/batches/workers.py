"""Keeps a loader's workers alive through a signal to the whole job.

torch raises in the training loop as soon as a worker dies, before the step can end and be saved. Workers still stop
with their iterator, and within seconds of their parent's death.
"""

from __future__ import annotations

import atexit
import copy
import os
import signal
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from savegame.arrays import import_torch

_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_COPY = "_savegame_copy"  # an attribute of a loader from `shielded_copy`, and of its iterators
_owners: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # the process of each iterator


def is_stock(loader: Any) -> bool:
    """Return whether a loader iterates as torch's own does."""
    stock = import_torch().utils.data.DataLoader
    return all(getattr(type(loader), name, None) is getattr(stock, name) for name in ("__iter__", "_get_iterator"))


def shielded_copy(loader: Any) -> Any:
    """Return a stock loader with the same parts and workers of its own, to be started with `iterate`."""
    twin = copy.copy(loader)
    twin._iterator = None
    vars(twin)[_COPY] = True
    twin.worker_init_fn = partial(_start_worker, loader.worker_init_fn)
    return twin


def is_copy(loader: Any) -> bool:
    return _COPY in vars(loader)


def is_read_by_us(iterator: Any) -> bool:
    return _COPY in vars(iterator)


def iterate(loader: Any) -> Any:
    """Return an iterator of `loader`, whose workers stop, at the latest, when the loader goes."""
    iterator: Any = iter(loader)
    vars(iterator)[_COPY] = True
    if loader.num_workers and iterator not in _owners:
        for process in iterator._workers:  # whoever sends them SIGTERM would wait for ever
            process._popen.terminate = partial(type(process._popen).kill, weakref.proxy(process._popen))
        # As part of a garbage cycle, the iterator would lose its queues first, and wait five seconds for each worker.
        weakref.finalize(loader, _stop, iterator, os.getpid())
        _owners[iterator] = os.getpid()
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)  # so that it runs before multiprocessing kills them, which torch would report
    return iterator


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    for number in (getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)):
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which a decoder that it launches would inherit
    if then is not None:
        then(worker)


def _stop(iterator: Any, owner: int) -> None:
    if owner == os.getpid():
        iterator._shutdown_workers()
    else:  # a later worker has collected its copy, whose destructor would try to stop them
        iterator._shutdown = True


def _stop_all() -> None:
    for iterator, owner in list(_owners.items()):
        _stop(iterator, owner)
