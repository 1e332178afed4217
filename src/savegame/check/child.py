"""Takes over the Checkpointer inside a script that `savegame check` runs.

It writes to a scratch directory, has no listeners, saves where the plan says, and then ends the script.
What it sees goes to the parent process as notes. A *safe point* is a call of `step()` or `save()` with a new step.
"""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from savegame.check import plan, walk, weights
from savegame.check.digest import SCALARS
from savegame.check.originals import Originals
from savegame.checkpointer import Checkpointer
from savegame.errors import SavegameError
from savegame.policy import quantities
from savegame.run import Run
from savegame.state import items

_FEWEST_POINTS = 8
_OPTIONS = {
    **{"every": None, "keep_last": None, "keep_best": 0, "keep_every": None, "max_bytes": None},
    **{"listeners": (), "on_error": "raise", "check_health": False},
}
_SAVEGAME = str(Path(__file__).parent.parent) + os.sep
_NOT_THE_SCRIPT = (sysconfig.get_path("stdlib"), _SAVEGAME, "<frozen")


def install() -> None:
    """Wrap the methods of the Checkpointer class itself, so that it does not matter how the script imports it."""
    takeover = _Takeover(directory := Path(os.environ[plan.VARIABLE]))
    Originals(directory.parent).install()
    for name in ("__init__", "resume", "step", "save", "close"):
        hook = takeover.construct if name == "__init__" else getattr(takeover, name)
        setattr(Checkpointer, name, takeover.wrap(getattr(Checkpointer, name), hook))


