"""DI-engine: `CkptSaver` middleware that also resumes the task pipeline."""

from savegame.integrations.ding._saver import CkptSaver

__all__ = ["CkptSaver"]
