"""`check_resume`: the check for a loop that can be built and advanced by two functions."""

from __future__ import annotations

import gc
import inspect
import itertools
import logging
import os
import tempfile
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from savegame.check import compare, walk, weights
from savegame.check.result import CheckResult
from savegame.check.trial import Moment, Point, Trial
from savegame.check.verdict import ResumeTest
from savegame.checkpointer import Checkpointer
from savegame.policy import quantities
from savegame.run import Checkpoint, Run
from savegame.state import items
from savegame.state.global_random import GlobalRandom
from savegame.state.kinds.base import has_state_dict


def check_resume(
    build: Callable[[], Any],
    advance: Callable[[Any], object],
    *,
    state: Callable[[Any], Mapping[str, Any]] | None = None,
    rounds: int = 3,
    ignore: Iterable[str] = (),
    types: Iterable[type] = (),
    scratch: str | os.PathLike[str] | None = None,
) -> CheckResult:
    """Compare a straight run with runs that are saved, built anew and resumed. Print the result and return it.

    Args:
        build: Makes new objects, as the start of your script does.
        advance: Takes what `build` returned, and trains it a little.
        state: Takes what `build` returned, and gives the `state` dict. It is not needed if that is the dict itself.
        rounds: How often the straight run calls `advance`.
        ignore: Paths that may differ. `*` matches anything.
        types: Classes that a resume may build, as for the Checkpointer.
        scratch: The folder for the temporary checkpoints. The default is the system's.
    """
    if not callable(build) or not callable(advance) or not (state is None or callable(state)):
        raise TypeError("build, advance and state must be functions, as in check_resume(Trainer, Trainer.update)")
    rounds, ignored = quantities.count(rounds, "rounds", least=2), quantities.names(ignore, "ignore")
    generators = GlobalRandom().state_dict()
    with tempfile.TemporaryDirectory(prefix="savegame-check-", dir=scratch) as directory:
        runs = _InProcessRunner(build, advance, state, rounds, types, Path(directory))
        try:
            straight = runs.trial()
            runs.require_progress(straight)

            def again() -> Trial:
                GlobalRandom().load_state_dict(generators)
                return runs.trial()

            def resume(at: int) -> Trial:
                return runs.trial(straight.points[at].checkpoint)

            result = ResumeTest(straight, resume, again, ignored, "round {}".format).judge(range(1, rounds + 1))
        finally:
            GlobalRandom().load_state_dict(generators)
    print(result)
    return result


class _InProcessRunner:
    """Makes trials: each builds new objects, perhaps resumes them, and saves after each round."""

    def __init__(
        self,
        build: Callable[[], Any],
        advance: Callable[[Any], object],
        state: Callable[[Any], Mapping[str, Any]] | None,
        rounds: int,
        types: Iterable[type],
        directory: Path,
    ) -> None:
        self._build, self._advance, self._state, self._rounds = build, advance, state, rounds
        self._types = (types,) if isinstance(types, type) else tuple(types)
        self._directories = (directory / str(number) for number in itertools.count())
        self._name = _first_parameter(advance)
        self._changing: set[str] = set()  # the names of the items that training changes
        self._earlier: dict[str, Callable[[], Any]] = {}  # weak references to the first trial's items
        self._latest: list[Callable[[], Any]] = []  # and to the latest trial's

    def trial(self, source: Checkpoint | None = None) -> Trial:
        """Run from the start, or on from the checkpoint `source`, to the last round."""
        try:
            return self._trial(source)
        finally:
            # One set of objects at a time: they may be large, or have processes and ports.
            if any(reference() is not None for reference in self._latest):
                gc.collect()

    def _trial(self, source: Checkpoint | None) -> Trial:
        objects = self._build()
        state = self._items(objects)
        self._require_new(state)
        directory = next(self._directories)
        lent = ChainMap[str, Any](cast(Any, state))  # a view that can be emptied without touching `state`
        with _quietly():
            checkpointer = Checkpointer(
                directory, lent, every=None, keep_last=None, check_health=False, types=self._types, distributed=False
            )
        try:
            with _quietly():
                first = checkpointer.resume(start_from=source)
            trial = Trial(
                self._observe(objects, state), {}, checkpointer.resumed.inexact if checkpointer.resumed else []
            )
            for count in range(first, self._rounds + 1):
                if count > first:
                    self._advance(objects)
                if count:
                    checkpointer.save(count)
                    checkpointer.wait()
                    now = trial.start if count == first else self._observe(objects, state)
                    trial.points[count] = Point(now.live, now.weights, Run(directory).at(count))
        finally:
            checkpointer.close()
            lent.maps.clear()  # a Checkpointer refers to itself, and would keep them until the next collection
        return trial

    def _items(self, objects: Any) -> Mapping[str, Any]:
        """Return the `state` dict for what `build` returned."""
        if self._state is not None:
            return self._state(objects)
        if isinstance(objects, Mapping):
            return objects
        if has_state_dict(objects):
            return {self._object_name(objects): objects}
        raise TypeError(
            f"build() returned a {type(objects).__name__}. Return the dict that the Checkpointer gets as `state`, or "
            "pass a function that makes it: check_resume(build, advance, state=lambda trainer: {...})."
        )

    def _object_name(self, objects: Any) -> str:
        return self._name if self._name not in ("self", "_", "") else type(objects).__name__.lower()

    def _observe(self, objects: Any, state: Mapping[str, Any]) -> Moment:
        return Moment(self._walk(objects, state), weights.fingerprints(state))

    def _walk(self, objects: Any, state: Mapping[str, Any]) -> walk.Live:
        variables = walk.variables_of(state)
        if objects is not state:
            # The items only add what cannot be reached from the objects, under a name that they do not use.
            name = self._object_name(objects)
            own = walk.Variable(name, objects, walk.LOCAL, holder=True)
            others = [variable for variable in variables if variable.name != name]
            return walk.walk([own], others, walk.variables_used_by(self._advance))
        return walk.walk(variables, walk.variables_used_by(self._advance))

    def require_progress(self, straight: Trial) -> None:
        """Raise if training changed nothing between the first round and the last."""
        first, last = straight.points[1].checkpoint, straight.points[self._rounds].checkpoint
        self._changing = set(compare.changed_items(first, last))
        before = {path: seen.digest for path, seen in straight.points[1].live.items()}
        after = {path: seen.digest for path, seen in straight.last.live.items()}
        if not self._changing and before == after:
            raise ValueError("advance() changed nothing in what build() returned, so there is nothing to check.")

    def _require_new(self, state: Mapping[str, Any]) -> None:
        """Raise if `build` reused an object. One that outlives a run would keep what the checkpoint leaves out."""
        self._latest = []
        for name, item in state.items():
            value = items.unwrap(item)
            value = value.target if isinstance(value, items.Attrs) else value
            if name in self._changing and name in self._earlier and self._earlier[name]() is value:
                raise ValueError(f"build() returned the same {name!r} as before. It must make new objects each time.")
            with suppress(TypeError):  # a dict or a list, which is saved whole anyway
                self._latest.append(weakref.ref(value))
                self._earlier.setdefault(name, self._latest[-1])


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence warnings. The result says once what every run would log about inexact items and its resume."""
    log = logging.getLogger("savegame")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _first_parameter(function: Callable[..., Any]) -> str:
    """Return what `advance` calls its argument, or "" if it does not tell. Paths in the result start with it."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # native
        return ""
    try:
        signature.bind(None)
    except TypeError:
        raise TypeError("advance must take one argument: what build() returned") from None
    return next(iter(signature.parameters))
