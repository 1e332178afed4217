"""Finds the attributes that a user's own `state_dict` leaves out. Many hold only the weights."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from savegame.arrays import is_array
from savegame.discovery import settings
from savegame.state.formulas import words_in
from savegame.state.handlers import modules
from savegame.state.plain_values import assigned_by

_TAKES_ALL = frozenset(("__dict__", "vars", "getattr", "asdict"))


class Omissions(NamedTuple):
    apart: list[str]  # these can be saved beside the `state_dict`
    lost: list[str]  # weights that `load_state_dict` would write over, as when it copies the policy to its target


def omissions_of(value: Any) -> Omissions:
    saved, loaded = (_words_from(type(value), name) for name in ("state_dict", "load_state_dict"))
    found = Omissions([], [])
    later = dict.fromkeys(sorted(assigned_by(type(value))))
    for name, inner in (later | settings.attributes_of(value)).items() if _TAKES_ALL.isdisjoint(saved) else ():
        if name in saved:
            continue
        if name not in loaded or settings.is_constant(inner) or isinstance(inner, list | dict | set):
            found.apart.append(name)
        elif is_array(inner) or modules.handler_of(inner):
            found.lost.append(name)
    return found


def _words_from(cls: type, method: str) -> set[str]:
    """Those of a method, and of the methods and properties that it may use."""
    found, unread = {method}, [method]
    while unread:
        name = unread.pop()
        members = (vars(base)[name] for base in cls.__mro__ if name in vars(base))
        for function in (inspect.unwrap(getattr(one, "fget", one)) for one in members):
            if inspect.isfunction(function):
                unread += set(words_in(function.__code__)) - found
                found.update(unread)
    return found
