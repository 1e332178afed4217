"""Tells whether a user's own `state_dict` leaves attributes out. Many hold only the weights."""

from __future__ import annotations

import types
from collections.abc import Container
from typing import Any

from savegame.discovery import constants, settings
from savegame.state.census.taking import words_of_protocol
from savegame.state.kinds import outputs
from savegame.state.objects import records
from savegame.state.objects.bytecode import used_by
from savegame.state.objects.lineage import member, per_class
from savegame.state.start.plain_values import assigned_by

_TAKES_ALL = frozenset(("__dict__", "vars", "asdict"))
_OF_DATA = {"torch", "numpy", "jax", "flax", "optax", "copy", "collections", "dataclasses", "random", "pickle", "json"}


def left_out(value: Any, stored: Container[str]) -> list[str]:
    """Return the attributes that may change, and that the value's `state_dict` does not name.

    `stored` has those that the script assigns.
    """
    saved, loaded = words_of_protocol(type(value))
    assigned = assigned_by(type(value))

    def may_be_state(name: str, inner: Any) -> bool:
        if constants.is_constant(inner):
            return name in assigned or name in stored
        return not settings.is_wiring(inner) and not (member(type(inner), "__next__") and name in loaded)

    fields = dict.fromkeys(sorted(assigned)) | settings.attributes_of(value) if _TAKES_ALL.isdisjoint(saved) else {}
    return [name for name, inner in fields.items() if name not in saved and may_be_state(name, inner)]


@per_class
def is_replaceable(cls: type) -> bool:
    """Return whether the attributes of such an object have all that its `state_dict` has.

    That method may ask a simulator's library instead.
    """
    functions = used_by(cls, "state_dict")
    named = (function.__globals__.get(word) for function in functions for word in function.__code__.co_names)
    modules = (one for one in named if issubclass(type(one), types.ModuleType))
    libraries = {str(records.dict_of(module).get("__name__")).partition(".")[0] for module in modules}
    return libraries <= _OF_DATA and outputs.is_plain_class(cls)
