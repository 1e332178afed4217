"""Simulators whose state is not in their attributes, and that can be captured all the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from savegame.format import nodes
from savegame.format.manifest import Gap
from savegame.format.nodes import Node
from savegame.state.handlers.base import MISSING, Captured, Handler, Scope
from savegame.state.handlers.envs import atari, physics
from savegame.state.lineage import class_of, lineage


class Native(Handler):
    per_rank = True

    def __init__(
        self,
        name: str,
        take: Callable[[Any], tuple[dict[str, Any], str | None]],
        put: Callable[[Any, dict[str, Any]], None],
        turn: int,
    ) -> None:
        """`take` gives the state, and why it is not all."""
        self.name, self._take, self._put, self.turn = name, take, put, turn

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=True, anonymous=True)

    def identity(self, obj: Any) -> Any:
        return id(atari.emulator(obj))

    def class_of(self, obj: Any) -> type:
        return type(atari.emulator(obj))

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        state, problem = self._take(obj)
        return Captured(state, gaps=[Gap(path, problem)] if problem else [])

    def live_state(self, obj: Any, path: str, planner: Any) -> Any:
        return MISSING

    def differences(self, obj: Any, node: Node, path: str, planner: Any) -> list[tuple[str, str]]:
        sizes = dict(nodes.children(node) or ()).get("sizes")
        problem = sizes and physics.difference(obj, planner.now(sizes))
        return [(path, problem)] if problem else []

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        self._put(obj, state)
        return obj


_ALE = Native("ALEInterface", atari.capture, atari.restore, 1)
_KNOWN = {
    "mujoco.MjModel": Native("MjModel", physics.capture_model, physics.restore_model, 1),
    "mujoco.MjData": Native("MjData", physics.capture_data, physics.restore_data, 2),  # it computes with the model
    "ale_py.ALEInterface": _ALE,
    "savegame.Recorder": _ALE,
}


def handler_of(value: Any) -> Native | None:
    known = lineage(class_of(value))
    return None if known.isdisjoint(_KNOWN) else next(_KNOWN[name] for name in known if name in _KNOWN)
