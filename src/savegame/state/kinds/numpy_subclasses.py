"""NumPy's own subclasses of `ndarray`, each saved as the plain arrays that it shows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from savegame.format.graph import Node
from savegame.state.kinds.base import MISSING, Captured, Handler, Kind, Saved, Scope
from savegame.state.objects.lineage import short_name


def kind_of(cls: type) -> Kind | None:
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
    builds = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        plain = np.ndarray.view(obj, np.dtype((np.void, obj.dtype)) if obj.dtype.names else obj.dtype, np.ndarray)
        state: dict[str, Any] = {"class": type(obj).__name__, "data": plain}
        if state["class"] == "MaskedArray":
            mask = None if obj._mask is np.ma.nomask else obj._mask
            state |= {"mask": mask, "fill_value": obj._fill_value, "is_hard": obj.hardmask}
        return Captured(state)

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return _built

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        """Fill the live array where it fits, since something outside the state may hold it."""
        built = _built(state)
        if (type(obj), obj.shape, obj.dtype) != (type(built), built.shape, built.dtype) or not obj.flags.writeable:
            return built
        np.copyto(np.ndarray.view(obj, np.ndarray), np.ndarray.view(built, np.ndarray))
        if state["class"] == "MaskedArray":
            obj._mask, obj._fill_value, obj._hardmask = built._mask, built._fill_value, built._hardmask
        return obj


SUBCLASS = NumpySubclassHandler()
BUILDERS = (SUBCLASS,)
