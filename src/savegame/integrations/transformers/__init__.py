"""Callbacks for Hugging Face transformers: one for the stock `Trainer`, and one for RL trainers with an env."""

from savegame.integrations.transformers._model_save import ModelSaveCallback
from savegame.integrations.transformers._trainer import SavegameCallback

__all__ = ["ModelSaveCallback", "SavegameCallback"]
