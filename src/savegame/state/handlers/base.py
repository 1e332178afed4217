"""A handler is one way of getting an object's state out of it and back in."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from savegame.format.manifest import Gap
from savegame.format.nodes import Node
from savegame.snapshot.sources import Group
from savegame.state import frames, items, records

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()


class Place(enum.Enum):
    """How the values below an object are restored."""

    FIXED = enum.auto()  # nothing can be assigned here: only in place will do
    LOOSE = enum.auto()  # in place where that is right, by assignment otherwise
    FIELDS = enum.auto()  # a new dict of LOOSE values, which the handler assigns by name
    COPY = enum.auto()  # a new tree for `load_state_dict`, which borrows only the large live arrays
    SLOTS = enum.auto()  # a new tree that borrows every live array that fits
    WEIGHTS = enum.auto()  # a new tree of exactly the live tensors


PRIVATE = (Place.COPY, Place.SLOTS, Place.WEIGHTS)  # the object decides where such values end up


class Scope(NamedTuple):
    """What holds for all values below some object, in a capture."""

    keeps_code: bool = False  # functions, classes and outputs stay live, and plain objects are saved by attributes
    lenient: bool = False  # what cannot be saved is a gap, and not an error
    private: bool = False  # see PRIVATE
    anonymous: bool = False  # made for the occasion, so nothing else can hold these values
    in_columns: bool = False
    in_env: bool = False
    lasting: bool = False  # of an env, only what still holds when the episode under way is lost
    in_value: bool = False  # below an immutable object, which a restore builds anew
    complete: bool = False  # the capture sees all variables of the loop, so an unreadable one stands for no other
    plain: frozenset[type] = frozenset()  # their objects are saved by their attributes, though they have a `state_dict`
    role: str | None = None  # `Group.health` of the JAX arrays here
    starts: bool = False  # this capture is the start of the loop


class Stray(enum.Enum):
    """What becomes of a field that only the checkpoint, or only the live object, has."""

    FOLLOW = enum.auto()  # the checkpoint: it is assigned, or deleted
    LEAVE = enum.auto()
    REFUSE = enum.auto()


@dataclass
class Captured:
    state: Any
    info: dict[str, Any] | None = None  # JSON that the handler needs beside the state; `Checkpoint.load` omits it
    group: Group | None = None
    gaps: list[Gap] = field(default_factory=list)
    code: dict[str, Any] = field(default_factory=dict)  # functions that it holds beside its state, by path below it


class Handler:
    """Handles everything with `state_dict` and `load_state_dict`, and is the base of the others."""

    name = "state_dict"
    place = Place.COPY
    also_takes: tuple[str, ...] = ()  # the names of other handlers, whose saved states it can restore
    builds = False  # whether its objects are values, which may come and go
    immutable = False  # whether they are always built anew
    per_rank = False  # whether each rank has its own of these
    turn = 0  # above 0, it is restored after the rest of its item, in the order of turns

    def scope(self, outer: Scope) -> Scope:
        """The scope of its state."""
        return outer._replace(keeps_code=outer.in_env, lenient=outer.in_env, private=True)

    def identity(self, obj: Any) -> Any:
        """Equal for objects that are saved once. None for one that is saved wherever it is met."""
        return id(obj)

    def members(self, obj: Any) -> Iterable[tuple[str, Any]]:
        """What it holds beyond the engine's sight and others may come to refer to, by path."""
        return ()

    def landmarks(self, obj: Any, path: str) -> Iterable[tuple[str, Any]]:
        """What its code can reach by name, and it may come to refer to without owning it."""
        return ()

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        return Captured(obj.state_dict())

    def instead(self, obj: Any, path: str, scope: Scope, gaps: list[Gap]) -> tuple[Scope, Gap] | None:
        """If a state with gaps is worse than none: the scope to capture it again in, and the one gap to record."""
        return None

    def class_of(self, obj: Any) -> type:
        return type(obj)

    def live_state(self, obj: Any, path: str, planner: Any) -> Any:
        """What the saved state is lined up with. MISSING has it decoded into new memory."""
        return self.capture(obj, path, Scope()).state

    def differences(self, obj: Any, node: Node, path: str, planner: Any) -> list[tuple[str, str]]:
        """(path, problem) for each reason why the saved node does not fit, before anything is touched."""
        return []

    def only_saved(self, obj: Any, name: Any) -> Stray:
        """For `Place.FIELDS`, as is the next."""
        return Stray.FOLLOW

    def only_live(self, obj: Any, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        return Stray.REFUSE

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        """Returns the restored object, which is `obj` unless the handler builds new ones."""
        obj.load_state_dict(state)
        return obj


class Facet(Handler):
    """One side of some live object, made afresh for each capture. It is its own handler."""

    def identity(self, obj: Any) -> Any:
        return None


class RegisteredHandler(Handler):
    name = "registered"

    def __init__(self, entry: items.Registered) -> None:
        self.entry = entry
        self.builds = not entry.in_place

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        return Captured(self.entry.save(obj))

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if not self.entry.in_place:
            return self.entry.load(state)
        result = self.entry.load(obj, state)
        return result if isinstance(result, self.entry.cls) else obj


class AttrsHandler(Facet):
    name = "attrs"
    place = Place.FIELDS

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(keeps_code=True, private=False)

    def capture(self, obj: items.Attrs, path: str, scope: Scope) -> Captured:
        return Captured(obj.read(path))

    def class_of(self, obj: items.Attrs) -> type:
        return dict if isinstance(obj.target, frames.FunctionVariables) else type(obj.target)

    def only_saved(self, obj: items.Attrs, name: Any) -> Stray:
        """Attributes may be created as training goes on; named ones are exactly those named."""
        return Stray.REFUSE if obj.names else Stray.FOLLOW

    def restore(self, obj: items.Attrs, state: Any, info: dict[str, Any]) -> Any:
        current = obj.read("")
        for name, value in state.items():
            if value is not current.get(name, MISSING):
                obj.write(name, value)
        return obj


def has_state_dict(value: Any) -> bool:
    """Looks at the class and the instance only: wrappers forward unknown attributes to what they wrap."""
    own = records.fields_of(value) if hasattr(value, "__dict__") and not isinstance(value, type | tuple) else {}
    return all(
        callable(own.get(name) or getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )
