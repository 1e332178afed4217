"""The listener protocol."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import singledispatch
from pathlib import Path
from typing import Any

from savegame.loop.report import ResumeReport
from savegame.run import Checkpoint, Run

log = logging.getLogger("savegame")

_EVENTS = ("opened", "resumed", "committed", "alert", "closed")


@dataclass(frozen=True)
class Start:
    """Where training begins."""

    run: Run
    run_id: str  # the same after every restart, on any machine
    step: int
    report: ResumeReport | None  # None on a new run


@dataclass(frozen=True)
class Alert:
    # "save_failed", "unhealthy", "disk_budget", "damage", "ring", "fingerprint", "retention", or a listener's own
    kind: str
    message: str

    def __str__(self) -> str:
        return self.message


class Listener:
    """Hears what a Checkpointer does. Any object with some of these methods will do.

    An exception in one is logged as a warning, and never costs a save.
    """

    def opened(self, run: Run, alert: Any) -> None:
        """The Checkpointer holds the run's lock. `alert(kind, message)` warns the user and every listener."""

    def resumed(self, start: Start) -> None:
        """After `resume` or `rollback`, or at the first step of a new run that called neither."""

    def committed(self, checkpoint: Checkpoint) -> None:
        """On the writer's thread, before retention. The next save waits for it, so slow work needs its own thread."""

    def alert(self, alert: Alert) -> None:
        """On any thread."""

    def closed(self) -> None:
        """Finish all work."""


@dataclass(frozen=True)
class Hooks:
    """What savegame's own listeners do beyond the public protocol."""

    # Before a restore: bring in copies of the run that are kept elsewhere, and tell whether the directory changed.
    fetch: Callable[[Path], bool] = lambda directory: False
    before_commit: Callable[[], None] = lambda: None  # on the writer's thread
    stand_by: Callable[[], None] = lambda: None  # in place of `opened` on ranks other than 0, which hear nothing else


@singledispatch
def hooks_of(listener: Any) -> Hooks:
    """A listener's class registers here, which keeps the hooks out of its public names."""
    return Hooks()


@contextmanager
def _failure_logged(listener: Any, event: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s.%s failed: %r", type(listener).__name__, event, error, exc_info=log.isEnabledFor(logging.DEBUG))


class Listeners:
    def __init__(self, listeners: Iterable[Any]) -> None:
        try:
            self._all = list(listeners)
        except TypeError:
            raise TypeError("listeners must be a list") from None
        for listener in self._all:
            if isinstance(listener, type) or not any(hasattr(listener, event) for event in _EVENTS):
                raise TypeError(f"{listener!r} is not a listener: it needs one of the methods {', '.join(_EVENTS)}")

    def tell(self, event: str, *arguments: Any) -> None:
        for listener in self._all:
            with _failure_logged(listener, event):
                if method := getattr(listener, event, None):
                    method(*arguments)

    def alert(self, kind: str, message: str) -> None:
        log.warning("%s", message)
        self.tell("alert", Alert(kind, message))

    def fetch(self, directory: Path) -> bool:
        """Let a listener that keeps copies elsewhere fill a run that is empty. Its failure is an error."""
        return any(hooks_of(listener).fetch(directory) for listener in self._all)

    def before_commit(self) -> None:
        for listener in self._all:
            with _failure_logged(listener, "before_commit"):
                hooks_of(listener).before_commit()

    def stand_by(self) -> None:
        for listener in self._all:
            hooks_of(listener).stand_by()
