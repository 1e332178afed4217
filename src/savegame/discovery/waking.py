"""Gets control at an inner loop, once a save has waited for the end of the pass for too long.

Until then the program runs untouched. A thread then has the main one trace the lines of the frames that are in a loop,
until one of those loops begins a pass.

A *stop* is a place in a function from which it can go on (`state/frames/stops.py`).
"""

from __future__ import annotations

import ast
import ctypes
import logging
import math
import sys
import threading
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import Any

from savegame.discovery.passes import LoopPasses
from savegame.state.frames import stops
from savegame.state.frames.continuing import CannotGoOn
from savegame.state.objects import frames, territory

log = logging.getLogger("savegame")

PATIENCE = 0.5  # seconds for which a save waits for the end of the pass
_TURN = 0.1  # seconds after which each deeper loop will do too. Less is under way in a shallow one.
_FIRST_RETRY, _LAST_RETRY = 0.5, 60.0  # seconds until a loop is tried again at which a save would be inexact
_WARNING_AFTER = 3.0

_running: list[Waker] = []  # the last is the innermost run's


class Waker:
    """Call `start` and `stop` on the main thread.

    Args:
        passes: Those of the loop.
        due_since: Returns when a save or a stop was ordered, by `monotonic`, or infinity. It is called on any thread.
        save: Saves a frame that is about to begin a pass of a loop, or raises `CannotGoOn`.
    """

    def __init__(
        self, passes: LoopPasses, due_since: Callable[[], float], save: Callable[[FrameType, stops.Stop], None]
    ) -> None:
        self._passes, self._due_since, self._save = passes, due_since, save
        self._stopped = threading.Event()
        self._tracers: dict[FrameType, _Tracer] = {}
        self._earlier_trace: Any = None
        self._retries: dict[stops.Stop, tuple[float, float]] = {}  # when, and the wait that led to that
        self._is_posted = self._is_busy = self._is_asked = self._has_warned = False

    def start(self) -> None:
        if threading.current_thread() is threading.main_thread() and self not in _running:
            _running.append(self)
            threading.Thread(target=self._watch, name="savegame-waker", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        if self in _running:
            _running.remove(self)
            self._release()

    def _watch(self) -> None:
        while not self._stopped.wait(_TURN / 4 if self._tracers or self._waited() > 0 else _TURN):
            if (self._tracers or self._waited() >= PATIENCE) and not self._is_posted and _running[-1:] == [self]:
                self._is_posted = True
                if ctypes.pythonapi.Py_AddPendingCall(_on_main_thread, None):
                    self._is_posted = False

    def _waited(self) -> float:
        return monotonic() - self._due_since()

    def update(self, top: FrameType) -> None:
        """Trace the frames whose loops have their turn. It runs between any two bytecodes, so it reads no variable."""
        try:
            if not (self._is_busy or self._is_asked):
                self._update(top)
        finally:
            self._is_posted = False

    def _update(self, top: FrameType) -> None:
        if (waited := self._waited()) < PATIENCE:
            return self._release()
        depth, now = 1 + min(waited - PATIENCE, 100) / _TURN, monotonic()
        loops = list(self._passes.loops_around(self._passes.path_to(top)))[: int(depth)]
        wanted = [(frame, stop) for frame, stop in loops if self._retries.get(stop, (0, 0))[0] <= now]
        for frame, stop in wanted:
            self._trace(frame).loops.add(stop)
        if self._tracers and not any(frame in self._tracers for frame in territory.frames_from(top)):
            self._release()
        return None

    def ask(self, top: FrameType) -> None:
        """Save at the start of the pass that this frame's loop is fetching an item for."""
        loops = self._passes.loops_around(self._passes.path_to(top)) if _running[-1:] == [self] else ()
        for frame, stop in [*loops][-1:]:
            tracer = self._trace(frame)
            tracer.loops.add(stop)
            tracer.line, self._is_asked = frame.f_lineno, True

    def _trace(self, frame: FrameType) -> _Tracer:
        if not self._tracers:
            self._earlier_trace = sys.gettrace()
        if frame not in self._tracers:
            frame.f_trace = self._tracers[frame] = _Tracer(self, frame.f_trace)
            sys.settrace(_ignore)  # a debugger's or coverage's may never call that of a frame
        return self._tracers[frame]

    def _release(self) -> None:
        tracers, self._tracers, self._is_asked = self._tracers, {}, False
        for frame, tracer in tracers.items():
            frame.f_trace = tracer.earlier
        if tracers:
            sys.settrace(self._earlier_trace)

    def serve(self, frame: FrameType, stop: stops.Stop) -> None:
        is_due, self._is_busy = self._is_asked or self._waited() > 0, True
        try:
            self._release()
            if is_due:
                self._save(frame, stop)
        except CannotGoOn as reason:
            self._put_off(frame, stop, reason)
        finally:
            frames.end_trace_event(frame)
            self._is_busy = False

    def _put_off(self, frame: FrameType, stop: stops.Stop, reason: CannotGoOn) -> None:
        wait = min(2 * self._retries.get(stop, (0, _FIRST_RETRY / 2))[1], _LAST_RETRY)
        self._retries[stop] = monotonic() + wait, wait
        log.debug("No save at line %d, which %s.", getattr(stop.node, "lineno", 0), reason)
        if _WARNING_AFTER < self._waited() < math.inf and not self._has_warned:
            self._has_warned = True
            place = frame.f_code.co_filename, getattr(stop.node, "lineno", 0)
            log.warning("A save waits for an outer loop. It would not be exact at %s:%d, which %s.", *place, reason)


class _Tracer:
    """A loop begins a pass when a line of its body follows one of its head."""

    def __init__(self, waker: Waker, earlier: Any) -> None:
        self.loops: set[stops.Stop] = set()
        self.line, self.earlier, self._waker = 0, earlier, waker

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "line":
            before, self.line = self.line, frame.f_lineno
            for stop in [stop for stop in list(self.loops) if _begins_pass(stop.node, before, self.line)]:
                self._waker.serve(frame, stop)


def _begins_pass(loop: Any, before: int, line: int) -> bool:
    head_end = (loop.iter if isinstance(loop, ast.For) else loop.test).end_lineno or 0
    return bool(loop.lineno <= before <= head_end < loop.body[0].lineno <= line <= loop.body[-1].end_lineno)


def _ignore(frame: FrameType, event: str, argument: Any) -> None:
    """Leave a frame that begins untraced."""


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def _on_main_thread(unused: Any) -> int:
    if _running:
        _running[-1].update(sys._getframe(1))
    return 0
