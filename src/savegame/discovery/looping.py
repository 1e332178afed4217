"""`resumable`: a loop that finds its own state.

A *stop* is a place in a function from which it can go on (`state/frames/stops.py`). A *rest* is what a function does
from a stop on, compiled on its own (`state/frames/rests.py`).
"""

from __future__ import annotations

import ast
import dis
import inspect
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, Generic, TypeVar, cast

from savegame.batches import following_loaders
from savegame.checkpointer import Checkpointer, baseline_of, due_since, held_announcement, save_within, set_total
from savegame.discovery import edits, inner, sequence, settings, syntax
from savegame.discovery.iterables import Items
from savegame.discovery.passes import LoopPasses, refuse_new_gaps
from savegame.discovery.sequence import Turn
from savegame.discovery.settings import Setting
from savegame.discovery.syntax import Exit, Loop
from savegame.discovery.variables import PROGRESS, VARIABLES, Variables
from savegame.discovery.waking import Waker
from savegame.errors import CorruptCheckpointError, Interrupted, SavegameError, UnsupportedValueError
from savegame.format.manifest import Gap
from savegame.loop import exit_status
from savegame.loop.experiment import Program
from savegame.loop.pipeline import Save
from savegame.loop.report import ResumeReport
from savegame.policy import quantities
from savegame.policy.triggers import Triggers
from savegame.run import stored
from savegame.state.capturing.capture import MayDiffer
from savegame.state.census.entrances import Surrounded
from savegame.state.frames import sources
from savegame.state.frames.continuing import PASSED, Broke, CannotGoOn
from savegame.state.frames.stops import Stop
from savegame.state.items import Ring, unwrap
from savegame.state.objects import territory
from savegame.store import durable

T = TypeVar("T")
_LEAVING = ("POP_TOP", "POP_ITER")
_OTHER_ITEMS = (
    "the set-up has made other items for the loop than at the first start, so some may be left out or repeated. Make "
    "them the same at every start"
)
_OF_RESUME = tuple(inspect.signature(Checkpointer.resume).parameters)[1:]


