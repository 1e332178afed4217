"""The places that a variable can be in. Each is read and assigned by name."""

from __future__ import annotations

from collections.abc import MutableMapping
from dataclasses import dataclass
from types import CellType, FrameType
from typing import Any, Protocol

from savegame.state import records
from savegame.state.frames import assign_local
from savegame.state.handlers.base import MISSING


class Place(Protocol):
    def read(self) -> Any:
        """MISSING if it is unbound."""

    def write(self, value: Any) -> None: ...


@dataclass
class Key:
    """A global, or an entry of a config."""

    mapping: MutableMapping[Any, Any]
    name: Any

    def read(self) -> Any:
        return self.mapping.get(self.name, MISSING)

    def write(self, value: Any) -> None:
        self.mapping[self.name] = value


@dataclass
class Attribute:
    owner: Any
    name: str

    def read(self) -> Any:
        return getattr(self.owner, self.name, MISSING)

    def write(self, value: Any) -> None:
        assign = setattr if isinstance(self.owner, type) else records.set_field  # which a frozen dataclass allows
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
        """`Variables` notices that this had no effect."""


@dataclass
class Local:
    frame: FrameType
    name: str

    def read(self) -> Any:
        return self.frame.f_locals.get(self.name, MISSING)

    def write(self, value: Any) -> None:
        assign_local(self.frame, self.name, value)
