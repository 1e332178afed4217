"""Unity ML-Agents: the trainer types savegame_ppo, savegame_sac and savegame_poca, and the model saver they use."""

from savegame.integrations.mlagents._saver import SavegameModelSaver

__all__ = ["SavegameModelSaver"]
