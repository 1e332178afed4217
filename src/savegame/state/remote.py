"""Captures and restores an object on its own, as a `Part`. The workers of vector envs run these."""

from __future__ import annotations

import base64
import pickle
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np

from savegame.format.manifest import Gap
from savegame.state import format1
from savegame.state.capture import Capture
from savegame.state.context import Findings, Source
from savegame.state.global_random import GlobalRandom
from savegame.state.handlers.base import Scope
from savegame.state.handlers.envs import pools
from savegame.state.handlers.envs.chains import LOOP
from savegame.state.loading import Restore
from savegame.state.parts import Part
from savegame.state.start import LoopStart

AS_ENV = Scope(keeps_code=True, lenient=True, in_env=True)


class Keeper:
    """Saves and restores one item, and remembers its start: the first capture, unless a later one `starts`."""

    def __init__(self, name: str, scope: Scope | None = None) -> None:
        self.name = name
        self._scope = scope or Scope()
        self._start: LoopStart | None = None

    def take(self, item: Any, *, starts: bool = False) -> Part:
        if starts or self._start is None:
            self._start = LoopStart()
            Capture(self._start, starts=True, scope=self._scope).items({self.name: item})
        return Part.of(Capture(self._start, scope=self._scope).items({self.name: item})[self.name], self.name)

    def plan(self, item: Any, saved: Part | format1.OldEnv, *, bare: bool = False, **patterns: Any) -> Restore:
        if self._start is None:
            self.take(item)
        assert self._start
        part = saved if isinstance(saved, Part) else format1.as_part(saved, self.name, self._start, bare=bare)
        specs = [replace(spec, name=f"{self.name}.{spec.name}".rstrip(".")) for spec in part.item.arrays]
        source = Source(None, {self.name: replace(part.item, arrays=specs)}, {self.name: part})
        return Restore(source, {self.name: item}, self._start, in_env=self._scope.in_env, alone=True, **patterns)

    def put(self, item: Any, saved: Part | format1.OldEnv, *, bare: bool = False) -> None:
        _carry_out(self.plan(item, saved, bare=bare))


def _carry_out(restore: Restore) -> None:
    restore.check()
    restore.read()
    restore.apply()


@dataclass
class _Worker:
    keeper: Keeper | None = None
    planned: Restore | None = None

    def keeper_for(self, path: str) -> Keeper:
        if self.keeper is None or self.keeper.name != path:
            self.keeper = Keeper(path, AS_ENV)
        return self.keeper


_worker = _Worker()


@contextmanager
def _with_loop(frame: FrameType) -> Iterator[Any]:
    env = frame.f_locals["env"]
    vars(env)[LOOP] = pools.loop_state(frame)
    try:
        yield env
    finally:
        vars(env).pop(LOOP)


def capture_env(frame: FrameType, request: tuple[str, bool]) -> tuple[Part, Any, list[Gap], bytes]:
    """All of its env, its global generators, the gaps, and the pickled part and generators that outlast an episode."""
    path, starts = request
    with _with_loop(frame) as env:
        whole = _worker.keeper_for(path).take(env, starts=starts)
    lasting = Part.of(Capture(scope=AS_ENV._replace(lasting=True)).items({path: env})[path], path)
    gaps = [replace(gap, path=gap.path.removeprefix(f"{path}.")) for gap in whole.item.gaps]
    whole.item.gaps = lasting.item.gaps = []
    generators = _as_json(GlobalRandom().state_dict())
    return whole, generators, gaps, pickle.dumps((lasting, generators))


def plan_env(frame: FrameType, request: tuple[Any, str, dict[str, Any]]) -> Findings:
    saved, path, patterns = request
    _worker.planned = None
    if saved is None:
        return Findings()
    with _with_loop(frame) as env:
        saved = saved if isinstance(saved, Part) else format1.OldEnv(*saved)
        _worker.planned = _worker.keeper_for(path).plan(env, saved, **patterns)
    return _worker.planned.findings


def restore_env(frame: FrameType, generators: Any) -> None:
    restore, _worker.planned = _worker.planned, None
    if restore is None:
        return
    with _with_loop(frame) as env:
        _carry_out(restore)
        pools.set_loop_state(frame, vars(env)[LOOP])
    GlobalRandom().load_state_dict(_from_json(generators))


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"$": value.dtype.str, "bytes": base64.b64encode(zlib.compress(value.tobytes(), 1)).decode()}
    if isinstance(value, dict):
        return {key: _as_json(inner) for key, inner in value.items()}
    return [_as_json(inner) for inner in value] if isinstance(value, list) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict) and "$" in value:
        packed = base64.b64decode(value["bytes"])
        return np.frombuffer(bytearray(zlib.decompressobj().decompress(packed, 1 << 20)), value["$"])
    if isinstance(value, dict):
        return {key: _from_json(inner) for key, inner in value.items()}
    return [_from_json(inner) for inner in value] if isinstance(value, list) else value
