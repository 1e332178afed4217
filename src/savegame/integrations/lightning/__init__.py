"""Lightning: `Trainer(callbacks=[SavegameCallback(directory)])`, then `fit` as before."""

from savegame.integrations.lightning._callback import SavegameCallback

__all__ = ["SavegameCallback"]
