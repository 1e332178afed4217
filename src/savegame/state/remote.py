"""Captures and restores an object on its own, as a `Part`. The workers of vector envs run these."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from savegame.format.manifest import Gap
from savegame.saved.parts import Part
from savegame.saved.source import Source
from savegame.state import old_envs
from savegame.state.capturing.capture import Capture
from savegame.state.census.entrances import Surrounded, Surroundings
from savegame.state.findings import Findings, Rules
from savegame.state.global_random import read_generators, write_generators
from savegame.state.kinds.base import Scope
from savegame.state.kinds.envs import pools
from savegame.state.kinds.envs.chains import LOOP
from savegame.state.kinds.envs.workers import ENV
from savegame.state.restoring.restore import Restore
from savegame.state.tracker import Tracker, encoded_for_load


class ItemKeeper:
    """Saves and restores one item, and remembers its start: the first capture, unless a later one `starts`."""

    def __init__(
        self, name: str, *, in_env: bool = False, watches: bool = False, around: Surroundings | None = None
    ) -> None:
        self.name, self._around = name, around
        self._tracker, self._has_begun = Tracker({}, in_env=in_env, is_alone=True, watches=watches), False

    def allow_replay(self, seconds: float | None) -> None:
        self._tracker.allow_replay(seconds)

    @contextmanager
    def _tracking(self, item: Any, *, starts: bool = False) -> Iterator[Tracker]:
        state, around = {self.name: item}, self._around
        self._tracker.state = state if around is None else Surrounded(state, lambda: around)
        try:
            if starts or not self._has_begun:
                self._tracker.begin()
                self._has_begun = True
            yield self._tracker
        finally:
            self._tracker.state = {}

    def begin(self, item: Any) -> None:
        with self._tracking(item, starts=True):
            pass

    def take(self, item: Any, *, starts: bool = False) -> Part:
        with self._tracking(item, starts=starts) as tracker:
            return Part.of(tracker.capture().items[self.name], self.name)

    def plan(self, item: Any, saved: Part | old_envs.OldEnv, rules: Rules = Rules(), *, bare: bool = False) -> Restore:  # noqa: B008
        with self._tracking(item) as tracker:
            if not isinstance(saved, Part):
                saved = old_envs.as_part(saved, self.name, tracker.baseline.origins, bare=bare)
            return tracker.plan(Source.of_part(saved, self.name), rules)

    def put(self, item: Any, saved: Part | old_envs.OldEnv, *, bare: bool = False) -> None:
        self.plan(item, saved, bare=bare).carry_out()


@dataclass
class _Worker:
    keeper: ItemKeeper
    planned: Restore | None = None


_worker = _Worker(ItemKeeper(ENV, in_env=True, watches=True))


@contextmanager
def _with_loop(frame: FrameType) -> Iterator[Any]:
    env = frame.f_locals["env"]
    vars(env)[LOOP] = pools.loop_state(frame)
    try:
        yield env
    finally:
        vars(env).pop(LOOP)


def capture_env(frame: FrameType, request: tuple[bool, float | None]) -> tuple[Part, Any, list[Gap], bytes]:
    """Capture a worker's env.

    Return all of the env, the worker's global generators, the gaps, and the pickled part and generators that outlast an
    episode. The request says whether this is the start, and how many seconds a replay may take.
    """
    starts, max_replay = request
    _worker.keeper.allow_replay(max_replay)
    with _with_loop(frame) as env:
        whole = _worker.keeper.take(env, starts=starts)
    lasting = Part.of(encoded_for_load(Capture({ENV: env}, scope=Scope(in_env=True, lasting=True)))[ENV], ENV)
    gaps = [replace(gap, path=gap.path.removeprefix(f"{ENV}.")) for gap in whole.item.gaps]
    whole.item.gaps = lasting.item.gaps = []
    generators = read_generators()
    return whole, generators, gaps, pickle.dumps((lasting, generators))


def plan_env(frame: FrameType, request: tuple[Any, Rules]) -> Findings:
    saved, rules = request
    _worker.planned = None
    if saved is None:
        return Findings()
    with _with_loop(frame) as env:
        saved = saved if isinstance(saved, Part) else old_envs.OldEnv(*saved)
        _worker.planned = _worker.keeper.plan(env, saved, rules)
    return _worker.planned.findings


def restore_env(frame: FrameType, generators: Any) -> list[Gap]:
    """Return the gaps that the plan did not show."""
    restore, _worker.planned = _worker.planned, None
    if restore is None:
        return []
    planned = len(restore.findings.gaps)
    with _with_loop(frame) as env:
        restore.carry_out()
        pools.set_loop_state(frame, vars(env)[LOOP])
    write_generators(generators)
    return restore.findings.gaps[planned:]
