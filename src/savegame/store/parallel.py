"""A parallel map on daemon threads. Unlike `concurrent.futures` it still works while the interpreter exits.

It spreads the tasks of one call over many threads. For jobs that run in order there is `loop/background.py`.
"""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CPU_THREADS = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
IO_THREADS = 4
# Where each file call waits for a network, more are kept in flight. One that moves data may hold a scratch buffer.
SLOW_IO_THREADS = 16
SLOW_CALL_THREADS = 48
_MOST_WORKERS = CPU_THREADS + SLOW_IO_THREADS + SLOW_CALL_THREADS
_SLOW_CALL_SECONDS = 0.0005  # on average
GRACE_SECONDS = 0.015  # so that one hiccup does not decide


class _MapCall(Generic[T, R]):
    """One call of `run`: its tasks and results, shared by the caller and the threads that help it."""

    def __init__(self, function: Callable[[T], R], tasks: Sequence[T]) -> None:
        self.function: Any = function
        self.tasks = tasks
        self.results: list[Any] = [None] * len(tasks)
        self.error: BaseException | None = None
        self._pending = list(range(len(tasks)))[::-1]
        self._helpers = 0
        self._changed = threading.Condition()

    def work(self) -> None:
        """Do tasks until none is left or one has failed."""
        try:
            while self.error is None:
                try:
                    index = self._pending.pop()
                except IndexError:
                    return
                self.results[index] = self.function(self.tasks[index])
        except BaseException as error:
            self.error = self.error or error

    def help(self) -> None:
        with self._changed:
            self._helpers += 1
        self.work()
        with self._changed:
            self._helpers -= 1
            self._changed.notify()

    def finish(self) -> list[R]:
        """Wait for the helpers that have started. One that starts later finds nothing to do."""
        with self._changed:
            self._changed.wait_for(lambda: not self._helpers)
        results, self.function, self.tasks, self.results = self.results, None, (), []
        if self.error is not None:
            raise self.error
        return results


class _HelperThreads:
    """The helper threads. They are started on demand, and never end."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_MapCall[Any, Any]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._workers = 0
        self._wanted = 0

    def offer(self, job: _MapCall[Any, Any], helpers: int) -> None:
        """Ask for so many helpers for a job, and start the threads that are lacking."""
        with self._lock:
            self._wanted += helpers
            while self._workers < min(self._wanted, _MOST_WORKERS):
                try:
                    threading.Thread(target=self._serve, name="savegame-worker", daemon=True).start()
                except RuntimeError:  # no new threads at exit; the caller does the work
                    break
                self._workers += 1
        for _ in range(helpers):
            self._jobs.put(job)

    def withdraw(self, helpers: int) -> None:
        with self._lock:
            self._wanted -= helpers

    def _serve(self) -> None:
        while True:
            self._jobs.get().help()


_pool = _HelperThreads()


def _reset_in_child() -> None:
    global _pool
    _pool = _HelperThreads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)


def run(function: Callable[[T], R], tasks: Sequence[T], threads: int) -> list[R]:
    """Return `function(task)` for each task, using this thread and up to `threads - 1` more. Raise the first error."""
    helpers = min(threads, len(tasks)) - 1
    if helpers <= 0:
        return [function(task) for task in tasks]
    job, pool = _MapCall(function, tasks), _pool
    pool.offer(job, helpers)
    try:
        job.work()
        return job.finish()
    finally:
        pool.withdraw(helpers)


class Pace:
    """A judgement of whether a filesystem is slow, from the calls that are made on it anyway.

    On a local disk, threads that link or delete only get in each other's way. They help where each call waits: for a
    network, for a copy in place of a link, or for a training loop that holds the GIL.
    """

    def __init__(self) -> None:
        self.slow = False

    @property
    def io_threads(self) -> int:
        """The number of threads for reading or writing whole files."""
        return SLOW_IO_THREADS if self.slow else IO_THREADS

    def run(self, call: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        """Map calls that move no data: one after another, and in parallel once they prove slow."""
        results: list[R] = []
        started = time.monotonic()
        for task in tasks:
            if self.slow:
                return results + run(call, tasks[len(results) :], SLOW_CALL_THREADS)
            results.append(call(task))
            if time.monotonic() - started > GRACE_SECONDS + len(results) * _SLOW_CALL_SECONDS:
                self.slow = True
        return results
