"""Native objects that are saved as their reductions, such as SciPy's k-d trees.

A *reduction* is what a native class says that an object's state is (`state/objects/reductions.py`).
"""

from __future__ import annotations

from typing import Any

from savegame.state.kinds.base import MISSING, Captured, Handler, Saved, Scope
from savegame.state.objects import reductions

REPLACED = (
    "is a native object that cannot be filled, so what else holds it keeps the script's. Reach it only through the "
    "state, or give its class to savegame.register() with a load(obj, state)"
)


class ReducibleHandler(Handler):
    """It has no `builder`, since the restore decides which classes a checkpoint may name."""

    name = "reduction"
    builds = True

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=True, opaque=True)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(reductions.reduction_of(obj))

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        return reductions.refill(obj, state)


HANDLER = ReducibleHandler()
BUILDERS = (HANDLER,)
