"""TensorDicts are data: restored in place where there is a live one, and built where there is none."""

from __future__ import annotations

import sys
from typing import Any

from savegame.arrays import is_tensor
from savegame.state import items
from savegame.state.kinds import BUILDERS, Captured, Kind, Place


def is_plain(value: Any) -> bool:
    """Whether this is a TensorDict of tensors. Any other goes by its `state_dict`."""
    cls = type(value)
    if cls.__name__ != "TensorDict" or not cls.__module__.startswith("tensordict."):
        return False
    return all(is_tensor(inner) or is_plain(inner) for inner in value.values())


class TensorDictKind(Kind):
    name = "tensordict"
    place = Place.LOOSE
    builds = True

    def capture(self, obj: Any, path: str) -> Captured:
        names = list(obj.names) if any(obj.names) else None
        return Captured({"data": dict(obj.items()), "batch_size": obj.batch_size, "device": obj.device, "names": names})

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        live, saved = dict(obj.items()), state["data"]
        if list(live) != list(saved) or any(live[key] is not saved[key] for key in live):
            obj.clear()
            obj.batch_size = state["batch_size"]
            obj.update(saved)
        if state["names"]:
            obj.names = state["names"]
        return obj


def _builder() -> items.Registered | None:
    cls = getattr(sys.modules.get("tensordict"), "TensorDict", None)
    if cls is None:
        return None

    def build(state: Any) -> Any:
        return cls(state["data"], batch_size=state["batch_size"], names=state["names"], device=_device(state))

    return items.Registered(cls, dict, build, in_place=False)


def _device(state: Any) -> Any:
    """Its tensors are where they were restored to, which need not be where they were saved from."""
    found = (inner.device for inner in state["data"].values())
    return None if state["device"] is None else next(found, state["device"])


BUILDERS[TensorDictKind.name] = _builder
