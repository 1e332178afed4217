"""Objects whose state is not in their attributes, and that can be captured all the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from savegame.state.envs import atari, layers, physics


class Native(NamedTuple):
    name: str
    capture: Callable[..., tuple[dict[str, Any], str | None]]  # the state, and why it is not all
    restore: Callable[[Any, dict[str, Any], str], None]


ALE = Native("ALEInterface", atari.capture, atari.restore)
_KNOWN = {
    "mujoco.MjModel": Native("MjModel", physics.capture_model, physics.restore_model),
    "mujoco.MjData": Native("MjData", physics.capture_data, physics.restore_data),
    "ale_py.ALEInterface": ALE,
    "savegame.Recorder": ALE,
}


def find(value: Any) -> Native | None:
    return next((_KNOWN[name] for name in layers.lineage(layers.class_of(value)) if name in _KNOWN), None)
