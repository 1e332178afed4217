"""The child's end of a line. Requests are served in a signal handler, so the worker stands still meanwhile."""

from __future__ import annotations

import os
import pickle
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

_WAITING = ("recv", "recv_bytes", "get", "poll", "wait")
_CHANNELS = ("multiprocessing.connection", "multiprocessing.queues")
_BELOW_A_WAIT = (*_CHANNELS, "multiprocessing.synchronize", "selectors")
_OF_A_MESSAGE = {"buf", "res"}  # variables of `recv` and `get` that are bound once a message has begun to come


@dataclass
class Failure:
    """The reply to a request that was not served. `why` completes a sentence about the worker."""

    why: str


class Request(NamedTuple):
    """One message from the parent. With no `function`, it lets a child that is being held go on."""

    function: Callable[[Any, Any], Any] | None  # of the frame that was interrupted, and of the argument
    argument: Any = None
    stays: bool = False  # the child replies, and waits for the next request

    @classmethod
    def to_call(cls, function: str, argument: Any) -> Request:
        """Return a request to call the function of this name.

        It goes as bytes, because multiprocessing would move tensors to shared memory.
        """
        return cls(_call, pickle.dumps((function, argument), pickle.HIGHEST_PROTOCOL), stays=True)


def unpack(reply: Any) -> Any:
    return reply if isinstance(reply, Failure) else pickle.loads(reply)


def _call(frame: FrameType, request: bytes) -> bytes:
    function, argument = pickle.loads(request)
    return pickle.dumps(pkgutil.resolve_name(function)(frame, argument), pickle.HIGHEST_PROTOCOL)


def failure_of(error: Exception) -> Failure:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return Failure(f"had an error: {type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})")


_first_frame: FrameType | None = None  # in a worker, the frame that called its `run`
_is_serving = False


def listen(end: Any, signals: tuple[int, ...]) -> None:
    """Serve the requests on `end` at each SIGURG from now on, and outlast `signals`."""

    def serve(number: int, frame: Any) -> None:
        global _is_serving
        if _is_serving or os.getpid() != pid:
            return
        _is_serving, stays = True, False
        with suppress(EOFError, OSError):
            while stays or end.poll():
                function, argument, stays = end.recv()
                try:
                    reply = function and function(frame, argument)
                except Exception as error:
                    reply = failure_of(error)
                if stays:
                    end.send(reply)
        _is_serving = False

    global _first_frame
    _first_frame, pid = sys._getframe(1), os.getpid()
    signal.signal(signal.SIGURG, serve)
    shield(None, signals)


def frames_of(top: FrameType | None) -> tuple[list[FrameType], list[FrameType]]:
    """Return the frames of the worker's own code, and those of the wait that it has called, from the outermost in."""
    frames = []
    while top is not None and top is not _first_frame:
        frames.append(top)
        top = top.f_back
    own = next((at for at, frame in enumerate(frames) if frame.f_globals.get("__name__") not in _BELOW_A_WAIT), 0)
    return frames[own:][::-1], frames[:own][::-1]


def check_waiting(top: FrameType, _: None) -> Failure | None:
    """Return a Failure unless the worker waits for a message, and none is on its way."""
    wait = frames_of(top)[1]
    if not wait or wait[0].f_code.co_name not in _WAITING or wait[0].f_globals["__name__"] not in _CHANNELS:
        return Failure("is busy, and does not wait for a message")
    given = wait[0].f_locals
    has_begun = any(_OF_A_MESSAGE.intersection(frame.f_locals) for frame in wait if frame.f_code.co_name != "_recv")
    is_brief = given.get("timeout") == 0 or given.get("block") is False
    if has_begun or is_brief or any(map(has_message, given.get("object_list") or [given["self"]])):
        return Failure("is busy with a message")
    return None


def has_message(channel: Any) -> bool:
    """Return True if this end of a pipe, or this queue, has something to be read."""
    with suppress(AttributeError, NotImplementedError):
        return bool(channel.qsize())  # which counts those that its thread has yet to write
    end = getattr(channel, "_reader", channel)
    return hasattr(end, "poll") and not end.closed and end.readable and bool(end.poll())


_own_handlers: dict[int, Any] = {}  # what the worker had before
_parent = 0


def shield(_: Any, signals: tuple[int, ...]) -> None:
    """Outlast these signals and no others, apart from those for which the worker has a handler of its own."""
    global _parent
    _parent = os.getppid()
    for number in _own_handlers.keys() - signals:
        own = _own_handlers.pop(number)
        if signal.getsignal(number) is _ignore:
            signal.signal(number, own)
    for number in signals:
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            _own_handlers[number] = signal.signal(number, _ignore)
            if hasattr(signal, "siginterrupt"):
                signal.siginterrupt(number, False)


def _ignore(number: int, frame: Any) -> None:
    """Ignore a signal, unless the parent is gone: an orphan has no save to wait for.

    SIG_IGN would not do, since a simulator that the worker launches would inherit it.
    """
    if os.getppid() != _parent:
        signal.signal(number, _own_handlers.pop(number))
        signal.raise_signal(number)