class Resumable(Generic[T]):
    """What `resumable` returns. `checkpointer` and `resumed` are None until the loop has started."""

    def __init__(
        self,
        iterable: Iterable[T],
        directory: str | os.PathLike[str],
        state: Mapping[str, Any] | None,
        exclude: Iterable[str],
        options: Mapping[str, Any],
    ) -> None:
        self.checkpointer: Checkpointer | None = None
        self._iterable, self._directory = iterable, directory
        self._given, self._has_given = dict(state or {}), state is not None
        self._exclude = quantities.names(exclude, "exclude")
        self._options = {name: value for name, value in options.items() if name not in _OF_RESUME}
        self._resume_options = {name: value for name, value in options.items() if name in _OF_RESUME}
        self._progress = {"settings": "{}", "left": ""}  # `left` is the name of the Exit that ended the run
        for name in self._given.keys() & {VARIABLES, PROGRESS}:
            raise ValueError(f"resumable() uses the item name {name!r} itself. Give that item of `state` another.")

    @property
    def resumed(self) -> ResumeReport | None:
        """The report of the resume, or None on a new run."""
        return self.checkpointer.resumed if self.checkpointer else None

    def score(self, value: Any) -> None:
        """Give the pass that is under way the score `value`. It is saved at its end if that is among the best."""
        if self in inner.running:
            self._passes.score = value

    def __iter__(self) -> Iterator[T]:
        frame = sys._getframe(1)
        is_direct = _instruction(frame) == "GET_ITER"
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "tqdm":
            frame = frame.f_back
            is_direct = is_direct and _instruction(frame) == "FOR_ITER"
        if not is_direct:
            raise SavegameError(
                "resumable() must be what a `for` statement loops over: inside enumerate(), zip() or the like, the "
                "count would start again at each restart. Put that inside: `savegame.resumable(enumerate(items), ...)`."
            )
        return self.run_in(frame, syntax.running_in(frame))

    def run_in(self, frame: FrameType, loop: Loop, returned: list[Any] | None = None) -> Iterator[T]:
        """Yield the items of the loop in `frame`.

        The `for` statement holds the only reference to this generator, so it is closed as the loop is left.

        `savegame run` gives `returned`. Its frame returns the value that is put there.
        """
        with following_loaders():
            yield from self._run_in(frame, loop, returned)

    def _run_in(self, frame: FrameType, loop: Loop, returned: list[Any] | None) -> Iterator[T]:
        if self.checkpointer is not None:
            raise SavegameError("This resumable() has been looped over already. Call resumable() again.")
        self._returned = returned
        self._items = items = Items(self._iterable)
        del self._iterable
        variables = Variables(frame, loop, self._given if self._has_given else None, self._exclude, items.changeable())
        described = [self._describe(variables, loop)]
        checkpointer, turn = self._open(frame, loop, variables, described[0])
        passes = self._passes = LoopPasses(frame, loop, variables, may_return=returned is not None)
        self._waker = Waker(passes, partial(due_since, checkpointer), partial(self._save_within, turn))
        is_left = False
        try:
            with checkpointer, self._running():
                skip = (*quantities.names(self._resume_options.pop("skip", ()), "skip"), *variables.handles)
                turn.step = saved = checkpointer.resume(skip=skip, **self._resume_options)
                sequence.note_run(turn, checkpointer.directory)
                report, first = checkpointer.resumed, turn.phase.first
                if report:
                    first, rest = stored(report.checkpoint).head.position.first, self._rest_of_pass(report)
                    self._settle(report, described.pop(), variables, loop, turn)
                del described  # it would keep what holds a config alive
                if self._is_over(frame, loop, turn, turn.step - first):
                    items.use_up(turn.step - first)
                    turn.has_ended = turn.is_saved = True
                    return
                step = _unsaved if turn.phase.is_past else checkpointer.step
                if report and rest:
                    result, rest = rest(), None
                    if result is not PASSED:
                        self._end_early(result, loop, turn, saved)
                        return
                    turn.step += 1
                    saved = turn.step if step(turn.step, score=self._take_score()) else saved
                elif not turn.phase.is_past:
                    self._waker.start()
                for item in items.after(turn.step - first):
                    try:
                        yield item
                    except GeneratorExit:
                        is_left, turn.has_ended = True, not _is_raising(frame)
                        self._leave(_exit_taken(frame, loop), turn, saved)
                        return
                    turn.step = done = turn.step + 1
                    score, passes.score = passes.score, None
                    if step(done, score=score):
                        saved = done
                turn.has_ended = True
                self._leave(Exit.BEFORE, turn, saved if items.is_counted else -1)
        except Interrupted as stop:
            if not is_left:
                raise
            signal.raise_signal(stop.signal)  # Python drops what a generator raises as it is closed
        except Exception as error:
            turn.is_saved = False
            if not is_left:
                raise
            exit_status.fail(checkpointer.directory, error)

    def _open(
        self, frame: FrameType, loop: Loop, variables: Variables, described: dict[str, Setting]
    ) -> tuple[Checkpointer, Turn]:
        directory, program = durable.absolute(self._directory), _program(frame, loop, variables)
        trained = (one for one in (*variables.own_items.values(), *variables.state().values()))
        turn = sequence.begin(
            directory, frame, program, trained, is_inner=loop.is_inner, is_hooked=self._returned is not None
        )
        listed = {**self._given, **variables.items(), PROGRESS: MayDiffer(self._progress)}
        state = Surrounded(listed, partial(variables.surroundings, self._items.iterators), turn.phase)
        self._progress["settings"] = edits.as_text(described)
        total = self._items.total if turn.phase.number == 0 else None  # a later phase may have begun at another step
        self.checkpointer = Checkpointer(directory, state, **{"total": total or None, **self._options})
        held_announcement(self.checkpointer)
        sources.note(territory.users_modules())
        return self.checkpointer, turn

    @contextmanager
    def _running(self) -> Iterator[None]:
        inner.running.append(self)
        try:
            yield
        finally:
            self._waker.stop()
            inner.running.remove(self)
            del self._waker, self._passes  # they hold the frame

    def _settle(
        self, report: ResumeReport, described: dict[str, Setting], variables: Variables, loop: Loop, turn: Turn
    ) -> None:
        assert self.checkpointer
        since = baseline_of(self.checkpointer).since(stored(report.checkpoint).head.givens)
        self._settle_items(report, described, turn, is_edited=since.is_edited)
        look = partial(self._describe, variables, loop)
        before, changed = self._progress["settings"], dict(report.changed)
        self._progress["settings"] = edits.settle(report, before, described, look, variables, since)
        held_announcement(self.checkpointer).log(replace(report, changed=changed))  # `settle` has warned of the rest

    def _settle_items(
        self, report: ResumeReport, described: dict[str, Setting], turn: Turn, *, is_edited: bool
    ) -> None:
        """See to a set-up that has made other items than at the first start, as from the files that the run wrote."""
        assert self.checkpointer
        items, before, now = self._items, edits.items_in(self._progress["settings"]), described[edits.ITEMS].text
        if items.keep_start(before, is_edited=is_edited):
            described[edits.ITEMS] = Setting(items.describe())
            if turn.phase.number == 0 and "total" not in self._options:
                set_total(self.checkpointer, items.total or None)
        elif before and now and before != now and not (is_edited or items.is_range) and items.describe() == now:
            report.gaps.append(Gap("", _OTHER_ITEMS))

    def _is_over(self, frame: FrameType, loop: Loop, turn: Turn, done: int) -> bool:
        """Say how the run goes on, and return True if this loop has no pass left."""
        assert self.checkpointer
        announcement, report, total = held_announcement(self.checkpointer), self.resumed, self._items.total
        if turn.phase.is_past:
            if report:
                announcement.show_past(report)
                turn.phase.gaps = [*turn.phase.gaps, *report.gaps]
            return report is not None
        is_over = self._has_left(frame, loop) or (total is not None and done >= total)
        if report or turn.phase.number == 0:
            announcement.show(is_over)
        turn.phase.gaps = report.gaps if report else turn.phase.gaps
        return is_over

    def _rest_of_pass(self, report: ResumeReport) -> Callable[[], Any] | None:
        """Return what finishes the pass in which the checkpoint was taken."""
        marks = stored(report.checkpoint).head.position.within
        try:
            return self._passes.prepare(marks, self._waker.start) if marks else None
        except CannotGoOn as reason:
            report.gaps.append(Gap("", f"the inner loop in which it was saved {reason}, so that pass begins again"))
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise CorruptCheckpointError(f"{report.checkpoint.path}: its position is damaged: {error!r}") from error
        return None

    def _take_score(self) -> Any:
        score, self._passes.score = self._passes.score, None
        return score

    def save_inside(self, frame: FrameType) -> None:
        self._waker.ask(frame)

    def _save_within(self, turn: Turn, frame: FrameType, stop: Stop) -> None:
        assert self.checkpointer
        has_ring = any(isinstance(item, Ring) for item in self._given.values())  # whose count may lag within a pass
        vet = partial(refuse_new_gaps, baseline_of(self.checkpointer))
        with self._passes.frozen(frame, stop) as marks:
            try:
                save_within(self.checkpointer, Save(turn.step, audit_all=has_ring, within=marks, vet=vet))
            except UnsupportedValueError as error:
                raise CannotGoOn(f"has a value that cannot be saved: {error}") from None

    def _end_early(self, result: Any, loop: Loop, turn: Turn, saved: int) -> None:
        """End the turn, after the rest of a pass has left the loop by a `break` or a `return`."""
        turn.has_ended = True
        if isinstance(result, Broke):
            self._leave(loop.exits.get(result.line), turn, saved)
        elif self._returned is not None:
            self._returned.append(result)

    def _leave(self, how: Exit | None, turn: Turn, saved: int) -> None:
        assert self.checkpointer
        if how is None or turn.phase.is_past:
            return
        if how is not Exit.BEFORE:
            self._progress["left"], turn.step = how.name, turn.step + 1
            self.checkpointer.save(turn.step, score=self._take_score(), final=True)
        elif turn.step > saved:
            self.checkpointer.save(turn.step, final=True)
        turn.is_saved = True

    def _has_left(self, frame: FrameType, loop: Loop) -> bool:
        """Return whether a `break` has ended the run.

        One at the end of the body is asked again, since its limit may be new.
        """
        left, self._progress["left"] = self._progress["left"], ""
        if left == Exit.ASKED.name:
            return not (self.resumed and self.resumed.changed)
        if left != Exit.AFTER.name or loop.last_test is None:
            return bool(left)
        test = compile(ast.Expression(loop.last_test), frame.f_code.co_filename, "eval")
        return bool(eval(test, {**frame.f_globals, **frame.f_locals}))

    def _describe(self, variables: Variables, loop: Loop, within: set[str] | None = None) -> dict[str, Setting]:
        """Return the settings, by the paths that `skip` takes."""
        values = {name: unwrap(item) for name, item in {**self._given, **variables.own_items}.items()}
        values |= {f"{VARIABLES}.{label}": value for label, value in variables.values().items()}
        found = settings.describe(values, loop.timers, within)
        return {**found, edits.ITEMS: Setting(self._items.describe()), edits.SEEDING: Setting(", ".join(loop.seeding))}


