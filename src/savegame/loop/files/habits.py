"""Notices that a restart works in another place than the run did, as in a folder that is named by the time.

A *site* is a line of the user's code that writes or lists files.
"""

from __future__ import annotations

import linecache
import os
import sys
from contextlib import suppress
from pathlib import Path

from savegame.state.objects import territory
from savegame.state.start.givens import digest_of

ELSEWHERE = (
    "lacks what the loop had written before the restart, which went to another place, and the loop reads it. Give it "
    "the same path at every start"
)


class Habits:
    """`places` has for each site the path at or below which it has worked so far."""

    def __init__(self, places: dict[str, str] | None = None) -> None:
        self.places = dict(places or {})
        self._untried = set(self.places)

    def left_for(self, path: str) -> str | None:
        """Note that the running site uses a path. If that is its first since the restart, return what it has left."""
        site = _site()
        before, is_first = self.places.get(site, path), site in self._untried
        self._untried.discard(site)
        if before == path or Path(path).is_relative_to(before):
            self.places[site] = before
        elif is_first:
            self.places[site] = path
            return before
        else:
            with suppress(ValueError):  # they are on two drives
                self.places[site] = os.path.commonpath([before, path])
        return None


def _site() -> str:
    for frame in territory.frames_from(sys._getframe(1)):
        if territory.owner_of(frame.f_globals) is territory.Owner.USER:
            return digest_of(linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() or str(frame.f_lineno))
    return ""
