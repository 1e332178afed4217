"""How `logging` is set up: the level, the handlers and the filters of each of the user's loggers.

A logger that is named after a library is that library's, which sets it up whenever it is imported. It is watched only
if the user's code has its name, or a variable for it. Even then its handlers stay the library's, apart from those that
the loop adds for a file or that are of the user's classes.

A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

import copy
import functools
import logging
import sys
import types
from collections.abc import Iterable, Set
from importlib.machinery import PathFinder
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
_DISABLE, _ADDED = "disable", "added"


class LoggingSetup:
    """Its slots are named as in "train.eval.level". `named` has the libraries' loggers that are watched."""

    def __init__(self, named: Set[str]) -> None:
        self._named, self._loggers, self._met = named, {"root": logging.getLogger()}, dict[str, Any]()
        self._libraries: set[str] = set()
        self._first = {name: list(logger.handlers) for name, logger in self._watched().items()}

    def _watched(self) -> dict[str, logging.Logger]:
        known = logging.root.manager.loggerDict
        if known != self._met:  # a placeholder may have turned into a logger
            met, self._met = self._met, known.copy()
            for name, one in self._met.items():
                if isinstance(one, logging.Logger) and met.get(name) is not one:
                    self._take(name, one)
        return self._loggers

    def _take(self, name: str, logger: logging.Logger) -> None:
        is_librarys = _is_librarys(name)
        if name in self._named or not is_librarys:
            self._loggers[name] = logger
        if is_librarys and name.partition(".")[0] not in sys.stdlib_module_names:  # which adds no handlers
            self._libraries.add(name)

    def slots(self) -> dict[str, Any]:
        found: dict[str, Any] = {_DISABLE: logging.root.manager.disable}
        for name, logger in self._watched().items():
            for field in ("level", "propagate", "disabled") if name in self._libraries else _DEFAULTS:
                if (value := getattr(logger, field)) != _DEFAULTS[field] or name in self._first:
                    found[f"{name}.{field}"] = value
            if name in self._libraries and (added := self._added_to(logger)):
                found[f"{name}.{_ADDED}"] = added
        return found

    def _added_to(self, logger: logging.Logger) -> list[logging.Handler]:
        new = (one for one in logger.handlers if one not in self._first.get(logger.name, ()))
        return [one for one in new if isinstance(one, logging.FileHandler) or territory.is_users(type(one).__module__)]

    def put(self, slot: str, value: Any) -> None:
        name, _, field = slot.rpartition(".")
        logger = logging.getLogger(name)
        if field in _DEFAULTS:
            setattr(logger, field, copy.copy(_DEFAULTS[field]) if value is MISSING else value)
        elif field == _ADDED:
            others = [one for one in logger.handlers if one not in self._added_to(logger)]
            logger.handlers = others if value is MISSING else [*others, *value]
        logging.disable(value if slot == _DISABLE else logging.root.manager.disable)  # which empties the levels' caches


def _is_librarys(name: str) -> bool:
    """Return True if it is named after a module that is not the user's, also one that is yet to be imported."""
    if (top := name.partition(".")[0]) in sys.modules:
        return not territory.is_users(top)
    spec = PathFinder.find_spec(top) if top.isidentifier() and top not in sys.stdlib_module_names else None
    origin = spec and spec.origin
    return bool(origin) and territory.owner_of({"__name__": top, "__file__": origin}) is not territory.Owner.USER


def names_in(codes: Iterable[types.CodeType], objects: Iterable[Any]) -> set[str]:
    """Return the texts that this code may give to `getLogger`, and the names of the loggers among these objects."""
    inner = (one for code in codes for one in bytecode.codes_in(code) if "getLogger" in one.co_names)
    texts = {constant for code in inner for constant in code.co_consts if type(constant) is str}
    return texts | {one.name for one in objects if issubclass(type(one), logging.Logger)}


LENS = Lens(functools.partial(map, LoggingSetup.slots), LoggingSetup.put)