def resumable(
    iterable: Iterable[T],
    directory: str | os.PathLike[str],
    *,
    state: Mapping[str, Any] | None = None,
    exclude: Iterable[str] = (),
    **options: Any,
) -> Resumable[T]:
    """Find the state of the `for` loop over this call, restore it, and yield the items that are left.

    A step is an item completed. The loop saves as a `Checkpointer` does.

    Args:
        iterable: Such as a range, a list, a generator, a file or a `DataLoader`, bare or in `enumerate`, `zip` or tqdm.
        directory: The run's folder.
        state: Further items by name. One with a variable's name takes its place, as a `Ring` would.
        exclude: Variables that stay as the script sets them up.
        **options: Those of `Checkpointer` and of its `resume`.
    """
    for depth, outer in enumerate(inner.running):
        if os.path.realpath(outer.checkpointer.directory) == os.path.realpath(directory):
            triggers = Triggers.parse(options.get("every"))
            return cast(Resumable[T], inner.InnerLoop(iterable, triggers, depth))
    return Resumable(iterable, directory, state, exclude, options)


def _unsaved(step: int, score: Any) -> bool:
    """Stand in for `step` in a phase that only runs again."""
    return False


def _program(frame: FrameType, loop: Loop, variables: Variables) -> Program:
    file = "a notebook" if "get_ipython" in frame.f_globals else os.path.basename(frame.f_code.co_filename)
    place = file if frame.f_code.co_name == "<module>" else f"{frame.f_code.co_name}() of {file}"
    return Program(place, loop.statements, (*variables.own_items, *variables.state()))


def _instruction(frame: FrameType) -> str:
    code, at = frame.f_code.co_code, frame.f_lasti
    while code[at] == dis.EXTENDED_ARG:
        at += 2
    return dis.opname[code[at]]


def _is_raising(frame: FrameType) -> bool:
    return _instruction(frame) not in _LEAVING


def _exit_taken(frame: FrameType, loop: Loop) -> Exit | None:
    """Return the exit by which the frame is leaving the loop, if any.

    A `break` drops the iterator by an instruction of its own. An exception drops it at the one that raised.
    """
    return loop.exits.get(frame.f_lineno) if _instruction(frame) in _LEAVING else None
