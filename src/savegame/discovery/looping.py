"""`resumable`: a loop that finds its own state."""

from __future__ import annotations

import ast
import dis
import inspect
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, Generic, TypeVar

from savegame.checkpointer import Checkpointer, held_announcement, since_last_start
from savegame.discovery import edits, settings, syntax
from savegame.discovery.iterables import Items
from savegame.discovery.settings import Setting
from savegame.discovery.syntax import Exit, Loop
from savegame.discovery.variables import PROGRESS, VARIABLES, Variables
from savegame.errors import Interrupted, SavegameError
from savegame.loop import exit_status
from savegame.loop.experiment import Program
from savegame.loop.report import ResumeReport
from savegame.policy import quantities
from savegame.state import items
from savegame.state.census.entrances import Surrounded

T = TypeVar("T")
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
        self._items = Items(iterable)
        self._directory = directory
        self._given, self._has_given = dict(state or {}), state is not None
        self._exclude = quantities.names(exclude, "exclude")
        self._options = {name: value for name, value in options.items() if name not in _OF_RESUME}
        self._resume_options = {name: value for name, value in options.items() if name in _OF_RESUME}
        self._score: Any = None
        self._progress = {"settings": "{}", "left": ""}  # `left` is the name of the Exit that ended the run
        for name in self._given.keys() & {VARIABLES, PROGRESS}:
            raise ValueError(f"resumable() uses the item name {name!r} itself. Give that item of `state` another.")

    @property
    def resumed(self) -> ResumeReport | None:
        """The report of the resume, or None on a new run."""
        return self.checkpointer.resumed if self.checkpointer else None

    def score(self, value: Any) -> None:
        """Give the pass that is under way the score `value`. It is saved at its end if that is among the best."""
        self._score = value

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

    def run_in(self, frame: FrameType, loop: Loop) -> Iterator[T]:
        """The `for` statement holds the only reference to this generator, so it is closed as the loop is left."""
        if self.checkpointer is not None:
            raise SavegameError("This resumable() has been looped over already. Call resumable() again.")
        given = self._given if self._has_given else None
        variables = Variables(frame, loop, given, self._exclude, self._items.changeable())
        listed = {**self._given, **variables.items(), PROGRESS: items.per_rank(self._progress)}
        state = Surrounded(
            listed, partial(variables.surroundings, self._items.iterators), _program(frame, loop, variables)
        )
        del listed
        described = self._describe(variables, loop)
        self._progress["settings"] = edits.as_text(described)
        options = {"total": self._items.total or None, **self._options}
        checkpointer = self.checkpointer = Checkpointer(self._directory, state, **options)
        announcement, is_left = held_announcement(checkpointer), False
        try:
            with checkpointer:
                skip = (*quantities.names(self._resume_options.pop("skip", ()), "skip"), *variables.handles)
                done = saved = checkpointer.resume(skip=skip, **self._resume_options)
                if report := checkpointer.resumed:
                    since = since_last_start(checkpointer)
                    look = partial(self._describe, variables, loop)
                    before, changed = self._progress["settings"], dict(report.changed)
                    self._progress["settings"] = edits.settle(report, before, described, look, variables, since)
                    announcement.log(replace(report, changed=changed))  # `settle` has warned of the rest
                del described  # it would keep what holds a config alive
                is_over = self._has_left(frame, loop) or (self._items.total is not None and done >= self._items.total)
                announcement.show(is_over)
                if is_over:
                    self._items.use_up(done)
                    return
                step = checkpointer.step
                for item in self._items.after(done):
                    try:
                        yield item
                    except GeneratorExit:
                        is_left = True
                        self._leave(checkpointer, _exit_taken(frame, loop), done, saved)
                        return
                    done += 1
                    score, self._score = self._score, None
                    if step(done, score=score):
                        saved = done
                if done > saved:
                    checkpointer.save(done, final=True)
        except Interrupted as stop:
            if not is_left:
                raise
            signal.raise_signal(stop.signal)  # Python drops what a generator raises as it is closed
        except Exception as error:
            if not is_left:
                raise
            exit_status.fail(checkpointer.directory, error)

    def _leave(self, checkpointer: Checkpointer, how: Exit | None, done: int, saved: int) -> None:
        if how is Exit.BEFORE:
            if done > saved:
                checkpointer.save(done, final=True)
        elif how is not None:
            self._progress["left"] = how.name
            checkpointer.save(done + 1, score=self._score, final=True)

    def _has_left(self, frame: FrameType, loop: Loop) -> bool:
        """Whether a `break` has ended the run. One at the end of the body is asked again: its limit may be new."""
        left, self._progress["left"] = self._progress["left"], ""
        if left != Exit.AFTER.name or loop.last_test is None:
            return bool(left)
        test = compile(ast.Expression(loop.last_test), frame.f_code.co_filename, "eval")
        return bool(eval(test, {**frame.f_globals, **frame.f_locals}))

    def _describe(self, variables: Variables, loop: Loop, within: set[str] | None = None) -> dict[str, Setting]:
        """By the paths that `skip` takes."""
        values = {name: items.unwrap(item) for name, item in {**self._given, **variables.own_items}.items()}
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
        iterable: A range, a sequence, a dict or `itertools.count()`, bare or in `enumerate`, `zip`, `reversed` or tqdm.
        directory: The run's folder.
        state: Further items by name. One with a variable's name takes its place, as a `Ring` would.
        exclude: Variables that stay as the script sets them up.
        **options: Those of `Checkpointer` and of its `resume`.
    """
    return Resumable(iterable, directory, state, exclude, options)


def _program(frame: FrameType, loop: Loop, variables: Variables) -> Program:
    file = "a notebook" if "get_ipython" in frame.f_globals else os.path.basename(frame.f_code.co_filename)
    place = file if frame.f_code.co_name == "<module>" else f"{frame.f_code.co_name}() of {file}"
    return Program(place, loop.statements, (*variables.own_items, *variables.state()))


def _instruction(frame: FrameType) -> str:
    code, at = frame.f_code.co_code, frame.f_lasti
    while code[at] == dis.EXTENDED_ARG:
        at += 2
    return dis.opname[code[at]]


def _exit_taken(frame: FrameType, loop: Loop) -> Exit | None:
    """A `break` drops the iterator by an instruction of its own. An exception drops it at the one that raised."""
    return loop.exits.get(frame.f_lineno) if _instruction(frame) in ("POP_TOP", "POP_ITER") else None
