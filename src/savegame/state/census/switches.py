"""The switches of torch that decide what a computation gives. A loop may turn one, as for a last phase in float64."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

from savegame.arrays import import_torch
from savegame.state.census.lenses import Lens
from savegame.state.kinds.base import MISSING

_GETTERS = {  # by setter
    "set_default_dtype": "get_default_dtype",
    "set_float32_matmul_precision": "get_float32_matmul_precision",
    "set_deterministic_debug_mode": "get_deterministic_debug_mode",
}


class _Switches:
    """Stands for them in a census."""


def _read(switches: _Switches) -> dict[str, Any]:
    found = {}
    for setter, getter in _GETTERS.items():
        with suppress(RuntimeError):  # the precision has been set for each backend apart
            found[setter] = getattr(import_torch(), getter)()
    return found


def _put(switches: _Switches, name: str, value: Any) -> None:
    if name in _GETTERS and value is not MISSING:
        getattr(import_torch(), name)(value)


SWITCHES, LENS = _Switches(), Lens(functools.partial(map, _read), _put)
