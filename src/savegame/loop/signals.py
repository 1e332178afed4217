"""Turns a request to stop into a flag that the next safe point acts on.

Handlers belong to the process, so all open Checkpointers share one, and may leave their blocks in any order.
"""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from types import FrameType
from typing import Any

from savegame import children
from savegame.errors import Interrupted
from savegame.loop import submitit_jobs, workers

log = logging.getLogger("savegame")

DEFAULT = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name))
# The first two have no handlers. After one of the others, a handler that returns runs into the same fault again.
_UNUSABLE = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
_SIGACTION_BYTES = 512  # more than any system's `struct sigaction`

_guards: list[SignalGuard] = []
_earlier: dict[int, Any] = {}  # the handlers that ours took the place of
_native: dict[int, Any] = {}  # where Python knew of none: a library may have had its own, as JAX has for SIGTERM
_owed: list[int] = []  # signals that have come, and that those have yet to hear of
_passing: set[int] = set()


class SignalGuard:
    """A guard that holds back `signals`, or the usual ones if that is None, between `install` and `uninstall`.

    `pending` is the number of one that has come. Whoever sees it saves, and then raises `interruption(step)`.
    """

    def __init__(self, signals: Iterable[int | str] | None) -> None:
        self.pending: int | None = None
        self.obeyed = False  # `interruption` has been raised, and training has not gone on since
        self._came_at = 0.0
        self.notify: Callable[[], None] = lambda: None  # called from the handler, once `pending` is set
        self.ask_for_save: Callable[[], None] = lambda: None  # likewise, for a signal that does not stop the run
        self.within: FrameType | None = None  # for adapters: signals count only while this frame runs
        self._chosen = None if signals is None else _parse(signals)
        self._watched: tuple[int, ...] = ()
        self._had_ctrl_c = False
        self._was_entered = False

    def install(self) -> None:
        """Begin to hold the signals back. This works only on the main thread."""
        self._was_entered = True
        if self in _guards:
            return
        if not _on_main_thread():
            level = logging.WARNING if self._chosen else logging.INFO
            log.log(level, "Only the main thread can handle signals, so this Checkpointer will not save on one.")
            return
        # Whoever had a signal ignored meant it, and a handler that Python did not install could not be put back.
        usual = tuple(number for number in DEFAULT if signal.getsignal(number) not in (signal.SIG_IGN, None))
        self._watched = (*usual, *_submitits()) if self._chosen is None else self._chosen
        _guards.append(self)
        for number in self._watched:
            if signal.getsignal(number) is not _handle:
                _earlier[number] = signal.getsignal(number) or signal.SIG_DFL
                if _earlier[number] == signal.SIG_DFL and os.name == "posix":
                    _native[number] = ctypes.create_string_buffer(_SIGACTION_BYTES)
                    ctypes.CDLL(None).sigaction(number, None, _native[number])
                signal.signal(number, _handle)
        workers.shield(_watched())

    def uninstall(self) -> None:
        """Give the signals back to their earlier handlers."""
        if self in _guards:
            _guards.remove(self)
            _put_back()
            workers.shield(_watched())

    def warn_if_unused(self) -> None:
        """Warn once if signals were chosen and the guard was never installed. Call it when training is under way."""
        if self._chosen and not self._was_entered:
            self._was_entered = True  # once is enough
            log.warning(
                "signals= has no effect outside a `with` block: %s will end this run without a save. Write "
                "`with savegame.Checkpointer(...) as ckpt:`, or loop over savegame.resumable(), which needs no block.",
                _name(self._chosen[0]),
            )

    def take(self, number: int) -> None:
        """Note the signal `number`, unless an earlier one is pending."""
        if self.pending is None:
            self._came_at = self._came_at if self.obeyed else monotonic()  # more signals do not move the deadline
            self.pending = number

    def signalled_at(self) -> float | None:
        """Return when the signal came that is stopping this process, by `monotonic`. Safe from any thread."""
        return min((guard._came_at for guard in (self, *_guards) if guard.pending or guard.obeyed), default=None)

    def interruption(self, step: int, error: BaseException | None = None) -> BaseException:
        """Return what to raise for the pending signal, in place of `error`. `step` is the last that is saved.

        Earlier handlers are called here and no sooner, because many of them end the process.
        """
        self.obeyed = True
        children.end_with_the_process()
        number, self.pending = self.pending, None
        assert number is not None
        log.warning("Stopping on %s. A restart continues from step %d.", _name(number), step)
        if error is not None:
            log.error("This error ended the block after the signal had come:", exc_info=error)
        while _owed:
            if submitit_jobs.requeues(handler := _earlier[_owed[0]]):
                submitit_jobs.allow_requeue(handler)
            _pass_on(_owed.pop(0), sys._getframe(1))
        ipython = sys.modules.get("IPython")
        return KeyboardInterrupt() if ipython and ipython.get_ipython() else Interrupted(number, step)


