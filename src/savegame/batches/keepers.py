"""Saves and restores the workers of a loader while they are idle: their generators, and datasets that they changed."""

from __future__ import annotations

import multiprocessing
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from savegame.arrays import import_torch
from savegame.batches import gaps
from savegame.batches.contents import Contents
from savegame.batches.generators import Generators
from savegame.state.items import attrs
from savegame.state.remote import ItemKeeper

_TAKE, _PUT = "take", "put"


class Keepers:
    """Puts a keeper into each worker that `loader` will start. They begin from the `saved` states, if there are any."""

    def __init__(self, loader: Any, saved: list[Any] | None) -> None:
        pipes = [multiprocessing.Pipe() for _ in range(loader.num_workers)]
        self._ends, self._saved = [ours for ours, _ in pipes], saved
        loader.worker_init_fn = _WorkerKeeper(loader.collate_fn, loader.worker_init_fn, [its for _, its in pipes]).start

    def states(self, iterator: Any) -> tuple[list[Any], dict[str, str]]:
        """Return the state of each worker of this iterator, and the gaps."""
        return self._ask(iterator, [(_TAKE, None)] * len(self._ends))

    def restored(self, iterator: Any) -> dict[str, str]:
        """Hand the workers of this iterator their states, before they are asked for a batch. Returns the gaps."""
        saved, self._saved = self._saved or [], None
        return self._ask(iterator, [(_PUT, state) for state in saved])[1]

    def _ask(self, iterator: Any, requests: list[tuple[str, Any]]) -> tuple[list[Any], dict[str, str]]:
        answers, lost = [], dict[str, str]()
        for number, (end, process, request) in enumerate(zip(self._ends, iterator._workers, requests, strict=True)):
            answer, problem = None, "it has ended"
            if end in wait([end, process.sentinel]):  # it says when it is ready, so that no request fills a dead pipe
                end.recv()
                end.send(request)
                if end in wait([end, process.sentinel]):
                    answer, problem = end.recv()
            answers.append(answer)
            lost |= {f"worker_{number}": gaps.WORKER_LOST % problem} if problem else {}
        return answers, lost


class _WorkerKeeper:
    def __init__(self, collate: Callable[[Any], Any], set_up: Callable[[int], None], ends: list[Any]) -> None:
        self._collate, self._set_up, self._ends = collate, set_up, ends

    def start(self, worker: int) -> None:
        self._failure: Exception | None = None
        try:
            self._set_up(worker)
            self._note_start()
        except Exception as error:  # torch gives it to the script
            self._failure = error
            raise
        finally:
            threading.Thread(target=self._serve, args=[self._ends[worker]], daemon=True).start()

    def _note_start(self) -> None:
        self._parts = {"dataset": import_torch().utils.data.get_worker_info().dataset, "collate_fn": self._collate}
        self._item = attrs(types.SimpleNamespace(**self._parts))  # unlike a dict, it may hold code
        self._keeper, self._has_changed = ItemKeeper("worker", watches=True), False
        try:
            self._start = Contents(self._parts)
            self._generators = Generators(self._start.survey, in_worker=True)
            self._keeper.begin(self._item)
        except Exception as error:  # as for an array on a GPU, which a forked process cannot read
            self._failure = error

    def _serve(self, end: Any) -> None:
        with suppress(EOFError, OSError):
            while True:
                end.send(None)
                request, state = end.recv()
                try:
                    if self._failure is not None:
                        raise self._failure
                    end.send((self._take(), "") if request == _TAKE else (None, self._put(state)))
                except Exception as error:  # it becomes a gap
                    end.send((None, f"{type(error).__name__}: {error}"))

    def _take(self) -> dict[str, Any]:
        self._has_changed = self._has_changed or bool(self._start.changes(self._generators))
        part = self._keeper.take(self._item) if self._has_changed else None
        return {"generators": self._generators.read(), "part": part}

    def _put(self, state: dict[str, Any] | None) -> str:
        """Return what could not be restored."""
        if state is None:  # the save has named that gap
            return ""
        lost = []
        if state["part"] is not None:
            restore = self._keeper.plan(self._item, state["part"])
            restore.carry_out()
            self._has_changed, lost = True, restore.findings.gaps
        self._generators.write(state["generators"])
        return "; ".join(map(str, lost))
