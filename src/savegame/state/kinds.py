"""A kind is one way of getting an object's state out of it and back in."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from savegame.format import records
from savegame.format.nodes import Node
from savegame.snapshot.sources import Group
from savegame.state import items

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
# By a kind's name: what gives the builder of its objects, if their library is imported.
BUILDERS: dict[str, Callable[[], items.Registered | None]] = {}


class Place(enum.Enum):
    """How the values below an object are restored."""

    FIXED = enum.auto()  # nothing can be assigned here: only in place will do
    LOOSE = enum.auto()  # in place where it fits, by assignment otherwise
    COPY = enum.auto()  # a new tree for `load_state_dict`, which borrows only the large live arrays
    SLOTS = enum.auto()  # a new tree that borrows every live array that fits
    WEIGHTS = enum.auto()  # a new tree of exactly the live tensors


@dataclass
class Captured:
    state: Any
    info: dict[str, Any] | None = None  # JSON that the kind needs beside the state; `Checkpoint.load` omits it
    group: Group | None = None
    inexact: list[str] = field(default_factory=list)


class Kind:
    """The kind of everything with `state_dict` and `load_state_dict`, and the base of the others."""

    name = "state_dict"
    place = Place.COPY
    opens_objects = False  # whether plain Python objects in the state are saved by their attributes
    builds = False  # whether its objects are values, which may come and go
    claims: Sequence[Any] = ()  # during a restore, the live arrays that any item is read into

    def capture(self, obj: Any, path: str) -> Captured:
        return Captured(obj.state_dict())

    def live_state(self, obj: Any, path: str) -> Any:
        """What the saved state is lined up with. MISSING has it decoded into new memory."""
        return self.capture(obj, path).state

    def differences(self, obj: Any, node: Node, path: str) -> list[tuple[str, str]]:
        """(path, problem) for each reason why the saved node does not fit, before anything is touched."""
        return []

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        """Returns the restored object, which is `obj` unless the kind builds new ones."""
        obj.load_state_dict(state)
        return obj


class RegisteredKind(Kind):
    name = "registered"

    def __init__(self, entry: items.Registered) -> None:
        self.entry = entry
        self.builds = not entry.in_place

    def capture(self, obj: Any, path: str) -> Captured:
        return Captured(self.entry.save(obj))

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if not self.entry.in_place:
            return self.entry.load(state)
        result = self.entry.load(obj, state)
        return result if isinstance(result, self.entry.cls) else obj


def builder(node: Node) -> items.Registered | None:
    """What can build the object of this node where there is no live one."""
    if node["kind"] in BUILDERS:
        return BUILDERS[node["kind"]]()
    entry = items.REGISTRY.get(node["class"]) if node["kind"] == RegisteredKind.name else None
    return entry if entry and not entry.in_place else None


def rebuild(node: Node, state: Any) -> Any:
    entry = builder(node)
    return entry.load(state) if entry else state


def has_state_dict(value: Any) -> bool:
    """Looks at the class and the instance only: wrappers forward unknown attributes to what they wrap."""
    own = records.fields_of(value) if hasattr(value, "__dict__") and not isinstance(value, type | tuple) else {}
    return all(
        callable(own.get(name) or getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )
