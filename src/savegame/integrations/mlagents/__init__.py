"""Unity ML-Agents: the trainer types savegame_ppo, savegame_sac and savegame_poca, and the model saver they use."""

from savegame.integrations.mlagents._saver import SavegameModelSaver
from savegame.integrations.mlagents._trainers import trainer_types

__all__ = ["SavegameModelSaver", "trainer_types"]
