"""What is kept track of while a file is read: how far it has expanded, and what was left out."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

from savegame.errors import UnsupportedValueError
from savegame.format import limits
from savegame.policy.quantities import format_size

# A file may expand to the larger of each pair: a fixed amount, and an amount for each of its own bytes.
MOST_VALUES, VALUES_PER_BYTE = 10_000_000, 10
MOST_BYTES, BYTES_PER_BYTE = 4_000_000_000, 100
_NAMED = 10
_MOST_REMEDIES = 3


class LeftOut:
    """All that one call did not read, by the file or folder that it is in."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[str, None]] = {}
        self._remedies: dict[str, None] = {}

    def add(self, where: str, what: str, remedy: str | None = None) -> None:
        """Note that `what` was not read. `remedy` says what it is and how to make it readable, if that is known."""
        self._parts.setdefault(where, {})[what] = None
        if remedy:
            self._remedies[remedy] = None

    def remedies(self) -> str:
        """Return the end of an error that says that nothing was found: the last few remedies, each on a new line."""
        return "".join(f"\n{remedy}" for remedy in list(self._remedies)[-_MOST_REMEDIES:])

    def sentences(self) -> list[str]:
        return [f"Left out of {where}: {some(list(parts))}." for where, parts in self._parts.items()]


@dataclass
class Reading:
    """The progress of reading one file, or one member of an archive."""

    where: str
    size: int  # in bytes, unpacked
    left_out: LeftOut
    # What the result would hold if every reference to a shared value were a copy, as it is for all who walk the tree.
    values: int = 0
    data_bytes: int = 0

    def leave_out(self, what: str) -> None:
        self.left_out.add(self.where, what)

    def expand(self, values: int, data_bytes: int) -> None:
        """Count more values and bytes of the result, and raise once they are out of proportion to the file."""
        self.values += values
        self.data_bytes += data_bytes
        if self.values > MOST_VALUES and self.values > VALUES_PER_BYTE * self.size:
            raise self._too_far(f"{max(MOST_VALUES, VALUES_PER_BYTE * self.size):,} values")
        if self.data_bytes > MOST_BYTES and self.data_bytes > BYTES_PER_BYTE * self.size:
            raise self._too_far(format_size(max(MOST_BYTES, BYTES_PER_BYTE * self.size)))

    def _too_far(self, limit: str) -> UnsupportedValueError:
        return UnsupportedValueError(
            f"it expands past {limit}, the limit for a file of {format_size(self.size)}, because it repeats shared "
            "values or holds an expanded tensor. If you trust it, open it with the tool that wrote it, and save only "
            "the parts that you need."
        )


def check_memory(size: int) -> None:
    """Refuse at once what would otherwise be left to the out-of-memory killer."""
    if size > limits.memory_bytes():
        raise MemoryError


def import_reader(module: str, package: str) -> Any:
    """Import a library that only some formats need. The name always comes from savegame, and never from a file."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedValueError(f"reading it needs {package} ({error}). Run: pip install {package}") from None


def some(names: list[str]) -> str:
    """Join the first few names, and count the rest."""
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more or "none"
