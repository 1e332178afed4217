"""Simulators whose state is not in their attributes, and that can be captured all the same.

A *blueprint* has the attributes from which an object that training made is built anew (`state/kinds/base.py`).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from savegame.format.manifest import Gap
from savegame.state.findings import Findings, problem
from savegame.state.kinds.base import MISSING, Captured, Handler, Saved, Scope
from savegame.state.kinds.envs import atari, physics, procgen
from savegame.state.objects.lineage import lineage

Plans = tuple[Callable[[Any], dict[str, Any] | None], Callable[[dict[str, Any]], Any]]  # a blueprint, and its builder


class Native(Handler):
    per_rank = True

    def __init__(
        self,
        name: str,
        take: Callable[[Any], tuple[dict[str, Any], str | None]],
        put: Callable[[Any, dict[str, Any]], None],
        turn: int,
        plans: Plans | None = None,
    ) -> None:
        """Make a handler from functions. `take` returns the state, and the reason if that is not all of it."""
        self.name, self._take, self._put, self.turn, self._plans = name, take, put, turn, plans

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=True, opaque=True)

    def identity(self, obj: Any) -> Any:
        return id(atari.emulator(obj))

    def class_of(self, obj: Any) -> type:
        return type(atari.emulator(obj))

    def capture(self, obj: Any, scope: Scope) -> Captured:
        state, omitted = self._take(obj)
        return Captured(state, gaps=[Gap("", omitted)] if omitted else [])

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        sizes = saved.node.find("sizes")
        difference = None if sizes is None else physics.difference(obj, sizes.plain())
        return problem(saved.path, difference) if difference else None

    def blueprint(self, obj: Any) -> dict[str, Any] | None:
        return self._plans[0](obj) if self._plans else None

    def build(self, blueprint: dict[str, Any]) -> Any:
        """Return a new object, into which the saved state is then restored."""
        assert self._plans
        return self._plans[1](blueprint)

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        self._put(obj, state)
        return obj


class _OfMujoco(Native):
    lends_memory = True

    def memory(self, obj: Any) -> dict[str, Any]:
        return physics.arrays_of(obj)


_ALE = Native("ALEInterface", atari.capture, atari.restore, 1)
_KNOWN = {
    "mujoco.MjModel": _OfMujoco("MjModel", physics.capture_model, physics.restore_model, 1, physics.MODEL_PLANS),
    # It is restored after the model, with which it computes.
    "mujoco.MjData": _OfMujoco("MjData", physics.capture_data, physics.restore_data, 2, physics.DATA_PLANS),
    "ale_py.ALEInterface": _ALE,
    "savegame.Recorder": _ALE,
    "procgen.BaseProcgenEnv": Native("ProcgenEnv", procgen.capture, procgen.restore, 1),
}


BY_NAME = {native.name: native for native in _KNOWN.values()}


def kind_of(cls: type) -> Native | None:
    return next((_KNOWN[name] for name in lineage(cls) if name in _KNOWN), None)
