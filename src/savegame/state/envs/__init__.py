"""Gymnasium environments and spaces."""

from __future__ import annotations

import sys
from typing import Any

from savegame.format import records
from savegame.state.items import is_configuration
from savegame.state.kinds import MISSING, Captured, Kind

_NOT_STATE = {
    "env",
    "spec",
    "_cached_spec",
    "_saved_kwargs",
    "metadata",
    "_metadata",
    "render_mode",
    "screen",
    "clock",
    "surf",
}
_SPACES = ("action_space", "observation_space")


def kind_of(value: Any) -> Kind | None:
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium is None:
        return None
    if isinstance(value, gymnasium.Env):
        return EnvKind()
    return SpaceKind() if isinstance(value, gymnasium.Space) else None


class SpaceKind(Kind):
    name = "space"

    def capture(self, obj: Any, path: str) -> Captured:
        return Captured(obj._np_random)

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj._np_random = state
        return obj


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if "env" in vars(env) else [env]


class EnvKind(Kind):
    name = "env"
    opens_objects = True

    def capture(self, obj: Any, path: str) -> Captured:
        layers = [
            {
                name: value
                for name, value in records.fields_of(layer).items()
                if name not in _NOT_STATE and not name.endswith(_SPACES) and not is_configuration(value)
            }
            for layer in _layers(obj)
        ]
        return Captured({"layers": layers, **{name: getattr(obj, name)._np_random for name in _SPACES}})

    def live_state(self, obj: Any, path: str) -> Any:
        return MISSING

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        for layer, fields in zip(_layers(obj), state["layers"], strict=True):
            vars(layer).update(fields)
        for name in _SPACES:
            getattr(obj, name)._np_random = state[name]
        return obj
