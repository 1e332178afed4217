"""How long a process that was told to stop still waits for its listeners. It always waits for its own commit."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

USUAL_SECONDS = 20.0  # for closing, where no grace period was given; most schedulers kill after 30
LEAST_SECONDS = 1.0  # for closing, when the step and the save have used up the grace period
BRIEF_SECONDS = 0.5  # for each call that lies between the signal and the last commit
_POLL_SECONDS = 0.05

Wait = Callable[[float], bool]  # waits for up to so many seconds, and tells whether the work is done


class Deadline:
    """The time to stop waiting. There is none until a signal comes, which may be in the middle of a wait."""

    def __init__(self, grace_seconds: float | None, signalled_at: Callable[[], float | None]) -> None:
        self._grace_seconds = grace_seconds
        self._signalled_at = signalled_at
        self._closing_at = 0.0

    @classmethod
    def never(cls) -> Deadline:
        return cls(None, lambda: None)

    @property
    def is_stopping(self) -> bool:
        return self._signalled_at() is not None

    def begin_closing(self) -> None:
        self._closing_at = monotonic()

    def has_passed(self) -> bool:
        if (signalled_at := self._signalled_at()) is None:
            return False
        if self._grace_seconds is None:
            return monotonic() >= max(signalled_at, self._closing_at) + USUAL_SECONDS
        return monotonic() >= max(signalled_at + self._grace_seconds, self._closing_at + LEAST_SECONDS)

    def wait(self, done: Wait) -> bool:
        """Wait for work while closing. Return False if the deadline came first."""
        while not done(_POLL_SECONDS):
            if self.has_passed():
                return False
        return True

    def wait_up_to(self, done: Wait, timeout_seconds: float) -> bool:
        """Wait for a listener that has a timeout of its own. Only a grace period that the user set cuts that short."""
        until = monotonic() + timeout_seconds
        while not done(min(_POLL_SECONDS, max(0.0, until - monotonic()))):
            if monotonic() >= until or (self._grace_seconds is not None and self.has_passed()):
                return False
        return True

    def wait_before_saving(self, done: Wait) -> bool:
        """Wait for work that comes before a save. After a signal the save comes first, so this soon gives up."""
        while not self.is_stopping:
            if done(_POLL_SECONDS):
                return True
        return done(BRIEF_SECONDS)
