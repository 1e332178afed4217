"""Gymnasium environments and spaces, Stable-Baselines3's vector envs, and the simulators inside them."""

from __future__ import annotations

from savegame.state.kinds.base import Kind
from savegame.state.kinds.envs import layers, natives
from savegame.state.kinds.envs.chains import EnvHandler, SpaceHandler

ENV = EnvHandler()
SPACE = SpaceHandler()  # an env may change its spaces of goals as a run goes, so there all their attributes are saved


def kind_of(cls: type) -> Kind | None:
    if layers.is_env_class(cls):
        return ENV
    return SPACE if layers.is_space_class(cls) else natives.kind_of(cls)
