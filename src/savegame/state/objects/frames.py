"""Reads and assigns the variables of a running function."""

from __future__ import annotations

import ctypes
import inspect
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from savegame.arrays import bulk
from savegame.state.objects.territory import frames_from

_leaving: set[int] = set()  # the `id` of each running frame that a restart will not have


@contextmanager
def left_behind(frames: Iterable[FrameType]) -> Iterator[None]:
    """Have the variables of these running functions saved like those of one that has returned, during the block."""
    _leaving.update(map(id, frames))
    try:
        yield
    finally:
        _leaving.clear()


def sharing(code: CodeType, variable: str) -> FrameType | None:
    """Return the running function that this code would share a variable with, if it were defined now."""

    def shares(outer: CodeType) -> bool:
        inner = (one for one in outer.co_consts if type(one) is CodeType and variable in one.co_freevars)
        return any(one is code or shares(one) for one in inner)

    running = (frame for frame in frames_from(sys._getframe(1)) if id(frame) not in _leaving)
    return next((frame for frame in running if variable in frame.f_code.co_cellvars and shares(frame.f_code)), None)


def local_names(frame: FrameType) -> tuple[str, ...]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return () if frame.f_locals is frame.f_globals else tuple(frame.f_locals)
    return (*code.co_varnames, *code.co_cellvars, *code.co_freevars)


def assign_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # where `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def forget_copy_of_locals(frame: FrameType) -> None:
    """Empty the copy that reading `f_locals` leaves on a frame.

    It would keep this pass's tensors alive until the next save.
    """
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        copy = frame.f_locals
        for name in local_names(frame):
            copy.pop(name, None)


def end_trace_event(frame: FrameType) -> None:
    """Call this last in a trace function that has read a frame. Python then assigns the copy of its variables back."""
    if sys.version_info < (3, 13):
        copy = frame.f_locals
        if sys.version_info >= (3, 11) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))  # so it does not
            for name in local_names(frame):
                copy.pop(name, None)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a running function's variables, and leave none behind."""
    found = dict(frame.f_locals)
    if bulk.count_holders(bulk.boxed([frame.f_locals], 1))[0] <= 1:  # or else the program holds that very copy
        forget_copy_of_locals(frame)
    return found


class FunctionVariables(MutableMapping[str, Any]):
    """What `locals()` is only a copy of."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame

    def __getitem__(self, name: str) -> Any:
        return self._frame.f_locals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        assign_local(self._frame, name, value)

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"the variable {name!r} of a running function cannot be unbound")

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._frame.f_locals))

    def __len__(self) -> int:
        return len(self._frame.f_locals)


def function_of(mapping: Any, *, is_unlikely: bool = False) -> FrameType | None:
    """Return the frame of the running function whose `locals()` this is.

    Reading a frame's variables leaves a copy, which then counts as a holder of each. So with `is_unlikely`, a frame is
    only read if the mapping has all its arguments, or else its first variable.
    """
    frame: FrameType | None = sys._getframe(1)  # its own frame would hold itself, and all its callers' variables
    while type(mapping) is dict and frame is not None:
        code = frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED and not {"locals", "vars"}.isdisjoint(code.co_names)
        needed = code.co_varnames[: code.co_argcount or 1] if is_unlikely else ()
        if is_function and set(needed) <= mapping.keys() <= set(local_names(frame)):
            found = frame.f_locals
            bound = {name: id(value) for name, value in found.items() if value is not mapping}
            if found is mapping or (bound and bound == {name: id(value) for name, value in mapping.items()}):
                return frame
        frame = frame.f_back
    return None
