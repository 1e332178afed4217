"""What TensorBoard and W&B have in common, and the thread that keeps them off the training's."""

from __future__ import annotations

import collections
import importlib
import logging
import sys
import threading
from pathlib import Path
from typing import Any

from savegame.errors import missing_extra
from savegame.loop.deadline import Deadline
from savegame.loop.events import Alert
from savegame.state.global_random import generators_kept
from savegame.store.logs import Row

log = logging.getLogger("savegame")

_INTERVAL_SECONDS = 1.0
_BACKLOG_ROWS = 200_000


def need(module: str, extra: str, purpose: str) -> Any:
    """Import an optional module without drawing from the global generators. If it is missing, name its extra."""
    if module in sys.modules and sys.modules[module] is not None:
        return sys.modules[module]
    try:
        with generators_kept():
            return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(purpose, extra, module.partition(".")[0]) from error


class Backend:
    """A place that logs are passed on to.

    It is called on one thread only, and must not draw from a global generator.
    """

    name: str

    def rewind(self, step: int, staying: list[Row]) -> None:
        """Forget this step and all later ones, but for the rows in `staying`, which it has had before."""

    def row(self, row: Row) -> None:
        """Log a row of numbers and strings."""

    def video(self, name: str, path: Path, step: int) -> None:
        """Log a finished mp4."""

    def alert(self, alert: Alert) -> None:
        """Log an alert. The user has been warned already."""

    def recover(self) -> None:
        """Write its files again: the run's `logs` folder was deleted or moved, and has been made anew."""

    def flush(self) -> None:
        """Finish a batch of the calls above."""


class BackendFeed:
    """The queue of calls to the back ends, which a thread delivers in batches once a second.

    It is no `Background`, which wakes its thread for every job: here a logged row costs the training thread one append.
    """

    def __init__(self, backends: list[Backend]) -> None:
        self._backends = backends
        self._calls: collections.deque[tuple[str, tuple[Any, ...]]] = collections.deque()
        self._wake = threading.Event()
        self._stopping = False
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._serve, name="savegame-logger", daemon=True)
        self._thread.start()

    def put(self, method: str, *arguments: Any) -> None:
        """Queue a call of a `Backend` method. Rows are dropped while the backlog is full."""
        if method == "row" and len(self._calls) >= _BACKLOG_ROWS:
            names = " and ".join(backend.name for backend in self._backends)
            self._warn(f"{names} cannot keep up, so some rows are only in the run folder. Log less often.")
        else:
            self._calls.append((method, arguments))

    def wait(self, timeout: float) -> None:
        """Wait until all calls so far are delivered, or for `timeout` seconds."""
        done = threading.Event()
        self._calls.append(("reached", (done,)))
        self._wake.set()
        done.wait(timeout)

    def stop(self, deadline: Deadline) -> bool:
        """End the thread. Return True if all calls were delivered in time. The rest are dropped."""
        self._stopping = True
        self._wake.set()
        if deadline.wait(self._has_ended):
            return True
        self._backends = []
        return False

    def _has_ended(self, timeout: float) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while self._calls or not self._stopping:
            if not self._stopping:
                self._wake.wait(_INTERVAL_SECONDS)
            self._wake.clear()
            for _ in range(len(self._calls)):
                method, arguments = self._calls.popleft()
                if method == "reached":
                    self._tell("flush")
                    arguments[0].set()
                else:
                    self._tell(method, *arguments)
            self._tell("flush")

    def _tell(self, method: str, *arguments: Any) -> None:
        for backend in self._backends:
            try:
                getattr(backend, method)(*arguments)
            except Exception as error:
                message = f"Logging to {backend.name} failed, but the run folder has it all: {error!r}"
                self._warn(message, once_for=f"{backend.name} {type(error)}")

    def _warn(self, message: str, once_for: str = "") -> None:
        if once_for not in self._warned:
            self._warned.add(once_for)
            log.warning("%s", message)
