"""The base of adapters for training frameworks. Importing this imports no framework, and importing an adapter does."""

from savegame.integrations._adapter import Adapter, require
from savegame.integrations._attributes import all_but
from savegame.state.global_random import GlobalRandom

__all__ = ["Adapter", "GlobalRandom", "all_but", "require"]
