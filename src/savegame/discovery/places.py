"""The places that a variable can be in. Each is read and assigned by name."""

from __future__ import annotations

from collections.abc import MutableMapping
from dataclasses import dataclass
from types import CellType, FrameType
from typing import Any, Protocol

from savegame.state.kinds.base import MISSING
from savegame.state.objects import records
from savegame.state.objects.frames import assign_local


class Location(Protocol):
    def read(self) -> Any:
        """Return the value, or MISSING if it is unbound."""

    def write(self, value: Any) -> None: ...


@dataclass
class Key:
    """A global, or an entry of a config."""

    owner: MutableMapping[Any, Any]
    name: Any

    def read(self) -> Any:
        return self.owner.get(self.name, MISSING)

    def write(self, value: Any) -> None:
        self.owner[self.name] = value


@dataclass
class Attribute:
    owner: Any
    name: str

    def read(self) -> Any:
        base: Any = type if issubclass(type(self.owner), type) else object
        try:
            return base.__getattribute__(self.owner, self.name)  # the owner's own may do anything
        except Exception:  # it is unbound, or a property hides it
            return MISSING

    def write(self, value: Any) -> None:
        is_class = issubclass(type(self.owner), type)
        assign = setattr if is_class else records.set_field  # which a frozen dataclass allows
        assign(self.owner, self.name, value)


@dataclass
class Cell:
    cell: CellType

    def read(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return MISSING

    def write(self, value: Any) -> None:
        self.cell.cell_contents = value


@dataclass
class Held:
    """An object that a bound method, a partial or a default argument holds. It can only be restored in place."""

    value: Any

    def read(self) -> Any:
        return self.value

    def write(self, value: Any) -> None:
        """Do nothing. `Variables` notices that this had no effect."""


@dataclass
class Local:
    frame: FrameType
    name: str

    def read(self) -> Any:
        return self.frame.f_locals.get(self.name, MISSING)

    def write(self, value: Any) -> None:
        assign_local(self.frame, self.name, value)
