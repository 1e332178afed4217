"""Metrics, videos and settings, kept beside a run's checkpoints and in step with them."""

from savegame.listeners.logger.core import Logger

__all__ = ["Logger"]
