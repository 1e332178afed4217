"""The variables of functions that wait for a call, and the values that their statements have worked out so far."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import suppress
from types import CellType, FrameType
from typing import Any

from savegame.state.frames import slots
from savegame.state.frames.continuing import CannotGoOn
from savegame.state.objects import bytecode


class Waiting(MutableMapping[str, Any]):
    """They can be assigned while the frames stand still, and hold for any frames that are at the same `place`."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        self._slots: dict[str, tuple[FrameType, int, bool]] = {}  # each with whether it has a cell
        self.place = [f"{one.f_code.co_name} {slots.calls_before(one)}" for one in frames]
        for depth, frame in enumerate(frames):
            code, suffix = frame.f_code, f"@{depth}" if depth else ""
            stack = slots.kept_stack(frame) if slots.are_readable() else None
            if stack is None or not code.co_flags & inspect.CO_OPTIMIZED or code.co_flags & inspect.CO_GENERATOR:
                raise CannotGoOn(f"waits in {code.co_name}(), in a place whose values cannot be read")
            live, cells = bytecode.ahead_of(code, frame.f_lasti)[0], {*code.co_cellvars, *code.co_freevars}
            for at, name in enumerate(slots.names_of(code)):
                if name in live or name in cells:
                    self._slots[name + suffix] = frame, at, name in cells
            self._slots |= {f"({number}){suffix}": (frame, at, False) for number, at in enumerate(stack)}

    def __getitem__(self, name: str) -> Any:
        frame, at, has_cell = self._slots[name]
        for value in slots.read(frame, at):
            with suppress(ValueError):
                return value.cell_contents if has_cell and type(value) is CellType else value
        raise KeyError(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._slots:  # or else an edit has removed it
            frame, at, has_cell = self._slots[name]
            if has_cell:
                slots.read(frame, at)[0].cell_contents = value
            else:
                slots.write(frame, at, value)

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"the variable {name!r} of a running function cannot be unbound")

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
