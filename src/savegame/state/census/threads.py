"""The user's code that runs in other threads. The objects that it holds are watched, and its position is a gap."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from savegame.format.manifest import Gap
from savegame.state.census.sorts import Role, sort_of
from savegame.state.objects import bytecode, frames, territory

_MOVES_ON = (
    "runs in another thread, which starts from its beginning after a restart. %s Keep what it has to remember in an "
    "object that the script makes before the loop"
)


def frames_of(is_wanted: Callable[[threading.Thread], bool]) -> Iterator[FrameType]:
    """Yield the frames of the user's in these threads.

    This thread is left out, as are the main one, which waits for it, and savegame's own.
    """
    waiting = threading.current_thread(), threading.main_thread()
    others = [one for one in threading.enumerate() if one not in waiting and not one.name.startswith("savegame-")]
    wanted = [one.ident for one in others if is_wanted(one)]
    tops = sys._current_frames() if wanted else {}
    for frame in (frame for number in wanted for frame in territory.frames_from(tops.get(number or 0))):
        if territory.owner_of(frame.f_globals) is territory.Owner.USER:
            yield frame


def live_variables(frame: FrameType) -> dict[str, Any]:
    live, _, _ = bytecode.ahead_of(frame.f_code, frame.f_lasti)
    return {name: value for name, value in frames.variables_of(frame).items() if name in live}


def gap_of(frame: FrameType, is_known: Callable[[Any], bool]) -> Gap | None:
    """Return why a restarted thread would not be where this frame is, if it would not."""
    code = frame.f_code
    _, assigned, is_in_loop = bytecode.ahead_of(code, frame.f_lasti)
    lost = []
    for name, value in live_variables(frame).items():
        is_fixed = sort_of(type(value), value).role in (Role.CONSTANT, Role.MODULE, Role.CLASS, Role.WIRING, Role.OURS)
        if name not in code.co_freevars and (name in assigned or not (is_fixed or is_known(value))):
            lost.append(name)
    if lost:
        return Gap(f"{code.co_name}()", _MOVES_ON % f"It loses its {', '.join(lost)}.")
    return Gap(f"{code.co_name}()", _MOVES_ON % "It is inside a `for` loop.") if is_in_loop else None
