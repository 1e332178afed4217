"""Tells whether a user's own `state_dict` leaves attributes out. Many hold only the weights."""

from __future__ import annotations

import inspect
import types
from collections.abc import Container, Iterator
from typing import Any

from savegame.discovery import settings
from savegame.state import outputs
from savegame.state.formulas import words_in
from savegame.state.plain_values import assigned_by

_TAKES_ALL = frozenset(("__dict__", "vars", "asdict"))
_OF_DATA = {"torch", "numpy", "jax", "flax", "optax", "copy", "collections", "dataclasses", "random", "pickle", "json"}


def left_out(value: Any, stored: Container[str]) -> list[str]:
    """The attributes that may change, and that its `state_dict` does not name. The script assigns `stored`."""
    saved, loaded = (_words(_used_by(type(value), name)) for name in ("state_dict", "load_state_dict"))
    assigned = assigned_by(type(value))

    def may_be_state(name: str, inner: Any) -> bool:
        if settings.is_constant(inner):
            return name in assigned or name in stored
        return not settings.is_wiring(inner) and not (isinstance(inner, Iterator) and name in loaded)

    fields = dict.fromkeys(sorted(assigned)) | settings.attributes_of(value) if _TAKES_ALL.isdisjoint(saved) else {}
    return [name for name, inner in fields.items() if name not in saved and may_be_state(name, inner)]


def is_replaceable(value: Any) -> bool:
    """Whether its attributes have all that its `state_dict` has. That may ask a simulator's library instead."""
    functions = _used_by(type(value), "state_dict")
    named = (function.__globals__.get(word) for function in functions for word in function.__code__.co_names)
    libraries = {one.__name__.partition(".")[0] for one in named if isinstance(one, types.ModuleType)}
    return libraries <= _OF_DATA and outputs.is_plain_object(value)


def _used_by(cls: type, method: str) -> list[Any]:
    """A method, and the methods and properties that it may use."""
    functions, names = [], [method]
    for name in names:
        members = (vars(base)[name] for base in cls.__mro__ if name in vars(base))
        for function in filter(inspect.isfunction, (inspect.unwrap(getattr(one, "fget", one)) for one in members)):
            functions.append(function)
            names += set(words_in(function.__code__)).difference(names)
    return functions


def _words(functions: list[Any]) -> set[str]:
    return {word for function in functions for word in words_in(function.__code__)}
