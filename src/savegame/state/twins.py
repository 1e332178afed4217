"""Which live object each saved one is restored into. No live object is ever filled with two values."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from savegame.arrays import is_array, is_immutable, leaf_of
from savegame.format import nodes
from savegame.format.manifest import Item
from savegame.format.nodes import GONE, HELD, Node
from savegame.state.handlers.base import MISSING
from savegame.state.start import LoopStart

Key = tuple[str, int]  # an item, and an id in it


class Twins:
    def __init__(self, start: LoopStart) -> None:
        self._origins, self._is_start = start.origins, start.is_now
        self.reserved: dict[Key, Any] = {}  # the twins that the checkpoint names
        self.taken: dict[int, tuple[Any, Any]] = {}  # by `id`: the live object, and who fills it
        self._sorted: list[Key] | None = None
        self._named: set[int] = set()
        self._held: set[int] = set()  # something outside `state` holds these, and they are no longer in it
        self._gone: set[int] = set()
        self._paths: set[str] = set()  # at which the checkpoint has a mutable object

    def add(self, items: Mapping[str, tuple[Item, str]], is_skipped: Callable[[str], bool]) -> None:
        """Take note of the items that are restored, each with its path."""
        for name, (item, _) in items.items():
            self._follow_marks(name, item)
        for name, (item, path) in items.items() if self._origins.by_home else ():
            if item.origins is not None:
                self._look_through(name, [one for one in _objects(item.tree, path) if not is_skipped(one[0])])

    def _follow_marks(self, name: str, item: Item) -> None:
        for home, mark in (item.origins or {}).items():
            origin = self._origins.twin(home)
            if origin is None or (origin.home == origin.item and origin.home == home):  # an item is never replaced
                continue
            if mark in (HELD, GONE):
                (self._held if mark == HELD else self._gone).add(id(origin.value))
            elif id(origin.value) not in self._named and (name, mark) not in self.reserved:
                self._reserve((name, int(mark)), origin.value)

    def _look_through(self, name: str, found: list[tuple[str, Node]]) -> None:
        """An object is defined where it was first met, which need not be where a script's variable stands for it."""
        self._paths.update(path for path, _ in found)
        settled = {node["id"] for path, node in found if "id" in node and self._free_at(path) is not MISSING}
        for path, node in found:
            if node["t"] == "ref" and ("item" in node or node["to"] not in settled):
                key, twin = (node.get("item", name), node["to"]), self._free_at(path)
                if (
                    twin is not MISSING
                    and key not in self.reserved
                    and key[1]
                    and not self._origins.by_home[path].is_live
                ):
                    self._reserve(key, twin)

    def _free_at(self, path: str) -> Any:
        origin = self._origins.by_home.get(path)
        value = None if origin is None else origin.value
        return MISSING if value is None or id(value) in self._named or id(value) in self._held else value

    def began_at(self, path: str) -> Any:
        """The object of the start whose home this is, unless the checkpoint has it elsewhere or nowhere."""
        value = self._free_at(path)
        return MISSING if value is MISSING or self.is_accounted_for(value) else value

    def _reserve(self, key: Key, twin: Any) -> None:
        self.reserved[key] = twin
        self._sorted = None
        self._named.add(id(twin))

    def reserved_among(self, name: str, first: int, count: int) -> dict[int, Any]:
        """The twins of the rows of a column, by row."""
        keys = self._sorted = self._sorted or sorted(self.reserved)
        found = keys[bisect.bisect_left(keys, (name, first)) : bisect.bisect_left(keys, (name, first + count))]
        return {key[1] - first: self.reserved[key] for key in found}

    def take(self, live: Any, owner: Any = None) -> Any:
        self.taken[id(live)] = live, owner
        return live

    def is_spoken_for(self, live: Any, *, in_env: bool = False) -> bool:
        """Whether it is another saved object's twin, or must be left as it is."""
        if id(live) in self._named or id(live) in self._held:
            return True
        origin = self._origins.by_id.get(id(live)) if in_env else None
        return origin is not None and origin.landmark is not None

    def is_only_held(self, live: Any) -> bool:
        return id(live) in self._held and id(live) not in self._named and id(live) not in self.taken

    def is_free(self, live: Any, path: str, *, in_env: bool = False) -> bool:
        """Whether the saved object at `path`, which names no twin, may have the live one there."""
        if id(live) in self.taken or self.is_spoken_for(live, in_env=in_env):
            return False
        return self.is_home(live, path) or self._origins.by_id[id(live)].home not in self._paths

    def is_home(self, live: Any, path: str) -> bool:
        origin = self._origins.by_id.get(id(live))
        return origin is None or origin.home in (None, path)

    def is_stray_view(self, live: Any) -> bool:
        """Whether it is a view that training made since the start. Filling it would write into some other array."""
        if self._is_start or not is_array(live) or is_immutable(live) or self.is_followed(live):
            return False
        return leaf_of(live).has_other_viewers()

    def is_followed(self, live: Any) -> bool:
        return id(live) in self._origins.by_id

    def is_accounted_for(self, live: Any) -> bool:
        """Whether the checkpoint says what training did with this object of the start."""
        return any(id(live) in found for found in (self._named, self._held, self._gone, self.taken))


def _objects(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    """The mutable objects and references at and below a node, but not in columns or in an object's own state."""
    stack = [(path, node)]
    while stack:
        path, node = stack.pop()
        if (type(node) is dict and node["t"] in ("ref", "array")) or (type(node) is dict and "id" in node):
            yield path, node
        if (nodes.tag_of(node) == "object" and node["kind"] in ("module", "optimizer")) or nodes.tag_of(node) == "part":
            continue
        pairs = reversed(nodes.children(node) or ())
        stack += (
            (nodes.join(path, key), child) for key, child in pairs if type(child) is dict and type(key) is not dict
        )
