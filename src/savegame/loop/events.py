"""The listener protocol."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, singledispatch
from pathlib import Path
from typing import Any

from savegame.loop.background import Background
from savegame.loop.deadline import Deadline
from savegame.loop.report import ResumeReport
from savegame.policy.clock import RunClock
from savegame.run import Checkpoint, Run

log = logging.getLogger("savegame")

_EVENTS = ("opened", "resumed", "committed", "alert", "closed")


@dataclass(frozen=True)
class Start:
    """Where training begins. `Listener.resumed` is given one.

    Attributes:
        run: The run.
        run_id: Its id, which is the same after every restart and on any machine.
        step: The step from which training goes on.
        report: What was restored, or None on a new run.
    """

    run: Run
    run_id: str
    step: int
    report: ResumeReport | None


@dataclass(frozen=True)
class Alert:
    """Something that the user should know about. It is logged as a warning, and given to every listener.

    Attributes:
        kind: "save_failed", "unhealthy", "disk_budget", "damage", "ring", "fingerprint", "retention", "directory", or
            a listener's own, such as "export" or "mirror".
        message: What happened.
    """

    kind: str
    message: str

    def __str__(self) -> str:
        return self.message


class Listener:
    """An object that hears what a Checkpointer does. Any object with some of these methods will do.

    An exception in one is logged as a warning, and never costs a save.
    """

    def opened(self, run: Run, alert: Any) -> None:
        """Hear that the Checkpointer has taken the `run`. `alert(kind, message)` warns the user and every listener."""

    def resumed(self, start: Start) -> None:
        """Hear of the `start` of training: after `resume` or `rollback`, or else at the first step."""

    def committed(self, checkpoint: Checkpoint) -> None:
        """Hear that a `checkpoint` is durable. This is called in the background, before retention.

        The next save waits for it. For slow work, enter `checkpoint.lease()` here and leave it on a thread of your own.
        """

    def alert(self, alert: Alert) -> None:
        """Hear of an `alert`. This may be called on any thread."""

    def closed(self) -> None:
        """Finish all work. After a signal it is called in the background, and waited for until the deadline."""


@dataclass(frozen=True)
class Hooks:
    """What savegame's own listeners do beyond the public protocol."""

    # Before `opened`. A listener that has this keeps to the deadline by itself, and is called without a thread between.
    attach: Callable[[Deadline, RunClock], None] | None = None
    closes_on_caller: bool = False  # even after a signal, when the others are closed in the background
    # Before a restore: bring in copies of the run that are kept elsewhere, and tell whether the directory changed.
    fetch: Callable[[Path], bool] = lambda directory: False
    before_commit: Callable[[], None] = lambda: None  # on the writer's thread
    stand_by: Callable[[], None] = lambda: None  # in place of `opened` on ranks other than 0, which hear nothing else


@singledispatch
def hooks_of(listener: Any) -> Hooks:
    """Return a listener's hooks. Its class registers here, which keeps them out of its public names."""
    return Hooks()


@contextmanager
def _failure_logged(listener: Any, event: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s.%s failed: %r", type(listener).__name__, event, error, exc_info=log.isEnabledFor(logging.DEBUG))


def _call(listener: Any, event: str, *arguments: Any) -> None:
    with _failure_logged(listener, event):
        if method := getattr(listener, event, None):
            method(*arguments)


class Listeners:
    """The listeners of one Checkpointer.

    A user's listener may block for ever. So each has a thread for the calls that a save or the exit waits for.
    """

    def __init__(self, listeners: Iterable[Any]) -> None:
        try:
            self._all = list(listeners)
        except TypeError:
            raise TypeError(f"listeners must be a list, not {listeners!r:.80}. Put a single one in brackets.") from None
        for listener in self._all:
            if isinstance(listener, type) or not any(hasattr(listener, event) for event in _EVENTS):
                raise TypeError(f"{listener!r} is not a listener: it needs one of the methods {', '.join(_EVENTS)}")
        self._threads: dict[int, Background] = {}  # by the listener's place
        self._deadline = Deadline.never()

    def open(self, run: Run, deadline: Deadline, clock: RunClock) -> None:
        self._deadline = deadline
        for place, listener in enumerate(self._all):
            if attach := hooks_of(listener).attach:
                attach(deadline, clock)
            else:
                self._threads[place] = Background("savegame-listener")
        self.tell("opened", run, self._alert_of_listener)

    def tell(self, event: str, *arguments: Any) -> None:
        """Call every listener on the caller's thread."""
        for listener in self._all:
            _call(listener, event, *arguments)

    def relay(self, event: str, *arguments: Any) -> None:
        """Call every listener on its own thread, and wait. After a signal a slow one is left to catch up."""
        for place, listener in enumerate(self._all):
            thread = self._threads.get(place)
            if thread is None or thread.is_current:
                _call(listener, event, *arguments)
            elif hasattr(listener, event):
                left_behind = self._deadline.is_stopping and not thread.wait(0)
                done = thread.submit(partial(_call, listener, event, *arguments))
                if not left_behind:
                    self._deadline.wait_before_saving(done.wait)

    @property
    def are_behind(self) -> bool:
        """True if a signal has left a listener at work, perhaps on a checkpoint that retention would delete."""
        return self._deadline.is_stopping and not all(thread.wait(0) for thread in self._threads.values())

    @property
    def are_calling(self) -> bool:
        """True if the caller is a listener, inside a call that was relayed."""
        return any(thread.is_current for thread in self._threads.values())

    def alert(self, kind: str, message: str) -> None:
        log.warning("%s", message)
        self.relay("alert", Alert(kind, message))

    def _alert_of_listener(self, kind: str, message: str) -> None:
        log.warning("%s", message)
        # A listener's `committed` may be waiting for this very caller, and only a signal bounds a relay's wait.
        deliver = self.relay if self._deadline.is_stopping else self.tell
        deliver("alert", Alert(kind, message))

    def close(self) -> bool:
        """Close the listeners in turn, or after a signal side by side. Return True if all have finished."""
        self._deadline.begin_closing()
        waiting, bounded = list(range(len(self._all))), list[threading.Thread]()
        try:
            while waiting:
                if self._deadline.is_stopping:
                    waiting = [place for place in waiting if not self._close_in_background(place, bounded)]
                if waiting:
                    _call(self._all[waiting.pop(0)], "closed")
            for closer in bounded:
                closer.join()
            late = [place for place, thread in self._threads.items() if not self._deadline.wait(thread.wait)]
        finally:
            threads, self._threads = self._threads, {}
            for thread in threads.values():
                thread.stop()
        for place in late:
            warn_unfinished(type(self._all[place]).__name__)
        return not late

    def _close_in_background(self, place: int, bounded: list[threading.Thread]) -> bool:
        """Start to close a listener, or return False if it must close on the caller's thread.

        The thread of a listener that keeps to the deadline is added to `bounded`.
        """
        close = partial(_call, self._all[place], "closed")
        if place in self._threads:
            self._threads[place].submit(close)
            return True
        if hooks_of(self._all[place]).closes_on_caller:
            return False
        bounded.append(threading.Thread(target=close, name="savegame-closing", daemon=True))
        bounded[-1].start()
        return True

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


def warn_unfinished(what: str) -> None:
    log.warning("%s has not finished, and the time to stop has come. A longer grace_period gives it more.", what)
