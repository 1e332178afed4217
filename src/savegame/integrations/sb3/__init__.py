"""Stable-Baselines3: `model.learn(n, callback=SavegameCallback(directory))`."""

from savegame.integrations.sb3._callback import SavegameCallback

__all__ = ["SavegameCallback"]
