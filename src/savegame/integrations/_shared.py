"""What the adapters have in common."""

from __future__ import annotations

import difflib
import functools
import importlib.metadata
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from savegame.check.plan import redirected
from savegame.checkpointer import Checkpointer, continue_without_restoring, watch_signals_within
from savegame.errors import SavegameError
from savegame.loop.report import ResumeReport

_RESUME_OPTIONS = ("start_from", "required", "skip", "allow_new")


def require(obj: Any, *attribute_names: str, framework: str) -> None:
    """Refuse a framework version that keeps its state elsewhere, rather than write a checkpoint without that state.

    A name may be a dotted path. `framework` is the name under which it is installed, such as "stable-baselines3".
    """
    missing = [name for name in attribute_names if not _has(obj, name)]
    if not missing:
        return
    try:
        installed = f"{framework} {importlib.metadata.version(framework)}"
    except importlib.metadata.PackageNotFoundError:
        installed = framework
    owner = getattr(obj, "__name__", None) if inspect.isclass(obj) or inspect.ismodule(obj) else type(obj).__name__
    raise SavegameError(
        f"savegame does not know this version of {installed}: {owner} has no {', '.join(map(repr, missing))}, and a "
        "checkpoint without that would not resume correctly. Install a version that savegame's page on "
        f"{framework} lists as tested, or upgrade savegame."
    )


def _has(obj: Any, dotted: str) -> bool:
    try:
        functools.reduce(getattr, dotted.split("."), obj)
    except AttributeError:
        return False
    return True


class Session:
    """A Checkpointer whose `with` block is opened by one of a framework's hooks and closed by another.

    Make it in the adapter's constructor, from the user's arguments: `state` (their own items), and any option of
    `Checkpointer` or of `resume`. It can be opened again once it is closed.
    """

    def __init__(
        self, directory: str | os.PathLike[str], state: Mapping[str, Any] | None = None, /, **options: Any
    ) -> None:
        known = [*list(inspect.signature(Checkpointer).parameters)[2:], *_RESUME_OPTIONS]
        for name in options:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                remedy = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
                raise TypeError(f"{name!r} is not an option. {remedy}")
        if not isinstance(state, Mapping | None):
            raise TypeError('state must be a dict from names to items, such as {"curriculum": curriculum}')
        self.directory = redirected(directory)
        self.state = {} if state is None else state
        options = {name: list(one) if isinstance(one, Iterator) else one for name, one in options.items()}
        self.resume_options = {name: options.pop(name) for name in _RESUME_OPTIONS if name in options}
        self.options = options
        self.resumed: ResumeReport | None = None
        self._checkpointer: Checkpointer | None = None

    @property
    def is_open(self) -> bool:
        return self._checkpointer is not None

    @property
    def checkpointer(self) -> Checkpointer:
        if self._checkpointer is None:
            raise SavegameError(f"Nothing can be saved to {self.directory} now: training has not begun, or is over.")
        return self._checkpointer

    def open(
        self,
        items: Mapping[str, Any],
        *,
        listeners: Iterable[Any] = (),
        types: Iterable[type] = (),
        resume: bool = True,
        carry_on: int | None = None,
        within: FrameType | None = None,
        prepare: Callable[[Checkpointer], None] | None = None,
        **defaults: Any,
    ) -> int:
        """Take the run and its signals, restore `items` and the user's, and return the step.

        `listeners` and `types` are added to the user's; their other options win over `defaults`. `carry_on` is the
        step of live objects that this process has trained since it last closed the run, and restores nothing.
        `within` is the frame of a training loop that may end without a word: signals count only while it runs.
        `prepare` is called just before a restore.
        """
        self.close()
        if taken := [name for name in self.state if name in items]:
            raise ValueError(f"state has an item {taken[0]!r}, and so has the adapter. Give yours another name.")
        options = {**defaults, **self.options}
        for name, added in (("listeners", listeners), ("types", types)):
            given = options.get(name, ())
            options[name] = [*(given if isinstance(given, Iterable) else [given]), *added]
        checkpointer = Checkpointer(self.directory, {**items, **self.state}, **options)
        self._checkpointer = checkpointer
        with self.closed_on_error():
            watch_signals_within(checkpointer, within)
            checkpointer.__enter__()
            if carry_on is not None:
                continue_without_restoring(checkpointer, carry_on)
                return carry_on
            if resume and prepare is not None:
                prepare(checkpointer)
            step = checkpointer.resume(**self.resume_options) if resume else 0
        self.resumed = checkpointer.resumed
        return step

    def restored_all_of(self, item: str) -> bool:
        """Whether the last resume brought this item back: it was not skipped, new, or saved only in part."""
        report = self.resumed
        if report is None or item in (*report.skipped, *report.new):
            return False
        return not any(f"{gap.path}.".startswith(f"{item}.") for gap in report.gaps if gap.rank is None)

    def step(self, step: int, *, score: float | None = None, meta: Any = None) -> bool:
        """A safe point. Few frameworks tell a hook of an exception, so one that is raised here closes the run."""
        try:
            return self.checkpointer.step(step, score=score, meta=meta)
        except (SystemExit, KeyboardInterrupt, SavegameError) as error:
            self.close(error)
            raise

    def save(self, step: int, **options: Any) -> None:
        try:
            self.checkpointer.save(step, **options)
        except (SystemExit, KeyboardInterrupt, SavegameError) as error:
            self.close(error)
            raise

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        """Leave the `with` block, because of `error` if there is one. Does nothing if it is not open."""
        checkpointer, self._checkpointer = self._checkpointer, None
        if checkpointer is not None:
            checkpointer.__exit__(None if error is None else type(error), error, None)


class Adapter:
    """What users can ask every adapter."""

    _session: Session

    @property
    def resumed(self) -> ResumeReport | None:
        """What was restored when training began. None on a new run."""
        return self._session.resumed


class LoopAdapter(Adapter):
    """One that wraps a single call of a framework's training loop."""

    @property
    def checkpointer(self) -> Checkpointer:
        """Only while that call runs."""
        return self._session.checkpointer


@contextmanager
def shadowed(obj: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Put `function` in the place of a method of this one object, for the length of the block."""
    earlier = {name: vars(obj)[name]} if name in vars(obj) else {}
    vars(obj)[name] = function
    try:
        yield
    finally:
        del vars(obj)[name]
        vars(obj).update(earlier)
