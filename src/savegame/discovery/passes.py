"""A pass of the loop that is under way: saves it from inside an inner loop, and finishes it after a restart.

A *stop* is a place in a function from which it can go on (`state/frames/stops.py`). A *rest* is what a function does
from a stop on, compiled on its own (`state/frames/rests.py`). A *mark* is JSON that finds a frame's stop again
(`state/frames/continuing.py`).
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType
from typing import Any

from savegame.discovery import waiting
from savegame.discovery.syntax import Loop
from savegame.discovery.variables import PASS, VARIABLES, Variables
from savegame.state.frames import continuing, managers, routines, slots, sources, stops
from savegame.state.frames.continuing import CannotGoOn, Mark, State
from savegame.state.frames.liveness import in_scope
from savegame.state.frames.rests import Rest, rest_of
from savegame.state.frames.routines import Routine
from savegame.state.objects import frames, territory
from savegame.state.start.baseline import Baseline
from savegame.state.tracker import Taken

# They only pass a call on, as `@torch.no_grad()` and a module's `__call__` do.
_PASSING_ON = ("torch.utils._contextlib", "torch.nn.modules.module", "torch.amp.autocast_mode")
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class LoopPasses:
    """Those of the loop in `frame`. With `may_return`, that frame returns what the rest of a pass has returned."""

    def __init__(self, frame: FrameType, loop: Loop, variables: Variables, *, may_return: bool) -> None:
        self.score: Any = None  # of the pass under way
        self._frame, self._loop, self._variables, self._may_return = frame, loop, variables, may_return
        self._text = sources.text_now(frame.f_code, frame.f_globals)
        self._own = (territory.name_of(frame.f_globals).partition(".")[0],)
        self._is_in_mode = managers.modes_now()[1]
        self._rest: tuple[FrameType, Rest] | None = None  # that runs in place of the frame
        self._routines: dict[int, tuple[Any, Routine | None]] = {}  # by the `id` of a code

    @functools.cached_property
    def _outermost(self) -> tuple[Routine, stops.Loop] | None:
        frame = self._frame
        is_plain = frame.f_code.co_flags & inspect.CO_OPTIMIZED or frame.f_locals is frame.f_globals
        routine = routines.of_code(frame.f_code, frame.f_globals, sources.parsed(self._text)) if is_plain else None
        if routine is None or self._loop.yields or not slots.are_readable():
            return None
        loops = (stop.node for stop in stops.stops_in(routine.body) if isinstance(stop.node, stops.Loop))
        return next(((routine, loop) for loop in loops if loop.lineno == self._loop.line), None)

    def path_to(self, top: FrameType) -> list[FrameType]:
        """Return the frames of the pass, from the loop's own in, for as long as they could be saved."""
        running = list(territory.frames_from(top))[::-1]
        first = self._frame if self._rest is None else self._rest[0]
        if first not in running or self._outermost is None:
            return []
        path = [first]
        for frame in running[running.index(first) + 1 :]:
            if frame.f_globals is vars(continuing) and routines.is_rest(path[-1].f_code):
                continue
            if self._routine_of(frame) is None:
                break
            path.append(frame)
        return path

    def _routine_of(self, frame: FrameType) -> Routine | None:
        code = frame.f_code
        if id(code) not in self._routines:
            is_call = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _SUSPENDING
            is_known = self._is_users(frame) or territory.name_of(frame.f_globals) in _PASSING_ON
            self._routines[id(code)] = code, routines.of_frame(frame) if is_call and is_known else None
        return self._routines[id(code)][1]

    def _is_users(self, frame: FrameType) -> bool:
        return territory.owner_of(frame.f_globals, self._own) is territory.Owner.USER

    def loops_around(self, path: list[FrameType]) -> Iterator[tuple[FrameType, stops.Stop]]:
        """Yield the inner loops that are under way, from the outermost in."""
        for frame in (frame for frame in path if frame is path[0] or self._is_users(frame)):
            for stop in stops.stops_in(self._body_of(frame, path)):
                loop = stop.node
                if isinstance(loop, stops.Loop) and loop.lineno <= (frame.f_lineno or 0) <= (loop.end_lineno or 0):
                    yield frame, stop

    def _body_of(self, frame: FrameType, path: list[FrameType]) -> list[ast.stmt]:
        routine = self._routine_of(frame) if frame is not path[0] else None
        assert self._outermost
        return routine.body if routine else self._outermost[1].body

    @contextmanager
    def frozen(self, top: FrameType, stop: stops.Stop) -> Iterator[list[Mark]]:
        """Make the loop's variables include those of the pass, within the block, and yield a mark for each frame.

        `top` is about to begin a pass of `stop`.
        """
        path = self.path_to(top)
        if path[-1:] != [top]:
            raise CannotGoOn("was called in a way that cannot be repeated")
        at = [waiting.stop_of(one, self._body_of(one, path), called) for one, called in pairwise(path)]
        at.append(stop)
        self._copy_out()
        with frames.left_behind(path[1:]):
            marks, states = list[Mark](), list[State]()
            for frame, place in zip(path, at, strict=True):
                routine = self._routine_of(frame) if marks else None
                mark, state = (
                    continuing.freeze(frame, rest_of(routine, place)) if routine else self._own_part(frame, place)
                )
                marks.append(mark)
                states.append(state)
            self._refer(marks, states)
            marks[0]["grad"] = self._grad_mode(at, states)
            self._variables.hold_pass({"frames": states, "score": self.score})
            del states, state
            try:
                yield marks
            finally:
                self._variables.take_pass()

    def _own_part(self, frame: FrameType, stop: stops.Stop) -> tuple[Mark, State]:
        """Save what the loop's own function has made in this pass. `Variables` has the rest."""
        rest = self._own_rest(stop)
        names = self._made_in_pass(rest)
        values = self._variables.read(names)
        if excluded := self._variables.exclude.intersection(values):
            raise CannotGoOn(f"needs {min(excluded)}, which is excluded")
        mark = {**stops.mark_of(stop, rest.loop.body), "names": list(values), "unbound": sorted(names - values.keys())}  # type: ignore[union-attr]
        return mark, {**values, "(blocks)": continuing.held_at(frame, stop)}

    def _made_in_pass(self, rest: Rest) -> set[str]:
        used = self._loop.assigned if rest.reads_all else rest.live
        return (used & self._loop.assigned) - self._variables.followed()

    def _own_rest(self, stop: stops.Stop) -> Rest:
        assert self._outermost
        routine, loop = self._outermost
        rest = rest_of(routine, stop, loop)
        ways_out = {type(node) for line in loop.body for node in in_scope(line)}
        if ast.Return in ways_out and not self._may_return:
            raise CannotGoOn("is inside a loop with a `return`")
        if (loop.orelse and ast.Break in ways_out) or not rest.is_faithful:
            raise CannotGoOn("is inside a loop with `else` and `break`, or with `locals()`")
        return rest

    def _refer(self, marks: list[Mark], states: list[State]) -> None:
        """Replace each variable that has a value of the loop's by its label, since that may be the script's to set."""
        labels = self._variables.labels_by_id()
        for mark, state in zip(marks, states, strict=True):
            mark["same"] = {name: labels[id(value)] for name, value in state.items() if id(value) in labels}
            for name in mark["same"]:
                del state[name]

    def _grad_mode(self, at: list[stops.Stop], states: list[State]) -> bool:
        has_grad, is_in_mode = managers.modes_now()
        blocks = (
            pair
            for stop, one in zip(at, states, strict=True)
            for pair in zip(stop.open_blocks(), one["(blocks)"], strict=True)
        )
        is_entered = any(isinstance(block, ast.withitem) and managers.is_mode(value) for block, value in blocks)
        if is_in_mode != self._is_in_mode and not is_entered:
            raise CannotGoOn("is in a mode of torch that no `with` of its own has entered")
        return has_grad

    def prepare(self, marks: list[Mark], on_arrival: Callable[[], None]) -> Callable[[], Any]:
        """Return what finishes the pass that was restored. That returns PASSED, a `Broke`, or the function's result."""
        saved = self._variables.take_pass()
        if self._outermost is None or (stop := stops.find(marks[0], self._outermost[1].body)) is None:
            raise CannotGoOn("is no longer in the script as it was")
        if not isinstance(saved, dict) or len(states := saved.get("frames", ())) != len(marks):
            raise CannotGoOn("was not restored")
        rest, known = self._own_rest(stop), self._variables.by_label()
        for mark, state in zip(marks, states, strict=True):
            state.update({name: known[label] for name, label in mark["same"].items() if label in known})
        needed = self._made_in_pass(rest) - set(marks[0]["unbound"]) - states[0].keys()
        if new := needed - self._variables.read(needed).keys():
            raise CannotGoOn(f"has been edited, and now needs the variable {min(new)}")

        def arrive() -> None:
            managers.set_grad_mode(bool(marks[0]["grad"]))
            on_arrival()

        inner: Callable[[], Any] = arrive
        for mark, state in zip(marks[:0:-1], states[:0:-1], strict=True):
            inner = continuing.thaw(continuing.find(mark), mark, state, inner)
        blocks, self.score = states[0].pop("(blocks)"), saved["score"]
        self._variables.write(states[0])
        own = slots.variables_of(self._frame) if rest.routine.is_function else {}
        return functools.partial(self._finish, continuing.function_of(rest, own, blocks, inner, self._note(rest)))

    def _note(self, rest: Rest) -> Callable[[FrameType], None]:
        return lambda frame: setattr(self, "_rest", (frame, rest))

    def _finish(self, function: Callable[[], Any]) -> Any:
        try:
            return function()
        finally:
            self._copy_out()
            self._rest = None

    def _copy_out(self) -> None:
        """Give the loop's frame the variables that the rest of its pass has assigned. Cells and globals are shared."""
        if self._rest is not None and self._rest[1].routine.is_function:
            frame, rest = self._rest
            names = rest.assigned.intersection(rest.own).difference(rest.cells)
            self._variables.write({name: one for name, one in slots.variables_of(frame).items() if name in names})


def refuse_new_gaps(baseline: Baseline, taken: Taken) -> None:
    """Raise unless a save within a pass is as exact as one at its end."""
    gaps = [*taken.doubts, *(gap for item in taken.items.values() for gap in item.gaps)]
    gaps = [gap for gap in gaps if PASS in gap.path or not (gap.declared or gap.reason in baseline.told)]
    for gap in (*gaps, *(gap for gap in taken.capture.made_outputs if gap.path not in baseline.made_outputs)):
        raise CannotGoOn(f"has {gap.path.removeprefix(f'{VARIABLES}.')}, and that {gap.reason.partition('. ')[0]}")
