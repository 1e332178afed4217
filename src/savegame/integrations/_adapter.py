"""A run that one of a framework's hooks opens and another closes.

A *safe point* is a place in the framework's loop at which the state is whole, and where a restarted loop also begins.
"""

from __future__ import annotations

import difflib
import functools
import importlib.metadata
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from savegame.check.plan import redirected
from savegame.checkpointer import (
    Checkpointer,
    advise_on_whole_items,
    baseline_of,
    continue_without_restoring,
    fit_to_framework,
)
from savegame.errors import SavegameError
from savegame.integrations._calls import Calls, add_gap
from savegame.loop import registry
from savegame.loop.files.interlude import Interlude
from savegame.loop.report import ResumeReport
from savegame.policy import spelling
from savegame.run import Checkpoint, Run
from savegame.state.census.entrances import Surrounded, Surroundings
from savegame.state.items import unwrap
from savegame.state.kinds.outputs import give_own_run
from savegame.state.tracker import Tracker
from savegame.store import durable, locks

Result = TypeVar("Result")

_ENDS_TRAINING = (SystemExit, KeyboardInterrupt, SavegameError)


class Adapter:
    """A Checkpointer for a loop that belongs to a framework. Inherit from it, or keep one in an attribute.

    `directory` holds the run. `state` maps names to the user's own items, which are saved beside the framework's.
    `options` are those of `Checkpointer` and of its `resume`. All three are kept as attributes of the same names.
    Nothing is read or written before `open`, which may be called again after `close`.

    The user's callbacks, and the attributes that a subclass adds to the framework's classes, are found and saved
    without being items. Set `framework_packages` if other libraries subclass those, to say which the adapter knows.
    `whole_items` has patterns for the items that the advice in a refusal skips whole or not at all, such as those
    that `restored` is asked about. A command that takes options as `--savegame.skip=[a,b]` sets `flag_prefix` to
    "--savegame.", and the messages of its process then spell them so.
    """

    framework_packages: tuple[str, ...] = ()
    whole_items: tuple[str, ...] = ("env",)
    flag_prefix: str | None = None

    def __init__(
        self, directory: str | os.PathLike[str], state: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__()
        _check_names(options)
        if not isinstance(state, Mapping | None):
            raise TypeError('state must be a dict from names to items, such as {"curriculum": curriculum}')
        self.directory = redirected(directory)
        self.state = {} if state is None else state
        self.options = {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}
        # Two underscores keep these apart from the attributes of a framework's callback.
        self.__checkpointer: Checkpointer | None = None
        self.__resumed: ResumeReport | None = None
        self.__calls: Calls | None = None

    @property
    def is_open(self) -> bool:
        """Tell whether the run is between `open` and `close`."""
        return self.__checkpointer is not None

    @property
    def checkpointer(self) -> Checkpointer:
        """Return the Checkpointer of the open run. It is an error to ask for it at any other time."""
        if self.__checkpointer is None:
            raise SavegameError(f"Nothing can be saved to {self.directory} now: training has not begun, or is over.")
        return self.__checkpointer

    @property
    def resumed(self) -> ResumeReport | None:
        """Return the report of the last resume, or None on a new run. It stays after `close`."""
        return (self.__checkpointer and self.__checkpointer.resumed) or self.__resumed

    def restored(self, item: str) -> bool:
        """Return True if the resume brought back all of the item named `item`: it was not skipped, new or inexact."""
        report = self.resumed
        if report is None or item in (*report.skipped, *report.new):
            return False
        return not any(f"{gap.path}.".startswith(f"{item}.") for gap in report.gaps if gap.rank is None)

    def report_gap(self, path: str, reason: str) -> None:
        """Make the resume inexact, with a warning, because the item at `path` turns out not to fit for `reason`."""
        add_gap(self.resumed, path, reason)

    def between_calls(self, written: list[str], *, is_repeat: bool) -> Callable[[], None]:
        """Watch the script's own code after one call of a training function. Call the result when the next begins.

        The files that the script writes are added to the list `written`, which must be a part of an item. Pass
        `is_repeat` if the checkpoint is later than the call's end: the files in the list then stay as they are, so a
        snapshot is not overwritten with later weights. The watch also ends when the result is dropped.
        """
        return Interlude(written, is_repeat=is_repeat).end

    def checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints of the run, oldest first. It need not be open, or even exist."""
        return Run(self.directory).checkpoints if self.directory.is_dir() else []

    def set_aside(self) -> Path | None:
        """Make room for a new run, for a framework's `--force`. Returns where the old one is now, if there was one.

        That is beside `directory`, in the place of whatever run was set aside before.
        """
        if not self.checkpoints():
            return None
        registry.close_holder_of(self.directory)
        locks.lock_writer(self.directory).release()  # raises if another process is training there
        replaced = self.directory.with_name(f"{self.directory.name}-replaced")
        durable.remove_tree(replaced)
        durable.rename(self.directory, replaced)
        durable.sync_directory(self.directory.parent)
        return replaced

    def open(
        self,
        items: Mapping[str, Any],
        *,
        calls: Calls | None = None,
        at_step: int | None = None,
        within: FrameType | None = None,
        from_script: Iterable[str] = (),
        learner: Any = None,
        **defaults: Any,
    ) -> int:
        """Take the run and its signals, restore the newest checkpoint, and return its step, or 0 on a new run.

        Args:
            items: The framework's live objects, by name.
            calls: For a training function that a script may call several times, the same `Calls` at each.
            at_step: Restore nothing, and go on from the live objects at this step.
            within: The frame of a loop that may end without calling any hook. Signals are held back only while it runs.
            from_script: The paths of the settings that the framework takes from the script at every step. An edit of
                one holds whatever `settings` says.
            learner: The object that the items are parts of. An env that holds it as an opponent is saved without it.
            **defaults: Options that the user's override. `listeners` and `types` are added to the user's.
        """
        self.close()
        _check_names(defaults)
        options = {**defaults, **self.options}
        for name in ("listeners", "types"):
            options[name] = [*_listed(self.options.get(name, ())), *_listed(defaults.get(name, ()))]
        of_resume = {name: options.pop(name) for name in _keywords(Checkpointer.resume) if name in options}
        self.__calls, self.__of_resume = calls, of_resume
        state = self.__surrounded(items, calls, learner)
        self.__checkpointer = checkpointer = Checkpointer(self.directory, state, **options)
        with self.closed_on_error():
            fit_to_framework(checkpointer, within, from_script)
            advise_on_whole_items(checkpointer, self.whole_items)
            spelling.command = self.flag_prefix or spelling.command
            checkpointer.__enter__()
            if at_step is None:
                self.__resumed = None
                at_step = checkpointer.resume(**of_resume)
            else:
                continue_without_restoring(checkpointer, at_step)
        if calls is not None:
            calls._opened(baseline_of(checkpointer), checkpointer.resumed)
        return at_step

    def restore_again(self) -> None:
        """Undo what the framework's hooks have done since `open` resumed, by restoring the same checkpoint once more.

        They had run before the checkpoint was saved. `resumed` keeps what the first restore found.
        """
        checkpointer, first = self.checkpointer, self.checkpointer.resumed
        checkpointer.resume(**self.__of_resume)
        if first is not None and checkpointer.resumed is not None:
            checkpointer.resumed.gaps[:0] = [gap for gap in first.gaps if gap not in checkpointer.resumed.gaps]
            checkpointer.resumed.overwritten, checkpointer.resumed.changed = first.overwritten, first.changed

    def pass_over(self, items: Mapping[str, Any], *, calls: Calls, learner: Any = None) -> None:
        """Take the place of `open` in a call that had finished before a restart, and that needs nothing restored.

        `items`, `calls` and `learner` are as for `open`. This only notes what the script has set up for the call.
        """
        tracker = Tracker(self.__surrounded(items, calls, learner), watches=True)
        tracker.begin()
        tracker.forget()

    def __surrounded(self, items: Mapping[str, Any], calls: Calls | None, learner: Any) -> Surrounded:
        """Return all items, with what leads the census to the framework's objects."""
        if taken := [name for name in self.state if name in items]:
            raise ValueError(f"state has an item {taken[0]!r}, and so has the adapter. Give yours another name.")
        if learner is not None:
            give_own_run(learner)
        roots = [*vars(self).values(), learner, *(getattr(unwrap(item), "target", None) for item in items.values())]
        around = Surroundings(of_framework=roots, framework=self.framework_packages, env="env")
        later = None if calls is None else calls._begin(items, around)
        if Adapter in type(self).__bases__ and not type(self).__module__.startswith("savegame."):
            around.excluded.append(self)  # its attributes are about this start, unlike a further subclass's
        return Surrounded({**items, **self.state}, lambda: around, later=later)

    def step(self, step: int, *, score: float | None = None, meta: Any = None) -> bool:
        """Report a safe point after `step` steps. `score`, `meta` and the result are as for `Checkpointer.step`.

        Few frameworks tell a hook of an exception, so the run is closed if a signal or a failed save ends it here.
        """
        return self.__at_safe_point(self.checkpointer.step, step, score=score, meta=meta)

    def save(self, step: int, **options: Any) -> None:
        """Save now. `options` are those of `Checkpointer.save`, such as `final=True`. Closes as `step` does."""
        self.__at_safe_point(self.checkpointer.save, step, **options)

    def __at_safe_point(self, method: Callable[..., Result], step: int, **options: Any) -> Result:
        if self.__calls is not None:
            self.__calls._report_postponed()
        try:
            return method(step, **options)
        except _ENDS_TRAINING as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        """Finish the saves in flight and give up the run, if it is open. `error` is what ended training, if any."""
        self.__resumed = self.resumed
        checkpointer, self.__checkpointer = self.__checkpointer, None
        if checkpointer is not None:
            checkpointer.__exit__(None if error is None else type(error), error, None)
            if self.__calls is not None:
                self.__calls._closed()

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Close the run if an exception leaves this block."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise


def _keywords(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def _check_names(options: Mapping[str, Any]) -> None:
    known = [*_keywords(Checkpointer), *_keywords(Checkpointer.resume)]
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
            raise TypeError(f"{name!r} is not an option. {remedy}")


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, type) else [given]


def require(obj: Any, *names: str, framework: str) -> None:
    """Refuse a version of a framework that keeps its state elsewhere, rather than save without that state.

    `obj` must have each attribute in `names`, which may be dotted paths. `framework` is the name under which it is
    installed, such as "stable-baselines3", and gives the error its version.
    """
    missing = [name for name in names if not _has(obj, name)]
    if not missing:
        return
    try:
        installed = f"{framework} {importlib.metadata.version(framework)}"
    except importlib.metadata.PackageNotFoundError:
        installed = framework
    owner = getattr(obj, "__name__", None) if inspect.isclass(obj) or inspect.ismodule(obj) else type(obj).__name__
    raise SavegameError(
        f"savegame does not know this version of {installed}: {owner} has no {', '.join(map(repr, missing))}, and a "
        "checkpoint without that would not resume correctly. Install a version that the adapter's page lists as "
        "tested, or upgrade the adapter."
    )


def _has(obj: Any, dotted: str) -> bool:
    try:
        functools.reduce(getattr, dotted.split("."), obj)
    except AttributeError:
        return False
    return True
