"""The open files that a dataset reads in order. A restarted script has them at their beginnings.

A *spot* is the number of an object in a census (`state/census/register.py`).
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from savegame.batches import gaps
from savegame.state.census.handles import is_read_in_order
from savegame.state.census.survey import Survey


class OpenFiles:
    def __init__(self, survey: Survey) -> None:
        spots = (spot for spot in survey.unknown if is_read_in_order(survey.objects[spot], survey.words))
        self._files = {survey.register.label(spot): survey.objects[spot] for spot in spots}
        self._first = {label: _position(file) for label, file in self._files.items()}

    def gaps(self) -> dict[str, str]:
        """Return one for each file that has been read since this was made."""
        moved = (label for label, file in self._files.items() if _position(file) != self._first[label])
        return dict.fromkeys(map(gaps.name_of, moved), gaps.FILE_POSITION)


def _position(file: Any) -> tuple[int | None, int | None]:
    """Return Python's position in a file, and the system's.

    A text file does not tell the first inside a `for` loop, and workers move the second too.
    """
    own = system = None
    with suppress(OSError, ValueError):
        own = file.tell()
    with suppress(OSError, ValueError):
        system = os.lseek(file.fileno(), 0, os.SEEK_CUR)
    return own, system
