"""Which live object each saved one is restored into. No live object is ever filled with two values.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *twin* is what a restarted
script builds in place of an object of the start (`state/start/origins.py`). An object's *home* is the path at which it
began (`state/start/origins.py`). A save's *marks* say what has become of the objects of the start
(`state/start/origins.py`).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from savegame.arrays import is_array, is_immutable, leaf_of
from savegame.format.sharing import GONE, HELD
from savegame.format.tables import spans_of
from savegame.saved.source import Source
from savegame.state import kinds
from savegame.state.kinds.base import MISSING
from savegame.state.start.origins import LABEL, Origins


class Twins:
    """Begins with the twins that the checkpoint's marks name. `is_start` says that training has not run since."""

    def __init__(self, source: Source, origins: Origins, *, is_start: bool, is_shown: np.ndarray | None = None) -> None:
        """Find the live object of the start that each saved node stands for.

        `is_shown` tells the nodes that may be restored into objects of the census. A loader gets copies.
        """
        self._origins, self._is_start = origins, is_start
        self.reserved: dict[int, Any] = {}  # by node
        self.taken: dict[int, tuple[Any, int | None]] = {}  # by `id`: the live object, and the node that fills it
        self.claimed: set[int] = set()  # the `id` of each member of a module that is restored by its state
        self._named: set[int] = set()
        self._held: set[int] = set()  # something outside `state` holds these, and they are no longer in it
        self._gone: set[int] = set()
        self._spans = spans_of(source.graph.tables)
        for name, item in source.items.items():
            for home, mark in item.origins.items():
                if home.startswith(LABEL) and is_shown is not None and self._is_copied(source, name, mark, is_shown):
                    continue
                if (twin := origins.twin(home)) is not MISSING and not origins.is_root(twin):
                    self._follow(name, mark, twin)

    def _is_copied(self, source: Source, item: str, mark: int | str, is_shown: np.ndarray) -> bool:
        """Return True for what only a loader is given, unless that can only be filled, as a module can."""
        if item not in self._spans:
            return True
        node = source.graph[self._spans[item][0] + int(mark)]
        return not is_shown[node.number] and (node.type != "object" or kinds.building_handler(node) is not None)

    def _follow(self, item: str, mark: int | str, twin: Any) -> None:
        if mark in (HELD, GONE):
            (self._held if mark == HELD else self._gone).add(id(twin))
        elif item not in self._spans:  # it is not restored, so it is left as it is
            self._held.add(id(twin))
        elif id(twin) not in self._named:
            node = self._spans[item][0] + int(mark)
            if not self._spans[item][0] <= node < self._spans[item][1]:
                raise ValueError("an origin is marked with a node that is not there")
            if self.reserved.setdefault(node, twin) is twin:
                self._named.add(id(twin))

    def named(self, node: int) -> Any:
        """Return the twin that the checkpoint names for a node, unless that is taken, or else MISSING."""
        twin = self.reserved.get(node, MISSING)
        return MISSING if id(twin) in self.taken else twin

    def take(self, live: Any, node: int | None = None) -> Any:
        self.taken[id(live)] = live, node
        return live

    def is_spoken_for(self, live: Any, *, in_env: bool = False, rebuilds: bool = False) -> bool:
        """Return True if it is another saved object's twin, or must be left as it is."""
        if id(live) in self._named or id(live) in self._held or (rebuilds and id(live) in self.claimed):
            return True
        origins = self._origins
        return origins.is_in_crowd(live) or origins.is_outside(live) or (in_env and origins.is_constant(live))

    def can_overwrite(self, live: Any, *, in_env: bool = False, rebuilds: bool = False) -> bool:
        """Return True if a saved object that names no twin may be restored into `live`."""
        return id(live) not in self.taken and not self.is_spoken_for(live, in_env=in_env, rebuilds=rebuilds)

    def is_only_held(self, live: Any) -> bool:
        return id(live) in self._held and id(live) not in self._named and id(live) not in self.taken

    def is_stray_view(self, live: Any) -> bool:
        """Return True for a view that training made since the start. Filling it would write into some other array."""
        if self._is_start or not is_array(live) or is_immutable(live) or self._origins.has(live):
            return False
        return leaf_of(live).has_other_viewers() or leaf_of(live).hides_its_owner()

    def is_accounted_for(self, live: Any) -> bool:
        """Return True if the checkpoint says what training did with this object, or if training has made it since."""
        if not self._is_start and not self._origins.has(live):
            return True
        return any(id(live) in found for found in (self._named, self._held, self._gone, self.taken))
