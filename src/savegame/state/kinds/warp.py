"""NVIDIA Warp, on which MuJoCo Warp, mjlab and Newton run. Its arrays are state, and the rest is its runtime.

A *blueprint* has the attributes from which an object that training made is built anew (`base.py`).
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from savegame.format.manifest import Gap
from savegame.state.findings import Findings, problem
from savegame.state.kinds.base import MISSING, Captured, Handler, Kind, Saved, Scope
from savegame.state.objects import native_code
from savegame.state.objects.lineage import lineage

_OF_STRUCTS = "is a Warp array of structs that hold addresses. Give its owner a state_dict()"


class ArrayHandler(Handler):
    """An array is filled in place, since kernels, graphs and tensors point at its memory."""

    name = "warp.array"
    per_rank = True

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=True, opaque=True)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        has_handles = isinstance(obj.dtype, type) and "warp.Texture" in lineage(obj.dtype)  # a struct is no class
        if not obj.ptr or not obj.size or has_handles:
            return Captured(None)
        elements = np.array(obj.numpy())
        if elements.dtype.names and any(map(_has_ids, _fields_of(elements))):
            return Captured(None, gaps=[Gap("", _OF_STRUCTS)])
        return Captured(None if _has_ids(elements) else elements, {"layout": _layout(obj)})

    def blueprint(self, obj: Any) -> dict[str, Any] | None:
        return None

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        then, live = saved.node.info.get("layout"), _layout(obj)
        return None if then in (None, live) else problem(saved.path, f"saved {then}, live {live}")

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if state is not None:
            warp = sys.modules["warp"]
            warp.copy(obj, warp.array(state, dtype=obj.dtype, shape=obj.shape, device="cpu"))
            warp.synchronize_device(obj.device)
        return obj


def _layout(array: Any) -> str:
    return f"{array.dtype.__name__}{list(array.shape)}"


def _fields_of(elements: np.ndarray) -> list[np.ndarray]:
    names = elements.dtype.names
    return [field for name in names for field in _fields_of(elements[name])] if names else [elements]


def _has_ids(elements: np.ndarray) -> bool:
    """Return True for an array of the ids of meshes and the like. Those are addresses, and stay the script's."""
    addresses = native_code.Addresses()
    return elements.dtype == np.uint64 and any(one in addresses for one in np.unique(elements).tolist())


ARRAY = ArrayHandler()


def kind_of(cls: type) -> Kind | None:
    return ARRAY if "warp.array" in lineage(cls) else None
