"""Tells which phase of its run a loop is, from the loops that this process has run on that directory."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from savegame.loop.experiment import Program
from savegame.loop.phases import Phase
from savegame.store import catalog


@dataclass
class Turn:
    """One run of a loop in this process."""

    phase: Phase
    call: tuple[Any, ...]  # tells one call of its function from another, as far as that keeps no frame alive
    line: int
    is_inner: bool  # another loop of its function is around it
    objects: weakref.WeakValueDictionary[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    run_id: str = ""
    step: int = 0  # the last that it completed
    has_ended: bool = False  # the program went on after it, as far as that can be seen
    is_saved: bool = False  # the run has the state with which it ended

    def next_phase(self, program: Program) -> Phase:
        return Phase(self.phase.number + 1, self.step, self.is_saved, program, self.phase.gaps)


_turns: dict[str, list[Turn]] = {}


def begin(
    directory: Path, frame: FrameType, program: Program, values: Iterable[Any], *, is_inner: bool, is_hooked: bool
) -> Turn:
    """Begin a loop's turn in the run, and decide which phase it is.

    A loop that is like an earlier one is that phase again, as in a notebook, unless it carries the last one on.

    `is_inner` says that another loop of its function is around it. `is_hooked` is for `savegame run`.
    """
    turns = _turns.setdefault(os.path.realpath(directory), [])
    if turns and turns[-1].run_id != _run_id(directory):
        turns.clear()
    code = frame.f_code.co_filename if frame.f_code.co_name == "<module>" else id(frame.f_code)
    is_cell = "get_ipython" in frame.f_globals and frame.f_code.co_name == "<module>"
    call = (code, len(frame.f_globals.get("In", ()))) if is_cell else (code, id(frame), _place_of(frame.f_back))
    turn = Turn(Phase(program=program), call, frame.f_lineno, is_inner)
    for value in values:
        with suppress(TypeError):
            turn.objects[id(value)] = value
    if turns:
        last, digests = turns[-1], program.digests()
        alike = [at for at, one in enumerate(turns) if one.phase.program and one.phase.program.is_like(digests)]
        is_further_down = turn.call == last.call and turn.line > last.line  # even if an exception ended the last
        if is_hooked or is_further_down or (last.has_ended and (not alike or _carries_on(turn, last, frame))):
            turn.phase = last.next_phase(program)
        else:
            at = len(turns) - 1 if not last.has_ended and (not alike or alike[-1] == len(turns) - 1) else alike[0]
            del turns[at:]
            turn.phase = turns[-1].next_phase(program) if turns else turn.phase
    turns.append(turn)
    return turn


def _carries_on(turn: Turn, last: Turn, frame: FrameType) -> bool:
    if turn.call == last.call and turn.is_inner:
        return True
    return any(key in last.objects for key in turn.objects) and "get_ipython" not in frame.f_globals


def _place_of(frame: FrameType | None) -> tuple[int, int] | None:
    return None if frame is None else (id(frame), frame.f_lasti)


def note_run(turn: Turn, directory: Path) -> None:
    turn.run_id = _run_id(directory)


def _run_id(directory: Path) -> str:
    with suppress(OSError):
        return (directory / catalog.RUN_ID).read_text()
    return ""