class _Takeover:
    """The hooks that run in place of the Checkpointer's methods. Each gets the original method first."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._plan = plan.TrialPlan.read(directory)
        self._save: Callable[..., None] = Checkpointer.save
        self._inside = False  # a Checkpointer's methods call each other
        self._pid = 0  # of the process that has made the Checkpointer
        self._state: Mapping[str, Any] = {}
        self._caller: FrameType | None = None
        self._total: int | None = None
        self._bound: dict[str, tuple[str, Any]] = {}  # a variable -> the path of the item made from it, and its value
        self._count = self._plan.resumed_at
        self._step = 0
        self._interrupted_at: int | None = None
        self._first_step_at: float | None = None  # moved on by the time that the check itself takes
        self._stopping = False

    def wrap(self, method: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapped(*arguments: Any, **options: Any) -> Any:
            if self._inside and hook != self.construct:
                return method(*arguments, **options)
            self._inside = True
            try:
                return hook(method, *arguments, **options)
            finally:
                self._inside = False

        return wrapped

    def construct(self, method: Any, checkpointer: Checkpointer, directory: Any, state: Any, **options: Any) -> None:
        if self._pid:
            self._note("second")
            raise SavegameError("`savegame check` follows one Checkpointer, and this script makes a second.")
        method(checkpointer, plan.redirected(directory), state, **{**options, **_OPTIONS})
        self._state, self._pid, self._caller = state, os.getpid(), next(_script_frames(), None)
        self._total = None if options.get("total") is None else quantities.count(options["total"], "total")
        variables, held = _variables(self._caller), dict(_held_by(state))
        for variable in variables:
            for path, value in held.items():
                if value is variable.value:
                    self._bound[variable.name] = path, value
        self._note("start", **self._observe(), inexact=[], resumed=False)

    def resume(self, method: Any, checkpointer: Checkpointer, **options: Any) -> int:
        step: int = method(checkpointer, **{**options, "required": False})
        self._step = step
        resumed = checkpointer.resumed if self._plan.resumed_at else None
        self._note("start", **self._observe(), inexact=resumed.inexact if resumed else [], resumed=resumed is not None)
        if resumed:
            self._save_and_record(checkpointer, step)
        return step

    def step(self, method: Any, checkpointer: Checkpointer, step: Any, **options: Any) -> Any:
        result = method(checkpointer, step, **options)
        self._on_safe_point(checkpointer, quantities.count(step, "step", least=0))
        return result

    save = step

    def close(self, method: Any, checkpointer: Checkpointer) -> None:
        """Close, and end the script. The code after its loop might export a hardly trained model over a real one."""
        method(checkpointer)
        at_exit = not threading.main_thread().is_alive()
        if os.getpid() == self._pid and not (self._stopping or at_exit or sys.exc_info()[0]):
            self._stop()

    def _on_safe_point(self, checkpointer: Checkpointer, step: int) -> None:
        if self._stopping:  # the script caught it
            self._stop()
        if step == self._step:
            return
        self._step, self._count = step, self._count + 1
        save, stop = self._decide(step)
        stop = stop or (self._total is not None and step >= self._total)
        if save or stop:
            self._save_and_record(checkpointer, step)
        if stop:
            self._stop()

    def _decide(self, step: int) -> tuple[bool, bool]:
        """Return whether to save at this safe point, and whether to stop after it."""
        count, wanted = self._count, self._plan
        if wanted.counts is not None:
            return count in wanted.counts, count >= wanted.counts[-1]
        self._first_step_at = self._first_step_at or time.monotonic()
        if wanted.at is None:
            # The end is not known yet. With pairs at 1 and 2, 3 and 4, 7 and 8 and so on, one is near the middle.
            save = plan.is_power_of_two(count) or plan.is_power_of_two(count + 1)
            may_stop = count >= _FEWEST_POINTS
        else:
            if self._interrupted_at is None and step >= wanted.at:
                self._interrupted_at = count
            since = -1 if self._interrupted_at is None else count - self._interrupted_at
            save = count == 1 or since == 0 or plan.is_power_of_two(since)
            may_stop = since >= _FEWEST_POINTS // 2
        if wanted.until is not None:
            return save, step >= wanted.until
        # Ranks must stop together, and their clocks differ.
        seconds = 0 if int(os.environ.get("WORLD_SIZE", 1)) > 1 else wanted.seconds
        return save, may_stop and time.monotonic() - self._first_step_at >= seconds

    def _save_and_record(self, checkpointer: Checkpointer, step: int) -> None:
        """Save, and tell the parent what is alive and which variables no longer hold the object of their item."""
        started = time.monotonic()
        self._save(checkpointer, step)
        checkpointer.wait()
        now = {variable.name: variable.value for variable in _variables(self._caller)}
        held = dict(_held_by(self._state))
        rebound = {
            name: path
            for name, (path, value) in self._bound.items()
            if held.get(path) is value and now.get(name, value) is not value
        }
        folder = Run(checkpointer.directory).at(step).path.name
        self._note("point", count=self._count, folder=folder, **self._observe(), rebound=rebound)
        if self._first_step_at:
            self._first_step_at += time.monotonic() - started

    def _stop(self) -> None:
        """End the script, and not with `Interrupted`: a script may answer that by requeueing its job."""
        self._stopping = True
        self._note("stop")
        raise SystemExit(plan.STOPPED)

    def _observe(self) -> dict[str, Any]:
        """Return the fingerprints of the script's values and weights, on the first rank.

        Every rank looks at its weights, since a `state_dict` may talk to the others.
        """
        found = weights.fingerprints(self._state)
        return {"live": walk.walk(_variables(self._caller)), "weights": found} if plan.is_first_rank() else {}

    def _note(self, kind: str, **fields: Any) -> None:
        if plan.is_first_rank():
            plan.add_note(self._directory, kind, **fields)


def _script_frames() -> Iterator[FrameType]:
    """Yield the frames of the script's own functions that are running now, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        file = frame.f_code.co_filename
        is_library = file.startswith(_NOT_THE_SCRIPT) or "-packages" in file
        if not is_library or (frame.f_globals.get("__name__") == "__main__" and not file.startswith(_SAVEGAME)):
            yield frame


def _variables(caller: FrameType | None) -> list[walk.Variable]:
    """Return the variables of the script's running functions and of their modules.

    Where several have one name, the innermost counts. `caller` is the frame that made the Checkpointer.
    """
    found: dict[str, walk.Variable] = {}
    for frame in _script_frames():
        local = {} if frame.f_locals is frame.f_globals else frame.f_locals
        for owner, scope in ((walk.CALLER if frame is caller else walk.LOCAL, local), (walk.GLOBAL, frame.f_globals)):
            for name, value in list(scope.items()):
                if name.isidentifier() and name != "_" and not name.startswith("__"):
                    found.setdefault(name, walk.Variable(name, value, owner))
    return list(found.values())


def _held_by(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each item, and of the entries of those items that are dicts."""
    for name, item in state.items():
        yield name, (value := items.unwrap(item))
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items() if not isinstance(inner, SCALARS))
