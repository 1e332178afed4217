"""Turns a request to stop into a flag that the next safe point acts on."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from savegame.errors import Interrupted

DEFAULT = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name))
_installed: list[SignalGuard] = []


class SignalGuard:
    def __init__(self, signals: Iterable[int] | None, notify: Callable[[], None]) -> None:
        self.pending: int | None = None
        self._signals = DEFAULT if signals is None else tuple(signal.Signals(number) for number in signals)
        self._notify = notify
        self._earlier: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread() and not self._earlier:
            self._earlier = {number: signal.signal(number, self._handle) for number in self._signals}
            _installed.append(self)

    def uninstall(self) -> None:
        if self in _installed and threading.current_thread() is threading.main_thread():
            _installed.remove(self)
            for number, handler in self._earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self._earlier = {}

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.pending == signal.SIGINT:
            raise KeyboardInterrupt
        self.pending = number
        self._notify()

    def interruption(self, step: int) -> BaseException:
        """What to raise for the pending signal, which is then no longer pending."""
        number, self.pending = self.pending, None
        assert number is not None
        ipython = sys.modules.get("IPython")
        return KeyboardInterrupt() if ipython and ipython.get_ipython() else Interrupted(number, step)


def _drop_in_child() -> None:
    for guard in _installed[::-1]:
        guard.uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_in_child)
