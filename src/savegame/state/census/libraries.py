"""Finds the native libraries that the loop calls by itself, so that no env or `state_dict` answers for their state.

A *spot* is the number of an object in a census (`register.py`). A capture's *stops* are the objects that it did not go
into (`entrances.py`).
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from savegame.format.manifest import Gap
from savegame.state import native_random
from savegame.state.census.entrances import Stops
from savegame.state.census.register import Mode
from savegame.state.census.survey import Survey
from savegame.state.objects import native_code

_FOREIGN = (
    "belongs to a native library, whose state cannot be read. If it has state, call it from a class that you give to "
    "savegame.register() or savegame.register_simulator(). If not, leave it out (with --exclude, under `savegame run`)"
)
_BULLET = "has a world that no env in the state owns, and that starts anew at a restart. Step it from a Gymnasium env"
_OPENCV = "has a generator that cannot be read on this system. Draw from NumPy's instead"
_OPENCV_DRAWS = frozenset(("randn", "randu", "randShuffle", "kmeans", "grabCut"))
_MOST_CLIENTS = 64


def unanswered(survey: Survey, stops: Stops, nodes: Any, *, is_of_program: bool) -> Iterator[Gap]:
    """Yield a gap for the native code in use whose state nothing saves.

    `nodes` has the live object of each node of the start's capture.
    """
    owners = [*(type(nodes[node]) for _, node, _ in stops.handled), *stops.classes_of_layers]
    answered = {name for cls in owners for name in native_code.used_by(cls).natives}
    if not stops.has_simulators and "ctypes" not in answered:
        for spot, value in enumerate(survey.objects):
            is_called = survey.register.modes[spot] & (Mode.USED | Mode.VOUCHED) == Mode.USED
            if is_called and native_code.is_foreign(type(value)):
                yield Gap(survey.register.label(spot), _FOREIGN)
    if native_random.is_opencv_unreadable() and "cv2" in survey.words and not _OPENCV_DRAWS.isdisjoint(survey.words):
        yield Gap("cv2", _OPENCV)
    bullet = sys.modules.get("pybullet")
    if bullet is None or stops.has_simulators or "pybullet" in answered:
        return
    is_used = is_of_program or any("pybullet" in native_code.used_by(cls).natives for cls in stops.classes)
    if is_used and any(map(bullet.isConnected, range(_MOST_CLIENTS))):
        yield Gap("pybullet", _BULLET)
