"""A script that calls a framework's training function several times, on one learner and one run."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from savegame.format.manifest import Gap
from savegame.format.paths import join
from savegame.integrations._engine import how_saved
from savegame.loop.report import ResumeReport
from savegame.state.census.entrances import Surroundings
from savegame.state.items import unwrap
from savegame.state.start.baseline import Baseline
from savegame.state.tracker import LaterCall

log = logging.getLogger("savegame")

_SET_ASIDE = (
    "is an env of an earlier call, which the script had set aside when the checkpoint was saved, so it was not "
    "restored. Name it in `state`"
)


class Calls:
    """How far a script has got through its calls of a training function. Give it to each `Adapter.open`.

    A restart makes the same calls again. Those that had finished train no further, and the live objects are *caught up*
    once a call has ended that no checkpoint is later than. All calls are compared with the start of the first, so what
    one has changed or made is still saved in the next.

    Args:
        hooks: The framework's base class of callbacks, if a script may give each call other ones.

    Attributes:
        count: How many calls have ended.
        caught_up: Whether the last call has ended so. The next then restores nothing: pass `at_step` to `open`.
    """

    def __init__(self, hooks: type | None = None) -> None:
        self._hooks = () if hooks is None else (hooks,)
        self.count = 0
        self.caught_up = False
        self._baseline: Baseline | None = None
        self._report: ResumeReport | None = None  # of the last restore
        self._envs: dict[str, Any] = {}  # of the present call, by path
        # By `id`: the envs of all calls so far, and those of them that the last restore has left out.
        self._earlier_envs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._unrestored: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def end(self, *, caught_up: bool) -> None:
        """Count a call that has run to its end or had nothing left to do, and note if the objects are `caught_up`."""
        self.count += 1
        self.caught_up = caught_up

    def _begin(self, items: Mapping[str, Any], around: Surroundings) -> LaterCall | None:
        """Describe a call to the engine. Return None for the first, which takes the baseline."""
        self.caught_up = False  # if this call fails, the next attempt must restore
        around.hooks = self._hooks
        around.parts = {path: part for name, item in items.items() for path, part in _parts_of(item, name)}
        self._envs = {path: part for path, part in around.parts.items() if how_saved(part) == "env"}
        self._earlier_envs.update({id(env): env for env in self._envs.values()})
        return LaterCall(self._baseline, self.count) if self._baseline is not None and self.count else None

    def _opened(self, baseline: Baseline, report: ResumeReport | None) -> None:
        """Keep the baseline, and report an env that comes back into use unrestored. `report` is this call's own."""
        self._baseline, envs, self._envs = baseline, self._envs, {}
        if report is not None:
            self._report = report
            self._unrestored = weakref.WeakValueDictionary(self._earlier_envs)
        for path, env in envs.items():
            was_left_out = self._unrestored.pop(id(env), None) is not None and report is None
            if was_left_out and not _is_saved_anyway(env, baseline):
                add_gap(self._report, path, _SET_ASIDE)

    def _closed(self) -> None:
        """Let the learner be freed if the script drops it, though the baseline leads back to it."""
        if self._baseline is not None:
            self._baseline.origins.rest()

    def _report_postponed(self) -> None:
        """Report the gaps that the last restore has left for a later call. Training has gone on without that call."""
        census = None if self._baseline is None else self._baseline.census
        while census is not None and census.postponed:
            gap = census.postponed.pop(0)
            add_gap(self._report, gap.path, gap.reason)


def add_gap(report: ResumeReport | None, path: str, reason: str) -> None:
    """Make a resume inexact, with a warning, after it has been announced."""
    if report is not None:
        report.gaps.append(gap := Gap(path, reason, declared=True))
        log.warning("The resume is inexact: %s", gap)


def _is_saved_anyway(env: Any, baseline: Baseline) -> bool:
    """Return True if the user's `state` or the census has the env, and not only the adapter's item."""
    census = baseline.census
    is_in_census = census is not None and census.spot_of(env) in (*census.borders, *census.natives)
    return is_in_census or baseline.origins.is_root(env)


def _parts_of(item: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the envs and other objects with handlers that an adapter has put into the dicts and lists of an item."""
    item = unwrap(item)
    children = item.items() if type(item) is dict else enumerate(item) if type(item) is list else ()
    for key, child in children:
        if how_saved(child) is None:
            yield from _parts_of(child, join(path, key))
        else:
            yield join(path, key), child
