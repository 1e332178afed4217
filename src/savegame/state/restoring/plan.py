"""What a restore is going to do. `pairing.py` makes it without touching anything, and `building.py` carries it out.

A *twin* is what a restarted script builds in place of an object of the start (`state/start/origins.py`). A *want* is a
saved array that the restore needs (`wants.py`). A *blueprint* has the attributes from which an object that training
made is built anew (`state/kinds/base.py`).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from savegame.format.graph import Node, Table
from savegame.format.manifest import Gap
from savegame.saved.source import Source
from savegame.state.kinds.base import MISSING, Handler, Place, Replay
from savegame.state.objects import sharded
from savegame.state.restoring.placement import Placement
from savegame.state.restoring.wants import Want


@dataclass(eq=False)
class Fill:
    """How a container or a record is restored, where that is more than building it from its children."""

    target: Any = MISSING  # the live object that is filled, or MISSING for a new one
    live: Any = MISSING  # a tuple that stays if it already holds the same objects
    replaced: dict[int, Any] = field(default_factory=dict)  # by the position of a cell; MISSING drops its entry
    added: dict[Any, Any] = field(default_factory=dict)  # live entries that stay, though nothing is saved for them
    copies: list[Any] = field(default_factory=list)  # further items that are filled with the same children


@dataclass(eq=False)
class Load:
    """How an object that a handler saved is restored: into `target`, by `builder`, or from a `blueprint`."""

    path: str
    handler: Handler | None = None
    target: Any = MISSING
    builder: Callable[[Any], Any] | None = None
    blueprint: Node | None = None
    info: dict[str, Any] = field(default_factory=dict)
    turn: int = 0
    must_stay: bool = False  # others hold `target`, so it takes the attributes of an object that its loader makes
    changed: frozenset[str] = frozenset()  # the paths of a module's members that the restore replaces
    members: list[int] = field(default_factory=list)  # the nodes of those that training made
    before: list[Callable[[], object]] = field(default_factory=list)  # called ahead of the handler
    borrowed: list[Want] = field(default_factory=list)  # live arrays that its loader is handed, already filled
    shared: list[int] = field(default_factory=list)  # likewise, the nodes of live containers
    copies: list[Any] = field(default_factory=list)


class At(NamedTuple):
    """How the value at some path may be restored."""

    place: Place
    own: bool = True  # the live value here lies in an object that is filled in place, and not in a mere pattern
    in_env: bool = False
    rebuilds: bool = False  # it lies in a blueprint, so nothing live has to stay
    load: Load | None = None  # of the object whose state this is
    lends: bool = True  # `load_state_dict` may be handed its own large arrays, already filled

    def below(self, is_twin: bool) -> At:
        """Return how the values in a mutable container may be restored."""
        if self.place in (Place.FIXED, Place.LOOSE, Place.FIELDS):
            return At(Place.LOOSE, is_twin, self.in_env, self.rebuilds)
        return self


NEW = At(Place.LOOSE, own=False)  # for a value that has no live counterpart


class Plan:
    """All that is `needed` and has no entry here is built anew, a table at a time. Entries go by node."""

    def __init__(self, source: Source, device: Any = None, *, loads: bool = False) -> None:
        self.source, self.graph, self.loads = source, source.graph, loads
        self.needed = np.zeros(self.graph.size, bool)
        self.classes: dict[Table, Any] = {}  # None where it is not at hand
        self.fills: dict[int, Fill] = {}
        self.objects: dict[int, Load] = {}
        self.values: dict[int, Any] = {}  # what stays live
        self.later: dict[int, Callable[[Any], Any]] = {}  # what is made from the value of its one child
        self.arrays: dict[int, Callable[[], Any]] = {}  # shards
        self.wrappers: list[tuple[Any, int]] = []  # each gets the value of a node as its item
        self.remade: list[Any] = []  # the twins that are turned into objects which training made
        self.movable: dict[int, Any] = {}  # by `id`: the live weights that can follow their values to other memory
        self.replays: list[tuple[str, Replay]] = []  # each with its path
        self.value: Callable[[int], Any]  # gives the restored value of a node, once the plan is being carried out
        self.placement = Placement(source.items, device, loads=loads)
        self.shards = sharded.Reads()

    def run_replays(self) -> None:
        for _, replay in self.replays:
            replay.run()

    def finish_replays(self) -> list[Gap]:
        found = ((path.removesuffix(".$journal"), replay.finish()) for path, replay in self.replays)
        return [Gap(path, why) for path, why in found if why]

    def read_columns(self) -> None:
        """Read the data of the needed tables, so that damage to it shows before anything is touched."""
        for table in self.graph.tables:
            if self.needed[table.span].any():
                _ = table.data
