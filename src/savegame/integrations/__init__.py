"""The base of adapters for training frameworks. Importing this imports no framework, and importing an adapter does.

Most adapters need only `Adapter`, `all_but` and `require`. The other tools are for these cases:

- `rest_of(obj, *names)`: an object holds settings beside its state. Plain values are saved only once training has
  changed them.
- `shadowed(obj, name, function)`: the framework has no hook where you need one. It replaces a method for the length of
  a block.
- `Calls`: a script may call the training function several times.
- `GlobalRandom()`: the framework draws random numbers between the restore and its loop. Take their state, and set it
  again.
- `Written(measure)`: a replay buffer keeps only a cursor, and you want a `Ring`.
- `clear_unwritten(rows, length)`: a buffer is made with `torch.empty`, whose unused rows would take room.
- `how_saved(value)`, `gaps_in(item, name)`: you choose among ways to save an object, such as an env that may hold a
  native simulator.
- `Capsule(name)`: an object lives in a worker process, or is only built once training has begun.
- `epochs_of(loader)`: the framework begins each epoch of a `DataLoader` itself, so `Batches` does not fit.
- `SignalGuard(signals)`: several runs in one process must all be saved before a signal stops it.
- `write_atomically(path, write)`: you write one of the framework's own files now. To write it from each checkpoint, use
  a listener.
"""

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
