"""Writes large arrays while training goes on, so that a run's first save has files to compare with and to link.

Training may write to a part while it is read. That is harmless: a file is hashed as it is written, and the save links
it only if the live part then has that hash.

`units.py` explains units, parts and tracks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import count, takewhile

from savegame.format.names import TakenNames
from savegame.format.specs import FileSpec
from savegame.snapshot.axes import Probe
from savegame.snapshot.planning import Planner
from savegame.snapshot.shifting import PieceSize
from savegame.snapshot.sources import Encoded
from savegame.snapshot.units import Track, Unit
from savegame.store import parallel
from savegame.store.blobs import Blob


class Ahead:
    """The arrays that can be written ahead. Make it on the training thread, and call `write` on any."""

    def __init__(self, items: Mapping[str, Encoded]) -> None:
        names = TakenNames("")
        planners = (Planner(name, dict(enumerate(item.arrays)), {}, names) for name, item in items.items())
        self._units = [unit for planner in planners for unit in planner.plan(PieceSize()) if _can_go_ahead(unit)]
        self.nbytes = sum(unit.source.nbytes for unit in self._units)

    def write(
        self, store: Callable[[Unit, int, Blob], FileSpec | None], is_stopped: Callable[[], bool]
    ) -> dict[tuple[str, str], Track]:
        """Store the parts, and return a track for each array, as far as it was written before the stop."""

        def put(part: tuple[Unit, int]) -> None:
            unit, index = part
            if not is_stopped() and (blob := unit.blob(index).refreshed()):
                unit.done[index] = store(unit, index, blob)

        parallel.run(put, [(unit, index) for unit in self._units for index in range(unit.count)], parallel.IO_THREADS)
        return {unit.key: _track_of(unit) for unit in self._units if 0 in unit.done}


def _can_go_ahead(unit: Unit) -> bool:
    """Return True for a large, mutable host array that is cut evenly and is no weight.

    Another thread cannot read a device's memory, or a JAX array that may be donated. Weights would change anyway.
    """
    array = unit.arrays[0]
    is_steady = unit.cut is not None and not unit.by_content and array.group.health is None
    return is_steady and array.leaf.device == "cpu" and not array.leaf.immutable


def _track_of(unit: Unit) -> Track:
    files = [unit.done[index] for index in takewhile(unit.done.__contains__, count())]
    return Track(files, cut=unit.cut, probe=unit.probe or Probe(), landmark=unit.landmark)
