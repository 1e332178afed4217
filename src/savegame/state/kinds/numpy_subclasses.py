"""NumPy's own subclasses of `ndarray`, and the rows of structured arrays. Each is saved as the arrays that it shows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from savegame.format.graph import Node
from savegame.state.kinds.base import MISSING, Captured, Handler, Kind, Place, Saved, Scope
from savegame.state.objects.lineage import short_name


def kind_of(cls: type) -> Kind | None:
    if cls is np.void or cls is np.record:
        return Kind("object", refine=lambda row: ROW if row.dtype.names and not row.dtype.hasobject else None)  # type: ignore[arg-type,return-value]
    if short_name(cls) not in ("numpy.matrix", "numpy.recarray", "numpy.MaskedArray"):
        return None
    return Kind("object", refine=lambda array: None if array.dtype.names and array.dtype.hasobject else SUBCLASS)  # type: ignore[arg-type,return-value]


def _built(state: dict[str, Any]) -> Any:
    data = state["data"]
    if state["class"] != "MaskedArray":
        return data.view({"matrix": np.matrix, "recarray": np.recarray}[state["class"]])
    mask = np.ma.nomask if state["mask"] is None else state["mask"]
    return np.ma.MaskedArray(data, mask, fill_value=state["fill_value"], hard_mask=state["is_hard"], shrink=False)


class NumpySubclassHandler(Handler):
    name = "numpy subclass"
    place = Place.SLOTS
    builds = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        plain = np.ndarray.view(obj, np.dtype((np.void, obj.dtype)) if obj.dtype.names else obj.dtype, np.ndarray)
        state: dict[str, Any] = {"class": type(obj).__name__, "data": plain}
        if state["class"] == "MaskedArray":
            mask = None if obj._mask is np.ma.nomask else obj._mask
            state |= {"mask": mask, "fill_value": obj._fill_value, "is_hard": obj.hardmask}
        return Captured(state)

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return _built

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        """Keep the live array if its memory has been filled, since something outside the state may hold it."""
        built = _built(state)
        if type(obj) is not type(built) or obj.__array_interface__ != built.__array_interface__:
            return built
        if state["class"] == "MaskedArray":
            obj._mask, obj._fill_value, obj._hardmask = built._mask, built._fill_value, built._hardmask
        return obj


class RowHandler(Handler):
    """A row of a structured array. Unlike NumPy's other scalars it is a view, which writes to the array."""

    name = "numpy row"
    place = Place.LOOSE
    builds = True

    def scope(self, outer: Scope) -> Scope:
        return outer

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(np.asarray(obj).view(np.dtype((np.void, obj.dtype))))

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        is_record = node.class_name.endswith(":record")
        return lambda array: (array.view(np.dtype((np.record, array.dtype))) if is_record else array)[()]

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        return state.view(obj.dtype)[()] if state.dtype == obj.dtype else state[()]


SUBCLASS, ROW = NumpySubclassHandler(), RowHandler()
BUILDERS = (SUBCLASS, ROW)
