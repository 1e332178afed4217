"""A *label* names a variable in a checkpoint: "total", "helpers.rng", or "tick.n" for a closure's `n`."""

from __future__ import annotations

import re
from collections.abc import Callable

_NUMBER = re.compile(r"'\d*$")
_ROW_OF_APOSTROPHES = re.compile(r"''+(?=\.|$)")


class Numbering:
    """Tells like labels apart in the order in which they are met: "tick.n", "tick.n'", "tick.n'2", "tick.n'3"."""

    def __init__(self) -> None:
        self._next: dict[str, int] = {}

    def unused(self, label: str, is_used: Callable[[str], bool]) -> str:
        number = self._next.get(label, 0)
        while is_used(numbered := _numbered(label, number)):
            number += 1
        self._next[label] = number
        return numbered


def _numbered(label: str, number: int) -> str:
    return label + "'" * number if number < 2 else f"{label}'{number}"


def without_number(label: str) -> str:
    return _NUMBER.sub("", label)


def upgraded(label: str) -> str:
    """Translate a label of formats 1 and 2, which count in apostrophes: "tick.n'''" becomes "tick.n'3"."""
    return _ROW_OF_APOSTROPHES.sub(lambda row: _numbered("", len(row[0])), label)
