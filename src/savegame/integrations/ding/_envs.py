"""An env manager as an item."""

from __future__ import annotations

from typing import Any

import numpy as np
from ding.envs import BaseEnvManager, BaseEnvManagerV2
from gym.utils import seeding

from savegame import attrs, inexact, register
from savegame.integrations import Capsule, require

_BOOKKEEPING = ("_env_seed", "_env_states", "_env_episode_count", "_ready_obs")

# The gym that DI-engine pins seeds its envs and spaces with a subclass of NumPy's generator.
if (_Generator := getattr(seeding, "RandomNumberGenerator", np.random.Generator)) is not np.random.Generator:
    register(_Generator, save=lambda generator: generator.bit_generator, load=lambda bits: _Generator(bits))


def env_item(manager: Any) -> Any:
    """Return the item of a manager. If it steps its envs in other processes, they start anew after a resume."""
    in_process = type(manager).step in (BaseEnvManager.step, BaseEnvManagerV2.step)
    return _InProcess(manager) if in_process else inexact({})


class _InProcess:
    """A manager that steps its envs in this process. It has none until it is launched."""

    def __init__(self, manager: Any) -> None:
        require(manager, "_env_seed", "_env_states", "_action_space", "closed", framework="DI-engine")
        self._manager = manager
        self._capsule = Capsule("manager", as_env=True)

    def state_dict(self) -> dict[str, Any]:
        manager = self._manager
        if manager.closed:  # its middleware launches it on first use
            return {}
        require(manager, "_envs", *_BOOKKEEPING, framework="DI-engine")
        state, gaps = self._capsule.take(attrs(_ManagerState(manager)))
        return {"episodes": inexact(gaps[:3])} if gaps else {"state": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "state" in state:
            if self._manager.closed:
                self._manager.launch()
            kept = _ManagerState(self._manager)
            is_format_1 = "notes" in state
            self._capsule.put(attrs(kept), (state["state"], state["notes"]) if is_format_1 else state["state"])
            for name in _BOOKKEEPING:
                setattr(self._manager, name, getattr(kept, name))


class _ManagerState:
    """The attributes of a manager that are state. Random warm-up actions come from its own copy of the action space."""

    def __init__(self, manager: Any) -> None:
        self.simulators = manager._envs
        self.sampler = manager._action_space
        vars(self).update({name: getattr(manager, name) for name in _BOOKKEEPING})