def _parse(signals: Any) -> tuple[int, ...]:
    several = isinstance(signals, Iterable) and not isinstance(signals, str)
    numbers = []
    for given in signals if several else [signals]:
        if isinstance(given, bool) or not isinstance(given, int | str):
            raise TypeError(f'signals takes a list such as [signal.SIGTERM, "SIGUSR2"], or [] for none, not {given!r}')
        number = (
            signal.Signals.__members__.get("SIG" + given.upper().removeprefix("SIG")) if type(given) is str else given
        )
        if number not in signal.valid_signals():
            raise ValueError(f"signals: this system has no signal {given!r}")
        if _name(int(number)) in _UNUSABLE:
            raise ValueError(f"signals: a process cannot go on to save after {_name(int(number))}; leave it out")
        numbers.append(int(number))
    return tuple(numbers)


def _submitits() -> list[int]:
    """Return the warning signal of submitit, if this is one of its jobs."""
    found = {number: signal.getsignal(number) for number in signal.Signals}
    handlers = {number: _earlier[number] if live is _handle else live for number, live in found.items()}
    return [number for number, handler in handlers.items() if submitit_jobs.requeues(handler)]


def _name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _watched() -> set[int]:
    return {number for guard in _guards for number in guard._watched}


def _put_back() -> None:
    """Give the signals that no guard watches back to their earlier handlers.

    A handler that was installed over ours stays. Off the main thread ours stays too, and passes signals on.
    """
    if _on_main_thread():
        for number in _earlier.keys() - _watched():
            if signal.getsignal(number) is _handle:
                signal.signal(number, _earlier[number])
                if number in _native:
                    ctypes.CDLL(None).sigaction(number, _native.pop(number), None)


def _is_running(wanted: FrameType | None, frame: FrameType | None) -> bool:
    while wanted is not None and frame is not None and frame is not wanted:
        frame = frame.f_back
    return wanted is None or frame is wanted


def _pass_on(number: int, frame: Any) -> None:
    _passing.add(number)  # that handler may chain to the one before it, which can be ours from an earlier block
    try:
        _earlier[number](number, frame)
    finally:
        _passing.discard(number)


def _handle(number: int, frame: Any) -> None:
    """Note a signal for the guards that watch it, or else pass it on.

    This runs between any two bytecodes of the main thread, so it takes no lock, not even logging's.
    """
    if number in _passing:
        return
    guards = [guard for guard in _guards if number in guard._watched and _is_running(guard.within, frame)]
    earlier = _earlier[number]
    if not guards:
        if callable(earlier):
            _pass_on(number, frame)
        elif earlier == signal.SIG_DFL and signal.getsignal(number) is _handle:
            signal.signal(number, earlier)
            signal.raise_signal(number)
        return
    if submitit_jobs.sits_out(earlier) and _watched().intersection(_submitits()):
        for guard in guards:  # stopping now would end the job before the signal that requeues it
            guard.ask_for_save()
        return
    if number == signal.SIGINT:
        if any(guard._had_ctrl_c for guard in guards):
            raise KeyboardInterrupt
        with suppress(OSError):
            os.write(2, b"\nsavegame: saving at the next step. Press Ctrl-C again to stop at once.\n")
    if not any(guard.pending for guard in _guards):
        _owed.clear()  # left by a block that another exit got out of first
    if callable(earlier) and earlier is not signal.default_int_handler and number not in _owed:
        _owed.append(number)
    for guard in guards:
        guard._had_ctrl_c |= number == signal.SIGINT
        guard.take(number)
        guard.notify()


_forking = threading.local()


def _before_fork() -> None:
    # Until the child has dropped our handler, that would swallow the SIGTERM of a prompt `terminate()`.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _watched()) if _guards else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _drop_in_child() -> None:
    for guard in _guards:
        guard.pending = None
    _guards.clear()
    _owed.clear()
    _native.clear()  # the threads that they report to are not in the child
    _put_back()
    workers.forget()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_drop_in_child)
