"""Genesis. A scene gives the state of its solvers, and an entity is only a way to its scene.

A *blueprint* has the attributes from which an object that training made is built anew (`base.py`).
"""

from __future__ import annotations

from typing import Any

from savegame.state.kinds.base import Captured, Handler, Kind, Place, Scope
from savegame.state.objects.lineage import lineage, member


class SceneHandler(Handler):
    """It goes by the simulator, since the scene's own `__setstate__` refuses the state of another process."""

    name = "genesis.Scene"
    per_rank = True

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=True, opaque=True)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(obj.sim.__getstate__() if obj.is_built else None)

    def blueprint(self, obj: Any) -> dict[str, Any] | None:
        return None

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if state is not None:
            obj.sim.__setstate__(state)
        return obj


class EntityHandler(Handler):
    name = "genesis.Entity"
    place = Place.FIELDS

    def scope(self, outer: Scope) -> Scope:
        return outer

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured({"scene": obj.scene})

    def blueprint(self, obj: Any) -> dict[str, Any] | None:
        return None

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        return obj


SCENE, ENTITY = SceneHandler(), EntityHandler()


def kind_of(cls: type) -> Kind | None:
    if "genesis.Scene" in lineage(cls) and member(cls, "__setstate__") is not None:  # older releases give no state
        return SCENE
    return ENTITY if "genesis.Entity" in lineage(cls) else None
