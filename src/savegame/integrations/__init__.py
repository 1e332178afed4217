"""The base of adapters for training frameworks. Importing this imports no framework, and importing an adapter does."""

from savegame.integrations._adapter import Adapter, require
from savegame.integrations._attributes import all_but, rest_of, shadowed
from savegame.integrations._buffers import Written, clear_unwritten
from savegame.integrations._calls import Calls
from savegame.integrations._engine import Capsule, epochs_of, gaps_in, how_saved
from savegame.loop.signals import SignalGuard
from savegame.state.global_random import GlobalRandom
from savegame.transfer.files import write_atomically

__all__ = [
    "Adapter",
    "Calls",
    "Capsule",
    "GlobalRandom",
    "SignalGuard",
    "Written",
    "all_but",
    "clear_unwritten",
    "epochs_of",
    "gaps_in",
    "how_saved",
    "require",
    "rest_of",
    "shadowed",
    "write_atomically",
]
