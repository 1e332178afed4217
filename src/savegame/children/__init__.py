"""A *line* to each process that the program starts with multiprocessing, over which a run saves and restores it.

Workers are mostly started before the run is, so `import savegame` wraps `Process.start`. A line costs a pipe, and a
handler of SIGURG in the child. It is silent until a run's state leads to a pipe, a queue, a process or a pool.

A worker must wait in `recv`, `get`, `poll` or `wait` when a pass ends. A save waits two seconds for that, and then has
a gap. The resume is inexact unless the restart's worker waits in the same place. A pool hands a task to whichever
worker is free, so a program whose results depend on that does not repeat itself, with savegame or without.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import pkgutil
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from time import monotonic, sleep
from typing import Any

from savegame.children import inside
from savegame.children.inside import Failure, Request

# These have ways of their own to be saved, or have no state of the run.
_WITHOUT_LINES = ("torch.", "gymnasium.", "gym.", "stable_baselines3.", "multiprocessing.managers", "savegame.")
_OF_POOLS = ("multiprocessing.pool", "concurrent.futures.process")
_DEFAULT = multiprocessing.get_all_start_methods()[0]
_TO_HEAR = 0.25  # seconds
_NUDGE = 0.05  # seconds until the signal is sent again. One that comes just before a read does not interrupt it.


@dataclass(eq=False)
class Line:
    """The parent's end of the line to one child."""

    process: Any
    end: Any
    is_of_pool: bool
    was_shielded: bool  # it may still be, since a signal that tells it otherwise can be missed
    owed: int = 0  # replies that are yet to come

    def is_alive(self) -> bool:
        return not self.process._closed and bool(self.process.is_alive())

    def send(self, request: Request) -> None:
        with suppress(OSError):
            self.end.send(request)
            self.owed += request.stays
            self.nudge()

    def nudge(self) -> None:
        """Signal the child, so that it reads its end of the line."""
        with suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGURG)

    def reply(self, deadline: float) -> Any:
        """Return the reply to the last request."""
        reply: Any = Failure("does not answer")
        with suppress(EOFError, OSError):
            while self.owed and self.is_alive():
                if self.end.poll(_NUDGE):
                    reply, self.owed = self.end.recv(), self.owed - 1
                elif monotonic() > deadline:
                    break
                else:
                    self.nudge()
        return Failure("does not answer") if self.owed else reply


_lines: list[Line] = []  # in the order of their starts
_shielded: tuple[int, ...] = ()
is_child = False  # this process has a line to its parent
at_start_of_pool: str | None = None  # names a function that each worker of a pool calls before its first task


def lines() -> list[Line]:
    """Return those of the children that are alive."""
    _lines[:] = [line for line in _lines if line.is_alive()]
    return list(_lines)


@contextmanager
def as_in_a_child() -> Iterator[None]:
    """Make the process see its children, during the block, as a fork of it would."""
    global _lines, is_child
    before = _lines, is_child
    _lines, is_child = [], True
    try:
        yield
    finally:
        _lines, is_child = before


@contextmanager
def holding(workers: Sequence[Line], patience: float) -> Iterator[Failure | None]:
    """Keep these workers where they are, once all wait for a message. If they do not in time, this gives a Failure."""
    deadline, pause = monotonic() + patience, 0.001
    while True:
        asked = [line for line in workers if not line.owed or line.reply(0) is None or not line.owed]
        try:
            for line in asked:
                line.send(Request(inside.check_waiting, stays=True))
            failure = next(filter(None, [line.reply(deadline) for line in workers]), None)
            if failure is None or monotonic() > deadline:
                yield failure
                return
        finally:
            for line in asked:
                line.send(Request(None))
        sleep(pause := min(2 * pause, _NUDGE))


def call(workers: Sequence[Line], function: str, arguments: Iterable[Any]) -> list[Any]:
    """Return `function(frame, argument)` of each worker that is being held, or a Failure. They run side by side."""
    for line, argument in zip(workers, arguments, strict=True):
        line.send(Request.to_call(function, argument))
    return [inside.unpack(line.reply(float("inf"))) for line in workers]


def shield(signals: tuple[int, ...]) -> None:
    """Have the children outlast these signals and no others, unless they have handlers of their own."""
    global _shielded
    _shielded = signals
    for line in lines():
        line.was_shielded |= signal.SIGTERM in signals
        line.send(Request(inside.shield, signals))


def end_with_the_process() -> None:
    """Make the children daemons. One that has outlasted the signal would keep the interpreter from exiting."""
    for line in _lines:
        line.process._config["daemon"] = True


def _terminate(line: Line, send_sigterm: Callable[[], None]) -> None:
    """Stand in for `terminate`, which a child would outlast while it is shielded."""
    if not line.was_shielded:
        return send_sigterm()
    line.send(Request(inside.shield, (), stays=True))
    has_heard = line.reply(monotonic() + _TO_HEAR) is None
    send_sigterm()
    line.send(Request(None))
    if not has_heard and line.process._popen.wait(_TO_HEAR) is None:  # it is stuck in native code
        line.process._popen.kill()
    return None


def _forget() -> None:
    global _shielded
    _lines.clear()
    _shielded = ()


def _prepare_server(process: Any) -> None:
    """Make a fork server outlast signals too, since multiprocessing takes its children for dead once it is."""
    method = getattr(process, "_start_method", None) or multiprocessing.get_start_method(allow_none=True)
    if (method or _DEFAULT) == "forkserver":
        server = pkgutil.resolve_name("multiprocessing.forkserver:_forkserver")
        server.set_forkserver_preload([*dict.fromkeys([*server._preload_modules, "savegame.children.server"])])


def install() -> None:
    """Wrap `Process.start`, so that each child from now on gets a line."""
    start = BaseProcess.start

    @functools.wraps(start)
    def start_with_line(process: Any) -> None:
        _prepare_server(process)
        home = str(getattr(process._target or type(process), "__module__", ""))
        if home.startswith(_WITHOUT_LINES) or "run" in vars(process) or process._popen or process._closed:
            return start(process)
        ours, theirs = multiprocessing.Pipe()
        line = Line(process, ours, home in _OF_POOLS, signal.SIGTERM in _shielded)
        process.run = functools.partial(_run, theirs, _shielded, at_start_of_pool if line.is_of_pool else None)
        with theirs:
            try:
                start(process)
            finally:
                del process.run
        _lines[:] = [*lines(), line]
        process._popen.terminate = functools.partial(_terminate, line, process._popen.terminate)
        return None

    if hasattr(signal, "SIGURG"):
        BaseProcess.start = start_with_line  # type: ignore[method-assign,assignment]
        os.register_at_fork(after_in_child=_forget)


def _run(end: Any, signals: tuple[int, ...], first: str | None) -> None:
    """Begin to listen on the line, and then run the process's own code. This runs in the child."""
    global is_child
    process, is_child = multiprocessing.current_process(), True
    del process.run
    inside.listen(end, signals)
    if first:
        pkgutil.resolve_name(first)()
    process.run()
