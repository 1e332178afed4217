"""Gymnasium environments and spaces, Stable-Baselines3's vector envs, and the simulators inside them."""

from __future__ import annotations

from typing import Any

from savegame.state.handlers.base import Handler
from savegame.state.handlers.envs import layers, natives
from savegame.state.handlers.envs.chains import EnvHandler, SpaceHandler

__all__ = ["handler_of", "is_plain_inside"]

_ENV, _SPACE = EnvHandler(), SpaceHandler()


def handler_of(value: Any) -> Handler | None:
    if layers.is_env(value):
        return _ENV
    return _SPACE if layers.is_space(value) else natives.handler_of(value)


def is_plain_inside(value: Any) -> bool:
    """An env may change its spaces of goals and the like as a run goes, so there all their attributes are saved."""
    return layers.is_space(value)
