"""LeRobot: `python -m savegame.integrations.lerobot` trains, and `Logger` serves scripts written for early versions.

Importing this does not import LeRobot.
"""

from savegame.integrations.lerobot._logger import Logger

__all__ = ["Logger"]
