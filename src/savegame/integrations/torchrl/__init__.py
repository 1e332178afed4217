"""TorchRL: `SavegameHook(directory).register(trainer)`, and `PolicyCheckpointHook` for policy-only files."""

from savegame.integrations.torchrl._hook import SavegameHook
from savegame.integrations.torchrl._policy_files import PolicyCheckpointHook

__all__ = ["PolicyCheckpointHook", "SavegameHook"]
