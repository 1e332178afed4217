"""How `logging` is set up: the level, the handlers and the filters of each of the user's loggers.

A logger that is named after a library is that library's, which sets it up whenever it is imported. It is watched only
if the user's code has its name, or a variable for it.

A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

import functools
import logging
import sys
import types
from collections.abc import Iterable, Set
from typing import Any

from savegame.state.census.lenses import Lens
from savegame.state.kinds.base import MISSING
from savegame.state.objects import bytecode, territory

OF_HANDLERS = frozenset(("level", "formatter", "filters", "buffer"))  # the attributes that are watched
WORDS = frozenset(  # code that changes the set-up has one of these
    (
        *("logging", "getLogger", "getChild", "basicConfig", "dictConfig", "fileConfig", "setLevel", "propagate"),
        *("addHandler", "removeHandler", "handlers", "addFilter", "removeFilter", "setFormatter", "disabled"),
    )
)
_DEFAULTS = {"level": logging.NOTSET, "propagate": True, "disabled": False, "handlers": [], "filters": []}
_DISABLE = "disable"


class LoggingSetup:
    """Its slots are named as in "train.eval.level". `named` has the libraries' loggers that are watched."""

    def __init__(self, named: Set[str]) -> None:
        self._named, self._loggers, self._met = named, {"root": logging.getLogger()}, dict[str, Any]()
        self._first = set(self._users())

    def _users(self) -> dict[str, logging.Logger]:
        known = logging.root.manager.loggerDict
        if known != self._met:  # a placeholder may have turned into a logger
            met, self._met = self._met, known.copy()
            for name, one in self._met.items():
                if met.get(name) is not one and isinstance(one, logging.Logger) and self._is_users(name):
                    self._loggers[name] = one
        return self._loggers

    def _is_users(self, name: str) -> bool:
        top = name.partition(".")[0]
        return name in self._named or top not in sys.modules or territory.is_users(top)

    def slots(self) -> dict[str, Any]:
        found: dict[str, Any] = {_DISABLE: logging.root.manager.disable}
        for name, logger in self._users().items():
            for field, default in _DEFAULTS.items():
                if (value := getattr(logger, field)) != default or name in self._first:
                    found[f"{name}.{field}"] = value
        return found

    def put(self, slot: str, value: Any) -> None:
        name, _, field = slot.rpartition(".")
        if field in _DEFAULTS:
            default = _DEFAULTS[field]
            fresh = [] if isinstance(default, list) else default
            setattr(logging.getLogger(name), field, fresh if value is MISSING else value)
        logging.disable(value if slot == _DISABLE else logging.root.manager.disable)  # which empties the levels' caches


def names_in(codes: Iterable[types.CodeType], objects: Iterable[Any]) -> set[str]:
    """Return the texts that this code may give to `getLogger`, and the names of the loggers among these objects."""
    inner = (one for code in codes for one in bytecode.codes_in(code) if "getLogger" in one.co_names)
    texts = {constant for code in inner for constant in code.co_consts if type(constant) is str}
    return texts | {one.name for one in objects if issubclass(type(one), logging.Logger)}


LENS = Lens(functools.partial(map, LoggingSetup.slots), LoggingSetup.put)
